"""The cut step, which replaces each long recording in a partition with the clips that are cut from it.

A recording is cut by its subtitles if it has any, and otherwise at the pauses that voice activity detection (VAD)
finds. The step also reports how many seconds of each recording were kept, and why the rest were not.

Terms used here:

- A *partition* is a slice of the corpus that fits in memory. It has one *record* for each use of a piece of audio.
- A record's `verdict` column says why it was rejected, and is null while the record is accepted.
- A *sidecar* is a file beside a recording that says something about it, such as its subtitles.
- A *source* is one of the recipe's inputs, such as a table or a folder.
- An *excerpt* is a part of a recording, with its start and end in milliseconds. It becomes an accepted clip unless it
  has a reject `reason`.
- To *probe* a clip is to decode it and measure its length and level.
- A *span* is a row of `_SPAN_SCHEMA`. It describes one output record: an excerpt, or an input record that stays whole.
- A *stage* is a computation whose results are stored. Its input table has the columns `key`, under which a result is
  stored, and `wanted`, which is true for the rows to compute. Its results have `reason` and `detail` if it failed.
- A *row* is an index into the partition's table of records. A record's `position` is its place in the whole corpus.
- `path` is the URI of a record's file. If that file is an archive or a table, `cell` says where in it the audio is.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import evolve

from audiotok.errors import BadInput
from audiotok.ingest.sidecar_names import SUBTITLES
from audiotok.ingest.sidecars import SidecarFile, SidecarFinder
from audiotok.ingest.unused_sidecars import unused_beside_recordings
from audiotok.io.counted_warnings import count_warnings
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import REJECTION_TYPE, Table, with_columns, write_columns
from audiotok.models.speech.cutting import Excerpt, length_reject_reason
from audiotok.recipe.source_settings import CutSettings, Source
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.base import Stage
from audiotok.steps.cut.cut_stages import CutAtPauses, CutBySubtitles, FindSpeech
from audiotok.steps.probe.probe_records import (
    FILE_KEY_SQL,
    PartitionProber,
    ProbeConfig,
    ProbedPartition,
    expand_to_spans,
)

CUT_BY_VAD = "Silero VAD"
DURATION_COLUMNS = ("seconds", "kept", "silent", "too_short", "too_long")  # The first is the sum of the others.
# The summary of each recording that was cut.
RECORDING_SCHEMA = pa.schema(
    {
        "position": pa.int64(),
        "id": pa.string(),
        "source": pa.string(),
        "audio": pa.string(),
        "cut_by": pa.string(),
        "clips": pa.int64(),
        **dict.fromkeys(DURATION_COLUMNS, pa.float64()),
    }
)
# One row for each record that this step outputs. The times are null for a record that stays whole.
_SPAN_SCHEMA = pa.schema(
    {
        "input_row": pa.int64(),  # The row of the record that this one comes from.
        "start_s": pa.float64(),
        "end_s": pa.float64(),
        "captions": pa.list_(pa.string()),
        "speaker": pa.string(),
        "verdict": REJECTION_TYPE,
    }
)
# The columns by which a stage finds a file. `mark` is the file's etag.
_FILE_SCHEMA = pa.schema({"path": pa.string(), "cell": pa.string(), "size": pa.int64(), "mark": pa.string()})
# This is the key of a subtitle file's cuts. They depend on the length of the recording, which is given as `end_s`.
_SUBTITLES_KEY_SQL = f"md5(concat_ws(chr(0), {FILE_KEY_SQL}, end_s))"
_LENGTH_REASONS = ("too_short", "too_long")
_BROKEN_REASONS = ("bad_span", "bad_cue")  # An excerpt with any other reason is dropped on purpose.
_OVERRULED_SPEAKERS_WARNING = (
    "Recordings that have several named speakers, but whose clips get the speaker of their row"
)


class CutPlan(NamedTuple):
    """The plan for cutting one recording."""

    cut_by: str  # The name of the subtitle file, or `CUT_BY_VAD`.
    excerpts: list[Excerpt] | BadInput  # This is an error if the recording cannot be cut.
    warnings: Sequence[str] = ()  # Plural phrases with no full stop. The summary counts the recordings that have each.
    sidecar_uris: Sequence[str] = ()  # The sidecars that the plan uses. The summary warns of the recording's others.


class SourceCutStages(NamedTuple):
    """One source's `cut` settings, and the two stages that are built from them."""

    settings: CutSettings
    at_pauses: CutAtPauses
    by_subtitles: CutBySubtitles


