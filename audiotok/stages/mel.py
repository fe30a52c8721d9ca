"""The `mel` stage, which stores a mel spectrogram of the start of each clip as an 8-bit image.

The images are equal to those of the `Mel` class in the diffusers library, and the settings have the same names.

A *stage* computes a dict of column values for each clip, and these are stored. A *recipe* is the user's YAML file.
"""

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

POWER_FLOOR = 1e-10  # keeps the logarithm finite
RESAMPLER_REACH_SECONDS = 0.1  # the resampler's filter reads up to this far past the last sample that it outputs
_FRAMES_PER_CHUNK = 64  # few enough for a chunk's spectra to stay in the CPU's cache


@register_stage("mel")
class MelSettings(StageSettings):
    """The keys of `stages.mel` in a recipe."""

    order = 1

    x_res: int = Field(384, ge=1, le=16_384)  # the image's width, in frames
    y_res: int = Field(256, ge=1, le=4096)  # the image's height, in mel bands
    sample_rate: int = Field(22_050, ge=1000, le=384_000)
    n_fft: int = Field(2048, ge=16, le=32_768)
    hop_length: int = Field(1024, ge=1, le=32_768)
    top_db: int = Field(80, ge=1)  # the dynamic range: a pixel this far below the loudest one is 0

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        return [MelStage(self)]


class MelStage(ClipStage):
    """A stage that computes a uint8 image of shape [y_res, x_res]. A clip too short to fill it is padded with zeros."""

    kind = "mel"
    revision = 1

    def __init__(self, settings: MelSettings) -> None:
        self.settings = settings
        self.schema = pa.schema([array_field("mel", "u1", (settings.y_res, settings.x_res))])
        self.rate_hz = settings.sample_rate
        # N samples give `1 + N // hop_length` centred frames, so this is the most that gives `x_res` frames.
        self._max_samples = settings.x_res * settings.hop_length - 1
        self.max_seconds = self._max_samples / self.rate_hz + RESAMPLER_REACH_SECONDS

    def identity(self) -> dict[str, Any]:
        """Return the settings that affect the image. Stored images are reused only while these stay the same."""
        return self.settings.model_dump(exclude={"kind"})

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        """Return `{"mel": image}` for the start of a clip, which is given as blocks of mono samples."""
        samples = np.concatenate(list(blocks))[: self._max_samples]
        mel_power = self._mel_power(samples)
        return {"mel": _power_to_image(mel_power, self.settings.top_db)}

    def _mel_power(self, samples: Samples) -> NDArray[np.float32]:
        """Return the power in each mel band of each frame, with shape [y_res, x_res]. Frames are centred."""
        settings = self.settings
        n_fft = settings.n_fft
        hop = settings.hop_length

        # Frames that hold only padding have no power, so the FFT skips them.
        frames_with_audio = min(settings.x_res, (len(samples) + n_fft // 2) // hop + 1)
        padded_length = (frames_with_audio - 1) * hop + n_fft
        padded = np.pad(samples, (n_fft // 2, n_fft))[:padded_length]

        window = hann_window(n_fft, n_fft)
        filterbank = mel_bands(self.rate_hz, n_fft, settings.y_res, 0, self.rate_hz / 2)  # [y_res, FFT bins]
        mel_power = np.zeros((settings.y_res, settings.x_res), np.float32)
        for start in range(0, frames_with_audio, _FRAMES_PER_CHUNK):
            end = min(start + _FRAMES_PER_CHUNK, frames_with_audio)
            spectra = magnitudes(padded[start * hop : (end - 1) * hop + n_fft], window, hop)  # [frames, FFT bins]
            mel_power[:, start:end] = filterbank @ np.square(spectra.T, order="C")
        return mel_power


def _power_to_image(power: NDArray[np.float32], top_db: int) -> NDArray[np.uint8]:
    """Map power to pixels on a decibel scale, where the maximum is 255 and `top_db` below the maximum is 0."""
    power = power.clip(min=POWER_FLOOR)
    decibels = 10 * np.log10(power / power.max())
    pixels = ((decibels + top_db) * (255 / top_db)).clip(0, 255)
    image: NDArray[np.uint8] = (pixels + 0.5).astype(np.uint8)  # adding 0.5 rounds to the nearest integer
    return image


def mel_image(path: str | os.PathLike[str], **settings: int) -> NDArray[np.uint8]:
    """Return the mel spectrogram of the start of an audio file, as a uint8 image of shape [y_res, x_res].

    Row 0 is the lowest band. `settings` may be `x_res`, `y_res`, `sample_rate`, `n_fft`, `hop_length` and `top_db`, as
    for the `mel` stage.
    """
    stage = MelStage(MelSettings(**settings))
    blocks = decode_user_path(path, stage.max_seconds)
    result = stage.process_clip(resample_to_mono(blocks, stage.rate_hz))
    image: NDArray[np.uint8] = result["mel"]
    return image
