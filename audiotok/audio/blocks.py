"""A stretch of decoded sound, and the making of one stream from unlike stretches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import soxr

from audiotok.audio.pieces import Samples, in_pieces

BLOCK_SAMPLES = 1 << 20  # over all channels


@dataclass(frozen=True)
class Block:
    samples: Samples  # [time, channels]
    rate_hz: int
    repair: str | None = None  # what had to be done to the file, here or before, for this to be its sound

    def mono(self) -> Samples:
        channels = self.samples.T
        if len(channels) == 1:
            return self.samples[:, 0]
        # Several times faster than a mean over the short axis.
        return np.asarray(sum(channels[1:], channels[0]) / np.float32(len(channels)))


def resampled(blocks: Iterable[Block], rate_hz: int) -> Iterator[Samples]:
    """Yield the channels' mean at `rate_hz`: at least one sample, however short the clip."""
    resampler = None
    count = 0
    for block in blocks:
        if block.rate_hz == rate_hz:
            yield block.mono()
            continue
        resampler = resampler or soxr.ResampleStream(block.rate_hz, rate_hz, 1, quality="HQ")
        # Cut so that even a very low rate grows into blocks of the usual size.
        for piece in in_pieces([block.mono()], max(BLOCK_SAMPLES * block.rate_hz // rate_hz, 1)):
            samples = resampler.resample_chunk(piece)
            count += len(samples)
            yield samples
    if resampler is not None:
        rest = resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        yield rest if count + len(rest) else np.zeros(1, np.float32)


def conformed(blocks: Iterable[Block]) -> Iterator[Block]:
    """All at the first one's rate and channels. Once one has a repair, all that follow have."""
    first = repair = None
    for form, alike in groupby(blocks, lambda block: (block.rate_hz, block.samples.shape[1])):
        rate_hz, channels = first = first or form
        if form == first:
            for block in alike:
                repair = repair or block.repair
                yield Block(block.samples, rate_hz, repair)
            continue
        repair = repair or "its rate or channels change midway, and were brought to those of its start"
        for mono in filter(len, resampled(alike, rate_hz)):
            yield Block(np.repeat(mono[:, None], channels, axis=1), rate_hz, repair)


def gathered(blocks: Iterable[Block]) -> Iterator[Block]:
    """Short blocks that are alike, joined to the usual size."""
    for (rate_hz, repair, _), alike in groupby(blocks, lambda it: (it.rate_hz, it.repair, it.samples.shape[1])):
        waiting, count = [], 0
        for block in alike:
            waiting.append(block.samples)
            if (count := count + block.samples.size) >= BLOCK_SAMPLES:
                yield Block(np.concatenate(waiting), rate_hz, repair)
                waiting, count = [], 0
        if waiting:
            yield Block(np.concatenate(waiting), rate_hz, repair)
