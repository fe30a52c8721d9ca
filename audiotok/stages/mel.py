"""Mel spectrograms as 8-bit images, equal to those of diffusers' `Mel`."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from audiotok.audio.blocks import resample_to_mono
from audiotok.audio.chunking import Samples
from audiotok.audio.decode import decode_user_path
from audiotok.audio.spectra import hann_window, magnitudes, mel_bands
from audiotok.io.array_cells import array_field
from audiotok.models.checkpoints import ModelPins
from audiotok.stages.base import ClipStage, Result, Stage, StageSettings
from audiotok.stages.registry import register_stage

POWER_FLOOR = 1e-10
RESAMPLER_REACH_SECONDS = 0.1


@register_stage("mel")
class MelSettings(StageSettings):
    order = 1

    x_res: int = Field(384, ge=1, le=16_384)  # frames
    y_res: int = Field(256, ge=1, le=4096)  # bands
    sample_rate: int = Field(22_050, ge=1000, le=384_000)
    n_fft: int = Field(2048, ge=16, le=32_768)
    hop_length: int = Field(1024, ge=1, le=32_768)
    top_db: int = Field(80, ge=1)

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        return [MelStage(self)]


class MelStage(ClipStage):
    kind = "mel"
    revision = 1

    def __init__(self, settings: MelSettings) -> None:
        self.settings = settings
        self.schema = pa.schema([array_field("mel", "u1", (settings.y_res, settings.x_res))])
        self.rate_hz = settings.sample_rate
        self._samples = settings.x_res * settings.hop_length - 1
        self.max_seconds = self._samples / self.rate_hz + RESAMPLER_REACH_SECONDS

    def identity(self) -> dict[str, Any]:
        return self.settings.model_dump(exclude={"kind"})

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        n_fft, hop, top_db = self.settings.n_fft, self.settings.hop_length, self.settings.top_db
        samples = np.concatenate(list(blocks))[: self._samples]
        # Frames that hold only padding have no power, so they are not transformed.
        sounding = min(self.settings.x_res, (len(samples) + n_fft // 2) // hop + 1)
        padded = np.pad(samples, (n_fft // 2, n_fft))[: (sounding - 1) * hop + n_fft]
        power = np.square(magnitudes(padded, hann_window(n_fft, n_fft), hop))
        bands = np.zeros((self.settings.y_res, self.settings.x_res), np.float32)
        bands[:, :sounding] = mel_bands(self.rate_hz, n_fft, self.settings.y_res, 0, self.rate_hz / 2) @ power.T
        bands = bands.clip(min=POWER_FLOOR)
        decibels = 10 * np.log10(bands / bands.max())
        return {"mel": (((decibels + top_db) * (255 / top_db)).clip(0, 255) + 0.5).astype(np.uint8)}


def mel_image(path: str | os.PathLike[str], **settings: int) -> NDArray[np.uint8]:
    """The image of a file's start, [y_res, x_res], with the lowest band in row 0. Takes the mel stage's settings."""
    mel = MelStage(MelSettings(**settings))
    image: NDArray[np.uint8] = mel.process_clip(resample_to_mono(decode_user_path(path, mel.max_seconds), mel.rate_hz))[
        "mel"
    ]
    return image
