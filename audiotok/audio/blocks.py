"""A stretch of decoded sound, and the making of one stream from unlike stretches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import soxr

from audiotok.audio.chunking import Samples, rechunk

BLOCK_SAMPLES = 1 << 20  # over all channels


@dataclass(frozen=True)
class AudioBlock:
    samples: Samples  # [time, channels]
    rate_hz: int
    repair: str | None = None  # what had to be done to the file, here or before, for this to be its sound

    def mono(self) -> Samples:
        return self._mono

    @cached_property
    def _mono(self) -> Samples:
        channels = self.samples.T
        if len(channels) == 1:
            return self.samples[:, 0]
        # Several times faster than a mean over the short axis.
        return np.asarray(sum(channels[1:], channels[0]) / np.float32(len(channels)))


class MonoResampler:
    """Takes a clip's blocks in turn, and gives the channels' mean at `rate_hz`: at least one sample in all."""

    def __init__(self, rate_hz: int, max_seconds: float | None = None) -> None:
        self._rate_hz, self._max_seconds = rate_hz, max_seconds
        self._stream: soxr.ResampleStream | None = None
        self._taken = self._given = 0

    def take(self, block: AudioBlock) -> Iterator[Samples]:
        if self._max_seconds is not None:
            if (left := int(self._max_seconds * block.rate_hz) + 1 - self._taken) <= 0:
                return
            block = block if left >= len(block.samples) else AudioBlock(block.samples[:left], block.rate_hz)
        self._taken += len(block.samples)
        if block.rate_hz == self._rate_hz:
            yield block.mono()
            return
        self._stream = self._stream or soxr.ResampleStream(block.rate_hz, self._rate_hz, 1, quality="HQ")
        # Cut so that even a very low rate grows into blocks of the usual size.
        for piece in rechunk([block.mono()], max(BLOCK_SAMPLES * block.rate_hz // self._rate_hz, 1)):
            samples = self._stream.resample_chunk(piece)
            self._given += len(samples)
            yield samples

    def end(self) -> Iterator[Samples]:
        if self._stream is not None:
            rest = self._stream.resample_chunk(np.zeros(0, np.float32), last=True)
            yield rest if self._given + len(rest) else np.zeros(1, np.float32)


def resample_to_mono(blocks: Iterable[AudioBlock], rate_hz: int, max_seconds: float | None = None) -> Iterator[Samples]:
    resampler = MonoResampler(rate_hz, max_seconds)
    for block in blocks:
        yield from resampler.take(block)
    yield from resampler.end()


def conform_to_first_block(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
    """All at the first one's rate and channels. Once one has a repair, all that follow have."""
    first = repair = None
    for form, alike in groupby(blocks, lambda block: (block.rate_hz, block.samples.shape[1])):
        rate_hz, channels = first = first or form
        if form == first:
            for block in alike:
                repair = repair or block.repair
                yield AudioBlock(block.samples, rate_hz, repair)
            continue
        repair = repair or "its rate or channels change midway, and were brought to those of its start"
        for mono in filter(len, resample_to_mono(alike, rate_hz)):
            yield AudioBlock(np.repeat(mono[:, None], channels, axis=1), rate_hz, repair)


def join_short_blocks(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
    """Short blocks that are alike, joined to the usual size."""
    for (rate_hz, repair, _), alike in groupby(blocks, lambda it: (it.rate_hz, it.repair, it.samples.shape[1])):
        waiting, count = [], 0
        for block in alike:
            waiting.append(block.samples)
            if (count := count + block.samples.size) >= BLOCK_SAMPLES:
                yield AudioBlock(np.concatenate(waiting), rate_hz, repair)
                waiting, count = [], 0
        if waiting:
            yield AudioBlock(np.concatenate(waiting), rate_hz, repair)
