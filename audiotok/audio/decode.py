"""Decode a file in blocks, so that memory is flat in its length. The content decides the format, never the name."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import soundfile
import soxr

from audiotok.audio.containers import missing_bytes, mp3_states_its_length
from audiotok.audio.pieces import Samples, in_pieces
from audiotok.errors import BadInput
from audiotok.io import downloads, files

BLOCK_SAMPLES = 1 << 20  # over all channels
MAX_HOURS = 24
MAX_CHANNELS = 64
DECODER_REASONS = ("undecodable", "truncated")  # which a failed read can bring about as well
_SYSTEM_ERROR = 2  # libsndfile's
ABSURD_PEAK = 1000.0  # 60 dB over full scale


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


def _too_long() -> BadInput:
    return BadInput("too_long", f"longer than the limit of {MAX_HOURS} hours")


class _SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # soundfile seeks after every read, which in an MP3 garbles the start of the next block.
        return False


def _open_sound(file: BinaryIO) -> soundfile.SoundFile:
    file.seek(0)
    # A descriptor, since a name would be a hint. libsndfile closes it, even when it fails.
    return _SequentialFile(os.dup(file.fileno()))


def _raise_if_passing(error: soundfile.LibsndfileError) -> None:
    if error.code == _SYSTEM_ERROR:
        raise OSError(errno.EIO, "The system failed a read of an audio file") from error


def _suits_libsndfile(file: BinaryIO) -> bool:
    try:
        with _open_sound(file) as sound:
            limit = MAX_HOURS * 3600 * sound.samplerate
            if sound.frames > limit:  # a header may overstate, so look there
                with suppress(soundfile.LibsndfileError):
                    if sound.seek(limit) == limit and len(sound.read(1)):
                        raise _too_long()
            # libsndfile gives Opus at the rate of its source, and stops an MP3 at its guess of the length.
            return sound.subtype != "OPUS" and (sound.format != "MP3" or mp3_states_its_length(file))
    except soundfile.LibsndfileError as error:
        _raise_if_passing(error)
        return False


def _libsndfile_blocks(file: BinaryIO, max_seconds: float | None) -> Iterator[Block]:
    with _open_sound(file) as sound:
        left = sound.frames if max_seconds is None else min(sound.frames, int(max_seconds * sound.samplerate) + 1)
        try:
            while len(samples := sound.read(min(left, BLOCK_SAMPLES // sound.channels), "float32", always_2d=True)):
                left -= len(samples)
                yield Block(samples, sound.samplerate)
        except soundfile.LibsndfileError as error:
            _raise_if_passing(error)
            if sound.format == "FLAC" and not file.read(1):
                raise BadInput("truncated", "the file ends in the middle of a frame") from error
            raise BadInput("undecodable", error.error_string) from error


def _ffmpeg_blocks(file: BinaryIO) -> Iterator[Block]:
    import av  # slow to import, and most corpora never need it

    file.seek(0)
    try:
        with (
            open(file.fileno(), "rb", closefd=False) as nameless,
            # With no protocol allowed, a playlist cannot make FFmpeg open other files or the network.
            av.open(nameless, "r", metadata_errors="ignore", options={"protocol_whitelist": "none"}) as container,
        ):
            if not container.streams.audio:
                raise BadInput("undecodable", "the file has no sound track")
            to_float = av.AudioResampler(format="flt")
            waiting: list[Samples] = []
            count = rate_hz = 0
            for decoded in container.decode(container.streams.audio[0]):
                as_it_is = decoded.format.name == "fltp" and decoded.layout.nb_channels <= 2  # as most decoders give
                for frame in [decoded] if as_it_is else to_float.resample(decoded):
                    if rate_hz not in (0, frame.sample_rate):
                        raise BadInput("undecodable", f"the rate changes from {rate_hz} to {frame.sample_rate} Hz")
                    rate_hz = frame.sample_rate
                    samples = np.asarray(frame.to_ndarray(), np.float32)
                    waiting.append(samples.T if as_it_is else samples.reshape(frame.samples, -1))
                    count += waiting[-1].size
                if count >= BLOCK_SAMPLES:
                    yield Block(np.concatenate(waiting), rate_hz)
                    waiting, count = [], 0
            if waiting:
                yield Block(np.concatenate(waiting), rate_hz)
    except (av.FFmpegError, ValueError) as error:
        raise BadInput("undecodable", getattr(error, "strerror", None) or str(error)) from error


def decode(path: str, max_seconds: float | None = None) -> Iterator[Block]:
    """Yield a local file's first sound track, or raise BadInput. Blocks stop soon after `max_seconds`."""
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise BadInput("undecodable", "the file is empty")
        if missing := missing_bytes(file):
            raise BadInput("truncated", f"by its own framing the file lacks {missing} bytes or more")
        seconds = 0.0
        for block in _libsndfile_blocks(file, max_seconds) if _suits_libsndfile(file) else _ffmpeg_blocks(file):
            frames, channels = block.samples.shape
            seconds += frames / block.rate_hz
            if channels > MAX_CHANNELS:
                raise BadInput("too_many_channels", f"{channels} channels; the limit is {MAX_CHANNELS}")
            if seconds > MAX_HOURS * 3600:
                raise _too_long()
            if not (loudest := max(block.samples.max(), -block.samples.min())) <= ABSURD_PEAK:
                raise BadInput("not_finite", f"a sample is {loudest:g}, where full scale is 1")
            yield block
            if max_seconds is not None and seconds >= max_seconds:
                return
        if not seconds:
            raise BadInput("undecodable", "the file holds no samples")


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


def decode_named(path: str | os.PathLike[str], max_seconds: float | None = None) -> list[Block]:
    """Decode a file or URL that a person named, and name it in any complaint."""
    try:
        with downloads.local_copy(files.absolute(path)) as local:
            return list(decode(local, max_seconds))
    except BadInput as fault:
        raise BadInput(fault.reason, f"{path}: {fault.detail}") from fault


def read_audio(path: str | os.PathLike[str], rate: int | None = None) -> tuple[Samples, int]:
    """Read a file as mono float32, resampled if `rate` is given. Returns the samples and their rate."""
    blocks = decode_named(path)
    rate = rate or blocks[0].rate_hz
    return np.concatenate(list(resampled(blocks, rate))), rate
