"""Open a table of any supported format as a stream of rows.

Each format has an `open_*` function in this package. `open_table` chooses among them by the file's name.

An etag is a string that changes when a file does. A WebDataset shard is a tar of audio files and their captions.
"""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from audiotok.errors import AudiotokError
from audiotok.ingest import archive_paths
from audiotok.ingest.formats import kaldi
from audiotok.ingest.formats.arrow import open_arrow
from audiotok.ingest.formats.delimited import open_delimited
from audiotok.ingest.formats.json_tables import open_json
from audiotok.ingest.formats.row_stream import ReadOptions, RowStream, peek_head, valid_rows
from audiotok.ingest.formats.webdataset_shards import open_shard
from audiotok.ingest.formats.workbook import open_workbook
from audiotok.io import archives, files

_OpenFunction = Callable[[str, ReadOptions], AbstractContextManager[RowStream]]

READERS: dict[str, _OpenFunction] = {
    ".csv": open_delimited,
    ".tsv": open_delimited,
    ".json": open_json,
    ".jsonl": open_json,
    ".ndjson": open_json,
    ".arrow": open_arrow,
    ".parquet": open_arrow,
    ".xlsx": open_workbook,
}
_TEXT_READERS = (open_delimited, open_json)
_UNSUPPORTED_SUFFIXES = (".7z", ".bz2", ".numbers", ".ods", ".rar", ".xls", ".xz", ".zip", ".zst")


def is_webdataset_shard(uri: str) -> bool:
    """Return True for a plain or gzipped tar. A tar that is given as a table is always read as a WebDataset shard."""
    return archives.is_archive(uri) and not archives.is_zip(uri)


def stat_table(uri: str) -> files.FileStat:
    """Return a size and etag that change when any file of the table changes. A Kaldi table has several files."""
    if posixpath.basename(uri) == kaldi.WAV_SCP:
        return kaldi.stat_kaldi_folder(uri)
    return archive_paths.stat_path(uri)


@contextmanager
def open_table(uri: str, options: ReadOptions) -> Iterator[RowStream]:
    """Open the table at `uri`. The stream that is yielded always has a `sample` of its first rows."""
    open_format = _choose_reader(uri)
    with open_format(uri, options) as table:
        if table.sample is None:
            head, table.rows = peek_head(table.rows)
            table.sample = valid_rows(head)
        yield table


def _choose_reader(uri: str) -> _OpenFunction:
    """Return the function that opens this file's format. A file with an unknown suffix is read as delimited text.

    Raise AudiotokError for a format that is known but unsupported, or for a binary table inside a zip or gzip.
    """
    if posixpath.basename(uri) == kaldi.WAV_SCP:
        return kaldi.open_kaldi

    suffix = posixpath.splitext(uri.lower().removesuffix(".gz"))[1]
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise AudiotokError(f"{uri} is not in a format that audiotok reads. Save it as one of {', '.join(READERS)}.")

    is_shard = is_webdataset_shard(uri)
    reader = open_shard if is_shard else READERS.get(suffix, open_delimited)
    if reader not in _TEXT_READERS:
        is_gzipped = uri.lower().endswith(".gz") and not is_shard
        if is_gzipped or archive_paths.find_archive(posixpath.dirname(uri)):
            raise AudiotokError(f"Only a table of text is read inside a zip or gzip. Unpack {uri}.")
    return reader
