"""The flow's steps, one after another, with no Prefect and so no retries. A test holds the two to the same results."""

from collections.abc import Collection, Sequence

from audiotok.compute.step import compute
from audiotok.cut.step import cut
from audiotok.exports.step import export_current
from audiotok.filters.step import keep
from audiotok.ingest.step import Clips, each_partition
from audiotok.merge.records import Done
from audiotok.merge.step import merge
from audiotok.pairs.step import pair
from audiotok.pipeline.run import Run
from audiotok.pipeline.summary import Outcome, Summary, summarise
from audiotok.probe.step import probe
from audiotok.publish.ledger import draw_up
from audiotok.publish.step import publish
from audiotok.recipe import GivenRecipe
from audiotok.workers.base import Workers


def through_stages(run: Run, clips: Clips, dry: Collection[str] = ()) -> Done:
    """The entries named in `dry` are only looked up."""
    probed = probe(clips, run.probing, run.computer)
    if run.cutting:
        probed = cut(probed, run.cutting, run.probing, run.computer)
    kept = keep(probed, run.filters.after_probe)
    for entries, filters in run.rounds:
        kept = keep(kept, filters, [compute(kept, it, run.computer, it.name in dry) for it in entries])
    return kept, [compute(kept, it, run.computer, it.name in dry) for it in run.others]


def run_directly(
    recipe: GivenRecipe,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    override_gates: bool = False,
    workers: Workers | None = None,
) -> Summary:
    with Run(recipe, recompute, limit, workers=workers) as run:
        merged = merge([through_stages(run, clips) for clips in each_partition(run.sources)], run.merging, run.computer)
        run.finish()
        outcome = Outcome(draft := draw_up(merged, pair(merged, run.pairing)))
        if limit is None:
            outcome.published = publish(draft, run.publishing, override_gates)
            outcome.exports += (export_current(outcome.published.version, target) for target in run.recipe.exports)
        return summarise(run, outcome)
