"""The two stages behind a recipe's `loudness` key, which normalises every clip to a target in LUFS.

The first stage measures each clip. The second computes a gain from that measurement, so a new target decodes no audio
to measure it again. Every later stage receives the audio with the gain applied.

The column `lufs` is the loudness of the clip's channels as recorded. Stages and exports receive the *mix*, which is the
mean of the channels, so the gain is computed from the loudness of the mix.

A *stage* computes a dict of column values for each clip. These are stored under the stage's *fingerprint*, a hash that
includes its `identity()`. A *recipe* is the user's YAML file. A *shortcut* is a cheap stage that derives another
stage's results from results that are already stored.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import log10
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import soundfile

from audiotok.audio.blocks import BLOCK_SAMPLES, AudioBlock, MonoResampler
from audiotok.audio.chunking import Samples, rechunk
from audiotok.audio.lufs import RATE_HZ, SILENT_LUFS, VORBIS_WEIGHTS, LoudnessMeter, loudness_and_peak
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput
from audiotok.stages.base import AudioStage, Result, Stage, StageOutput, hidden_field

PEAK_CEILING_DB = -1.0  # below full scale, because resampling can raise the peaks


class LoudnessStage(AudioStage):
    """A stage that measures the loudness of a clip's channels, and the loudness and peak amplitude of their mix."""

    kind = "loudness"
    revision = 2
    rate_hz = RATE_HZ
    schema = pa.schema(
        [
            pa.field("lufs", pa.float64(), metadata={"title": "LUFS as recorded"}),  # null if only the LFE has sound
            hidden_field("mix_lufs", pa.float64()),
            hidden_field("peak", pa.float64()),
        ]
    )

    def shortcuts(self) -> list[Stage[Any]]:
        """Return the stage that takes over the measurements of mono clips from the first revision."""
        return [MonoLoudnessShortcut(self)]

    def resample(self, blocks: Iterator[AudioBlock]) -> Iterator[Samples]:
        """Yield a clip at `rate_hz` as [time, columns]: first the mix, and then each channel unless it is mono."""
        first_block = next(blocks)
        channels = first_block.samples.shape[1]
        separate_channels = range(channels if channels > 1 else 0)
        resamplers = [MonoResampler(RATE_HZ) for _ in range(1 + len(separate_channels))]
        # Upsampling many channels from a low rate multiplies the size, so the blocks are cut to limit the output.
        input_rate_hz = first_block.rate_hz
        chunk_samples = max(BLOCK_SAMPLES * input_rate_hz // (RATE_HZ * len(resamplers)), 1)
        for block in chain([first_block], blocks):
            for chunk in rechunk([block.samples], chunk_samples):
                columns = [chunk, *(chunk[:, [channel]] for channel in separate_channels)]
                outputs = [
                    resampler.process(AudioBlock(column, input_rate_hz))
                    for resampler, column in zip(resamplers, columns, strict=True)
                ]
                yield from _side_by_side(outputs)
        yield from _side_by_side([resampler.flush() for resampler in resamplers])

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Yield each clip's measurements, or a rejection if its mix is silent or it cannot be decoded."""
        for reference, blocks in zip(batch, self.clips(batch), strict=True):
            try:
                yield _measure(reference, blocks)
            except BadInput as rejection:
                yield rejection


def _side_by_side(streams: Sequence[Iterator[Samples]]) -> Iterator[Samples]:
    """Join mono streams whose blocks have the same sizes into one stream of [time, columns]."""
    for columns in zip(*streams, strict=True):
        yield np.stack(columns).T  # Transposing keeps each column contiguous.


def _measure(reference: AudioRef, blocks: Iterator[Samples]) -> Result:
    """Measure the blocks that `LoudnessStage.resample` gives for one clip. Raise BadInput if the mix is silent."""
    first_block = next(blocks)
    channel_meter = LoudnessMeter(channels=first_block.shape[1] - 1)

    def mix_blocks() -> Iterator[Samples]:
        """Yield the mix, and give the separate channels to their meter on the way."""
        for block in chain([first_block], blocks):
            if channel_meter.channels:
                channel_meter.add(block[:, 1:])
            yield block[:, 0]

    mix_lufs, peak = loudness_and_peak(mix_blocks())
    if mix_lufs is None:
        raise BadInput("silent", f"it is under {SILENT_LUFS} LUFS throughout, and so has no loudness to set")

    lufs: float | None = mix_lufs
    if channel_meter.channels:
        has_vorbis_order = channel_meter.channels in VORBIS_WEIGHTS and _is_vorbis(reference)
        lufs = channel_meter.loudness(VORBIS_WEIGHTS[channel_meter.channels] if has_vorbis_order else None)

    return {"lufs": None if lufs is None else round(lufs, 3), "mix_lufs": round(mix_lufs, 3), "peak": peak}


def _is_vorbis(reference: AudioRef) -> bool:
    """Return True if libsndfile decodes the clip as Vorbis. Unlike FFmpeg, it leaves the channels in Vorbis's order."""
    with AudioOpener([reference.recording]).file(reference) as file:
        try:
            return bool(soundfile.info(file).subtype == "VORBIS")
        except soundfile.LibsndfileError:
            return False


class MixLoudnessStage(Stage[AudioRef]):
    """The first revision of `LoudnessStage`, whose `lufs` was that of the mix. It exists to find its old results."""

    kind = LoudnessStage.kind
    revision = 1
    schema = pa.schema([("lufs", pa.float64()), ("peak", pa.float64())])

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result]:
        raise NotImplementedError("This stage is never run.")


class MonoLoudnessShortcut(Stage[tuple[float, float]]):
    """A shortcut that keeps the first revision's measurement of a clip with one channel, which is its own mix."""

    kind = LoudnessStage.kind
    schema = LoudnessStage.schema

    def __init__(self, stage: LoudnessStage) -> None:
        """Produce the results of `stage`, under its name and fingerprint."""
        self.name = stage.name
        self.fingerprint = stage.fingerprint
        first_revision = MixLoudnessStage()
        self.reads = (StageOutput(first_revision, "lufs"), StageOutput(first_revision, "peak"))

    def accepts(self, inputs: pa.Table) -> pa.ChunkedArray:
        """Return a mask of the clips that have one channel, or are one selected channel of a recording."""
        return pc.or_kleene(pc.equal(inputs["channels"], 1), inputs["channel"].is_valid())

    def process(self, batch: Sequence[tuple[float, float]]) -> Iterator[Result]:
        for lufs, peak in batch:
            yield {"lufs": lufs, "mix_lufs": lufs, "peak": peak}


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
        self.reads = (StageOutput(loudness_stage, "mix_lufs"), StageOutput(loudness_stage, "peak"))
        self._target_lufs = target_lufs

    def identity(self) -> dict[str, Any]:
        """Return all that affects a gain: how the loudness was measured, and the target.

        The mix is still measured as in the first revision, so the gains that were stored then remain valid.
        """
        return {"measured": MixLoudnessStage().fingerprint, "target_lufs": self._target_lufs}

    def process(self, batch: Sequence[tuple[float, float]]) -> Iterator[Result]:
        """Yield the gain for each mix's (loudness in LUFS, peak), with a warning if the peak limits the gain."""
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
