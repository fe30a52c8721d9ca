"""The flow's steps, one after another, with no Prefect and so no retries. A test holds the two to the same results."""

from collections.abc import Collection, Iterator, Sequence

from audiotok.ingest.read_sources import IngestedPartition
from audiotok.outputs.exports.export_version import export_current
from audiotok.pipeline.read_round import read_round
from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run
from audiotok.pipeline.summary import RunOutcome, Summary, summarise
from audiotok.runtime.run_stage_group import run_stage_group
from audiotok.runtime.workers.base import Workers
from audiotok.steps.cut.cut_recordings import cut_recordings
from audiotok.steps.filter import filter_records
from audiotok.steps.merge.corpus_records import ProcessedPartition
from audiotok.steps.merge.merge_partitions import merge_partitions
from audiotok.steps.pairs.build_pairs import build_pairs
from audiotok.steps.probe.probe_records import probe_records
from audiotok.steps.publish.ledger import build_ledger
from audiotok.steps.publish.publish_version import publish_version


def each_partition(run: Run) -> Iterator[IngestedPartition]:
    ingested = read_round(run, None)
    yield from ingested.partitions
    while ingested.unread:
        ingested = read_round(run, ingested)
        yield from ingested.partitions


def process_partition(run: Run, clips: IngestedPartition, dry: Collection[str] = ()) -> ProcessedPartition:
    """The entries named in `dry` are only looked up."""
    probed = probe_records(clips, run.probe_config, run.runner)
    if run.cut_config:
        probed = cut_recordings(probed, run.cut_config, run.probe_config, run.runner)
    kept = filter_records(probed, run.filters.after_probe)
    for entries, filters in run.rounds:
        kept = filter_records(kept, filters, [run_stage_group(kept, it, run.runner, it.name in dry) for it in entries])
    return kept, [run_stage_group(kept, it, run.runner, it.name in dry) for it in run.main_groups]


def run_directly(
    recipe: RecipeLike,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    override_gates: bool = False,
    workers: Workers | None = None,
) -> Summary:
    with Run(recipe, recompute, limit, workers=workers) as run:
        merged = merge_partitions(
            [process_partition(run, clips) for clips in each_partition(run)], run.merge_config, run.runner
        )
        run.finish()
        outcome = RunOutcome(draft := build_ledger(merged, build_pairs(merged, run.pairs_config)))
        if limit is None:
            outcome.published = publish_version(draft, run.publish_config, override_gates)
            outcome.exports += (export_current(outcome.published.version, target) for target in run.recipe.exports)
        return summarise(run, outcome)
