"""What all readers that read tables share: several files as one, numbered rows, and where their audio is."""

import posixpath
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest import archive_paths
from audiotok.ingest.cells import MAX_CELL_CHARACTERS, EmbeddedAudio, Header, Row, TableKind, malformed_row
from audiotok.ingest.formats import is_webdataset_shard, open_table, stat_table
from audiotok.ingest.formats.row_stream import ReadOptions, Rows, RowStream
from audiotok.ingest.record import Record, to_json
from audiotok.ingest.source_reader import SourceChunk, SourceReader
from audiotok.ingest.table_files import TableFile
from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.recipe.source_settings import TableSettings

MAX_PARENT_FOLDERS = 4  # how far up a list's paths may start


class TableLayout(Protocol):
    @property
    def media_folders(self) -> Sequence[str]:
        """Those beside the table in which this layout may keep its audio."""

    @property
    def roles_found(self) -> int: ...

    @property
    def choices(self) -> Any:
        """JSON of what it has made of the first rows."""

    def audio_of(self, row: Row, media_folder: str | None) -> str | EmbeddedAudio: ...


class AudioRoot(NamedTuple):
    """Where a part's paths start."""

    root: str
    media_folder: str | None  # the last name in `root`, which a path may spell or leave out


LayoutT = TypeVar("LayoutT", bound=TableLayout)
NumberedRow = tuple[int, TableFile, LayoutT, Row | BadInput]
# Gives what the function gave in an earlier run, under the same name.
Memoize = Callable[[str, Callable[[], dict[str, Any]]], dict[str, Any]]


