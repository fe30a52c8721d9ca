"""Read a table of any format as a stream of rows."""

import posixpath
from contextlib import AbstractContextManager

from audiotok.errors import AudiotokError
from audiotok.ingest.formats.arrow import open_arrow
from audiotok.ingest.formats.base import Fit, Table
from audiotok.ingest.formats.delimited import open_delimited
from audiotok.ingest.formats.objects import open_json
from audiotok.ingest.formats.workbook import open_workbook

READERS = {
    ".arrow": open_arrow,
    ".csv": open_delimited,
    ".json": open_json,
    ".jsonl": open_json,
    ".ndjson": open_json,
    ".parquet": open_arrow,
    ".tsv": open_delimited,
    ".xlsx": open_workbook,
}
_UNREADABLE = (".gz", ".numbers", ".ods", ".xls", ".zip")


def open_table(uri: str, encoding: str, fit: Fit) -> AbstractContextManager[Table]:
    suffix = posixpath.splitext(uri)[1].lower()
    if suffix in _UNREADABLE:
        raise AudiotokError(f"{uri} is not in a format that audiotok reads. Save it as one of {', '.join(READERS)}.")
    return READERS.get(suffix, open_delimited)(uri, encoding, fit)
