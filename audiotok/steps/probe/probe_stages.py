"""The stages before any other: the digest of a clip's bytes, then the facts of its sound."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from audiotok.audio import acoustic_fingerprint
from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.audio.blocks import AudioBlock, resample_to_mono
from audiotok.audio.decode import DECODER_REASONS
from audiotok.audio.decoded_cache import FILE_BYTES_SUBFOLDER, CacheEntryWriter
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput
from audiotok.io import files
from audiotok.io.digests import digest_stream
from audiotok.stages.base import Result, Stage

DOWNLOAD_THREADS = 8
MIN_MONO_ENERGY_RATIO = 0.01  # of the channels' own power. One sound in 64 channels keeps more.
CLIPPED_LEVEL = 0.99  # low enough to take in the largest 8-bit sample


class Digest(Stage[AudioRef]):
    """Keyed by a file's place and stamp, so an unchanged file is never opened again."""

    kind = "digest"
    revision = 1
    schema = pa.schema({"digest": pa.string()})

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        opener = AudioOpener(batch)

        def digest(reference: AudioRef) -> Result | BadInput:
            try:
                if not reference.cache or _is_download(reference):
                    with opener.file(reference) as file:
                        return {"digest": digest_stream(file)}
                with CacheEntryWriter(reference.cache, FILE_BYTES_SUBFOLDER) as copy:
                    with opener.file(reference) as file:
                        found = digest_stream(file, copy.write)
                    copy.commit(found)
                    return {"digest": found}
            except BadInput as fault:
                return fault

        # This stage is the one that downloads. Cells go in order, so that each row group is read once.
        if all(map(_is_download, batch)):
            with ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
                yield from threads.map(digest, batch)
        else:
            yield from map(digest, batch)


def _is_download(reference: AudioRef) -> bool:
    return files.is_remote(reference.uri) and not reference.cell


class Probe(Stage[AudioRef]):
    kind = "probe"
    revision = 2  # raise it with any change to the decoder, which must then name a `repair` wherever its sound is new
    guards_decoder = True
    schema = pa.schema(AUDIO_STAT_TYPES | {"soundprint": pa.binary(), "repair": pa.string()})
    hang_seconds = 60.0  # of processor time with no block decoded; waiting on a slow disk does not count

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """A decoder cannot tell a failed read from a broken file. So its fault stands only if it comes twice."""
        first, second = (AudioOpener(batch, on_block=self._wind_watchdog) for _ in range(2))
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

    def _outcome(self, opener: AudioOpener, reference: AudioRef) -> Result | BadInput:
        self._wind_watchdog()
        try:
            return self._result(opener, reference)
        except BadInput as fault:
            return fault

    def _result(self, opener: AudioOpener, reference: AudioRef) -> Result:
        blocks, stash = opener.blocks(reference), reference.cache
        return measure_audio(stash.tee(blocks, reference.content) if stash and reference.content else blocks)

    def _wind_watchdog(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, self.hang_seconds)  # SIGPROF ends the worker, even inside C code


class HeaderProbe(Probe):
    """Of a whole recording, for the rows that count in its samples or name one of its channels."""

    kind = "form"
    schema = pa.schema({name: AUDIO_STAT_TYPES[name] for name in ("sample_rate", "channels")})

    def _result(self, opener: AudioOpener, reference: AudioRef) -> Result:
        first, *_ = opener.blocks(reference, max_seconds=0)
        return {"sample_rate": first.rate_hz, "channels": first.samples.shape[1]}


def measure_audio(blocks: Iterable[AudioBlock]) -> Result:
    """Peak and RMS are of the channels' mean, which is what the stages get. Clipping is over all channels."""
    frames = clipped = 0
    peak = energy = channels_energy = 0.0
    start = []
    for block in blocks:
        mono = block.mono()
        if (wanted := acoustic_fingerprint.MAX_SECONDS * block.rate_hz - frames) > 0:
            start.append(AudioBlock(mono[:wanted, None], block.rate_hz))
        frames += len(mono)
        clipped += int(np.count_nonzero(np.abs(block.samples) >= CLIPPED_LEVEL))
        peak = max(peak, float(np.abs(mono).max()))
        energy += float(np.square(mono).sum(dtype=np.float64))
        if (channels := block.samples.shape[1]) > 1:
            channels_energy += float(np.square(block.samples).sum(dtype=np.float64)) / channels
    if energy < MIN_MONO_ENERGY_RATIO * channels_energy:
        raise BadInput(
            "inverted_channels", "its channels cancel when mixed. Set `channel: 0` on its source to keep one."
        )
    if not peak:
        raise BadInput("silent", "every sample is zero")
    return {
        "seconds": frames / block.rate_hz,
        "sample_rate": block.rate_hz,
        "channels": channels,
        "peak": peak,
        "rms": (energy / frames) ** 0.5,
        "clipped": clipped / (frames * channels),
        "repair": block.repair,
        "soundprint": acoustic_fingerprint.acoustic_fingerprint(
            np.concatenate(list(resample_to_mono(start, acoustic_fingerprint.RATE_HZ)))
        ),
    }
