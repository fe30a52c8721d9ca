"""The recipe's `loudness`. A clip is measured once, and a target gives it one gain, which every later stage hears."""

from collections.abc import Iterator, Sequence
from math import log10
from typing import Any

import pyarrow as pa

from audiotok.audio.chunking import Samples
from audiotok.audio.lufs import RATE_HZ, SILENT_LUFS, loudness_and_peak
from audiotok.errors import BadInput
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput, hidden_field

PEAK_CEILING_DB = -1.0  # which leaves room for the peaks that resampling makes


class LoudnessStage(ClipStage):
    kind = "loudness"
    revision = 1
    rate_hz = RATE_HZ
    schema = pa.schema(
        [pa.field("lufs", pa.float64(), metadata={"title": "LUFS as recorded"}), hidden_field("peak", pa.float64())]
    )

    def process_clip(self, blocks: Iterator[Samples]) -> Result | BadInput:
        lufs, peak = loudness_and_peak(blocks)
        if lufs is None:
            return BadInput("silent", f"it is under {SILENT_LUFS} LUFS throughout, and so has no loudness to set")
        return {"lufs": round(lufs, 3), "peak": peak}


class GainStage(Stage[tuple[float, float]]):
    kind = "loudness_gain"
    revision = 1
    amends = "gain_db"
    warns = True
    schema = pa.schema(
        [pa.field("gain_db", pa.float64(), metadata={"title": "Gain in dB"}), hidden_field("warning", pa.string())]
    )

    def __init__(self, measured: LoudnessStage, target: float) -> None:
        self.reads = StageOutput(measured, "lufs"), StageOutput(measured, "peak")
        self._measured, self._target = measured, target

    def identity(self) -> dict[str, Any]:
        return {"measured": self._measured.fingerprint, "target_lufs": self._target}

    def process(self, batch: Sequence[tuple[float, float]]) -> Iterator[Result]:
        for lufs, peak in batch:
            wanted, most = self._target - lufs, PEAK_CEILING_DB - 20 * log10(peak)
            warning = f"Clips that stay under {self._target:g} LUFS, since their peaks would clip"
            yield {"gain_db": round(min(wanted, most), 2) + 0.0, "warning": warning if most < wanted else None}


def loudness_stages(target: float) -> list[Stage[Any]]:
    return [measured := LoudnessStage(), GainStage(measured, target)]
