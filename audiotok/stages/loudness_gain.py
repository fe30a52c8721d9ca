"""The two stages behind a recipe's `loudness` key, which normalises every clip to a target in LUFS.

The first stage measures each clip. The second computes a gain from that measurement, so a new target decodes no audio
to measure it again. Every later stage receives the audio with the gain applied.

A *stage* computes a dict of column values for each clip. These are stored under the stage's *fingerprint*, a hash that
includes its `identity()`. A *recipe* is the user's YAML file.
"""

from collections.abc import Iterator, Sequence
from math import log10
from typing import Any

import pyarrow as pa

from audiotok.audio.chunking import Samples
from audiotok.audio.lufs import RATE_HZ, SILENT_LUFS, loudness_and_peak
from audiotok.errors import BadInput
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput, hidden_field

PEAK_CEILING_DB = -1.0  # below full scale, because resampling can raise the peaks


class LoudnessStage(ClipStage):
    """A stage that measures a clip's loudness in LUFS and its peak amplitude."""

    kind = "loudness"
    revision = 1
    rate_hz = RATE_HZ
    schema = pa.schema(
        [
            pa.field("lufs", pa.float64(), metadata={"title": "LUFS as recorded"}),
            hidden_field("peak", pa.float64()),
        ]
    )

    def process_clip(self, blocks: Iterator[Samples]) -> Result | BadInput:
        """Return the clip's loudness in LUFS and its peak, or a rejection if it is silent."""
        lufs, peak = loudness_and_peak(blocks)
        if lufs is None:
            return BadInput("silent", f"it is under {SILENT_LUFS} LUFS throughout, and so has no loudness to set")
        return {"lufs": round(lufs, 3), "peak": peak}


class GainStage(Stage[tuple[float, float]]):
    """A stage that computes the gain that brings a clip to the target loudness, or as close as its peak allows."""

    kind = "loudness_gain"
    revision = 1
    amends = "gain_db"
    warns = True
    schema = pa.schema(
        [
            pa.field("gain_db", pa.float64(), metadata={"title": "Gain in dB"}),
            hidden_field("warning", pa.string()),
        ]
    )

    def __init__(self, loudness_stage: LoudnessStage, target_lufs: float) -> None:
        self.reads = (StageOutput(loudness_stage, "lufs"), StageOutput(loudness_stage, "peak"))
        self._loudness_stage = loudness_stage
        self._target_lufs = target_lufs

    def identity(self) -> dict[str, Any]:
        """Return all that affects a gain: how the loudness was measured, and the target."""
        return {"measured": self._loudness_stage.fingerprint, "target_lufs": self._target_lufs}

    def process(self, batch: Sequence[tuple[float, float]]) -> Iterator[Result]:
        """Yield the gain for each clip's (loudness in LUFS, peak), with a warning if the peak limits the gain."""
        warning = f"Clips that stay under {self._target_lufs:g} LUFS, since their peaks would clip"
        for lufs, peak in batch:
            wanted_gain_db = self._target_lufs - lufs
            max_gain_db = PEAK_CEILING_DB - 20 * log10(peak)
            is_limited_by_peak = max_gain_db < wanted_gain_db
            gain_db = round(min(wanted_gain_db, max_gain_db), 2) + 0.0  # adding 0.0 turns -0.0 into 0.0
            yield {"gain_db": gain_db, "warning": warning if is_limited_by_peak else None}


def loudness_stages(target: float) -> list[Stage[Any]]:
    """Return the stage that measures loudness and the stage that computes the gain to reach `target`, in LUFS."""
    loudness_stage = LoudnessStage()
    return [loudness_stage, GainStage(loudness_stage, target)]
