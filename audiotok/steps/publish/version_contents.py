"""Build the contents of a new version: its JSON manifest, its tables, and its list of shards.

A shard is a Parquet file of one stage's results. The queries read the database of the staged (not yet published)
version. There, `gathered` has every record, its `verdict` is null unless it was rejected, and its `STAGE_at` column
gives the shard and row of its result. For a stage that runs per caption, that column is a list.

A version is one published state of the dataset, and its manifest is the file that describes it. A stage is a
computation that runs on every clip, and its fingerprint is a hash of its settings and model. A record is one use of a
clip, and its `role` is 'clip' unless it belongs to a table of pairs. A table's checksum is a hash of its values, and
its digest is a hash of its file. Stages that read only captions also store a result for the empty caption, "".
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.array_cells import is_array
from audiotok.io.checksums import Checksum
from audiotok.io.database import Database
from audiotok.io.digests import digest_file, digest_of
from audiotok.io.json_text import to_json
from audiotok.io.parquet_batches import read_batches
from audiotok.runtime.run_stage_group import runs_per_caption
from audiotok.runtime.stage_runner import results_folder
from audiotok.stages.base import Stage
from audiotok.steps.publish.gates import Gates
from audiotok.steps.publish.ledger import StagedVersion, internal_error
from audiotok.steps.publish.rejected_clips import rejected_clips_sql
from audiotok.steps.publish.report_figures import compute_report_figures
from audiotok.store import concurrent_runs
from audiotok.store.stage_columns import Column
from audiotok.store.table_cache import TableCache
from audiotok.store.versions import FORMAT, Store, Version

CHECKSUM_REVISION = 2  # identifies the method by which a manifest's `checksum` was computed
_MAX_USER_COLUMNS = 1000  # a manifest lists the names of at most this many of the user's own columns


@dataclass(frozen=True)
class PublishConfig:
    """The parts of a recipe and of a run that the publish step needs."""

    store: Store
    run_id: str
    stages: Sequence[Stage[Any]]  # the stages whose results the version has
    columns: list[Column]  # the columns that those stages compute
    manifest_fields: dict[str, Any]  # the manifest's `contents`, `constants` and `recipe`
    gates: Gates
    store_at_start: concurrent_runs.StoreSnapshot
    recomputed: bool  # the user asked to compute results again, so a version is published even if no row changed
    cache: TableCache
    run_warnings: Sequence[str] = ()  # about the recipe and the workers, for the report


def check_results(db: Database, config: PublishConfig) -> None:
    """Raise AudiotokError if an accepted clip has no result of a stage that adds columns to the dataset."""
    stages_with_columns = {column.stage for column in config.columns}
    for stage in config.stages:
        if stage.name not in stages_with_columns:
            continue
        if runs_per_caption(stage):
            is_missing = f"list_count({stage.name}_at) <> len(captions)"
        else:
            is_missing = f"{stage.name}_at IS NULL"
        clip_id = db.value(f"SELECT min(id) FROM gathered WHERE role = 'clip' AND verdict IS NULL AND {is_missing}")
        if clip_id:
            raise internal_error(f"{clip_id} was accepted, but has no result of {stage.name}")


def build_manifest(db: Database, staged: StagedVersion, config: PublishConfig) -> dict[str, Any]:
    """Return the staged version's manifest, without the keys that are added as it is written, such as `digests`."""
    description_by_stage = {
        stage.name: {"folder": results_folder(stage), **stage.description()} for stage in config.stages
    }
    for stage_name, location in staged.merged.empty_caption_at.items():
        description_by_stage[stage_name]["empty_caption_at"] = location
    table_checksums = {name: table.checksum for name, table in staged.tables.items()}
    manifest = {
        "format": FORMAT,
        "checksum": _combine_checksums(table_checksums, description_by_stage),
        "checksum_revision": CHECKSUM_REVISION,
        "tables": f"tables/{config.run_id}",
        "clips": _count_by_split(db, "clips"),
        "pairs": _count_by_split(db, "pairs"),
        "read_at": staged.merged.ingest_totals.started_at,
        "rows": staged.rows,
        "hours": staged.hours,
        "columns": _user_column_names(db),
        "stages": description_by_stage,
        "stage_columns": [asdict(column) for column in config.columns],
        "pairing": staged.pairs.description,
        **config.manifest_fields,
    }
    # The round trip makes the manifest equal to what a reader of the file gets. For example, tuples become lists.
    return dict(json.loads(to_json(manifest)))


