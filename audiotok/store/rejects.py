"""The rejected rows of a run that published nothing. They lie where its tables would have, until the next `gc`."""

import shlex
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.parquet_batches import read_batches
from audiotok.store.versions import Store, Version

REJECT_COLUMNS = ["source", "row", "audio", "reason", "detail"]
_RUNS_SEARCHED = 20


def read_rejects(ledger_uri: str) -> Iterator[pa.RecordBatch]:
    for batch in read_batches(ledger_uri, REJECT_COLUMNS):
        yield batch.filter(batch["reason"].is_valid())


def _uri_of(store: Store, run_id: str) -> str:
    return f"{store.uri}/tables/{run_id}/rejects.parquet"


def format_rejects_command(store: Store, *options: object) -> str:
    return shlex.join(["audiotok", "rejects", store.uri, *map(str, options)])


def save_rejects(store: Store, run_id: str, ledger_path: str) -> str:
    """Keep a run's rejected rows, and return the command that lists them."""
    if not files.path_type(uri := _uri_of(store, run_id)):
        schema = pq.ParquetFile(ledger_path).read_row_groups([], REJECT_COLUMNS).schema
        with files.atomic_write(uri) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for batch in read_rejects(ledger_path):
                writer.write_batch(batch)
    return format_rejects_command(store, "--run", run_id)


def read_saved_rejects(store: Store, run_id: str) -> Iterator[pa.RecordBatch]:
    if run_id not in files.list_names(f"{store.uri}/tables") or not files.path_type(uri := _uri_of(store, run_id)):
        raise AudiotokError(
            f"{store.uri} has no rejects of the run {run_id}. They are kept only for a run that published nothing, "
            "and only until the next gc."
        )
    return read_rejects(uri)


def find_unpublished_run(store: Store, after: Version | None) -> str | None:
    """Return the id of the latest run that saved its rejects, if it started after this version's run."""
    first = after.manifest["tables"].removeprefix("tables/") if after else ""
    later = sorted((name for name in files.list_names(f"{store.uri}/tables") if name > first), reverse=True)
    return next((run_id for run_id in later[:_RUNS_SEARCHED] if files.path_type(_uri_of(store, run_id))), None)
