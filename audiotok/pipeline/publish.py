"""Write a version, unless the current one holds the same."""

import json
from datetime import UTC, datetime
from typing import Any

from audiotok import files
from audiotok.digests import digest_of
from audiotok.pipeline.gates import check_gates, refuse_empty
from audiotok.pipeline.index import results_folder
from audiotok.pipeline.membership import place
from audiotok.pipeline.run import Run
from audiotok.sources.records import to_json
from audiotok.store.versions import FORMAT, Version

TABLES = ("clips", "pairs", "ledger")
# Not where results lie: two runs that raced have the same dataset in different shards.
_CONTENT = "SELECT COLUMNS(lambda name: NOT suffix(name, '_at')) FROM {table}"


def _manifest(run: Run, pairing: dict[str, Any] | None) -> dict[str, Any]:
    db = run.db
    stages = {
        stage.name: {"folder": results_folder(stage), **stage.description()}
        for stage in run.stages
        if stage.reads not in ("file", "new audio")
    }
    folders = [stage["folder"] for stage in stages.values()]
    if "clap" in stages:
        stages["clap"]["empty_caption_at"] = db.value(
            f"SELECT {place('stored_clap')} FROM stored_clap WHERE key = md5('')"
        )
    manifest = {
        "format": FORMAT,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "checksum": digest_of([db.checksum(_CONTENT.format(table=table)) for table in TABLES], folders),
        "tables": f"tables/{run.id}",
        **{it: dict(db.rows(f"SELECT split, count(*) FROM {it} GROUP BY split ORDER BY split")) for it in TABLES[:2]},
        "contents": sorted(run.recipe.contents()),
        "constants": {name: getattr(origin, "constants", {}) for name, origin in run.origins.items()},
        "stages": stages,
        "shards": {name: _shards_used(run, name, stage) for name, stage in stages.items()},
        "pairing": pairing,
        "recipe": run.recipe.model_dump(),
    }
    return dict(json.loads(to_json(manifest)))


def _shards_used(run: Run, stage: str, description: dict[str, Any]) -> list[str]:
    if stage == "clap_score":  # a version holds the scores themselves
        return []
    places = "unnest(clap_at)" if stage == "clap" else f"{stage}_at"
    used = run.db.rows(f"SELECT DISTINCT spot.shard FROM (SELECT {places} AS spot FROM settled WHERE verdict IS NULL)")
    empty_caption = [description["empty_caption_at"]["shard"]] if stage == "clap" else []
    return sorted({shard for (shard,) in used if shard}.union(empty_caption))


def _is_whole(version: Version) -> bool:
    folders = {stage: f"{version.store}/{description['folder']}" for stage, description in version.stages.items()}
    shards_there = all(set(used) <= set(files.names(folders[it])) for it, used in version.manifest["shards"].items())
    return shards_there and all(files.kind(version.table(table)) for table in TABLES)


def publish(run: Run, pairing: dict[str, Any] | None, *, override_gates: bool = False) -> tuple[Version, bool]:
    """Give the version that holds this run's dataset, and whether this run made it."""
    refuse_empty(run)
    manifest = _manifest(run, pairing)
    recomputed = any(run.is_forced(stage) for stage in run.stages if stage.name in manifest["stages"])
    # Kept apart from the manifests, since a change of recipe that changes no row publishes nothing.
    recipe = digest_of({key: manifest["recipe"][key] for key in ("sources", "filters", "pairs", "plugins")})
    last_recipe = f"{run.store.uri}/last-recipe.json"
    same_recipe = files.read_json(last_recipe) in (recipe, None)
    written = False
    while True:
        last = run.store.current()
        if last and last.manifest["checksum"] == manifest["checksum"] and not recomputed and _is_whole(last):
            version, changed = last, False
            break
        if not override_gates:
            check_gates(run, last if last and files.kind(last.table("ledger")) else None, same_recipe=same_recipe)
        draft = Version(run.store.uri, last.number + 1 if last else 1, manifest)
        for table in () if written else TABLES:
            run.db.save(f"SELECT * EXCLUDE (position) FROM {table} ORDER BY position", draft.table(table))
        written = True
        try:
            version, changed = run.store.commit(draft.number, manifest), True
            break
        except FileExistsError:  # another run won: judge ours against its version
            continue
    if changed or not same_recipe:
        files.write_json(last_recipe, recipe)
    return version, changed
