"""The stages that run before all others: one hashes each file, and one decodes each clip to measure it.

Both leave their work in the decoded-audio cache (`AudioRef.cache`), so that a new clip is read once and decoded once.

A stage is a computation whose results are stored. Its `process` method yields one item for each input of a batch: a
dict with the fields of its `schema`, or a `BadInput` that says why the input is rejected. An `AudioRef` says where a
clip's audio is. Its `cell` is set if the audio is inside an archive or a table, and its `recording` is the whole file.
A frame is one sample of every channel. An acoustic fingerprint summarises how a clip sounds, to find near duplicates.
"""

import signal
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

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
# Channels cancel if their mono mix has less than this share of their mean energy. Audio in 1 of 64 channels keeps more.
MIN_MONO_ENERGY_RATIO = 0.01
CLIPPED_LEVEL = 0.99  # low enough to include the largest 8-bit sample


class Digest(Stage[AudioRef]):
    """A stage that hashes a file's bytes. It is also the stage that downloads remote files.

    Its results are keyed by the file's path, size and modification mark, so an unchanged file is never opened again.
    """

    kind = "digest"
    revision = 1
    schema = pa.schema({"digest": pa.string()})

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Yield the hash of each file, or the reason why it cannot be read. Remote files are downloaded in parallel."""
        opener = AudioOpener(batch)
        if all(_is_whole_remote_file(reference) for reference in batch):
            with ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
                yield from threads.map(partial(_digest_audio, opener), batch)
        else:
            # Audio in a table's cells must be read in order, so that each row group is read once.
            for reference in batch:
                yield _digest_audio(opener, reference)


def _digest_audio(opener: AudioOpener, reference: AudioRef) -> Result | BadInput:
    """Hash one file or cell, and leave a copy of its bytes in the cache for the probe."""
    try:
        if not reference.cache or _is_whole_remote_file(reference):  # the download cache already has a remote file
            with opener.file(reference) as file:
                return {"digest": digest_stream(file)}
        with CacheEntryWriter(reference.cache, FILE_BYTES_SUBFOLDER) as cache_entry:
            with opener.file(reference) as file:
                digest = digest_stream(file, cache_entry.write)
            cache_entry.commit(digest)
            return {"digest": digest}
    except BadInput as error:
        return error


def _is_whole_remote_file(reference: AudioRef) -> bool:
    return files.is_remote(reference.uri) and not reference.cell


class Probe(Stage[AudioRef]):
    """A stage that decodes each clip to measure its length and level, and rejects the clips that are broken."""

    kind = "probe"
    # Raise this with any change to the decoder. The decoder must then name a `repair` wherever its samples are new.
    revision = 2
    guards_decoder = True
    schema = pa.schema(AUDIO_STAT_TYPES | {"soundprint": pa.binary(), "repair": pa.string()})
    # The worker is killed after this much CPU time with no block decoded. Waiting for a slow disk does not count.
    hang_seconds = 60.0

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Yield each clip's measurements, or the reason for rejecting the clip.

        A decoder cannot tell a failed read from a broken file, so a clip is rejected only if decoding fails twice.
        """
        opener = AudioOpener(batch, on_block=self._reset_watchdog)
        retry_opener = AudioOpener(batch, on_block=self._reset_watchdog)
        readable_recordings: set[AudioRef] = set()
        try:
            for reference in batch:
                outcome = self._try_to_measure(opener, reference)
                # The decoder failed. First check that the file itself can be read, and then decode it once more.
                if isinstance(outcome, BadInput) and outcome.reason in DECODER_REASONS:
                    if reference.recording not in readable_recordings:
                        next(Digest().process([reference]))  # reads the whole file, and raises OSError if that fails
                        readable_recordings.add(reference.recording)
                    outcome = self._try_to_measure(retry_opener, reference)
                yield outcome
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)  # stops the watchdog timer

    def _try_to_measure(self, opener: AudioOpener, reference: AudioRef) -> Result | BadInput:
        """Return one clip's measurements, or the `BadInput` that measuring it raised."""
        self._reset_watchdog()
        try:
            return self._measure(opener, reference)
        except BadInput as error:
            return error

    def _measure(self, opener: AudioOpener, reference: AudioRef) -> Result:
        """Decode one clip block by block, and return its measurements. Raise BadInput if it is broken or silent."""
        blocks = opener.blocks(reference)
        if reference.cache and reference.content:
            blocks = reference.cache.tee(blocks, reference.content)  # caches the samples for the later stages
        return measure_audio(blocks)

    def _reset_watchdog(self) -> None:
        """Restart the timer that kills this process after `hang_seconds` of CPU time, in case the decoder hangs."""
        signal.setitimer(signal.ITIMER_PROF, self.hang_seconds)  # SIGPROF ends the worker, even inside C code


class HeaderProbe(Probe):
    """A stage that reads only a recording's sample rate and channel count.

    It is needed for rows that give their span in samples, or that select one channel.
    """

    kind = "form"
    schema = pa.schema({name: AUDIO_STAT_TYPES[name] for name in ("sample_rate", "channels")})

    def _measure(self, opener: AudioOpener, reference: AudioRef) -> Result:
        """Return the sample rate and the channel count, decoding as little of the file as possible."""
        first_block, *_ = opener.blocks(reference, max_seconds=0)
        return {"sample_rate": first_block.rate_hz, "channels": first_block.samples.shape[1]}


def measure_audio(blocks: Iterable[AudioBlock]) -> Result:
    """Return a clip's length, format, level and acoustic fingerprint. Raise BadInput if its mono mix is silent.

    `peak` and `rms` are measured on the mono mix, which is what the stages get. `clipped` is the fraction of clipped
    samples in all channels.
    """
    frame_count = 0
    clipped_count = 0
    peak = 0.0
    mono_energy = 0.0
    mean_channel_energy = 0.0  # stays 0 for mono audio
    fingerprint_blocks = []  # the start of the clip
    for block in blocks:
        mono = block.mono()
        channels = block.samples.shape[1]
        fingerprint_frames_left = acoustic_fingerprint.MAX_SECONDS * block.rate_hz - frame_count
        if fingerprint_frames_left > 0:
            fingerprint_blocks.append(AudioBlock(mono[:fingerprint_frames_left, None], block.rate_hz))
        frame_count += len(mono)
        clipped_count += int(np.count_nonzero(np.abs(block.samples) >= CLIPPED_LEVEL))
        peak = max(peak, float(np.abs(mono).max()))
        mono_energy += float(np.square(mono).sum(dtype=np.float64))
        if channels > 1:
            mean_channel_energy += float(np.square(block.samples).sum(dtype=np.float64)) / channels

    if mono_energy < MIN_MONO_ENERGY_RATIO * mean_channel_energy:
        raise BadInput(
            "inverted_channels", "its channels cancel when mixed. Set `channel: 0` on its source to keep one."
        )
    if not peak:
        raise BadInput("silent", "every sample is zero")

    # All blocks of a clip have the same format, so `block` and `channels` below are those of the last block.
    fingerprint_samples = np.concatenate(list(resample_to_mono(fingerprint_blocks, acoustic_fingerprint.RATE_HZ)))
    return {
        "seconds": frame_count / block.rate_hz,
        "sample_rate": block.rate_hz,
        "channels": channels,
        "peak": peak,
        "rms": (mono_energy / frame_count) ** 0.5,
        "clipped": clipped_count / (frame_count * channels),
        "repair": block.repair,
        "soundprint": acoustic_fingerprint.acoustic_fingerprint(fingerprint_samples),
    }
