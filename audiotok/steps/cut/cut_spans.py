"""Turn the plans for cutting into the spans that become clips, and account for each recording's seconds.

- A *record* is one use of a piece of audio. Its `verdict` says why it was rejected, and is null while it is accepted.
  A *row* is an index into the table of records, and `position` is a record's place in the whole corpus.
- An *excerpt* is a part of a recording, with its start and end in milliseconds. It becomes an accepted clip unless it
  has a reject `reason`.
- A *span* is a row of `_SPAN_SCHEMA`. It describes one output record: an excerpt, or an input record that stays whole.
"""

import math
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from audiotok.errors import BadInput
from audiotok.io.scratch_tables import REJECTION_TYPE
from audiotok.models.speech.alignment.sentence_cuts import NOT_IN_TEXT, TEXT_MISMATCH
from audiotok.models.speech.cutting import Excerpt, length_reject_reason
from audiotok.models.speech.speakers.turns import NOT_IN_RTTM, OVERLAP, SEVERAL_SPEAKERS
from audiotok.recipe.source_settings import CutSettings
from audiotok.runtime.run_stage_group import WAITING_FOR_GPU
from audiotok.steps.cut.cut_config import CutConfig
from audiotok.steps.cut.cut_plans import CUT_BY_VAD, CutPlan

DURATION_COLUMNS = ("seconds", "kept", "silent", "too_short", "too_long")  # The first is the sum of all other seconds.
TEXT_DURATION_COLUMNS = (NOT_IN_TEXT, TEXT_MISMATCH)
# These columns are null for a recording that was not cut by a text.
TEXT_COLUMNS = {
    **dict.fromkeys(TEXT_DURATION_COLUMNS, pa.float64()),
    "text_words": pa.int64(),
    "unread_words": pa.int64(),
    "unread_lines": pa.string(),
}
# These columns are null unless the recording's source asks for one voice per clip.
SPEAKER_DURATION_COLUMNS = (OVERLAP, SEVERAL_SPEAKERS, NOT_IN_RTTM)
_WORK_TYPE = pa.struct({"total": pa.int64(), "missing": pa.int64(), "missing_seconds": pa.float64()})
# These columns count the work of the models, for the run's summary. They are not published.
WORK_COLUMNS = {
    "used_vad": pa.bool_(),
    # The other two have the fields of a `ModelWork`.
    "windows": _WORK_TYPE,
    "segmentation": _WORK_TYPE,
}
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
        **TEXT_COLUMNS,
        **dict.fromkeys(SPEAKER_DURATION_COLUMNS, pa.float64()),
        **WORK_COLUMNS,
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
_LENGTH_REASONS = ("too_short", "too_long")
_BROKEN_REASONS = ("bad_span", "bad_cue")  # An excerpt with any other reason is dropped on purpose.


def apply_plans(records: pa.Table, plans: Mapping[int, CutPlan], config: CutConfig) -> tuple[pa.Table, pa.Table]:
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
            detail = excerpts.detail if excerpts.reason == WAITING_FOR_GPU else f"{cut_by}: {excerpts.detail}"
            rejection = _rejection(excerpts.reason, detail, broken=True)
            spans.append({"input_row": row, "verdict": rejection})
            continue

        settings = config.sources[record["source"]].settings
        excerpts = [_trim_to_recording(excerpt, record["seconds"], settings) for excerpt in excerpts]
        summaries.append(record | _summarize(plans[row], excerpts, record["seconds"]))
        if excerpts:
            spans += [_excerpt_to_span(row, excerpt, cut_by, settings) for excerpt in excerpts]
        else:
            # Whisper runs only where the voice activity detector finds speech, so it is the detector that found none.
            detector = CUT_BY_VAD if plans[row].windows else cut_by
            rejection = _rejection("no_speech", f"{detector} found no speech in it", broken=False)
            spans.append({"input_row": row, "verdict": rejection})
    return pa.Table.from_pylist(spans, _SPAN_SCHEMA), pa.Table.from_pylist(summaries, RECORDING_SCHEMA)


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
            "too_long": f"is over {settings.max_seconds:g} s, and its text cannot be divided",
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


def _summarize(plan: CutPlan, excerpts: list[Excerpt], recording_seconds: float) -> dict[str, Any]:
    """Return the columns of `RECORDING_SCHEMA` that come from a recording's plan and its trimmed excerpts.

    All the time that has no other column counts as silent. That includes a subtitle that is rejected as faulty.
    """
    seconds_by_column = dict.fromkeys(("kept", *_LENGTH_REASONS), 0.0)
    if plan.text_use:
        seconds_by_column |= dict.fromkeys(TEXT_DURATION_COLUMNS, 0.0)
    if plan.segmentation:
        seconds_by_column |= dict.fromkeys(SPEAKER_DURATION_COLUMNS, 0.0)
    for excerpt in excerpts:
        column = excerpt.reason or "kept"
        if column in seconds_by_column:
            seconds_by_column[column] += max(min(excerpt.end / 1000, recording_seconds) - excerpt.start / 1000, 0)
    seconds_by_column["silent"] = max(recording_seconds - sum(seconds_by_column.values()), 0)
    seconds_by_column["seconds"] = recording_seconds

    summary: dict[str, Any] = {name: round(value, 3) for name, value in seconds_by_column.items()}
    summary["cut_by"] = plan.cut_by
    summary["clips"] = sum(1 for excerpt in excerpts if not excerpt.reason)
    summary["used_vad"] = plan.cut_by == CUT_BY_VAD or plan.windows is not None or plan.segmentation is not None
    summary["windows"] = plan.windows
    summary["segmentation"] = plan.segmentation
    return summary | dict(plan.text_use or {})
