"""Define `TableReader`, the base class of the readers of tables of clips and tables of votes.

It reads a table's files as one sequence of numbered rows, splits them into chunks for caching, and turns the paths in
the rows into absolute ones. A subclass decides what the columns mean (the layout) and builds records from the rows.

Terms:

    recipe      the user's YAML file
    record      the common form of a row: where its audio is, its captions and so on
    role        what a column is used for, such as audio or speaker
    chunk       a part of the table, with a function that reads its records. The records are cached, and are read
                again only when the chunk's `cache_inputs` change.
    block       a smaller chunk, of about 10,000 lines of one file
    shard       a WebDataset tar. Its audio is "embedded", which means stored in the table's own file.
    audio root  the folder at which the relative paths in a table start
    stat        a file's size and its etag, which is a string that changes when the file does
"""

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
from audiotok.ingest.record import Record
from audiotok.ingest.source_reader import SourceChunk, SourceReader
from audiotok.ingest.table_files import TableFile
from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.io.json_text import to_json
from audiotok.recipe.source_settings import TableSettings

MAX_PARENT_FOLDERS = 4  # how far above a table its relative paths may start
_CHECKED_ROWS = 5  # how many rows are tried to see whether their paths start at some folder
_MAX_PATH_CHARACTERS = 1000


class TableLayout(Protocol):
    """The part of a table's layout, or assignment of roles to columns, that `TableReader` relies on."""

    @property
    def media_folders(self) -> Sequence[str]:
        """The names of the folders, beside the table, in which this kind of table usually keeps its audio."""

    @property
    def reference_column(self) -> str | None:
        """The column of audio files with which the speaker stage compares each row's voice."""

    @property
    def header_score(self) -> int:
        """A score of at least 1, which is higher if more roles were found. It tells the header from a title line."""

    @property
    def cache_inputs(self) -> Any:
        """A JSON value of what was inferred from the table's first rows. The records of every row depend on it."""

    def get_audio(self, row: Row, media_folder: str | None) -> str | EmbeddedAudio:
        """Return the path of a row's audio as the table gives it, or its embedded audio."""


class AudioRoot(NamedTuple):
    """The folder at which a table's relative paths start."""

    folder: str
    media_folder: str | None  # a name such as "wavs" that `folder` stands for, so a path may include or omit it


LayoutT = TypeVar("LayoutT", bound=TableLayout)
# A row's number (from 1), the file that it is in, that file's layout, and its cells or the error that reading it gave.
NumberedRow = tuple[int, TableFile, LayoutT, Row | BadInput]
# Takes a key and a function. It returns what an earlier run stored under the key, or else calls the function.
Memoize = Callable[[str, Callable[[], dict[str, Any]]], dict[str, Any]]


