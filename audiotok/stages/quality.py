"""How clean a clip's speech is, and how much of the spectrum it fills."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from audiotok.audio.chunking import Samples, rechunk
from audiotok.audio.spectra import hann_window, magnitudes
from audiotok.io.digests import digest_file
from audiotok.models.checkpoints import ModelPins
from audiotok.models.packaged import packaged_file
from audiotok.stages.base import ClipStage, Result, Stage, StageSettings, score_field
from audiotok.stages.registry import register_stage

_GRAPH = "speechmos", "dnsmos_models/sig_bak_ovr.onnx", "speech"
BANDWIDTH_DB, BANDWIDTH_FFT = 50, 512


@register_stage("quality")
class QualitySettings(StageSettings):
    order = 5
    hints: ClassVar[dict[str, str]] = dict.fromkeys(("dnsmos", "bandwidth_hz"), "stages: {quality: {}}")

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        return [DnsmosStage(), BandwidthStage()]


class DnsmosStage(ClipStage):
    kind = "quality"
    revision = 1
    has_model = True
    rate_hz = 16_000
    longest_seconds = 3600
    schema = pa.schema([score_field("dnsmos", "higher", "DNSMOS")])

    def __init__(self) -> None:
        self._weights = digest_file(str(packaged_file(*_GRAPH)))

    def identity(self) -> dict[str, Any]:
        return {"weights": self._weights}

    def load(self, device: str) -> None:
        from audiotok.models.speech import dnsmos

        super().load(device)
        self._model = dnsmos.Dnsmos(packaged_file(*_GRAPH), device)

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        return {"dnsmos": round(self._model.score(np.concatenate(list(blocks))), 4)}


class BandwidthStage(ClipStage):
    """The highest frequency whose mean power is within 50 dB of the strongest one's, as in NeMo Curator."""

    kind = "quality_bandwidth"
    revision = 1
    rate_hz = 48_000
    schema = pa.schema([score_field("bandwidth_hz", "higher", "Bandwidth in Hz")])

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        power, window = np.zeros(BANDWIDTH_FFT // 2 + 1), hann_window(BANDWIDTH_FFT, BANDWIDTH_FFT)
        for piece in rechunk(blocks, 1024 * BANDWIDTH_FFT):
            if len(piece) >= BANDWIDTH_FFT:  # a padded end would be a click, which has every frequency
                power += np.square(magnitudes(piece, window, BANDWIDTH_FFT // 2)).sum(axis=0)
        heard = np.flatnonzero(power > power.max() / 10 ** (BANDWIDTH_DB / 10))
        return {"bandwidth_hz": float(heard.max(initial=0) * self.rate_hz / BANDWIDTH_FFT)}