@dataclass(frozen=True)
class CutConfig:
    """The part of a recipe that the cut step needs."""

    speech: FindSpeech  # The VAD stage, which all sources share.
    sources: Mapping[str, SourceCutStages]  # By name. Only the sources that ask for cutting are here.
    recompute: bool  # Compute the cuts again even if they are stored.

    @classmethod
    def from_sources(cls, sources: Mapping[str, Source], recompute: bool) -> "CutConfig | None":
        """Build the configuration from a recipe's sources. Return None if none of them asks for cutting."""
        if not any(source.cut for source in sources.values()):
            return None
        find_speech = FindSpeech()
        stages_by_source = {}
        for name, source in sources.items():
            if source.cut:
                at_pauses = CutAtPauses(source.cut, find_speech)
                by_subtitles = CutBySubtitles(source.cut, source.encoding)
                stages_by_source[name] = SourceCutStages(source.cut, at_pauses, by_subtitles)
        return cls(find_speech, stages_by_source, recompute)

    @property
    def stages(self) -> list[Stage[Any]]:
        """All the stages that the cut step may run."""
        stages: list[Stage[Any]] = [self.speech]
        for source in self.sources.values():
            stages += [source.at_pauses, source.by_subtitles]
        return stages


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
        source_plans = dict(_plan_source(records, source, config, prober, finder))
        warnings += _find_warnings(records, source_plans, stages.settings, finder)
        plan_by_row |= source_plans
    if not plan_by_row:
        return evolve(probed, reused=True)

    spans, recording_summaries = _apply_plans(records, plan_by_row, config)
    # Copy each input record once for each of its spans. `added_rows` is how many records each source has gained.
    clips, added_rows = expand_to_spans(
        records, spans["input_row"].to_numpy(), spans["start_s"], spans["end_s"], probe_config.shares_long_columns
    )
    clips = _probe_clips(clips, spans, prober)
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


def _plan_source(
    records: pa.Table, source: str, config: CutConfig, prober: PartitionProber, finder: SidecarFinder
) -> Iterator[tuple[int, CutPlan]]:
    """Yield `(row, plan)` for each accepted record of one source, using its subtitles if it has any, or else VAD."""
    stages = config.sources[source]
    is_accepted_in_source = pc.and_(pc.equal(records["source"], source), records["verdict"].is_null())
    rows = np.flatnonzero(is_accepted_in_source)
    locations = records.select(["path", "cell"]).take(rows).to_pylist()

    subtitles_by_row: dict[int, SidecarFile] = {}
    rows_without_subtitles = []
    for row, location in zip(rows.tolist(), locations, strict=True):
        subtitle_file = None
        try:
            if stages.settings.subtitles:
                language = stages.settings.subtitle_language
                subtitle_file = finder.find(location["path"], location["cell"], SUBTITLES, language)
        except BadInput as error:
            yield row, CutPlan("its subtitles", error)
            continue
        if subtitle_file:
            subtitles_by_row[row] = subtitle_file
        else:
            rows_without_subtitles.append(row)

    if rows_without_subtitles:
        plans = _plan_at_pauses(records.take(rows_without_subtitles), stages.at_pauses, config, prober)
        yield from zip(rows_without_subtitles, plans, strict=True)
    if subtitles_by_row:
        seconds = records["seconds"].take(list(subtitles_by_row))
        plans = _plan_by_subtitles(list(subtitles_by_row.values()), seconds, stages.by_subtitles, config, prober)
        yield from zip(subtitles_by_row, plans, strict=True)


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


def _plan_at_pauses(
    recordings: pa.Table, stage: CutAtPauses, config: CutConfig, prober: PartitionProber
) -> list[CutPlan]:
    """Return a plan for each recording that cuts it at the pauses in its speech. Stored results are reused.

    `recordings` has one record for each recording. The VAD stage runs first, because `stage` reads its stored output.
    """
    # A result is stored under `content`, the hash of the recording's audio.
    inputs = with_columns(recordings, {"key": recordings["content"], "wanted": pa.repeat(True, len(recordings))})
    vad_results = prober.get_or_compute(config.speech, inputs, config.recompute)
    cut_results = prober.get_or_compute(stage, inputs, config.recompute)
    # Only the VAD reads the audio, so its error is the one to report.
    cut_results = with_columns(cut_results, {"reason": vad_results["reason"], "detail": vad_results["detail"]})
    return [CutPlan(CUT_BY_VAD, *outcome) for outcome in _parse_cut_results(cut_results)]


