"""A task for each step of a run."""

from collections.abc import Callable, Sequence
from typing import Any

from audiotok import files
from audiotok.exports.base import Export
from audiotok.pipeline import membership, pairing, publish, schedule
from audiotok.pipeline.run import Run
from audiotok.sources.records import Feed, write_records
from audiotok.stages.base import Stage
from audiotok.store.versions import Version
from audiotok.tasks.policy import cached_step, step
from audiotok.workers.jobs import Job


def prepare(recipe: str, recompute: Sequence[str], limit: int | None) -> Run:
    return step("prepare", lambda: Run(recipe, recompute, limit))()


def ingest(run: Run, feed: Feed) -> str:
    uri = run.cached("ingest", feed.key(run.limit))

    def work() -> str:
        write_records(feed, uri, run.limit)
        return uri

    reusable = "ingest" not in run.recompute and files.kind(uri) is not None
    return cached_step("ingest", work, key=uri, reusable=reusable, label=f"ingest {feed.name}")()


def compute(run: Run, tables: Sequence[str]) -> None:
    """A task for each stage and batch of new work. Work that is stored already makes no task."""

    def submit(job: Job, advance: Callable[[], object]) -> schedule.Wait:
        name = job.stage.name
        return step(name, lambda: run.pool.run(job, advance), label=f"{name} batch {job.number}").submit().result

    schedule.compute(run, tables, submit)


def close_stage(run: Run, stage: Stage[Any]) -> str:
    """Save the stage's index. This is the task that shows as Cached when the stage had nothing to do."""
    index = run.indexes[stage.name]
    return cached_step(stage.name, lambda: index.save(), key=index.key, reusable=index.is_saved)()


def filter_rows(run: Run) -> None:
    step("filter", lambda: membership.settle(run))()


def pair(run: Run) -> dict[str, Any] | None:
    """Decide the pairs, which completes the ledger. Gives what a version records of them."""
    description = outcomes = None
    if run.recipe.pairs:
        pairs = pairing.Pairing(run)
        reusable = "pairs" not in run.recompute and files.kind(pairs.uri) is not None
        outcomes = cached_step("pairs", lambda: pairs.write(), key=pairs.uri, reusable=reusable)()
        description = pairs.description()
    pairing.gather_pairs(run, outcomes)
    membership.write_ledger(run)
    return description


def publish_version(run: Run, pairs: dict[str, Any] | None, override_gates: bool) -> tuple[Version, bool]:
    return step("publish", lambda: publish.publish(run, pairs, override_gates=override_gates))()


def export(version: Version, target: Export) -> dict[str, Any]:
    current = target.is_current(version)

    def work() -> str:
        if not current:  # Prefect's cache is this machine's own, and another may have written the export
            target.run(version)
        return target.destination(version)

    key = target.destination(version), target.identity(version)
    cached_step("export", work, key=key, reusable=current, label=f"export {target.format}")()
    return target.report(version, written=not current)
