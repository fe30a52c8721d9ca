"""Run the steps of the flow one after another, without Prefect and so without retries.

`audiotok plan` and most tests use this path. A test checks that it gives the same results as `flows/main.py`.

Terms:

- A partition is a slice of the corpus that fits in memory.
- A source is one input that the recipe lists, such as a table or a folder of audio.
- A round is the portion of the sources that one call of ingest reads.
- The probe is the step that hashes and decodes each file, to find its length and level.
- A stage group is one entry of the recipe's `stages`, such as `codec`, with the stages that it stands for.
- A measure is a stage group that runs early, because a filter reads its columns or because it gives the clips a gain or
  a caption.
- The ledger is the table that lists every input row as accepted or rejected.
"""

from collections.abc import Collection, Iterator, Sequence

from audiotok.ingest.read_sources import IngestedPartition
from audiotok.io.scratch_tables import Partition
from audiotok.outputs.exports.export_version import export_current
from audiotok.pipeline.part_totals import finish_part
from audiotok.pipeline.read_round import read_round
from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_options import parse_part
from audiotok.pipeline.summary import RunOutcome, Summary, summarise
from audiotok.runtime.run_stage_group import StageGroup, StageGroupResults, run_stage_group
from audiotok.runtime.workers.base import Workers
from audiotok.steps.cut.cut_recordings import cut_recordings
from audiotok.steps.edit import apply_edits
from audiotok.steps.filter import filter_records
from audiotok.steps.merge.corpus_records import ProcessedPartition
from audiotok.steps.merge.merge_partitions import merge_partitions
from audiotok.steps.pairs.build_pairs import build_pairs
from audiotok.steps.probe.probe_records import probe_records
from audiotok.steps.publish.ledger import build_ledger
from audiotok.steps.publish.publish_version import publish_version
from audiotok.steps.speakers.identify_speakers import identify_speakers
from audiotok.steps.speakers.speaker_group import SpeakerGroup


def each_partition(run: Run) -> Iterator[IngestedPartition]:
    """Yield the partitions of the corpus. A further round of the sources is read only when it is needed."""
    ingested = None
    while ingested is None or ingested.unread:
        ingested = read_round(run, run.config, previous=ingested)
        yield from ingested.partitions


def process_partition(run: Run, partition: IngestedPartition, dry_groups: Collection[str] = ()) -> ProcessedPartition:
    """Take one partition through the probe, the cut, the edits, the filters and the stages.

    Return the filtered records, and the results of each stage group that is not a measure. The stage groups that are
    named in `dry_groups` are only looked up in the store, and not computed.
    """
    config = run.config

    def run_group(records: Partition, group: StageGroup) -> StageGroupResults:
        dry = group.name in dry_groups
        if isinstance(group, SpeakerGroup):
            return identify_speakers(records, group, config.probe, run.runner, dry)
        return run_stage_group(records, group, run.runner, dry)

    probed = probe_records(partition, config.probe, run.runner)
    if config.cut:
        probed = cut_recordings(probed, config.cut, config.probe, run.runner)
    if config.edit:
        probed = apply_edits(probed, config.edit)
    filtered = filter_records(probed, run.with_shared_reads(config.filters_after_probe))
    for measure_round in config.measure_rounds:
        measured = [run_group(filtered, group) for group in measure_round.groups]
        filtered = filter_records(filtered, run.with_shared_reads(measure_round.filters), measured)
    return filtered, [run_group(filtered, group) for group in config.main_groups]


def run_directly(
    recipe: RecipeLike,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    override_gates: bool = False,
    workers: Workers | None = None,
    only: Sequence[str] = (),
    shard: str | None = None,
) -> Summary:
    """Run a recipe and return its summary, as `audiotok.run` does. `workers` replaces the recipe's own workers.

    `recompute` names the steps whose stored results are ignored. With `limit`, only that many rows of each source are
    read, and nothing is published or exported. `override_gates` publishes even if the recipe's limits, such as on
    rejected rows, are exceeded. `only` and `shard` limit the run to a part of the work.
    """
    with Run(recipe, recompute, limit, workers=workers, part=parse_part(only, shard, override_gates)) as run:
        config = run.config
        partitions = [process_partition(run, partition) for partition in each_partition(run)]
        if run.part:
            run.finish()
            return summarise(run, RunOutcome(part=finish_part(run, partitions)))

        merged = merge_partitions(partitions, run.with_shared_cache(config.merge), run.runner)
        run.finish()
        pairs = build_pairs(merged, run.with_shared_cache(config.pairs))
        staged = build_ledger(merged, pairs)

        outcome = RunOutcome(staged)
        if limit is None:
            outcome.published = publish_version(staged, run.for_publishing(config.publish), override_gates)
            for target in config.exports:
                outcome.exports.append(export_current(outcome.published.version, target))
        return summarise(run, outcome)
