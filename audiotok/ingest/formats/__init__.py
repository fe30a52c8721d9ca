"""Read a table of any format as a stream of rows."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

from audiotok.errors import AudiotokError
from audiotok.ingest import paths
from audiotok.ingest.formats import kaldi
from audiotok.ingest.formats.arrow import open_arrow
from audiotok.ingest.formats.base import Hints, Table, peeked, sound_rows
from audiotok.ingest.formats.delimited import open_delimited
from audiotok.ingest.formats.objects import open_json
from audiotok.ingest.formats.shards import open_shard
from audiotok.ingest.formats.workbook import open_workbook
from audiotok.io import archives, files

_TEXT = {
    **dict.fromkeys((".csv", ".tsv"), open_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), open_json),
}
READERS = {**_TEXT, ".arrow": open_arrow, ".parquet": open_arrow, ".xlsx": open_workbook}
_UNREADABLE = (".7z", ".bz2", ".numbers", ".ods", ".rar", ".xls", ".xz", ".zip", ".zst")


def is_shard(uri: str) -> bool:
    return archives.is_archive(uri) and not archives.is_zip(uri)


def stamp_of(uri: str) -> files.Stamp:
    """Of all that a table is read from."""
    return kaldi.stamp_of(uri) if posixpath.basename(uri) == kaldi.RECORDINGS else paths.stamp(uri)


@contextmanager
def open_table(uri: str, hints: Hints) -> Iterator[Table]:
    suffix = posixpath.splitext(uri.lower().removesuffix(".gz"))[1]
    reader = open_shard if is_shard(uri) else READERS.get(suffix, open_delimited)
    is_gzipped = uri.lower().endswith(".gz") and not is_shard(uri)
    if posixpath.basename(uri) == kaldi.RECORDINGS:
        reader = kaldi.open_kaldi
    elif suffix in _UNREADABLE:
        raise AudiotokError(f"{uri} is not in a format that audiotok reads. Save it as one of {', '.join(READERS)}.")
    elif reader not in _TEXT.values() and (is_gzipped or paths.archive_at(posixpath.dirname(uri))):
        raise AudiotokError(f"Only a table of text is read inside a zip or gzip. Unpack {uri}.")
    with reader(uri, hints) as table:
        if table.sample is None:
            head, table.rows = peeked(table.rows)
            table.sample = sound_rows(head)
        yield table
