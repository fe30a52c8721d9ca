"""The cut step: replace each recording with its clips, and account for its seconds."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import evolve

from audiotok.errors import BadInput
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import REJECTION_TYPE, Table, with_columns, write_columns
from audiotok.models.speech import cutting
from audiotok.recipe.source_settings import CutSettings, Source
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.base import Stage
from audiotok.steps.cut.cut_stages import CutAtPauses, CutBySubtitles, FindSpeech
from audiotok.steps.cut.subtitle_files import SubtitleFinder
from audiotok.steps.probe.probe_records import (
    FILE_KEY_SQL,
    PartitionProber,
    ProbeConfig,
    ProbedPartition,
    expand_to_spans,
)

CUT_BY_VAD = "Silero VAD"
DURATION_COLUMNS = ("seconds", "kept", "silent", "too_short", "too_long")  # the first is the sum of the others
RECORDING_SCHEMA = pa.schema(
    {"position": pa.int64(), "id": pa.string()}
    | dict.fromkeys(("source", "audio", "cut_by"), pa.string())
    | {"clips": pa.int64()}
    | dict.fromkeys(DURATION_COLUMNS, pa.float64())
)
_PIECES = pa.schema(
    {
        "of": pa.int64(),  # the record's row in its partition
        **dict.fromkeys(("start_s", "end_s"), pa.float64()),
        "captions": pa.list_(pa.string()),
        "verdict": REJECTION_TYPE,
    }
)
_FILES = pa.schema({"path": pa.string(), "cell": pa.string(), "size": pa.int64(), "mark": pa.string()})

CutPlan = tuple[str, list[cutting.Excerpt] | BadInput]  # what a recording is cut by, and how


@dataclass(frozen=True)
class CutConfig:
    speech: FindSpeech
    sources: Mapping[str, tuple[CutSettings, CutAtPauses, CutBySubtitles]]
    recompute: bool

    @classmethod
    def from_sources(cls, sources: Mapping[str, Source], recompute: bool) -> "CutConfig | None":
        if not (wanted := {name: (it.cut, it.encoding) for name, it in sources.items() if it.cut}):
            return None
        speech = FindSpeech()
        each = {
            name: (it, CutAtPauses(it, speech), CutBySubtitles(it, encoding)) for name, (it, encoding) in wanted.items()
        }
        return cls(speech, each, recompute)

    @property
    def stages(self) -> list[Stage[Any]]:
        return [self.speech, *(stage for _, *stages in self.sources.values() for stage in stages)]


def cut_recordings(
    probed: ProbedPartition, settings: CutConfig, probing: ProbeConfig, computer: StageRunner
) -> ProbedPartition:
    prober, records = PartitionProber(probing, computer, probed.number), probed.read()
    for stage in {stage.name: stage for stage in settings.stages}.values():
        computer.progress.add(stage.name, seen=pc.count_distinct(records["position"]).as_py())
    plans = {row: plan for source in settings.sources for row, plan in _plans(records, source, settings, prober)}
    if not plans:
        return evolve(probed, reused=True)
    pieces, accounts = [], []
    described = records.select(["position", "id", "source", "audio", "seconds", "verdict"])
    for row, record in enumerate(described.to_pylist()):
        by, cuts = plans.get(row, ("", None))
        if isinstance(cuts, list):
            bounds = settings.sources[record["source"]][0]
            cuts = [_within(it, record["seconds"], bounds) for it in cuts]
            accounts.append(record | {"cut_by": by} | _account(cuts, record["seconds"]))
            pieces += [_piece(row, it, bounds) for it in cuts]
        if isinstance(cuts, BadInput):
            pieces.append({"of": row, "verdict": _verdict(cuts.reason, f"{by}: {cuts.detail}", broken=True)})
        elif not cuts:
            silent = _verdict("no_speech", f"{by} found no speech in it", broken=False)
            pieces.append({"of": row, "verdict": record["verdict"] if cuts is None else silent})
    new = pa.Table.from_pylist(pieces, _PIECES)
    clips, added_rows = expand_to_spans(
        records, new["of"].to_numpy(), new["start_s"], new["end_s"], probing.shares_long_columns
    )
    captions = pc.coalesce(new["captions"].cast(clips["captions"].type), clips["captions"])
    clips = with_columns(clips, {"verdict": new["verdict"], "captions": captions})
    columns = prober.measure(clips, cache_audio=True)
    # What is left out is not decoded, and yet the report counts its hours.
    unheard = pc.coalesce(pc.subtract(new["end_s"], new["start_s"]), clips["seconds"])
    columns["seconds"] = pc.if_else(new["verdict"].is_valid(), unheard, columns["seconds"])
    prober.close()
    return ProbedPartition(
        probed.number,
        (write_columns(probed.scratch, with_columns(clips, columns)),),
        probed.reading,
        {source: rows + probed.added_rows.get(source, 0) for source, rows in added_rows.items()},
        Table.write(probed.scratch, [pa.Table.from_pylist(accounts, RECORDING_SCHEMA)]),
        reused=not prober.computed,
    )


def _plans(
    records: pa.Table, source: str, settings: CutConfig, prober: PartitionProber
) -> Iterator[tuple[int, CutPlan]]:
    """For each of a source's sound recordings, by its row."""
    bounds, at_pauses, by_subtitles = settings.sources[source]
    rows = np.flatnonzero(pc.and_(pc.equal(records["source"], source), records["verdict"].is_null()))
    sidecars, subtitled, bare = SubtitleFinder(), {}, []
    for row, place in zip(rows.tolist(), records.select(["path", "cell"]).take(rows).to_pylist(), strict=True):
        try:
            if sidecar := sidecars.of(place["path"], place["cell"], bounds.subtitles):
                subtitled[row] = sidecar
            else:
                bare.append(row)
        except BadInput as fault:
            yield row, ("its subtitles", fault)
    if bare:
        inputs = records.take(bare)
        inputs = with_columns(inputs, {"key": inputs["content"], "wanted": pa.repeat(True, len(inputs))})
        speech, found = (
            prober.get_or_compute(stage, inputs, settings.recompute) for stage in (settings.speech, at_pauses)
        )
        found = with_columns(found, {name: speech[name] for name in ("reason", "detail")})
        yield from ((row, (CUT_BY_VAD, cuts)) for row, cuts in zip(bare, _cuts(found), strict=True))
    if subtitled:
        inputs = pa.table(list(zip(*((it.path, it.cell, *it.stamp) for it in subtitled.values()), strict=True)), _FILES)
        more = {"wanted": pa.repeat(True, len(inputs)), "seconds": pa.nulls(len(inputs), pa.float64())}
        found = prober.get_or_compute(
            by_subtitles,
            with_columns(inputs, more | {"key": select_in_memory(FILE_KEY_SQL, inputs)[0]}),
            settings.recompute,
        )
        yield from ((row, (it.name, cuts)) for (row, it), cuts in zip(subtitled.items(), _cuts(found), strict=True))


