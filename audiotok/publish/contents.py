"""What a version holds: its manifest and its tables."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from audiotok.compute.computer import results_folder
from audiotok.compute.step import per_caption
from audiotok.errors import AudiotokError
from audiotok.ingest.records import to_json
from audiotok.io.arrays import is_array
from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.publish.figures import gather_figures
from audiotok.publish.gates import Gates
from audiotok.publish.ledger import Draft, fault_of_ours
from audiotok.stages.base import Stage
from audiotok.store import rivals
from audiotok.store.cache import Cache
from audiotok.store.columns import Column
from audiotok.store.versions import FORMAT, Store, Version

TABLES = ("clips", "pairs", "ledger", "duplicates")
# Not where results lie: two runs that raced have the same dataset in different shards.
_CONTENT = "SELECT COLUMNS(lambda name: NOT suffix(name, '_at')) FROM {table}"


@dataclass(frozen=True)
class Publishing:
    store: Store
    run_id: str
    stages: Sequence[Stage[Any]]  # whose results a version has
    columns: list[Column]
    about: dict[str, Any]  # the manifest's `contents`, `constants` and `recipe`
    gates: Gates
    at_start: rivals.State
    forced: bool  # results were computed again, so the same rows make a new version
    cache: Cache


def check_results(db: Database, publishing: Publishing) -> None:
    """Every accepted clip has every result."""
    for stage in (stage for stage in publishing.stages if any(it.stage == stage.name for it in publishing.columns)):
        at = f"{stage.name}_at"
        lacks = f"list_count({at}) <> len(captions)" if per_caption(stage) else f"{at} IS NULL"
        if clip := db.value(f"SELECT min(id) FROM gathered WHERE role = 'clip' AND verdict IS NULL AND {lacks}"):
            raise fault_of_ours(f"{clip} was accepted, but has no result of {stage.name}")


def manifest_of(db: Database, draft: Draft, publishing: Publishing) -> dict[str, Any]:
    stages = {stage.name: {"folder": results_folder(stage), **stage.description()} for stage in publishing.stages}
    for name, place in draft.merged.empty_caption_at.items():
        stages[name]["empty_caption_at"] = place
    folders = [stage["folder"] for stage in stages.values()]
    cells = "SELECT DISTINCT unnest(json_keys(extras)) FROM (SELECT DISTINCT extras FROM clips) ORDER BY 1 LIMIT 1000"
    manifest = {
        "format": FORMAT,
        "checksum": digest_of(
            [db.checksum(_CONTENT.format(table=table)) for table in TABLES], folders, *_renamed(publishing)
        ),
        "tables": f"tables/{publishing.run_id}",
        **{it: dict(db.rows(f"SELECT split, count(*) FROM {it} GROUP BY split ORDER BY split")) for it in TABLES[:2]},
        "read_at": draft.merged.reading.at,
        "rows": draft.rows,
        "hours": draft.hours,
        "columns": [name for (name,) in db.rows(cells)],
        "stages": stages,
        "stage_columns": list(map(asdict, publishing.columns)),
        "pairing": draft.pairs.description,
        **publishing.about,
    }
    return dict(json.loads(to_json(manifest)))


def _renamed(publishing: Publishing) -> list[tuple[str, str]]:
    """A stage under another name has the same folder, but other columns."""
    return [(stage.kind, stage.name) for stage in publishing.stages if stage.name != stage.kind]


def shards_of(db: Database, draft: Draft, stages: Sequence[Stage[Any]]) -> set[str]:
    """Those that hold any record's arrays or faults, by their paths in the store."""
    paths: set[str] = set()
    for stage in (stage for stage in stages if any(map(is_array, stage.schema))):
        places = f"unnest({stage.name}_at)" if per_caption(stage) else f"{stage.name}_at"
        names = {
            name for (name,) in db.rows(f"SELECT DISTINCT place.shard FROM (SELECT {places} AS place FROM gathered)")
        }
        names.add(draft.merged.empty_caption_at.get(stage.name, {}).get("shard"))
        paths.update(f"{results_folder(stage)}/{name}" for name in names if name)
    return paths


def write_tables(db: Database, draft: Draft, publishing: Publishing, new: Version, shards: set[str]) -> None:
    db.create("shards", "SELECT shard, shard AS position FROM (SELECT unnest(?::VARCHAR[]) AS shard)", list(shards))
    db.create("figures", "SELECT 0 AS position, ? AS json", to_json(gather_figures(db, draft, publishing.columns)))
    new.manifest["digests"] = {
        table: db.save(f"SELECT * EXCLUDE (position) FROM {table} ORDER BY position", new.table(table))
        for table in (*TABLES, "figures", "shards")
    }
    if missing := new.missing():
        raise AudiotokError(
            f"{missing[0]} is not in the store, so nothing was published. If it was deleted during the run, run again. "
            "On a cluster, the store must be one that every worker shares."
        )
