"""The `records` table: every reader's records, with the verdicts that need no audio, and their files' stamps."""

import operator
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.ingest.locate import Locator
from audiotok.ingest.records import SCHEMA
from audiotok.io import files
from audiotok.io.database import Database
from audiotok.io.parquet import BATCH_ROWS, read_batches
from audiotok.pipeline.run import Run
from audiotok.pipeline.verdicts import define_filters, fault, filtered

_INGESTED = pa.schema([("position", pa.int64()), ("source", pa.string()), *SCHEMA])
_FOUND = pa.schema(
    {"uri": pa.string(), "path": pa.string(), "size": pa.int64()}
    | dict.fromkeys(("mark", "reason", "detail"), pa.string())
)
_SPAN = "coalesce('@' || start_s || '-' || coalesce(end_s::VARCHAR, ''), '')"


def _numbered(run: Run, tables: Sequence[str]) -> Iterator[pa.RecordBatch]:
    position = 0
    for reader, uri in zip(run.readers, tables, strict=True):
        for batch in read_batches(uri):
            positions = pa.array(range(position, position + len(batch)), pa.int64())
            yield pa.record_batch([positions, pa.repeat(reader.name, len(batch)), *batch.columns], schema=_INGESTED)
            position += len(batch)


def _listed(db: Database, wanted: str) -> Iterator[tuple[object, ...]]:
    """List all that lies under each source's files on S3, so that a folder for each clip costs no request for each."""
    for first, last, folders, count in db.rows(f"""
        SELECT min(uri), max(uri), count(DISTINCT parse_dirpath(uri)), count(*)
        {wanted} AND starts_with(uri, 's3://') GROUP BY source, split_part(uri, '/', 3)"""):
        if folders > 1:  # where most of what lies there is not ours, give up once a listing a folder would be cheaper
            prefix = first[: len(list(takewhile(bool, map(operator.eq, first, last))))]
            listing = islice(files.listing(prefix), 1000 * folders + 2 * count)
            yield from ((uri, uri, *stamp, None, None) for uri, stamp in listing)


def _found(uris: Iterator[tuple[str, ...]]) -> Iterator[tuple[object, ...]]:
    locator = Locator()
    for (uri,) in uris:
        try:
            path, stamp = locator.find(uri)
        except BadInput as missing:
            yield uri, None, None, None, missing.reason, missing.detail
        else:
            yield uri, path, *stamp, None, None


def _in_batches(found: Iterator[tuple[object, ...]]) -> Iterator[pa.RecordBatch]:
    while batch := list(islice(found, BATCH_ROWS)):
        yield pa.record_batch(list(zip(*batch, strict=True)), schema=_FOUND)


def gather_records(run: Run, tables: Sequence[str]) -> None:
    db = run.db
    define_filters(run)
    db.load("ingested", _INGESTED, _numbered(run, tables))
    uncaptioned = "false" if run.recipe.filters.get("require_caption") is False else "captioned AND captions = []"
    db.create(
        "screened",
        f"""
        SELECT * EXCLUDE (reason, detail, captioned), coalesce(
            {fault("reason", "detail", broken="reason <> 'tie'")},
            {fault(f"CASE WHEN {uncaptioned} THEN 'no_caption' END", "'the caption is empty'")},
            {filtered(run, "ingest", "role = 'clip'")}
        ) AS early_verdict
        FROM (SELECT *, source || '/' || audio || if(cell IS NULL, '', '#' || row) || {_SPAN} AS id FROM ingested)
        """,
    )
    db.rows("DROP TABLE ingested")
    wanted = "FROM screened WHERE early_verdict IS NULL"
    db.load("listed", _FOUND, _in_batches(_listed(db, wanted)))
    # In order, so that a remote folder is listed once.
    rest = f"SELECT DISTINCT uri {wanted} AND uri NOT IN (SELECT uri FROM listed) ORDER BY parse_dirpath(uri), uri"
    db.load("found", _FOUND, _in_batches(_found(db.stream(rest))))
    db.rows("INSERT INTO found SELECT DISTINCT ON (uri) * FROM listed; DROP TABLE listed")
    db.create(
        "records",
        f"""
        SELECT screened.* EXCLUDE (uri) REPLACE (
                coalesce(early_verdict, {fault("found.reason", "found.detail")}) AS early_verdict),
            path, size, mark, md5(concat_ws(chr(0), path, cell, size, mark)) AS file_key
        FROM screened LEFT JOIN found USING (uri)
        """,
    )
    db.rows("DROP TABLE screened; DROP TABLE found")


def cut_windows(run: Run, judged: str) -> None:
    """Replace each sound recording that is to be cut with a record for each of its windows."""
    run.db.create(
        "windows",
        f"""
        SELECT position, round(nth * window_s, 9) AS window_start,
            least(round((nth + 1) * window_s, 9), seconds) AS window_end
        FROM (
            SELECT position, window_s, seconds, unnest(range(ceil(seconds / window_s - 1e-9)::BIGINT)) AS nth
            FROM ({judged}) WHERE window_s IS NOT NULL AND early_verdict IS NULL AND seconds IS NOT NULL
        )
        """,
    )
    run.db.create(
        "records",
        f"""
        SELECT * EXCLUDE (is_window) REPLACE (
            row_number() OVER (ORDER BY position, start_s) AS position, if(is_window, id || {_SPAN}, id) AS id)
        FROM (
            SELECT records.* REPLACE (coalesce(window_start, start_s) AS start_s, coalesce(window_end, end_s) AS end_s),
                window_start IS NOT NULL AS is_window
            FROM records LEFT JOIN windows USING (position)
        )
        """,
    )
