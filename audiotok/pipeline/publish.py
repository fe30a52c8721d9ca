"""Write a version, unless the current one holds the same."""

import json
import posixpath
from contextlib import suppress
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.ingest.records import to_json
from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.pipeline.figures import gather_figures
from audiotok.pipeline.gates import check_gates, refuse_empty
from audiotok.pipeline.index import results_folder
from audiotok.pipeline.membership import place
from audiotok.pipeline.run import Run
from audiotok.store.diff import changes_since
from audiotok.store.versions import FORMAT, Version

TABLES = ("clips", "pairs", "ledger", "duplicates")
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
    [(read, rejected)] = db.rows("SELECT count(*), count(reason) FROM ledger")
    manifest = {
        "format": FORMAT,
        "checksum": digest_of([db.checksum(_CONTENT.format(table=table)) for table in TABLES], folders),
        "tables": f"tables/{run.id}",
        **{it: dict(db.rows(f"SELECT split, count(*) FROM {it} GROUP BY split ORDER BY split")) for it in TABLES[:2]},
        "rows": {"read": read, "accepted": read - rejected, "rejected": rejected},
        "hours": round(db.value("SELECT coalesce(sum(seconds), 0) FROM clips") / 3600, 6),
        "columns": [
            it for (it,) in db.rows("SELECT DISTINCT unnest(json_keys(extras)) FROM clips ORDER BY 1 LIMIT 1000")
        ],
        "contents": sorted(run.recipe.contents()),
        "constants": {name: getattr(origin, "constants", {}) for name, origin in run.origins.items()},
        "stages": stages,
        "pairing": pairing,
        "recipe": run.recipe.model_dump(),
    }
    return dict(json.loads(to_json(manifest)))


def _gather_shards(run: Run, stages: dict[str, dict[str, Any]]) -> None:
    """Make `shards`: those that hold any row's results or faults, by their paths in the store."""
    run.db.rows("CREATE OR REPLACE TABLE shards (shard VARCHAR, position VARCHAR)")
    for name, stage in stages.items():
        if name != "clap_score":  # a version holds the scores themselves
            places = f"SELECT {'unnest(clap_at)' if name == 'clap' else f'{name}_at'} AS spot FROM settled"
            if name == "clap":
                places += f" UNION ALL SELECT {place('stored_clap')} FROM stored_clap WHERE key = md5('')"
            paths = f"SELECT DISTINCT ? || '/' || spot.shard AS path FROM ({places}) WHERE spot IS NOT NULL"
            run.db.rows(f"INSERT INTO shards SELECT path, path FROM ({paths})", stage["folder"])


def _write_tables(run: Run, draft: Version) -> None:
    _gather_shards(run, draft.stages)
    run.db.create("figures", "SELECT 0 AS position, ? AS json", to_json(gather_figures(run)))
    draft.manifest["digests"] = {
        table: run.db.save(f"SELECT * EXCLUDE (position) FROM {table} ORDER BY position", draft.table(table))
        for table in (*TABLES, "figures", "shards")
    }
    if missing := draft.missing():
        raise AudiotokError(
            f"{missing[0]} is not in the store, so nothing was published. If it was deleted during the run, run again. "
            "On a cluster, the store must be one that every worker shares."
        )


def publish(run: Run, pairing: dict[str, Any] | None, *, override_gates: bool = False) -> tuple[Version, bool]:
    """Give the version to export, and whether this run made it."""
    manifest = _manifest(run, pairing)
    recomputed = any(run.is_forced(stage) for stage in run.stages if stage.name in manifest["stages"])
    # Kept apart from the manifests, since a change of recipe that changes no row publishes nothing.
    recipe = digest_of(
        {key: manifest["recipe"][key] for key in ("sources", "filters", "duplicates", "pairs", "plugins")}
    )
    last_run = files.read_json(f"{run.store.uri}/last-run.json") or {"recipe": recipe}
    while True:
        last = run.store.current()
        held = last and last.manifest.get("rolled_back_to")
        if last and held and not override_gates:
            return last, False
        refuse_empty(run)
        same = last and last.manifest["checksum"] == manifest["checksum"]
        if last and same and not (recomputed or held or last.missing()):
            version, changed = last, False
            break
        if not override_gates:
            check_gates(run, last, same_recipe=last_run["recipe"] == recipe)
        draft = Version(run.store.uri, last.number + 1 if last else 1, manifest)
        if "digests" not in manifest:
            _write_tables(run, draft)
        changes = changes_since(last, draft, run.db)
        with suppress(FileExistsError):  # another run won: judge ours against its version
            version, changed = run.store.commit(draft.number, manifest | {"changes": changes}), True
            break
    cache = sorted(
        run.cache_used | {posixpath.basename(index.uri) for index in run.indexes.values()}
    )  # gc spares these
    if last_run != (this_run := {"recipe": recipe, "cache": cache}):
        files.write_json(f"{run.store.uri}/last-run.json", this_run)
    return version, changed