def _count_by_split(db: Database, table: str) -> dict[str, int]:
    """Return the number of rows in each split of the table `clips` or `pairs`."""
    return dict(db.rows(f"SELECT split, count(*) FROM {table} GROUP BY split ORDER BY split"))


def _user_column_names(db: Database) -> list[str]:
    """Return the sorted names of the user's own columns, which each clip holds in its JSON column `extras`."""
    rows = db.rows(f"""
        SELECT DISTINCT unnest(json_keys(extras)) AS name
        FROM (SELECT DISTINCT extras FROM clips)
        ORDER BY 1
        LIMIT {_MAX_USER_COLUMNS}""")
    return [name for (name,) in rows]


def _combine_checksums(table_checksums: dict[str, str], description_by_stage: dict[str, Any]) -> str:
    """Return a version's identity: a digest of its tables' checksums and its stages' folders.

    A folder's name includes the stage's fingerprint, so a change of model or of settings changes the identity.
    """
    stage_folders = {name: description["folder"] for name, description in description_by_stage.items()}
    return digest_of(table_checksums, stage_folders)


def version_checksum(version: Version) -> str:
    """Return a published version's checksum, in a form that can be compared with a new manifest's.

    The first release computed checksums differently, so its versions' checksums are computed again from the tables.
    """
    if version.manifest.get("checksum_revision") == CHECKSUM_REVISION:
        return str(version.manifest["checksum"])
    table_checksums = {}
    for name in ("clips", "pairs", "ledger", "duplicates"):
        checksum = Checksum()
        for batch in read_batches(version.table(name)):
            checksum.add(batch)
        table_checksums[name] = str(checksum)
    return _combine_checksums(table_checksums, version.stages)


def referenced_shards(db: Database, staged: StagedVersion, stages: Sequence[Stage[Any]]) -> set[str]:
    """Return the paths, relative to the store, of the shards that the staged version needs.

    These are the shards that hold any record's result or failure, for the stages that compute arrays.
    """
    paths: set[str] = set()
    for stage in stages:
        if not any(is_array(field) for field in stage.schema):
            continue
        locations = f"unnest({stage.name}_at)" if runs_per_caption(stage) else f"{stage.name}_at"
        rows = db.rows(f"SELECT DISTINCT location.shard FROM (SELECT {locations} AS location FROM gathered)")
        shard_names = {name for (name,) in rows}
        empty_caption_location = staged.merged.empty_caption_at.get(stage.name, {})
        shard_names.add(empty_caption_location.get("shard"))
        # A name is None for a record without a result, and for a stage without an empty caption.
        paths.update(f"{results_folder(stage)}/{name}" for name in shard_names if name)
    return paths


def write_tables(
    db: Database, staged: StagedVersion, config: PublishConfig, version: Version, shard_paths: set[str]
) -> None:
    """Copy the staged tables into the store as the tables of `version`, and add their `digests` to its manifest.

    Three tables are created here: `figures`, for the report, `rejected`, for the review page, and `shards`, which lists
    `shard_paths`. Raise AudiotokError if any file that the version needs is then missing from the store.
    """
    # `to_ordered_parquet` sorts a table by its `position` column, and then drops that column. So each new
    # table needs one. The shards are sorted by their path, and `figures` has only one row.
    db.create(
        "shards", "SELECT shard, shard AS position FROM (SELECT unnest(?::VARCHAR[]) AS shard)", list(shard_paths)
    )
    figures = compute_report_figures(db, staged, config.columns, version.manifest["recipe"]["filters"])
    figures["warnings"] = [*config.run_warnings, *staged.warnings]
    db.create("figures", "SELECT 0 AS position, ? AS json", to_json(figures))
    tables = staged.tables | {
        "figures": db.to_ordered_parquet("FROM figures", db.scratch),
        "rejected": db.to_ordered_parquet(rejected_clips_sql(config.columns), db.scratch),
        "shards": db.to_ordered_parquet("FROM shards", db.scratch),
    }
    if staged.merged.recordings:
        tables["recordings"] = staged.merged.recordings.table

    for name, table in tables.items():
        with open(table.path, "rb") as source, files.atomic_write(version.table(name)) as destination:
            shutil.copyfileobj(source, destination, files.BLOCK_BYTES)
    version.manifest["digests"] = {name: digest_file(table.path) for name, table in tables.items()}
    if missing := version.missing():
        raise AudiotokError(
            f"{missing[0]} is not in the store, so nothing was published. If it was deleted during the run, run again. "
            "On a cluster, the store must be one that every worker shares."
        )
