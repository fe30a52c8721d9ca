"""Blocks of decoded audio, and functions that resample and join a stream of blocks.

A decoder yields a clip as a stream of blocks, so that a long recording never has to be in memory all at once.
A *repair* is a note on a block which says how a defect of the file was worked around.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import soxr

from audiotok.audio.chunking import Samples, rechunk

BLOCK_SAMPLES = 1 << 20  # The usual size of a block, counted over all its channels.


@dataclass(frozen=True)
class AudioBlock:
    """Consecutive decoded samples of one clip."""

    samples: Samples  # [time, channels]
    rate_hz: int
    # How the decoder worked around a defect of the file, in this block or an earlier one. None if it did not have to.
    repair: str | None = None

    def mono(self) -> Samples:
        """Return the mean of the channels, [time]. It is computed only once."""
        return self._mono

    @cached_property
    def _mono(self) -> Samples:
        channels = self.samples.T
        if len(channels) == 1:
            return self.samples[:, 0]
        # Adding the channels one by one is several times faster than `mean` over the short axis.
        total = sum(channels[1:], start=channels[0])
        return np.asarray(total / np.float32(len(channels)))


class MonoResampler:
    """A streaming converter from one clip's blocks to mono samples at `rate_hz`.

    Call `process` for each block in order, and then `flush`. Even the shortest clip gives at least one sample.
    Input after the first `max_seconds` is ignored.
    """

    def __init__(self, rate_hz: int, max_seconds: float | None = None) -> None:
        self._rate_hz = rate_hz
        self._max_seconds = max_seconds
        self._stream: soxr.ResampleStream | None = None  # Stays None if the clip already has the right rate.
        self._input_count = 0
        self._output_count = 0

    def process(self, block: AudioBlock) -> Iterator[Samples]:
        """Mix the clip's next block to mono, resample it, and yield the output samples that are ready.

        Any part of the block that lies after the clip's first `max_seconds` is dropped.
        """
        if self._max_seconds is not None:
            max_input_count = int(self._max_seconds * block.rate_hz) + 1
            remaining = max_input_count - self._input_count
            if remaining <= 0:
                return
            if remaining < len(block.samples):
                block = AudioBlock(block.samples[:remaining], block.rate_hz)
        self._input_count += len(block.samples)

        if block.rate_hz == self._rate_hz:
            yield block.mono()
            return
        if self._stream is None:
            self._stream = soxr.ResampleStream(block.rate_hz, self._rate_hz, 1, quality="HQ")
        # Upsampling from a very low rate multiplies the size. So each chunk gives only about `BLOCK_SAMPLES` of output.
        chunk_samples = max(BLOCK_SAMPLES * block.rate_hz // self._rate_hz, 1)
        for chunk in rechunk([block.mono()], chunk_samples):
            samples = self._stream.resample_chunk(chunk)
            self._output_count += len(samples)
            yield samples

    def flush(self) -> Iterator[Samples]:
        """Yield the samples that the resampler still holds at the end of the clip.

        If the clip is too short to give any output, yield one sample of silence.
        """
        if self._stream is None:
            return
        tail = self._stream.resample_chunk(np.zeros(0, np.float32), last=True)
        if self._output_count + len(tail) == 0:
            tail = np.zeros(1, np.float32)
        yield tail


def resample_to_mono(blocks: Iterable[AudioBlock], rate_hz: int, max_seconds: float | None = None) -> Iterator[Samples]:
    """Yield a clip's first `max_seconds`, or all of it, as mono samples at `rate_hz`."""
    resampler = MonoResampler(rate_hz, max_seconds)
    for block in blocks:
        yield from resampler.process(block)
    yield from resampler.flush()


def _rate_and_channels(block: AudioBlock) -> tuple[int, int]:
    return block.rate_hz, block.samples.shape[1]


def conform_to_first_block(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
    """Convert every block to the sample rate and channel count of the first block.

    A block in another format is mixed to mono, resampled and copied to all channels, which counts as a repair.
    The first repair in the stream is also set on all the blocks after it.
    """
    first_format = None
    repair = None
    for block_format, consecutive_blocks in groupby(blocks, _rate_and_channels):
        if first_format is None:
            first_format = block_format
        rate_hz, channels = first_format
        if block_format == first_format:
            for block in consecutive_blocks:
                repair = repair or block.repair
                yield AudioBlock(block.samples, rate_hz, repair)
        else:
            repair = repair or "its rate or channels change midway, and were brought to those of its start"
            for mono in resample_to_mono(consecutive_blocks, rate_hz):
                if len(mono):
                    yield AudioBlock(np.repeat(mono[:, None], channels, axis=1), rate_hz, repair)


def _rate_channels_and_repair(block: AudioBlock) -> tuple[int, int, str | None]:
    return block.rate_hz, block.samples.shape[1], block.repair


def join_short_blocks(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
    """Join neighbouring blocks that have the same rate, channels and repair into blocks of about `BLOCK_SAMPLES`."""
    for (rate_hz, _, repair), consecutive_blocks in groupby(blocks, _rate_channels_and_repair):
        pending = []
        pending_samples = 0
        for block in consecutive_blocks:
            pending.append(block.samples)
            pending_samples += block.samples.size
            if pending_samples >= BLOCK_SAMPLES:
                yield AudioBlock(np.concatenate(pending), rate_hz, repair)
                pending = []
                pending_samples = 0
        if pending:
            yield AudioBlock(np.concatenate(pending), rate_hz, repair)
