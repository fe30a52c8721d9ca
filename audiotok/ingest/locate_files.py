"""The path and stamp of every file that some records name."""

import operator
from collections.abc import Iterator
from itertools import islice, takewhile

import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.ingest.file_locator import FileLocator
from audiotok.io import files
from audiotok.io.database import Database

_FOUND = pa.schema(
    {"uri": pa.string(), "path": pa.string(), "size": pa.int64()}
    | dict.fromkeys(("mark", "reason", "detail"), pa.string())
)


def _listed(db: Database, wanted: str) -> Iterator[tuple[object, ...]]:
    """List all that lies under each source's files on S3, so that a folder for each clip costs no request for each."""
    for first, last, folders, count in db.rows(f"""
        SELECT min(uri), max(uri), count(DISTINCT parse_dirpath(uri)), count(*) FROM ({wanted})
        WHERE starts_with(uri, 's3://') GROUP BY source, split_part(uri, '/', 3)"""):
        if folders > 1:  # where most of what lies there is not ours, give up once a listing a folder would be cheaper
            prefix = first[: len(list(takewhile(bool, map(operator.eq, first, last))))]
            listing = islice(files.list_s3(prefix), 1000 * folders + 2 * count)
            yield from ((uri, uri, *stamp, None, None) for uri, stamp in listing)


def _found(uris: Iterator[tuple[str, ...]]) -> Iterator[tuple[object, ...]]:
    locator = FileLocator()
    for (uri,) in uris:
        try:
            path, stamp = locator.find(uri)
        except BadInput as missing:
            yield uri, None, None, None, missing.reason, missing.detail
        else:
            yield uri, path, *stamp, None, None


def locate_files(db: Database, wanted: str, into: str) -> None:
    """For each `uri` of a query that also has `source`: its `path`, `size` and `mark`, or a `reason` and `detail`."""
    db.load_rows("listed", _FOUND, _listed(db, wanted))
    # In order, so that a remote folder is listed once.
    rest = f"FROM (SELECT DISTINCT uri FROM ({wanted})) ANTI JOIN listed USING (uri) ORDER BY parse_dirpath(uri), uri"
    db.load_rows(into, _FOUND, _found(db.stream(rest)))
    db.rows(f"INSERT INTO {into} SELECT DISTINCT ON (uri) * FROM listed; DROP TABLE listed")
