"""The two stages that every clip passes: the digest of its bytes, then the facts of its sound."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from audiotok.audio import soundprint
from audiotok.audio.decode import DECODER_REASONS, Block, resampled
from audiotok.audio.facts import FACTS
from audiotok.audio.references import AudioRef, Opener
from audiotok.errors import BadInput, Changed
from audiotok.io import files
from audiotok.io.digests import digest_file
from audiotok.stages.base import Result, Stage

DOWNLOAD_THREADS = 8
CLIPPED_LEVEL = 0.99  # low enough to take in the largest 8-bit sample


class Digest(Stage[AudioRef]):
    """Keyed by a file's place and stamp, so an unchanged file is never opened again."""

    kind = "digest"
    revision = 1
    schema = pa.schema({"digest": pa.string()})

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        opener = Opener(batch)

        def digest(reference: AudioRef) -> Result | BadInput:
            try:
                with opener.local_file(reference) as path:
                    return {"digest": digest_file(path)}
            except Changed as fault:
                return fault

        # This stage is the one that downloads. Cells go in order, so that each row group is read once.
        if all(files.is_remote(reference.uri) and not reference.cell for reference in batch):
            with ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
                yield from threads.map(digest, batch)
        else:
            yield from map(digest, batch)


class Probe(Stage[AudioRef]):
    kind = "probe"
    revision = 1
    guards_decoder = True
    schema = pa.schema(FACTS | {"soundprint": pa.binary()})
    hang_seconds = 60.0  # of processor time with no block decoded; waiting on a slow disk does not count

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """A decoder cannot tell a failed read from a broken file. So its fault stands only if it comes twice."""
        first, second = (Opener(batch, on_block=self._wind_watchdog) for _ in range(2))
        read_through: set[AudioRef] = set()
        try:
            for reference in batch:
                outcome = self._outcome(first, reference)
                if isinstance(outcome, BadInput) and outcome.reason in DECODER_REASONS:
                    if reference.recording not in read_through:
                        read_through.add(reference.recording)
                        next(Digest().process([reference]))  # raises OSError while reads still fail
                    outcome = self._outcome(second, reference)
                yield outcome
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _outcome(self, opener: Opener, reference: AudioRef) -> Result | BadInput:
        self._wind_watchdog()
        try:
            return measure(opener.blocks(reference))
        except BadInput as fault:
            return fault

    def _wind_watchdog(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, self.hang_seconds)  # SIGPROF ends the worker, even inside C code


def measure(blocks: Iterable[Block]) -> Result:
    """Peak and RMS are of the channels' mean, which is what the stages get. Clipping is over all channels."""
    frames = clipped = 0
    peak = energy = 0.0
    start = []
    for block in blocks:
        mono = block.mono()
        if (wanted := soundprint.MAX_SECONDS * block.rate_hz - frames) > 0:
            start.append(Block(mono[:wanted, None], block.rate_hz))
        frames += len(mono)
        clipped += int(np.count_nonzero(np.abs(block.samples) >= CLIPPED_LEVEL))
        peak = max(peak, float(np.abs(mono).max()))
        energy += float(np.square(mono).sum(dtype=np.float64))
    channels = block.samples.shape[1]
    if not peak:
        raise BadInput("silent", "every sample is zero" + (" once the channels are mixed" if channels > 1 else ""))
    return {
        "seconds": frames / block.rate_hz,
        "sample_rate": block.rate_hz,
        "channels": channels,
        "peak": peak,
        "rms": (energy / frames) ** 0.5,
        "clipped": clipped / (frames * channels),
        "soundprint": soundprint.soundprint(np.concatenate(list(resampled(start, soundprint.RATE_HZ)))),
    }
