"""Read a table of any format as a stream of rows."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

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

_TEXT = {
    **dict.fromkeys((".csv", ".tsv"), open_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), open_json),
}
READERS = {**_TEXT, ".arrow": open_arrow, ".parquet": open_arrow, ".xlsx": open_workbook}
_UNREADABLE = (".7z", ".bz2", ".numbers", ".ods", ".rar", ".xls", ".xz", ".zip", ".zst")


def is_webdataset_shard(uri: str) -> bool:
    return archives.is_archive(uri) and not archives.is_zip(uri)


def stat_table(uri: str) -> files.FileStat:
    """Of all that a table is read from."""
    return kaldi.stat_kaldi_folder(uri) if posixpath.basename(uri) == kaldi.WAV_SCP else archive_paths.stat_path(uri)


@contextmanager
def open_table(uri: str, hints: ReadOptions) -> Iterator[RowStream]:
    suffix = posixpath.splitext(uri.lower().removesuffix(".gz"))[1]
    reader = open_shard if is_webdataset_shard(uri) else READERS.get(suffix, open_delimited)
    is_gzipped = uri.lower().endswith(".gz") and not is_webdataset_shard(uri)
    if posixpath.basename(uri) == kaldi.WAV_SCP:
        reader = kaldi.open_kaldi
    elif suffix in _UNREADABLE:
        raise AudiotokError(f"{uri} is not in a format that audiotok reads. Save it as one of {', '.join(READERS)}.")
    elif reader not in _TEXT.values() and (is_gzipped or archive_paths.find_archive(posixpath.dirname(uri))):
        raise AudiotokError(f"Only a table of text is read inside a zip or gzip. Unpack {uri}.")
    with reader(uri, hints) as table:
        if table.sample is None:
            head, table.rows = peek_head(table.rows)
            table.sample = valid_rows(head)
        yield table
