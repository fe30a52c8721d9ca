"""Describe sidecar files, such as a recording's subtitles, as the inputs of a stage that reads them."""

from collections.abc import Sequence

import pyarrow as pa

from audiotok.ingest.sidecars import SidecarFile
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import with_columns
from audiotok.steps.probe.probe_records import FILE_KEY_SQL

# The columns by which a stage finds a file. `mark` is the file's etag.
_FILE_SCHEMA = pa.schema({"path": pa.string(), "cell": pa.string(), "size": pa.int64(), "mark": pa.string()})
_KEY_WITH_FILE_SQL = f"md5(concat_ws(chr(0), {FILE_KEY_SQL}, key))"


def sidecar_table(files: Sequence[SidecarFile]) -> pa.Table:
    """Return a table with a row that locates each file."""
    rows = [{"path": file.path, "cell": file.cell, "size": file.stat[0], "mark": file.stat[1]} for file in files]
    return pa.Table.from_pylist(rows, _FILE_SCHEMA)


def with_sidecars(recordings: pa.Table, files: Sequence[SidecarFile]) -> pa.Table:
    """Make each row of a stage's inputs locate a sidecar in place of its audio, and add that file to its `key`."""
    sidecars = sidecar_table(files)
    inputs = with_columns(recordings, {name: sidecars[name] for name in sidecars.column_names})
    return with_columns(inputs, {"key": select_in_memory(_KEY_WITH_FILE_SQL, inputs)[0]})