class TableReader(SourceReader, Generic[LayoutT]):
    def __init__(self, name: str, origin: TableSettings, parts: list[TableFile], remember: Memoize) -> None:
        super().__init__(name)
        self._origin, self._parts = origin, parts
        self._hints = ReadOptions(origin.encoding, self._fit, self._named_columns())
        if origin.audio and not archive_paths.path_kind(origin.audio):
            raise AudiotokError(f"There is no folder of audio at {origin.audio}. Correct `audio` in the recipe.")
        self._shard_columns: dict[str, Any] = {}
        if is_webdataset_shard(uri := parts[0].uri):  # so that a night with nothing new opens none
            key = digest_of(uri, stat_table(uri), origin.encoding)
            self._shard_columns = remember(f"columns-{key}", lambda: self._columns_of(self._first_header()))
            header = Header(uri, **self._shard_columns, kind=TableKind.SHARD)
        else:
            header = self._first_header()
        self.kind, self.layout = header.kind, self._recognise(header)
        self.notes, self.warnings, self._holds_audio = header.notes, header.warnings, bool(header.embedded)
        bases = {part: origin.audio or posixpath.dirname(part.uri) for part in parts}
        places = {base: self._place(base, header.sample) for base in dict.fromkeys(bases.values())}
        self._places = {part: places[base] for part, base in bases.items()}
        self._archives = {place.root: archive_paths.find_archive(place.root) for place in places.values()}
        self._folders: dict[str, str] = {}
        if len(self._archives) > 1 and self.kind is not TableKind.SHARD:
            shared = posixpath.commonpath([posixpath.dirname(part.uri) for part in parts])
            self._folders = {it.uri: posixpath.relpath(posixpath.dirname(it.uri), shared) for it in parts}

    @abstractmethod
    def _recognise(self, header: Header) -> LayoutT:
        """Give the layout, or raise AudiotokError."""

    @abstractmethod
    def _records(self, rows: Iterator[NumberedRow[LayoutT]]) -> Iterator[Record]: ...

    def _named_columns(self) -> list[str]:
        return []

    def _fit(self, names: list[str]) -> int:
        try:
            return self._recognise(Header("", (name.strip() for name in names))).roles_found
        except AudiotokError:
            return 0

    def _first_header(self) -> Header:
        with open_table(uri := self._parts[0].uri, self._hints) as table:
            if not table.names:
                raise AudiotokError(f"{uri} is empty: it has no header and no rows.")
            if len(self._parts) == 1 and next(table.rows, None) is None:
                self._recognise(self._header(uri, table))
                raise AudiotokError(f"{uri} has a header and no rows.")
            return self._header(uri, table)

    @staticmethod
    def _columns_of(header: Header) -> dict[str, Any]:
        return {"names": header.names, "embedded": header.embedded}

    def _header(self, uri: str, table: RowStream) -> Header:
        """A shard has the first one's columns, and any more of its own."""
        known = self._shard_columns
        names = [*known["names"], *(it for it in table.names if it not in known["names"])] if known else table.names
        return Header(uri, names, [*known.get("embedded", ()), *table.embedded], table.kind, table.sample or ())

    def _place(self, base: str, sample: Sequence[Row]) -> AudioRoot:
        usual = self.layout.media_folders
        inner = next((it for it in usual if archive_paths.path_kind(f"{base}/{it}") == "directory"), None)
        place = AudioRoot(f"{base}/{inner}", inner) if inner else AudioRoot(base, next(iter(usual), None))
        if self.kind not in (TableKind.PIPES, TableKind.CUTS, TableKind.KALDI) or self._has_audio(place, sample):
            return place
        # Their paths start wherever their maker stood, which is most often above them.
        for _ in range(1 if self._origin.audio else MAX_PARENT_FOLDERS + 1):
            if self._has_audio(AudioRoot(base, None), sample):
                note = f"{self.name}: took its paths to start at {base}."
                self.notes += [note] * (note not in self.notes)
                return AudioRoot(base, None)
            if (base := posixpath.dirname(base)).endswith(":"):  # above a bucket
                break
        return place

    def _has_audio(self, place: AudioRoot, sample: Sequence[Row]) -> bool:
        for row in sample[:5]:
            with suppress(BadInput, PermissionError, ValueError):
                path = self._resolved(str(self.layout.audio_of(row, place.media_folder)).strip(), place)
                is_near = not files.is_remote(path) or path.startswith(f"{place.root}/")  # ask no other host
                if not is_near or (len(path) < 1000 and archive_paths.path_kind(path) == "file"):
                    return True
        return False

    def chunks(self) -> list[SourceChunk]:
        return [self._piece(part, stat_table(part.uri)) for part in self._parts]

    def _piece(self, part: TableFile, stamp: files.FileStat) -> SourceChunk:
        def records() -> Iterator[Record]:
            return self._records(self._rows(part, stamp))

        blocks = None if self._holds_audio else partial(self._blocks, part, stamp)
        audio_bytes = stamp[0] if self._holds_audio and not self._folders else 0
        return SourceChunk((self._choices(part), part.uri, stamp), records, blocks, audio_bytes)

    def _choices(self, part: TableFile) -> Any:
        """All that a part's records depend on, beside its own content."""
        settings, place = to_json(self._origin.model_dump(exclude={"mine"})), self._places[part]
        archive = self._archives[place.root]
        about = part.split, part.usual_split, part.name
        return settings, about, place, archive and archive.stamp, self._folders.get(part.uri), self._shard_columns

    def _rows(self, part: TableFile, stamp: files.FileStat) -> Iterator[NumberedRow[LayoutT]]:
        with open_table(part.uri, self._hints) as table:
            yield from self._numbered(part, self._recognise(self._header(part.uri, table)), table.rows)
        self._check_unchanged(part, stamp)

    def _blocks(self, part: TableFile, stamp: files.FileStat) -> Iterator[SourceChunk]:
        def records(rows: Callable[[], Rows]) -> Iterator[Record]:
            yield from self._records(self._numbered(part, layout, rows()))
            self._check_unchanged(part, stamp)

        with open_table(part.uri, self._hints) as table:
            layout = self._recognise(self._header(part.uri, table))
            for digest, rows in table.blocks or [(to_json([part.uri, stamp]), lambda: table.rows)]:
                yield SourceChunk((self._choices(part), layout.choices, digest), partial(records, rows))
        self._check_unchanged(part, stamp)

    def _numbered(self, part: TableFile, layout: LayoutT, rows: Rows) -> Iterator[NumberedRow[LayoutT]]:
        for row in rows:
            self.rows_read += 1
            yield self.rows_read, part, layout, row if isinstance(row, BadInput) else _within_limits(row)

    def _check_unchanged(self, part: TableFile, stamp: files.FileStat) -> None:
        if stat_table(part.uri) != stamp:  # a fault that may pass, so it is read again
            raise BlockingIOError(f"{self.name} changed while it was being read. Run again when it is whole.")

    def _resolved(self, path: str, place: AudioRoot) -> str:
        if prefix := self._origin.strip_prefix:
            prefix = prefix.replace("\\", "/").rstrip("/") + "/"
            path = path[len(prefix) :] if path.replace("\\", "/").startswith(prefix) else path
        if place.media_folder:
            path = path.removeprefix(f"{place.media_folder}/")
        return files.resolve(path, place.root)

    def _locate(self, record: Record, part: TableFile, audio: str | EmbeddedAudio) -> None:
        if isinstance(audio, EmbeddedAudio):
            record.audio = f"{part.name}/{audio.name}" if self._shard_columns else audio.name
            record.uri, record.cell = part.uri, audio.cell
            return
        record.audio, record.folder = audio, self._folders.get(part.uri)
        record.uri = self._resolved(audio, place := self._places[part])
        if (archive := self._archives[place.root]) and record.uri.startswith(f"{archive.uri}/"):
            record.uri, record.cell = archive.uri, archive.cell_of(record.uri)


def _within_limits(row: Row) -> Row | BadInput:
    for column, value in row.items():
        if isinstance(value, str) and len(value) <= MAX_CELL_CHARACTERS:
            continue
        for text in value if isinstance(value, list) else (value,):
            if isinstance(text, str) and len(text) > MAX_CELL_CHARACTERS:
                return malformed_row(f"{column} has {len(text):,} characters; the limit is {MAX_CELL_CHARACTERS:,}")
    return row
