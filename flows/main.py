"""The DAG."""

from typing import Any

from prefect import flow

from audiotok.flows.form import LimitBox, RecipeBox, with_empty_boxes
from audiotok.merge.records import Done
from audiotok.pipeline.summary import summarise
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
from audiotok.tasks.policy import few_at_a_time
from audiotok.tasks.prepare import prepare
from audiotok.tasks.probe import probe
from audiotok.tasks.publish import publish
from audiotok.tasks.stage import stage

STAGES = {task.name: task for task in (mel, codec, clap)}  # any other kind runs as `stage`


@with_empty_boxes
@flow(name="audiotok", description="Turn captioned audio and preference votes into a versioned training dataset.")
def audiotok(
    recipe: RecipeBox,
    recompute: list[str] = [],  # noqa: B006  the form shows this default; it is never changed
    limit: LimitBox = None,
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
        run, sources = prepare.run(recipe.strip() if isinstance(recipe, str) else recipe, recompute, limit)
        with run, page.watching(run) as outcome:
            partitions: list[Done] = []
            for ingested, number in few_at_a_time(each_partition(sources)):
                probed = probe.start(ingested, number, run.probing, run.computer)
                if run.cutting:
                    probed = cut.start(probed, run.cutting, run.probing, run.computer)
                kept = filter_rows.start(probed, run.filters.after_probe)
                for measures, filters in run.rounds:
                    measured = [STAGES.get(it.kind, stage).start(kept, it, run.computer) for it in measures]
                    kept = filter_rows.start(kept, filters, measured)
                results = [STAGES.get(it.kind, stage).start(kept, it, run.computer) for it in run.others]
                partitions.append((kept, results))
            merged = merge.run(partitions, run.merging, run.computer)
            run.finish()
            outcome.draft = ledger.run(merged, pairs.run(merged, run.pairing))
            if limit is None:
                outcome.published = publish.run(outcome.draft, run.publishing, override_gates)
                outcome.exports += (export.run(outcome.published, target) for target in run.recipe.exports)
            return summarise(run, outcome)
