"""Decode a file in blocks, so that memory is flat in its length. The content decides the format, never the name."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from audiotok import files
from audiotok.errors import BadInput

Samples = NDArray[np.float32]

BLOCK_SAMPLES = 1 << 20  # over all channels


@dataclass(frozen=True)
class Block:
    samples: Samples  # [time, channels]
    rate_hz: int

    def mono(self) -> Samples:
        channels = self.samples.T
        if len(channels) == 1:
            return self.samples[:, 0]
        # Several times faster than a mean over the short axis.
        return np.asarray(sum(channels[1:], channels[0]) / np.float32(len(channels)))


class _SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # soundfile seeks after every read, which in an MP3 garbles the start of the next block.
        return False


def _libsndfile_blocks(sound: soundfile.SoundFile, max_seconds: float | None) -> Iterator[Block]:
    frames = BLOCK_SAMPLES // sound.channels
    if max_seconds is not None:
        frames = min(frames, int(max_seconds * sound.samplerate) + 1)
    try:
        with sound:
            while len(samples := sound.read(frames, dtype="float32", always_2d=True)):
                yield Block(samples, sound.samplerate)
    except soundfile.LibsndfileError as error:
        raise BadInput("undecodable", error.error_string) from error


def _ffmpeg_blocks(file: BinaryIO) -> Iterator[Block]:
    import av  # slow to import, and most corpora never need it

    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or the network.
        with av.open(file, "r", metadata_errors="ignore", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise BadInput("undecodable", "the file has no sound track")
            to_float = av.AudioResampler(format="flt")
            waiting: list[Samples] = []
            count = rate_hz = 0
            for decoded in container.decode(container.streams.audio[0]):
                for frame in to_float.resample(decoded):
                    rate_hz = frame.sample_rate
                    waiting.append(np.asarray(frame.to_ndarray(), np.float32).reshape(frame.samples, -1))
                    count += waiting[-1].size
                if count >= BLOCK_SAMPLES:
                    yield Block(np.concatenate(waiting), rate_hz)
                    waiting, count = [], 0
            if waiting:
                yield Block(np.concatenate(waiting), rate_hz)
    except (av.FFmpegError, ValueError) as error:
        raise BadInput("undecodable", getattr(error, "strerror", None) or str(error)) from error


def decode(uri: str, max_seconds: float | None = None) -> Iterator[Block]:
    """Yield a file's first sound track, or raise BadInput. Blocks stop soon after `max_seconds`."""
    with files.local_copy(uri) as path, open(path, "rb", buffering=0) as named:
        if os.fstat(named.fileno()).st_size == 0:
            raise BadInput("undecodable", "the file is empty")
        try:
            # Descriptors, since both decoders take hints from a name. libsndfile closes its own even when it fails.
            sound = _SequentialFile(os.dup(named.fileno()))
        except soundfile.LibsndfileError:
            sound = None
        if sound is not None and sound.subtype != "OPUS":  # libsndfile gives Opus at the rate of its source
            blocks = _libsndfile_blocks(sound, max_seconds)
        else:
            if sound is not None:
                sound.close()
            named.seek(0)
            blocks = _ffmpeg_blocks(open(named.fileno(), "rb", closefd=False))  # noqa: SIM115
        seconds = 0.0
        for block in blocks:
            yield block
            seconds += len(block.samples) / block.rate_hz
            if max_seconds is not None and seconds >= max_seconds:
                return
        if not seconds:
            raise BadInput("undecodable", "the file holds no samples")


def resampled(blocks: Iterable[Block], rate_hz: int) -> Iterator[Samples]:
    """Yield the channels' mean at `rate_hz`: at least one sample, however short the clip."""
    resampler = None
    count = 0
    for block in blocks:
        samples = block.mono()
        if block.rate_hz != rate_hz:
            resampler = resampler or soxr.ResampleStream(block.rate_hz, rate_hz, 1, quality="HQ")
            samples = resampler.resample_chunk(samples)
        count += len(samples)
        yield samples
    if resampler is not None:
        rest = resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        yield rest if count + len(rest) else np.zeros(1, np.float32)


def in_pieces(blocks: Iterable[Samples], size: int) -> Iterator[Samples]:
    """Cut a stream into pieces of `size` samples, and a shorter last one, wherever its blocks happen to end."""
    rest = np.zeros(0, np.float32)
    for block in blocks:
        rest = np.concatenate([rest, block]) if len(rest) else block
        whole = len(rest) - len(rest) % size
        for start in range(0, whole, size):
            yield rest[start : start + size]
        rest = rest[whole:]
    if len(rest):
        yield rest


def read_audio(path: str | os.PathLike[str], rate: int | None = None) -> tuple[Samples, int]:
    """Read a file as mono float32, resampled if `rate` is given. Returns the samples and their rate."""
    try:
        blocks = list(decode(files.absolute(path)))
    except BadInput as fault:
        raise BadInput(fault.reason, f"{path}: {fault.detail}") from fault
    rate = rate or blocks[0].rate_hz
    return np.concatenate(list(resampled(blocks, rate))), rate
