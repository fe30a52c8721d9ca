"""The cut step, which replaces each long recording in a partition with the clips that are cut from it.

`cut_plans.py` decides where each recording is cut, and `cut_spans.py` turns those plans into spans. The step also
reports how many seconds of each recording were kept, and why the rest were not.

- A *partition* is a slice of the corpus that fits in memory. It has one *record* for each use of a piece of audio.
- A record's `verdict` column says why it was rejected, and is null while the record is accepted.
- A *row* is an index into the partition's table of records. A record's `position` is its place in the whole corpus.
- `path` is the URI of a record's file. If that file is an archive or a table, `cell` says where in it the audio is.
- A *source* is one of the recipe's inputs, such as a table or a folder.
- A *span* describes one output record: a part of a recording, or an input record that stays whole.
- To *probe* a clip is to decode it and measure its length and level.
"""

from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc
from attrs import evolve

from audiotok.errors import BadInput
from audiotok.ingest.sidecars import SidecarFinder
from audiotok.ingest.unused_sidecars import unused_beside_recordings
from audiotok.io.counted_warnings import count_warnings
from audiotok.io.scratch_tables import Table, with_columns, write_columns
from audiotok.recipe.source_settings import CutSettings
from audiotok.runtime.run_stage_group import WAITING_FOR_GPU
from audiotok.runtime.stage_runner import StageRunner
from audiotok.steps.cut.clip_speakers import CUT_FROM, fill_in_speakers
from audiotok.steps.cut.cut_config import CutConfig
from audiotok.steps.cut.cut_plans import CutPlan, SourcePlanner
from audiotok.steps.cut.cut_spans import apply_plans
from audiotok.steps.probe.probe_records import PartitionProber, ProbeConfig, ProbedPartition, expand_to_spans

_OVERRULED_SPEAKERS_WARNING = (
    "Recordings that have several named speakers, but whose clips get the speaker of their row"
)


def cut_recordings(
    probed: ProbedPartition, config: CutConfig, probe_config: ProbeConfig, runner: StageRunner
) -> ProbedPartition:
    """Return a partition in which each recording is replaced with its clips, and those clips are probed.

    The records of sources that do not ask for cutting stay as they are.
    """
    prober = PartitionProber(probe_config, runner, probed.number)
    records = probed.read()
    ingested_count = pc.count_distinct(records["position"]).as_py()
    # Tell the progress display how many records have arrived. Stages may share a name, and each name counts once.
    for stage_name in dict.fromkeys(stage.name for stage in config.stages):
        runner.progress.add(stage_name, seen=ingested_count)

    plan_by_row: dict[int, CutPlan] = {}
    finder = SidecarFinder()
    warnings: list[tuple[str, str]] = []
    for source, stages in config.sources.items():
        source_plans = SourcePlanner(records, source, config, prober, runner).plan_all(finder)
        if config.waits_for_gpu:
            source_plans = {row: _set_aside_if_unfinished(plan) for row, plan in source_plans.items()}
        warnings += _find_warnings(records, source_plans, stages.settings, finder)
        plan_by_row |= source_plans
    if not plan_by_row:
        return evolve(probed, reused=True)

    spans, recording_summaries = apply_plans(records, plan_by_row, config)
    # Copy each input record once for each of its spans. `added_rows` is how many records each source has gained.
    clips, added_rows = expand_to_spans(
        records, spans["input_row"].to_numpy(), spans["start_s"], spans["end_s"], probe_config.shares_long_columns
    )
    clips = _probe_clips(clips, spans, prober, config.split_by_speaker)
    prober.close()

    files = (write_columns(probed.scratch, clips),)
    total_added_rows = {source: count + probed.added_rows.get(source, 0) for source, count in added_rows.items()}
    recordings = Table.write(probed.scratch, [recording_summaries])
    return ProbedPartition(
        probed.number,
        files,
        probed.ingest_totals,
        total_added_rows,
        recordings,
        reused=not prober.computed,
        warnings=probed.warnings + count_warnings(warnings),
    )


def _set_aside_if_unfinished(plan: CutPlan) -> CutPlan:
    """Return the plan, or one that leaves the recording for a GPU if a slow model has yet to see it."""
    if any(work and work.missing for work in (plan.windows, plan.segmentation)):
        return CutPlan(plan.cut_by, BadInput(WAITING_FOR_GPU, "cut"))
    return plan


def _find_warnings(
    records: pa.Table, plans: Mapping[int, CutPlan], settings: CutSettings, finder: SidecarFinder
) -> Iterator[tuple[str, str]]:
    """Yield `(message, what it is about)` for each warning about one source's plans, which are given by row."""
    recordings = records.select(["id", "path", "cell", "speaker"]).take(pa.array(plans, pa.int64())).to_pylist()
    locations = []
    for recording, plan in zip(recordings, plans.values(), strict=True):
        if isinstance(plan.excerpts, BadInput):  # Its rejection tells the user what to do first.
            continue
        locations.append((recording["path"], recording["cell"]))
        for message in plan.warnings:
            yield message, recording["id"]
        named_speakers = {excerpt.speaker for excerpt in plan.excerpts if excerpt.speaker}
        if recording["speaker"] and len(named_speakers) > 1:
            yield _OVERRULED_SPEAKERS_WARNING, recording["id"]
    used_uris = {uri for plan in plans.values() for uri in plan.sidecar_uris}
    yield from unused_beside_recordings(finder, locations, settings, used_uris)


def _probe_clips(
    clips: pa.Table, spans: pa.Table, prober: PartitionProber, split_by_speaker: Collection[str]
) -> pa.Table:
    """Give each clip the caption, speaker and rejection of its span, and add the measurements of the accepted clips.

    `clips` has the output records, and `spans` comes from `apply_plans`. Row i of each is the same clip.
    A clip whose span has null `captions` keeps the captions of its recording. A speaker that the user gave in the
    recording's row wins over the span's.
    """
    captions = pc.coalesce(spans["captions"].cast(clips["captions"].type), clips["captions"])
    speaker_columns = fill_in_speakers(clips, spans["speaker"], split_by_speaker)
    clips = with_columns(clips, {"verdict": spans["verdict"], "captions": captions, **speaker_columns})
    measurements = prober.measure(clips, cache_audio=True)
    # A rejected clip is not decoded, but the report still counts its hours. So its length comes from its span, or from
    # the whole recording if it was not cut.
    unmeasured_seconds = pc.coalesce(pc.subtract(spans["end_s"], spans["start_s"]), clips["seconds"])
    is_rejected = spans["verdict"].is_valid()
    measurements["seconds"] = pc.if_else(is_rejected, unmeasured_seconds, measurements["seconds"])
    is_accepted_clip = pc.and_(spans["start_s"].is_valid(), measurements["verdict"].is_null())
    cut_from = pc.if_else(pc.and_(is_accepted_clip, clips["speaker"].is_null()), clips["content"], None)
    return with_columns(clips, {CUT_FROM: cut_from, **measurements})
