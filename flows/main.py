"""The DAG."""

from typing import Any

from prefect import flow

from audiotok.flows.parameter_form import LimitParameter, RecipeParameter, hide_none_defaults
from audiotok.pipeline.summary import summarise
from audiotok.steps.merge.corpus_records import ProcessedPartition
from audiotok.tasks.artifacts import RunPage, logs_in_ui
from audiotok.tasks.clap import clap
from audiotok.tasks.codec import codec
from audiotok.tasks.cut import cut
from audiotok.tasks.export import export
from audiotok.tasks.filter import filter_rows
from audiotok.tasks.ingest import each_partition
from audiotok.tasks.ledger import ledger
from audiotok.tasks.mel import mel
from audiotok.tasks.merge import merge
from audiotok.tasks.pairs import pairs
from audiotok.tasks.policy import limit_partitions_in_flight
from audiotok.tasks.prepare import prepare
from audiotok.tasks.probe import probe
from audiotok.tasks.publish import publish
from audiotok.tasks.stage import stage

STAGE_TASKS = {task.name: task for task in (mel, codec, clap)}  # any other kind runs as `stage`


@hide_none_defaults
@flow(name="audiotok", description="Turn captioned audio and preference votes into a versioned training dataset.")
def audiotok(
    recipe: RecipeParameter,
    recompute: list[str] = [],  # noqa: B006  the form shows this default; it is never changed
    limit: LimitParameter = None,
    override_gates: bool = False,
) -> dict[str, Any]:
    """Run a recipe.

    Args:
        recipe: The recipe's absolute path or URL, as the machine that runs the flow sees it.
        recompute: Stages to compute again, even where their results are stored: ingest, probe, cut, loudness, pairs,
            or any name in the recipe's stages.
        limit: For a trial: read only this many rows of each table, and publish nothing. Leave it empty to read all.
        override_gates: Publish this once even if the run trips a gate, or a rollback holds the store.
    """
    with logs_in_ui(), RunPage() as page:
        run = prepare.run(recipe.strip() if isinstance(recipe, str) else recipe, recompute, limit)
        with run, page.watching(run) as outcome:
            partitions: list[ProcessedPartition] = []
            for ingested, number in limit_partitions_in_flight(each_partition(run)):
                probed = probe.start(ingested, number, run.probe_config, run.runner)
                if run.cut_config:
                    probed = cut.start(probed, run.cut_config, run.probe_config, run.runner)
                kept = filter_rows.start(probed, run.filters.after_probe)
                for measures, filters in run.rounds:
                    measured = [STAGE_TASKS.get(it.kind, stage).start(kept, it, run.runner) for it in measures]
                    kept = filter_rows.start(kept, filters, measured)
                results = [STAGE_TASKS.get(it.kind, stage).start(kept, it, run.runner) for it in run.main_groups]
                partitions.append((kept, results))
            merged = merge.run(partitions, run.merge_config, run.runner)
            run.finish()
            outcome.draft = ledger.run(merged, pairs.run(merged, run.pairs_config))
            if limit is None:
                outcome.published = publish.run(outcome.draft, run.publish_config, override_gates)
                outcome.exports += (export.run(outcome.published, target) for target in run.recipe.exports)
            return summarise(run, outcome)
