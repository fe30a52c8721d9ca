"""The `audiotok` flow, which connects the tasks into a graph.

    ingest ─ probe ─ (cut) ─ (edit) ─ filter ─ (measure ─ filter) ─┬─ mel ───┐
                                                                   ├─ codec ─┼─ merge
                                                                   └─ clap ──┘
    merge ─ pairs ─ ledger ─ publish ─ export

From the probe to the stages, the corpus moves in partitions, a few at a time. A measure is a stage that must run before
the others, because a filter reads its columns or because it gives the clips a gain, a caption or a speaker.

A partition is a slice of the corpus that fits in memory. A stage group is one entry of the recipe's `stages`, such as
`codec`, with the stages that it stands for. The probe is the step that hashes and decodes each file, to find its length
and level. The ledger is the table that lists every input row as accepted or rejected. A gate is a limit in the recipe,
such as on rejected rows, past which a run refuses to publish.

A run with `only` or `shard` does a part of the work. It ends with the count task, in place of merge and all after it.
"""

from collections.abc import Sequence
from typing import Any

from prefect import flow, tags

from audiotok.flows.parameter_form import LimitParameter, RecipeParameter, ShardParameter, hide_none_defaults
from audiotok.ingest.read_sources import IngestRound
from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run, get_open_run
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.run_options import RunPart, parse_part
from audiotok.pipeline.summary import Summary, summarise
from audiotok.runtime.run_stage_group import StageGroup, StageGroupResults
from audiotok.steps.filter import FilteredPartition
from audiotok.steps.merge.corpus_records import ProcessedPartition
from audiotok.steps.speakers.speaker_group import SpeakerGroup
from audiotok.tasks.artifacts import RunPage
from audiotok.tasks.clap import clap
from audiotok.tasks.codec import codec
from audiotok.tasks.count import count
from audiotok.tasks.cut import cut
from audiotok.tasks.edit import edit
from audiotok.tasks.export import export
from audiotok.tasks.filter import filter_rows
from audiotok.tasks.ingest import ingest_partitions
from audiotok.tasks.ledger import ledger
from audiotok.tasks.mel import mel
from audiotok.tasks.merge import merge
from audiotok.tasks.pairs import pairs
from audiotok.tasks.policy import limit_partitions_in_flight
from audiotok.tasks.prepare import prepare
from audiotok.tasks.probe import probe
from audiotok.tasks.publish import publish
from audiotok.tasks.run_log import logs_in_ui
from audiotok.tasks.speaker import speaker
from audiotok.tasks.stage import stage

STAGE_TASKS = {task.name: task for task in (mel, codec, clap)}  # by kind of stage; any other kind runs as `stage`
GPU_TAG = "gpu"


@hide_none_defaults
@flow(name="audiotok", description="Turn captioned audio and preference votes into a versioned training dataset.")
def audiotok(
    recipe: RecipeParameter,
    recompute: list[str] = [],  # noqa: B006  the form shows this default; it is never changed
    limit: LimitParameter = None,
    override_gates: bool = False,
    only: list[str] = [],  # noqa: B006
    shard: ShardParameter = None,
) -> dict[str, Any]:
    """Run a recipe.

    Args:
        recipe: The recipe's absolute path or URL, as the machine that runs the flow sees it.
        recompute: Stages to compute again, even where their results are stored: ingest, probe, cut, loudness, pairs,
            or any name in the recipe's stages.
        limit: For a trial: read only this many rows of each table, and publish nothing. Leave it empty to read all.
        override_gates: Publish this once even if the run trips a gate, or a rollback holds the store.
        only: Compute only these stages and what they depend on, and publish nothing: probe, cut, loudness, any name in
            the recipe's stages, gpu (the stages that have a model) or cpu (what needs no model).
        shard: Compute only one part of the corpus, such as 3/8, and publish nothing. Shards count from 0.
    """
    return run_tasks(recipe, recompute, limit, override_gates, parse_part(only, shard, override_gates))


def run_tasks(
    recipe: RecipeLike,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    override_gates: bool = False,
    part: RunPart | None = None,
) -> Summary:
    """Run a recipe's tasks in the current flow run, fill that run's page, and return the summary."""
    if isinstance(recipe, str):
        recipe = recipe.strip()
    with logs_in_ui(), RunPage() as page:
        config = prepare.run(recipe, recompute, limit, part)
        with get_open_run(config.run_id) as run, page.watching(run) as outcome:
            # `task.run` waits for its task. The partitions' tasks are only started, and the loop ends once all finish.
            partitions = []
            for ingested, index in limit_partitions_in_flight(ingest_partitions(config)):
                partitions.append(_start_partition_tasks(run, config, ingested, index))
            if part:
                run.finish()
                outcome.part = count.run(run.id, partitions)
                return summarise(run, outcome)

            merged = merge.run(run.id, partitions, config.merge)
            run.finish()  # every partition is done, so record which plug-in code computed the results
            pairs_result = pairs.run(run.id, merged, config.pairs)
            outcome.staged = ledger.run(merged, pairs_result)
            if limit is None:
                outcome.published = publish.run(run.id, outcome.staged, config.publish, override_gates)
                for target in config.exports:
                    outcome.exports.append(export.run(outcome.published, target))
            return summarise(run, outcome)


def _start_partition_tasks(run: Run, config: RunConfig, ingested: IngestRound, index: int) -> ProcessedPartition:
    """Start all the tasks of `ingested.partitions[index]`, and return the futures that the merge task needs.

    These are the future of the filtered records, and a future for each stage group that is not a measure. They are
    typed as their results, since Prefect replaces a future with its result before it calls the next task.
    """
    probed = probe.start(run.id, ingested, index, config.probe)
    if config.cut:
        cut_tags = [GPU_TAG] if run.uses_gpu(config.cut.stages) else []
        with tags(*cut_tags):
            probed = cut.start(run.id, probed, config.cut, config.probe)
    if config.edit:
        probed = edit.start(probed, config.edit)
    filtered = filter_rows.start(run.id, probed, config.filters_after_probe)
    for measure_round in config.measure_rounds:
        measured = [_start_stage_task(run, filtered, group) for group in measure_round.groups]
        filtered = filter_rows.start(run.id, filtered, measure_round.filters, measured)
    return filtered, [_start_stage_task(run, filtered, group) for group in config.main_groups]


def _start_stage_task(run: Run, partition: FilteredPartition, group: StageGroup) -> StageGroupResults:
    """Start the task for one key of the recipe's `stages`. Tag it if it uses a GPU, for Prefect's concurrency limits.

    Such a limit cannot cause a deadlock. Prefect gives a task its slot only after its upstream tasks have finished. A
    running task waits only for results that another task is computing, and that task has a slot already.
    """
    task_tags = [GPU_TAG] if group.name in run.gpu_group_names else []
    with tags(*task_tags):
        if isinstance(group, SpeakerGroup):
            return speaker.start(run.id, partition, group, run.config.probe)
        return STAGE_TASKS.get(group.kind, stage).start(run.id, partition, group)
