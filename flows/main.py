"""The DAG."""

from typing import Any

from prefect import flow, get_run_logger

from audiotok.pipeline.run import Step
from audiotok.pipeline.summary import facts, headline, summarise
from audiotok.store.history import hold_warning
from audiotok.tasks import steps
from audiotok.tasks.artifacts import leave_artifacts, logs_in_ui


@flow(name="audiotok", description="Turn captioned audio and preference votes into a versioned training dataset.")
def audiotok(
    recipe: str,
    recompute: list[Step] = [],  # noqa: B006  the form shows this default; it is never changed
    limit: int | None = None,
    override_gates: bool = False,
) -> dict[str, Any]:
    """Run a recipe.

    Args:
        recipe: The recipe's absolute path or URL, as the machine that runs the flow sees it.
        recompute: Stages to compute again, even where their results are stored.
        limit: For a trial: read only this many rows of each table, and publish and export nothing.
        override_gates: Publish this once even if the run trips a gate, or a rollback holds the store.
    """
    with logs_in_ui(), steps.prepare(recipe, recompute, limit) as run:
        tables = [steps.ingest(run, reader) for reader in run.readers]
        steps.compute(run, tables)  # digest, probe, then mel, codec and clap side by side
        for stage in run.stages:
            steps.close_stage(run, stage)
        steps.filter_rows(run)
        pairs = steps.pair(run)
        summary = summarise(run)
        try:
            if limit is None:
                version, changed = steps.publish_version(run, pairs, override_gates)
                summary.update(version=version.number, changed=changed)
                if warning := hold_warning(version):
                    summary.update(held=True, warnings=[warning, *summary["warnings"]])
                for target in run.recipe.exports:
                    summary["exports"].append(steps.export(version, target))
        finally:  # past a gate, the rejects are what one most needs to see
            leave_artifacts(run, summary)
    get_run_logger().info("\n".join([headline(summary), *(f"{label}: {line}" for label, line in facts(summary))]))
    return summary
