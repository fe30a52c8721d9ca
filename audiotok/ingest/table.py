"""What all readers that read tables share: several files as one, numbered rows, and where their audio is."""

import glob
import os
import posixpath
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import MAX_CELL_CHARACTERS, Embedded, Header, Row, malformed
from audiotok.ingest.formats import open_table
from audiotok.ingest.formats.base import Rows
from audiotok.ingest.reader import Piece, Reader
from audiotok.ingest.records import Record, to_json
from audiotok.io import files
from audiotok.settings.sources import Origin


class Layout(Protocol):
    @property
    def media_folder(self) -> str | None:
        """The folder beside the table where this layout keeps its audio."""

    @property
    def roles_found(self) -> int: ...


L = TypeVar("L", bound=Layout)


@dataclass(frozen=True)
class Part:
    """One file of a table."""

    uri: str
    split: str | None = None


NumberedRow = tuple[int, Part, L, Row | BadInput]


def table_parts(table: str) -> list[Part]:
    """The file, or those that match a pattern."""
    if (kind := files.kind(table)) == "directory":
        raise AudiotokError(f"{table} is a folder, not a table. `audiotok init` writes a recipe for a folder.")
    for folder in () if kind or files.is_remote(table) else glob.glob(posixpath.dirname(table) + "/"):
        if not (os.access(folder, os.R_OK | os.X_OK) or folder.endswith("/lost+found/")):
            raise AudiotokError(f"There is no permission to read {folder}, which may hold a part of {table}.")
    if not (found := [table] if kind else files.matching(table)):
        raise AudiotokError(f"There is no table at {table}.")
    return [Part(uri) for uri in found]


class TableReader(Reader, Generic[L]):
    def __init__(self, name: str, origin: Origin, parts: list[Part]) -> None:
        super().__init__(name)
        self._origin = origin
        self._parts = parts
        if origin.audio and not files.kind(origin.audio):
            raise AudiotokError(f"There is no folder of audio at {origin.audio}. Correct `audio` in the recipe.")
        with open_table(parts[0].uri, origin.encoding, self._fit) as table:
            if not table.names:
                raise AudiotokError(f"{parts[0].uri} is empty: it has no header and no rows.")
            header = Header(parts[0].uri, table.names, table.embedded)
            self.layout = self._recognise(header)
            if len(parts) == 1 and next(table.rows, None) is None:
                raise AudiotokError(f"{parts[0].uri} has a header and no rows.")
        self.notes, self._holds_audio = header.notes, bool(header.embedded)
        self._roots = {part.uri: self._root(part) for part in parts}
        self._folders: dict[str, str] = {}
        if len(set(self._roots.values())) > 1:
            shared = posixpath.commonpath([posixpath.dirname(part.uri) for part in parts])
            self._folders = {it.uri: posixpath.relpath(posixpath.dirname(it.uri), shared) for it in parts}

    @abstractmethod
    def _recognise(self, header: Header) -> L:
        """Give the layout, or raise AudiotokError."""

    @abstractmethod
    def _records(self, rows: Iterator[NumberedRow[L]]) -> Iterator[Record]: ...

    def _fit(self, names: list[str]) -> int:
        try:
            return self._recognise(Header("", (name.strip() for name in names))).roles_found
        except AudiotokError:
            return 0

    def _root(self, part: Part) -> str:
        root = self._origin.audio or posixpath.dirname(part.uri)
        inner = self.layout.media_folder
        return f"{root}/{inner}" if inner and files.kind(f"{root}/{inner}") == "directory" else root

    def pieces(self) -> list[Piece]:
        return [self._piece(part, files.stamp(part.uri)) for part in self._parts]

    def _piece(self, part: Part, stamp: files.Stamp) -> Piece:
        def records() -> Iterator[Record]:
            return self._records(self._rows(part, stamp))

        audio_bytes = stamp[0] if self._holds_audio and not self._folders else 0
        return Piece((self._choices(part), part.uri, stamp), records, partial(self._blocks, part, stamp), audio_bytes)

    def _choices(self, part: Part) -> Any:
        """All that a part's records depend on, beside its own content."""
        settings = to_json(self._origin.model_dump(exclude={"mine"}))
        return settings, part.split, self._roots[part.uri], self._folders.get(part.uri), self.layout.media_folder

    def _rows(self, part: Part, stamp: files.Stamp) -> Iterator[NumberedRow[L]]:
        with open_table(part.uri, self._origin.encoding, self._fit) as table:
            yield from self._numbered(part, self._recognise(Header(part.uri, table.names, table.embedded)), table.rows)
        self._check_unchanged(part, stamp)

    def _blocks(self, part: Part, stamp: files.Stamp) -> Iterator[Piece]:
        def records(rows: Callable[[], Rows]) -> Iterator[Record]:
            yield from self._records(self._numbered(part, layout, rows()))
            self._check_unchanged(part, stamp)

        with open_table(part.uri, self._origin.encoding, self._fit) as table:
            layout = self._recognise(Header(part.uri, table.names, table.embedded))
            for digest, rows in table.blocks or [(to_json([part.uri, stamp]), lambda: table.rows)]:
                yield Piece((self._choices(part), digest), partial(records, rows))
        self._check_unchanged(part, stamp)

    def _numbered(self, part: Part, layout: L, rows: Rows) -> Iterator[NumberedRow[L]]:
        for row in rows:
            self.rows_read += 1
            yield self.rows_read, part, layout, row if isinstance(row, BadInput) else _within_limits(row)

    def _check_unchanged(self, part: Part, stamp: files.Stamp) -> None:
        if files.stamp(part.uri) != stamp:  # a fault that may pass, so it is read again
            raise BlockingIOError(f"{self.name} changed while it was being read. Run again when it is whole.")

    def _locate(self, record: Record, part: Part, audio: str | Embedded) -> None:
        if isinstance(audio, Embedded):
            record.audio, record.uri, record.cell = audio.name, part.uri, audio.cell
            return
        record.audio = path = audio
        record.folder = self._folders.get(part.uri)
        if prefix := self._origin.strip_prefix:
            prefix = prefix.replace("\\", "/").rstrip("/") + "/"
            path = path[len(prefix) :] if path.replace("\\", "/").startswith(prefix) else path
        if self.layout.media_folder:
            path = path.removeprefix(f"{self.layout.media_folder}/")
        record.uri = files.resolve(path, self._roots[part.uri])


def _within_limits(row: Row) -> Row | BadInput:
    for column, value in row.items():
        if isinstance(value, str) and len(value) <= MAX_CELL_CHARACTERS:
            continue
        for text in value if isinstance(value, list) else (value,):
            if isinstance(text, str) and len(text) > MAX_CELL_CHARACTERS:
                return malformed(f"{column} has {len(text):,} characters; the limit is {MAX_CELL_CHARACTERS:,}")
    return row