class TableReader(SourceReader, Generic[LayoutT]):
    """A reader of a table that is in one or more files. A subclass implements `_detect_layout` and `_records`."""

    def __init__(self, name: str, settings: TableSettings, table_files: list[TableFile], memoize: Memoize) -> None:
        """Read the header of the first file, detect the layout, and find the audio root of each file.

        Raise AudiotokError if the table is empty, its layout is unknown, or the recipe's `audio` folder does not exist.
        """
        super().__init__(name)
        self._settings = settings
        self._table_files = table_files
        if settings.audio and not archive_paths.path_kind(settings.audio):
            raise AudiotokError(f"There is no folder of audio at {settings.audio}. Correct `audio` in the recipe.")

        # For WebDataset shards, this holds the first shard's columns, as "names" and "embedded".
        self._shard_columns: dict[str, Any] = {}
        first_uri = table_files[0].uri
        if is_webdataset_shard(first_uri):
            # They are memoized, so that a run with nothing new opens no shard.
            key = digest_of(first_uri, stat_table(first_uri), settings.encoding)
            self._shard_columns = memoize(f"columns-{key}", self._read_first_columns)
            header = Header(first_uri, **self._shard_columns, kind=TableKind.SHARD)
        else:
            header = self._read_first_header()

        self.kind = header.kind
        self.layout = self._detect_layout(header)
        self.has_references = bool(self.layout.reference_column)
        self.notes = header.notes
        self.warnings = header.warnings
        self._has_embedded_audio = bool(header.embedded)

        self._audio_roots = self._find_audio_roots(header.sample)
        root_folders = dict.fromkeys(root.folder for root in self._audio_roots.values())
        self._archive_by_root = {folder: archive_paths.find_archive(folder) for folder in root_folders}
        # Tables in different folders may use one relative path for different files, so their records name the folder.
        needs_folders = len(root_folders) > 1 and self.kind is not TableKind.SHARD
        self._folder_by_table_uri = _relative_folders(table_files) if needs_folders else {}

    @abstractmethod
    def _detect_layout(self, header: Header) -> LayoutT:
        """Return the layout of a table with this header. Raise AudiotokError if a column that is needed is missing."""

    @abstractmethod
    def _records(self, rows: Iterator[NumberedRow[LayoutT]]) -> Iterator[Record]:
        """Yield at least one record for each row, even for a row that cannot be read."""

    def _recipe_columns(self) -> list[str]:
        """Return the column names that the recipe mentions. They help to find the header of a delimited file."""
        return []

    # Reading headers

    def _read_options(self) -> ReadOptions:
        """Return what a format's parser needs to decode a file and to find its header line."""
        return ReadOptions(self._settings.encoding, self._score_header, self._recipe_columns())

    def _score_header(self, cells: list[str]) -> int:
        """Return how well these cells would serve as the table's header, or 0 if they would not."""
        header = Header("", (cell.strip() for cell in cells))
        try:
            return self._detect_layout(header).header_score
        except AudiotokError:
            return 0

    def _read_first_header(self) -> Header:
        """Return the header of the table's first file. Raise AudiotokError if the table is empty."""
        uri = self._table_files[0].uri
        with open_table(uri, self._read_options()) as table:
            if not table.names:
                raise AudiotokError(f"{uri} is empty: it has no header and no rows.")
            header = self._make_header(uri, table)
            if len(self._table_files) == 1 and next(table.rows, None) is None:
                self._detect_layout(header)  # An unknown layout also gives no rows, and its error is more helpful.
                raise AudiotokError(f"{uri} has a header and no rows.")
            return header

    def _read_first_columns(self) -> dict[str, Any]:
        """Return the first shard's columns as JSON: all of them as "names", and those with audio as "embedded"."""
        header = self._read_first_header()
        return {"names": header.names, "embedded": header.embedded}

    def _make_header(self, uri: str, table: RowStream) -> Header:
        """Return the header of one open file. A WebDataset shard has the first shard's columns, and then its own."""
        names = table.names
        embedded = table.embedded
        if self._shard_columns:
            first_names = self._shard_columns["names"]
            names = [*first_names, *(name for name in names if name not in first_names)]
            embedded = [*self._shard_columns.get("embedded", ()), *embedded]
        return Header(uri, names, embedded, table.kind, table.sample or ())

    # Finding the audio

    def _find_audio_roots(self, first_rows: Sequence[Row]) -> dict[TableFile, AudioRoot]:
        """Return, for each of the table's files, where its relative paths start. `first_rows` are used to test that."""
        root_by_base_folder: dict[str, AudioRoot] = {}
        root_by_file = {}
        for table_file in self._table_files:
            base_folder = self._settings.audio or posixpath.dirname(table_file.uri)
            if base_folder not in root_by_base_folder:
                root_by_base_folder[base_folder] = self._find_audio_root(base_folder, first_rows)
            root_by_file[table_file] = root_by_base_folder[base_folder]
        return root_by_file

    def _find_audio_root(self, base_folder: str, first_rows: Sequence[Row]) -> AudioRoot:
        """Return where relative paths start. `base_folder` is the recipe's `audio`, or else the table's own folder.

        The answer is usually `base_folder`, or a folder such as wavs/ in it. For `id|text` lists, Lhotse and Kaldi, if
        the audio of `first_rows` is not there, `base_folder` and its parents are tried, and a note tells the user which
        was chosen.
        """
        usual_root = self._usual_audio_root(base_folder)
        may_start_elsewhere = self.kind in (TableKind.PIPES, TableKind.CUTS, TableKind.KALDI)
        if not may_start_elsewhere or self._finds_audio(usual_root, first_rows):
            return usual_root

        # Paths in these formats start at the working directory of whoever made them, which is usually a parent folder.
        folder = base_folder
        folders_to_try = 1 if self._settings.audio else 1 + MAX_PARENT_FOLDERS
        for _ in range(folders_to_try):
            root = AudioRoot(folder, None)
            if self._finds_audio(root, first_rows):
                note = f"{self.name}: took its paths to start at {folder}."
                if note not in self.notes:
                    self.notes.append(note)
                return root
            folder = posixpath.dirname(folder)
            if folder.endswith(":"):  # This is "s3:", above the bucket.
                break
        return usual_root

    def _usual_audio_root(self, base: str) -> AudioRoot:
        """Return the layout's usual folder for audio, such as wavs/, if `base` has one. Otherwise return `base`."""
        media_folders = self.layout.media_folders
        for name in media_folders:
            if archive_paths.path_kind(f"{base}/{name}") == "directory":
                return AudioRoot(f"{base}/{name}", name)
        return AudioRoot(base, media_folders[0] if media_folders else None)

    def _finds_audio(self, root: AudioRoot, first_rows: Sequence[Row]) -> bool:
        """Return True if the audio of any of the first few rows exists when paths start at `root`."""
        for row in first_rows[:_CHECKED_ROWS]:
            with suppress(BadInput, PermissionError, ValueError):
                audio = self.layout.get_audio(row, root.media_folder)
                path = self._resolve_path(str(audio).strip(), root)
                # A URL outside the root does not depend on the root, so there is no need to contact its host.
                if files.is_remote(path) and not path.startswith(f"{root.folder}/"):
                    return True
                if len(path) < _MAX_PATH_CHARACTERS and archive_paths.path_kind(path) == "file":
                    return True
        return False

    def _resolve_path(self, path: str, root: AudioRoot) -> str:
        """Return the absolute form of a path in the table, after removing the recipe's `strip_prefix` from it."""
        if self._settings.strip_prefix:
            prefix = self._settings.strip_prefix.replace("\\", "/").rstrip("/") + "/"
            if path.replace("\\", "/").startswith(prefix):
                path = path[len(prefix) :]
        if root.media_folder:  # `root.folder` is that folder already, so "wavs/a.wav" must not become wavs/wavs/a.wav.
            path = path.removeprefix(f"{root.media_folder}/")
        return files.resolve(path, root.folder)

    def _set_audio(self, record: Record, table_file: TableFile, audio: str | EmbeddedAudio) -> None:
        """Set the fields of a record that say where its audio is. Raise BadInput if an archive does not have it.

        `audio` is the path to show to the user. `uri` is the file to open. If that file is the table itself or an
        archive, `cell` says where the audio is inside it. `folder` is set if the tables are in several folders.
        """
        if isinstance(audio, EmbeddedAudio):
            record.audio = f"{table_file.name}/{audio.name}" if self._shard_columns else audio.name
            record.uri, record.cell = table_file.uri, audio.cell
            return
        record.audio = audio
        record.folder = self._folder_by_table_uri.get(table_file.uri)
        record.uri = self._resolve_path(audio, self._audio_roots[table_file])
        record.uri, record.cell = self._locate_in_archive(record.uri, table_file)

    def _set_reference(self, record: Record, table_file: TableFile, layout: LayoutT, row: Row) -> None:
        """Set the fields of a record that say where its row's reference audio is.

        A relative path starts from the same folder as the audio's paths.

        This never rejects the record, because the column may mean something else to a recipe with no speaker stage.
        """
        cell = row.get(layout.reference_column) if layout.reference_column else None
        if isinstance(cell, EmbeddedAudio):
            record.reference_uri, record.reference_cell = table_file.uri, cell.cell
        elif cell is not None and (path := str(cell).strip()[:_MAX_PATH_CHARACTERS]):
            record.reference_uri = path
            with suppress(BadInput, ValueError):
                uri = self._resolve_path(path, self._audio_roots[table_file])
                record.reference_uri = uri  # This stays if the next line raises.
                record.reference_uri, record.reference_cell = self._locate_in_archive(uri, table_file)

    def _locate_in_archive(self, uri: str, table_file: TableFile) -> tuple[str, str | None]:
        """Return the archive and the cell of a file inside a table's archive of audio, or else `(uri, None)`."""
        archive = self._archive_by_root[self._audio_roots[table_file].folder]
        if archive and uri.startswith(f"{archive.uri}/"):
            return archive.uri, archive.cell_of(uri)
        return uri, None

    # Reading rows

    def chunks(self) -> list[SourceChunk]:
        """Return one chunk for each of the table's files."""
        return [self._file_chunk(table_file) for table_file in self._table_files]

    def _file_chunk(self, table_file: TableFile) -> SourceChunk:
        """Return the chunk for one of the table's files.

        A file of paths can be split into blocks. A file with embedded audio is read whole, and its size is given as
        `audio_bytes`, which lets the caller put off reading it until the earlier files have been processed.
        """
        file_stat = stat_table(table_file.uri)
        cache_inputs = (self._cache_inputs(table_file), table_file.uri, file_stat)
        read_records = partial(self._read_file_records, table_file, file_stat)
        if not self._has_embedded_audio:
            return SourceChunk(cache_inputs, read_records, blocks=partial(self._block_chunks, table_file, file_stat))
        # Tables in several folders may give their clips the same ids, so they must be read together.
        # An `audio_bytes` of 0 asks for that.
        size_bytes, _ = file_stat
        audio_bytes = 0 if self._folder_by_table_uri else size_bytes
        return SourceChunk(cache_inputs, read_records, audio_bytes=audio_bytes, container=table_file.uri)

    def _cache_inputs(self, table_file: TableFile) -> Any:
        """Return a JSON value of everything, besides the file's own content, that its records depend on."""
        root = self._audio_roots[table_file]
        archive = self._archive_by_root[root.folder]
        return (
            # `mine` holds the settings for mining preference pairs, which are applied after the records are read.
            to_json(self._settings.model_dump(exclude={"mine"})),
            (table_file.split, table_file.inferred_split, table_file.name),
            root,
            archive.stamp if archive else None,
            self._folder_by_table_uri.get(table_file.uri),
            self._shard_columns,
        )

    def _read_file_records(self, table_file: TableFile, file_stat: files.FileStat) -> Iterator[Record]:
        """Return the records of one whole file. Reading them raises an error if the file no longer has `file_stat`."""
        return self._records(self._read_rows(table_file, file_stat))

    def _read_rows(self, table_file: TableFile, file_stat: files.FileStat) -> Iterator[NumberedRow[LayoutT]]:
        """Yield all the rows of one file, and then check that the file still has the given size and etag."""
        with open_table(table_file.uri, self._read_options()) as table:
            layout = self._detect_layout(self._make_header(table_file.uri, table))
            yield from self._number_rows(table_file, layout, table.rows)
        self._check_unchanged(table_file, file_stat)

    def _block_chunks(self, table_file: TableFile, file_stat: files.FileStat) -> Iterator[SourceChunk]:
        """Yield a chunk for each block of one file's lines. A format that is not made of lines is a single block.

        The chunks read from the open file, so each must be used before the next is requested.
        """

        def read_block_records(read_rows: Callable[[], Rows]) -> Iterator[Record]:
            """Yield one block's records, and check that the file is unchanged. `layout` is assigned below."""
            yield from self._records(self._number_rows(table_file, layout, read_rows()))
            self._check_unchanged(table_file, file_stat)

        with open_table(table_file.uri, self._read_options()) as table:
            layout = self._detect_layout(self._make_header(table_file.uri, table))
            # A block is a pair: a string that identifies its content, and a function that returns its rows.
            whole_file_block = (to_json([table_file.uri, file_stat]), lambda: table.rows)
            for block_digest, read_rows in table.blocks or [whole_file_block]:
                cache_inputs = (self._cache_inputs(table_file), layout.cache_inputs, block_digest)
                yield SourceChunk(cache_inputs, partial(read_block_records, read_rows))
        self._check_unchanged(table_file, file_stat)

    def _number_rows(self, table_file: TableFile, layout: LayoutT, rows: Rows) -> Iterator[NumberedRow[LayoutT]]:
        """Count each row in `rows_read` and yield it with that number. A row with too long a cell becomes an error."""
        for row in rows:
            self.rows_read += 1
            checked_row = row if isinstance(row, BadInput) else _check_cell_sizes(row)
            yield self.rows_read, table_file, layout, checked_row

    def _check_unchanged(self, table_file: TableFile, file_stat: files.FileStat) -> None:
        """Raise a transient error, so that the task is retried, if the file's size or etag has changed."""
        if stat_table(table_file.uri) != file_stat:
            raise BlockingIOError(f"{self.name} changed while it was being read. Run again when it is whole.")


def _relative_folders(table_files: list[TableFile]) -> dict[str, str]:
    """Return, by the URI of each file, its folder relative to the deepest folder that contains all the files."""
    folders = {table_file.uri: posixpath.dirname(table_file.uri) for table_file in table_files}
    common_folder = posixpath.commonpath(list(folders.values()))
    return {uri: posixpath.relpath(folder, common_folder) for uri, folder in folders.items()}


def _check_cell_sizes(row: Row) -> Row | BadInput:
    """Return the row, or an error if any text in it is longer than `MAX_CELL_CHARACTERS`."""
    for column, cell in row.items():
        if isinstance(cell, str) and len(cell) <= MAX_CELL_CHARACTERS:
            continue  # This is the usual case, so it is kept fast.
        values = cell if isinstance(cell, list) else (cell,)
        for value in values:
            if isinstance(value, str) and len(value) > MAX_CELL_CHARACTERS:
                return malformed_row(f"{column} has {len(value):,} characters; the limit is {MAX_CELL_CHARACTERS:,}")
    return row