def _plan_by_subtitles(
    subtitle_files: list[SidecarFile],
    seconds: pa.ChunkedArray,
    stage: CutBySubtitles,
    config: CutConfig,
    prober: PartitionProber,
) -> list[CutPlan]:
    """Return a plan for each subtitle file that cuts its recording by the cues. Stored results are reused.

    `seconds` has the length of each file's recording.
    """
    file_rows = []
    for file in subtitle_files:
        size, etag = file.stat
        file_rows.append({"path": file.path, "cell": file.cell, "size": size, "mark": etag})
    inputs = with_columns(pa.Table.from_pylist(file_rows, _FILE_SCHEMA), {"end_s": seconds})
    [keys] = select_in_memory(_SUBTITLES_KEY_SQL, inputs).columns
    # Every stage's input needs a `seconds` column. It is null here, because a subtitle file has no audio.
    inputs = with_columns(
        inputs,
        {"wanted": pa.repeat(True, len(inputs)), "seconds": pa.nulls(len(inputs), pa.float64()), "key": keys},
    )
    cut_results = prober.get_or_compute(stage, inputs, config.recompute)
    outcomes = zip(subtitle_files, _parse_cut_results(cut_results), strict=True)
    return [CutPlan(file.name, excerpts, warnings, sidecar_uris=[file.uri]) for file, (excerpts, warnings) in outcomes]


def _parse_cut_results(results: pa.Table) -> Iterator[tuple[list[Excerpt] | BadInput, list[str]]]:
    """Yield the excerpts and the warnings in each row of a cut stage's results. A stored error replaces the excerpts.

    A stage that never warns has no column `warnings`.
    """
    for result in results.to_pylist():
        if result["reason"]:
            yield BadInput(result["reason"], result["detail"]), []
        else:
            excerpts = [Excerpt(*fields) for fields in json.loads(result["cuts"])]
            yield excerpts, json.loads(result.get("warnings", "[]"))


def _apply_plans(records: pa.Table, plans: Mapping[int, CutPlan], config: CutConfig) -> tuple[pa.Table, pa.Table]:
    """Turn the plans, which are given by row, into two tables: the spans to output, and a summary of each recording.

    Every record gives at least one span. A record with no plan stays as it is. A recording that cannot be cut, or has
    no speech, stays whole and is rejected.

    The tables have the columns of `_SPAN_SCHEMA` and of `RECORDING_SCHEMA`.
    """
    spans = []
    summaries = []
    record_dicts = records.select(["position", "id", "source", "audio", "seconds", "verdict"]).to_pylist()
    for row, record in enumerate(record_dicts):
        if row not in plans:
            spans.append({"input_row": row, "verdict": record["verdict"]})
            continue
        cut_by = plans[row].cut_by
        excerpts = plans[row].excerpts
        if isinstance(excerpts, BadInput):
            rejection = _rejection(excerpts.reason, f"{cut_by}: {excerpts.detail}", broken=True)
            spans.append({"input_row": row, "verdict": rejection})
            continue

        settings = config.sources[record["source"]].settings
        excerpts = [_trim_to_recording(excerpt, record["seconds"], settings) for excerpt in excerpts]
        summaries.append(record | {"cut_by": cut_by} | _summarize_durations(excerpts, record["seconds"]))
        if excerpts:
            spans += [_excerpt_to_span(row, excerpt, cut_by, settings) for excerpt in excerpts]
        else:
            rejection = _rejection("no_speech", f"{cut_by} found no speech in it", broken=False)
            spans.append({"input_row": row, "verdict": rejection})
    return pa.Table.from_pylist(spans, _SPAN_SCHEMA), pa.Table.from_pylist(summaries, RECORDING_SCHEMA)


