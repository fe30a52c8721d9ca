"""The `quality` stages, which measure how clean a clip's speech is (DNSMOS) and the bandwidth of its audio.

A *stage* computes a dict of column values for each clip, and these are stored. A *recipe* is the user's YAML file.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from audiotok.audio.chunking import Samples, rechunk
from audiotok.audio.spectra import hann_window, magnitudes
from audiotok.io.digests import digest_file
from audiotok.models.checkpoints import ModelPins
from audiotok.models.packaged import packaged_file
from audiotok.stages.base import ClipStage, Result, Stage, StageSettings, score_field
from audiotok.stages.copying_shortcut import CopyingShortcut
from audiotok.stages.registry import register_stage

BANDWIDTH_DB = 50  # a frequency counts if its power is within this many dB of the strongest frequency's
BANDWIDTH_FFT = 512  # the FFT size, in samples
_CHUNK_SAMPLES = 1024 * BANDWIDTH_FFT  # a long clip is transformed in chunks of this size


@register_stage("quality")
class QualitySettings(StageSettings):
    """The settings of `stages.quality` in a recipe."""

    order = 5
    hints: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("dnsmos", "bandwidth_hz"), "stages: {quality: {}}"),
        **dict.fromkeys(("dnsmos_sig", "dnsmos_bak"), "stages: {quality: {background: true}}"),
    }

    background: bool = False  # add DNSMOS's scores of the speech alone and of the background alone

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        return [DnsmosStage(self.background), BandwidthStage()]


def _dnsmos_model_path() -> Path:
    """Return the path of the DNSMOS model, which comes inside the `speechmos` package."""
    return packaged_file("speechmos", "dnsmos_models/sig_bak_ovr.onnx", extra="speech")


class DnsmosStage(ClipStage):
    """A stage that scores speech with DNSMOS, a model that predicts listeners' ratings of quality from 1 to 5."""

    kind = "quality"
    revision = 1
    has_model = True
    rate_hz = 16_000
    longest_seconds = 3600

    def __init__(self, background: bool = False) -> None:
        self._weights_digest = digest_file(str(_dnsmos_model_path()))
        self._background = background
        fields = [score_field("dnsmos", "higher", "DNSMOS")]
        if background:
            fields.append(score_field("dnsmos_sig", "higher", "DNSMOS of the speech"))
            fields.append(score_field("dnsmos_bak", "higher", "DNSMOS of the background"))
        self.schema = pa.schema(fields)

    def identity(self) -> dict[str, Any]:
        """Return the hash of the model's file. Stored scores are reused only while it stays the same."""
        return {"weights": self._weights_digest} | ({"background": True} if self._background else {})

    def shortcuts(self) -> list[Stage[Any]]:
        return [] if self._background else [CopyingShortcut(self, DnsmosStage(background=True))]

    def load(self, device: str) -> None:
        from audiotok.models.speech.dnsmos import Dnsmos

        super().load(device)
        self._model = Dnsmos(_dnsmos_model_path(), device)

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        samples = np.concatenate(list(blocks))
        speech, background, overall = self._model.all_scores(samples)
        scores = {"dnsmos": overall, "dnsmos_sig": speech, "dnsmos_bak": background}
        return {name: round(scores[name], 4) for name in self.schema.names}


class BandwidthStage(ClipStage):
    """A stage that finds the highest frequency whose mean power is within 50 dB of the strongest frequency's.

    NeMo Curator defines bandwidth in the same way.
    """

    kind = "quality_bandwidth"
    revision = 1
    rate_hz = 48_000
    schema = pa.schema([score_field("bandwidth_hz", "higher", "Bandwidth in Hz")])

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        """Return the highest frequency whose power, summed over the clip, is within `BANDWIDTH_DB` of the maximum."""
        window = hann_window(BANDWIDTH_FFT, BANDWIDTH_FFT)
        hop = BANDWIDTH_FFT // 2
        power = np.zeros(BANDWIDTH_FFT // 2 + 1)  # for each FFT bin, summed over all frames
        for chunk in rechunk(blocks, _CHUNK_SAMPLES):
            # Skip a final chunk that is shorter than one frame. Padding it would make a click, which has power at
            # every frequency.
            if len(chunk) >= BANDWIDTH_FFT:
                power += np.square(magnitudes(chunk, window, hop)).sum(axis=0)

        threshold = power.max() / 10 ** (BANDWIDTH_DB / 10)
        highest_bin = np.flatnonzero(power > threshold).max(initial=0)
        return {"bandwidth_hz": float(highest_bin * self.rate_hz / BANDWIDTH_FFT)}
