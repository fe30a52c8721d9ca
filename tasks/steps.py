"""A task for each step of a run."""

from collections.abc import Callable, Sequence
from typing import Any

from audiotok.exports.base import Export
from audiotok.ingest.records import Reader, write_records
from audiotok.io import files
from audiotok.pipeline import membership, pairing, publish, schedule
from audiotok.pipeline.records import gather_records
from audiotok.pipeline.run import Run
from audiotok.stages.base import Stage
from audiotok.store.versions import Version
from audiotok.tasks.policy import cached_step, patiently, step
from audiotok.workers.cluster import run_here
from audiotok.workers.jobs import Done, Job
from audiotok.workers.pool import Pool


def _is_there(uri: str) -> bool:
    return patiently(lambda: files.kind(uri)) is not None


def prepare(recipe: str, recompute: Sequence[str], limit: int | None) -> Run:
    return step("prepare", lambda: Run(recipe, recompute, limit))()


def ingest(run: Run, reader: Reader) -> str:
    uri = patiently(lambda: run.cached("ingest", reader.key(run.limit)))

    def work() -> str:
        write_records(reader, uri, run.limit)
        return uri

    reusable = "ingest" not in run.recompute and _is_there(uri)
    return cached_step("ingest", work, key=uri, reusable=reusable, label=f"ingest {reader.name}")()


def compute(run: Run, tables: Sequence[str]) -> None:
    """A task for each stage and batch of new work. Work that is stored already makes no task."""

    def submit(job: Job, advance: Callable[[], object]) -> schedule.Wait:
        pool, name, label = run.pool, job.stage.name, f"{job.stage.name} batch {job.number}"
        if isinstance(pool, Pool):
            return step(name, lambda: pool.run(job, advance), label=label).submit().result
        task = step(name, lambda: run_here(job), label=label)
        future = pool.client.submit(task, resources=pool.resources(job.stage), return_type="state", pure=False)

        def wait() -> Done:
            done: Done = future.result().result()
            for _ in job.inputs:
                advance()
            return done

        return wait

    step("locate", lambda: gather_records(run, tables))()
    schedule.compute(run, submit)
    patiently(run.rates.save)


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
        pairs = patiently(lambda: pairing.Pairing(run))
        reusable = "pairs" not in run.recompute and _is_there(pairs.uri)
        outcomes = cached_step("pairs", lambda: pairs.write(), key=pairs.uri, reusable=reusable)()
        description = pairs.description()
    patiently(lambda: pairing.gather_pairs(run, outcomes))
    membership.write_ledger(run)
    return description


def publish_version(run: Run, pairs: dict[str, Any] | None, override_gates: bool) -> tuple[Version, bool]:
    return step("publish", lambda: publish.publish(run, pairs, override_gates=override_gates))()


def export(version: Version, target: Export) -> dict[str, Any]:
    # Prefect's cache is this machine's own, and another may have written the export.
    there = patiently(lambda: target.already_there(version))
    summary = dict(there or {})

    def work() -> str:
        summary.update(there or target.run(version))
        return target.destination(version)

    key = target.destination(version), target.identity(version)
    cached_step("export", work, key=key, reusable=bool(there), label=f"export {target.format}")()
    return target.outcome(version, summary, written=not there)