def _probe_clips(clips: pa.Table, spans: pa.Table, prober: PartitionProber) -> pa.Table:
    """Give each clip the caption, speaker and rejection of its span, and add the measurements of the accepted clips.

    `clips` has the output records, and `spans` has the columns of `_SPAN_SCHEMA`. Row i of each is the same clip.
    A clip whose span has null `captions` keeps the captions of its recording. A speaker that the user gave in the
    recording's row wins over the span's.
    """
    captions = pc.coalesce(spans["captions"].cast(clips["captions"].type), clips["captions"])
    speakers = pc.coalesce(clips["speaker"], spans["speaker"])
    clips = with_columns(clips, {"verdict": spans["verdict"], "captions": captions, "speaker": speakers})
    measurements = prober.measure(clips, cache_audio=True)
    # A rejected clip is not decoded, but the report still counts its hours. So its length comes from its span, or from
    # the whole recording if it was not cut.
    unmeasured_seconds = pc.coalesce(pc.subtract(spans["end_s"], spans["start_s"]), clips["seconds"])
    is_rejected = spans["verdict"].is_valid()
    measurements["seconds"] = pc.if_else(is_rejected, unmeasured_seconds, measurements["seconds"])
    return with_columns(clips, measurements)


def _trim_to_recording(excerpt: Excerpt, recording_seconds: float, settings: CutSettings) -> Excerpt:
    """Shorten an excerpt that runs past the end of its recording, or reject it if it also starts past the end.

    The last subtitle often stays on the screen after the audio has ended.
    """
    recording_end_ms = math.ceil(recording_seconds * 1000)
    has_own_reason = excerpt.reason and excerpt.reason not in _LENGTH_REASONS
    if excerpt.end <= recording_end_ms or has_own_reason:
        return excerpt
    if excerpt.start >= recording_end_ms:
        return excerpt._replace(reason="bad_span")
    min_ms, max_ms = settings.bounds_ms
    reason = length_reject_reason(recording_end_ms - excerpt.start, min_ms, max_ms)
    return excerpt._replace(end=recording_end_ms, reason=reason)


def _rejection(reason: str, detail: str, *, broken: bool) -> dict[str, Any]:
    """Return a value for the `verdict` column. `broken` is true for bad data, and false for audio dropped on purpose.

    It is a dict because existing verdicts are read as dicts, and Arrow cannot mix dicts and tuples in one column.
    """
    return {"reason": reason, "detail": detail, "broken": broken}


def _excerpt_to_span(input_row: int, excerpt: Excerpt, cut_by: str, settings: CutSettings) -> dict[str, Any]:
    """Return the row of `_SPAN_SCHEMA` for one excerpt, with a rejection if the excerpt has a reject reason."""
    start_s = excerpt.start / 1000
    end_s = excerpt.end / 1000
    rejection = None
    if excerpt.reason:
        explanations = {
            "too_short": f"is under {settings.min_seconds:g} s, and cannot be joined to its neighbours",
            "too_long": f"is one subtitle of over {settings.max_seconds:g} s",
            "bad_span": "is a subtitle that lies past the recording's end",
        }
        if excerpt.detail:
            detail = f"{cut_by}: {excerpt.detail}"
        else:
            detail = f"{start_s:.2f} s to {end_s:.2f} s {explanations.get(excerpt.reason, 'is left out')}"
        rejection = _rejection(excerpt.reason, detail, broken=excerpt.reason in _BROKEN_REASONS)
    return {
        "input_row": input_row,
        "start_s": start_s,
        "end_s": end_s,
        "captions": [excerpt.text] if excerpt.text else [],
        "speaker": excerpt.speaker,
        "verdict": rejection,
    }


def _summarize_durations(excerpts: list[Excerpt], recording_seconds: float) -> dict[str, float]:
    """Return a recording's `DURATION_COLUMNS` in seconds, and as `clips` the number of its accepted excerpts.

    All other time counts as silent. That includes an excerpt which is rejected for another reason than its length.
    """
    seconds_by_column = {"kept": 0.0, "too_short": 0.0, "too_long": 0.0}
    for excerpt in excerpts:
        if excerpt.reason and excerpt.reason not in _LENGTH_REASONS:
            continue
        end_s = min(excerpt.end / 1000, recording_seconds)
        seconds_by_column[excerpt.reason or "kept"] += end_s - excerpt.start / 1000
    seconds_by_column["silent"] = max(recording_seconds - sum(seconds_by_column.values()), 0)
    seconds_by_column["seconds"] = recording_seconds

    summary = {name: round(value, 3) for name, value in seconds_by_column.items()}
    summary["clips"] = sum(1 for excerpt in excerpts if not excerpt.reason)
    return summary
