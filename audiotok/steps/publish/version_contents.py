"""What a version holds: its manifest and its tables."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.ingest.record import to_json
from audiotok.io import files
from audiotok.io.array_cells import is_array
from audiotok.io.checksums import Checksum
from audiotok.io.database import Database
from audiotok.io.digests import digest_file, digest_of
from audiotok.io.parquet_batches import read_batches
from audiotok.runtime.run_stage_group import runs_per_caption
from audiotok.runtime.stage_runner import results_folder
from audiotok.stages.base import Stage
from audiotok.steps.publish.gates import Gates
from audiotok.steps.publish.ledger import StagedVersion, internal_error
from audiotok.steps.publish.report_figures import compute_report_figures
from audiotok.store import concurrent_runs
from audiotok.store.stage_columns import Column
from audiotok.store.table_cache import TableCache
from audiotok.store.versions import FORMAT, Store, Version

CHECKSUM_REVISION = 2


@dataclass(frozen=True)
class PublishConfig:
    store: Store
    run_id: str
    stages: Sequence[Stage[Any]]  # whose results a version has
    columns: list[Column]
    manifest_fields: dict[str, Any]  # the manifest's `contents`, `constants` and `recipe`
    gates: Gates
    store_at_start: concurrent_runs.StoreSnapshot
    recomputed: bool  # results were computed again, so the same rows make a new version
    cache: TableCache


def check_results(db: Database, publishing: PublishConfig) -> None:
    """Every accepted clip has every result."""
    for stage in (stage for stage in publishing.stages if any(it.stage == stage.name for it in publishing.columns)):
        at = f"{stage.name}_at"
        lacks = f"list_count({at}) <> len(captions)" if runs_per_caption(stage) else f"{at} IS NULL"
        if clip := db.value(f"SELECT min(id) FROM gathered WHERE role = 'clip' AND verdict IS NULL AND {lacks}"):
            raise internal_error(f"{clip} was accepted, but has no result of {stage.name}")


def build_manifest(db: Database, draft: StagedVersion, publishing: PublishConfig) -> dict[str, Any]:
    stages = {stage.name: {"folder": results_folder(stage), **stage.description()} for stage in publishing.stages}
    for name, place in draft.merged.empty_caption_at.items():
        stages[name]["empty_caption_at"] = place
    cells = "SELECT DISTINCT unnest(json_keys(extras)) FROM (SELECT DISTINCT extras FROM clips) ORDER BY 1 LIMIT 1000"
    manifest = {
        "format": FORMAT,
        "checksum": _checksum({name: table.checksum for name, table in draft.tables.items()}, stages),
        "checksum_revision": CHECKSUM_REVISION,
        "tables": f"tables/{publishing.run_id}",
        **{
            it: dict(db.rows(f"SELECT split, count(*) FROM {it} GROUP BY split ORDER BY split"))
            for it in ("clips", "pairs")
        },
        "read_at": draft.merged.reading.started_at,
        "rows": draft.rows,
        "hours": draft.hours,
        "columns": [name for (name,) in db.rows(cells)],
        "stages": stages,
        "stage_columns": list(map(asdict, publishing.columns)),
        "pairing": draft.pairs.description,
        **publishing.manifest_fields,
    }
    return dict(json.loads(to_json(manifest)))


def _checksum(of_tables: dict[str, str], stages: dict[str, Any]) -> str:
    return digest_of(of_tables, {name: stage["folder"] for name, stage in stages.items()})


def version_checksum(version: Version) -> str:
    """The first release took it another way, so for its versions it is taken again."""
    if version.manifest.get("checksum_revision") == CHECKSUM_REVISION:
        return str(version.manifest["checksum"])
    of_tables = {name: Checksum() for name in ("clips", "pairs", "ledger", "duplicates")}
    for name, checksum in of_tables.items():
        for batch in read_batches(version.table(name)):
            checksum.add(batch)
    return _checksum({name: str(it) for name, it in of_tables.items()}, version.stages)


def referenced_shards(db: Database, draft: StagedVersion, stages: Sequence[Stage[Any]]) -> set[str]:
    """Those that hold any record's arrays or faults, by their paths in the store."""
    paths: set[str] = set()
    for stage in (stage for stage in stages if any(map(is_array, stage.schema))):
        places = f"unnest({stage.name}_at)" if runs_per_caption(stage) else f"{stage.name}_at"
        names = {
            name for (name,) in db.rows(f"SELECT DISTINCT place.shard FROM (SELECT {places} AS place FROM gathered)")
        }
        names.add(draft.merged.empty_caption_at.get(stage.name, {}).get("shard"))
        paths.update(f"{results_folder(stage)}/{name}" for name in names if name)
    return paths


def write_tables(db: Database, draft: StagedVersion, publishing: PublishConfig, new: Version, shards: set[str]) -> None:
    db.create("shards", "SELECT shard, shard AS position FROM (SELECT unnest(?::VARCHAR[]) AS shard)", list(shards))
    db.create(
        "figures", "SELECT 0 AS position, ? AS json", to_json(compute_report_figures(db, draft, publishing.columns))
    )
    tables = draft.tables | {name: db.to_ordered_parquet(f"FROM {name}", db.scratch) for name in ("figures", "shards")}
    if draft.merged.recordings:
        tables["recordings"] = draft.merged.recordings.table
    for name, table in tables.items():
        with open(table.path, "rb") as finished, files.atomic_write(new.table(name)) as file:
            shutil.copyfileobj(finished, file, files.BLOCK_BYTES)
    new.manifest["digests"] = {name: digest_file(table.path) for name, table in tables.items()}
    if missing := new.missing():
        raise AudiotokError(
            f"{missing[0]} is not in the store, so nothing was published. If it was deleted during the run, run again. "
            "On a cluster, the store must be one that every worker shares."
        )
