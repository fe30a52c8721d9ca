"""Look up the real path, size and etag of every audio file that a set of records names. No file is opened.

A record is one use of an audio file by a row of a source, which is one input of the user's recipe. An etag is a string
that changes when a file does. A "result row" is a tuple of the columns of `_RESULT_SCHEMA`.
"""

import os
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.ingest.file_locator import FileLocator
from audiotok.io import files
from audiotok.io.database import Database

_S3_PAGE_KEYS = 1000  # how many keys one listing request returns

# A file that is found has a path, a size and a mark. Any other has a reject reason and a detail.
_RESULT_SCHEMA = pa.schema(
    {
        "uri": pa.string(),  # as the record has it
        "path": pa.string(),  # as the file system spells it
        "size": pa.int64(),
        "mark": pa.string(),  # the etag
        "reason": pa.string(),
        "detail": pa.string(),
    }
)


def locate_files(db: Database, wanted: str, into: str) -> None:
    """Create the table `into`, with the result of looking up each file that the SQL query `wanted` names.

    The query must have the columns `uri` and `source`. The table has the columns of `_RESULT_SCHEMA` and one row for
    each distinct `uri`. It may also have rows for other files that lie near those on S3.
    """
    db.load_rows("listed", _RESULT_SCHEMA, _list_s3_prefixes(db, wanted))
    # The files that those listings did not find are sorted by folder, so that each remote folder is listed only once.
    remaining_uris = db.stream(f"""
        FROM (SELECT DISTINCT uri FROM ({wanted}))
        ANTI JOIN listed USING (uri)
        ORDER BY parse_dirpath(uri), uri""")
    db.load_rows(into, _RESULT_SCHEMA, _locate_each(remaining_uris))
    db.rows(f"INSERT INTO {into} SELECT DISTINCT ON (uri) * FROM listed; DROP TABLE listed")


def _list_s3_prefixes(db: Database, uris_sql: str) -> Iterator[tuple[object, ...]]:
    """Yield a result row for each object under the common prefix of each source's files on S3.

    One recursive listing is much cheaper than a listing of each folder when every clip has a folder of its own.
    """
    bucket_summaries = db.rows(f"""
        SELECT min(uri), max(uri), count(DISTINCT parse_dirpath(uri)), count(*)
        FROM ({uris_sql})
        WHERE starts_with(uri, 's3://')
        GROUP BY source, split_part(uri, '/', 3)  -- the bucket
    """)
    for first_uri, last_uri, folder_count, file_count in bucket_summaries:
        if folder_count <= 1:
            continue
        # The first and the last URI in sorted order have the same common prefix as all the URIs.
        prefix = os.path.commonprefix([first_uri, last_uri])  # noqa: RUF071 (an S3 prefix may end inside a name)
        # The prefix may hold mostly unrelated objects. Stop once a listing of each folder would have been cheaper.
        max_keys = _S3_PAGE_KEYS * folder_count + 2 * file_count
        for uri, (size, etag) in islice(files.list_s3(prefix), max_keys):
            yield uri, uri, size, etag, None, None


def _locate_each(uri_rows: Iterator[tuple[str, ...]]) -> Iterator[tuple[object, ...]]:
    """Look up the files one at a time, and yield a result row for each. Each of `uri_rows` holds just one URI."""
    locator = FileLocator()
    for (uri,) in uri_rows:
        try:
            path, (size, etag) = locator.find(uri)
        except BadInput as error:
            yield uri, None, None, None, error.reason, error.detail
        else:
            yield uri, path, size, etag, None, None