def _cuts(found: pa.Table) -> Iterator[list[cutting.Excerpt] | BadInput]:
    for it in found.select(["reason", "detail", "cuts"]).to_pylist():
        yield (
            BadInput(it["reason"], it["detail"])
            if it["reason"]
            else [cutting.Excerpt(*x) for x in json.loads(it["cuts"])]
        )


def _within(it: cutting.Excerpt, seconds: float, bounds: CutSettings) -> cutting.Excerpt:
    """A last cue often stays on the screen past the recording's end."""
    if it.end <= (end := math.ceil(seconds * 1000)):
        return it
    if it.start >= end:
        return it._replace(reason="bad_span")
    return it._replace(end=end, reason=cutting.length_reject_reason(end - it.start, *bounds.bounds_ms))


def _verdict(reason: str, detail: str, *, broken: bool) -> dict[str, Any]:
    """Return a verdict in the form that a record's own has. Arrow cannot mix dicts and tuples in one column."""
    return {"reason": reason, "detail": detail, "broken": broken}


def _piece(row: int, it: cutting.Excerpt, bounds: CutSettings) -> dict[str, Any]:
    start_s, end_s = it.start / 1000, it.end / 1000
    why = {
        "too_short": f"is under {bounds.min_seconds:g} s, and cannot be joined to its neighbours",
        "too_long": f"is one subtitle of over {bounds.max_seconds:g} s",
        "bad_span": "is a subtitle that lies past the recording's end",
    }
    verdict = None
    if it.reason:
        detail = f"{start_s:.2f} s to {end_s:.2f} s {why[it.reason]}"
        verdict = _verdict(it.reason, detail, broken=it.reason == "bad_span")
    return {"of": row, "start_s": start_s, "end_s": end_s, "captions": [it.text] * bool(it.text), "verdict": verdict}


def _account(cuts: list[cutting.Excerpt], seconds: float) -> dict[str, float]:
    parts = dict.fromkeys(("kept", "too_short", "too_long"), 0.0)
    for it in (it for it in cuts if it.reason != "bad_span"):
        parts[it.reason or "kept"] += min(it.end / 1000, seconds) - it.start / 1000
    parts["silent"] = max(seconds - sum(parts.values()), 0)
    rounded = {name: round(part, 3) for name, part in (parts | {"seconds": seconds}).items()}
    return rounded | {"clips": sum(not it.reason for it in cuts)}
