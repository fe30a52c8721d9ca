"""Read the rows that a run rejected, and save them when the run publishes no version.

A published version lists its rejected rows in its ledger, the table with one line for each input row. A run that
publishes nothing saves them in the folder where its tables would have gone. They stay until the next `audiotok gc`.

A version is one published state of a dataset. A rejected row has the columns `REJECT_COLUMNS`: the name of its input
(`source`), its `row` number there, its `audio` file, a fixed code (`reason`) and an explanation (`detail`).
"""

import shlex
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.parquet_batches import read_batches
from audiotok.store.versions import Store, Version

REJECT_COLUMNS = ["source", "row", "audio", "reason", "detail"]
_MAX_RUNS_SEARCHED = 20


def read_rejects(ledger_uri: str) -> Iterator[pa.RecordBatch]:
    """Yield the rejected rows of a ledger, which are the rows that have a `reason`."""
    for batch in read_batches(ledger_uri, REJECT_COLUMNS):
        yield batch.filter(batch["reason"].is_valid())


def _rejects_uri(store: Store, run_id: str) -> str:
    return f"{store.uri}/tables/{run_id}/rejects.parquet"


def _has_saved_rejects(store: Store, run_id: str) -> bool:
    return files.path_type(_rejects_uri(store, run_id)) is not None


def format_rejects_command(store: Store, *options: object) -> str:
    """Return the shell command that lists this store's rejected rows, with `options` appended."""
    return shlex.join(["audiotok", "rejects", store.uri, *(str(option) for option in options)])


def save_rejects(store: Store, run_id: str, ledger_path: str) -> str:
    """Save a run's rejected rows in the store, and return the shell command that lists them."""
    if not _has_saved_rejects(store, run_id):
        # Reading no row groups gives an empty table with the schema of just these columns.
        schema = pq.ParquetFile(ledger_path).read_row_groups([], REJECT_COLUMNS).schema
        with (
            files.atomic_write(_rejects_uri(store, run_id)) as file,
            pq.ParquetWriter(file, schema, compression="zstd") as writer,
        ):
            for batch in read_rejects(ledger_path):
                writer.write_batch(batch)
    return format_rejects_command(store, "--run", run_id)


def read_saved_rejects(store: Store, run_id: str) -> Iterator[pa.RecordBatch]:
    """Return the batches of rows that `save_rejects` saved for this run, or raise AudiotokError if there are none."""
    if run_id not in files.list_names(f"{store.uri}/tables") or not _has_saved_rejects(store, run_id):
        raise AudiotokError(
            f"{store.uri} has no rejects of the run {run_id}. They are kept only for a run that published nothing, "
            "and only until the next gc."
        )
    return read_rejects(_rejects_uri(store, run_id))


def find_unpublished_run(store: Store, after: Version | None) -> str | None:
    """Return the id of the latest run that saved its rejects, if it started later than the run of version `after`."""
    published_run_id = after.run_id if after else ""
    # Run ids sort by time.
    later_runs = [run_id for run_id in files.list_names(f"{store.uri}/tables") if run_id > published_run_id]
    for run_id in sorted(later_runs, reverse=True)[:_MAX_RUNS_SEARCHED]:
        if _has_saved_rejects(store, run_id):
            return run_id
    return None
