"""Decode a file in blocks, so that memory is flat in its length. The content decides the format, never the name."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from itertools import islice, pairwise
from typing import BinaryIO

import numpy as np
import soundfile

from audiotok.audio import containers, ffmpeg, mp3
from audiotok.audio.blocks import BLOCK_SAMPLES, AudioBlock, conform_to_first_block, resample_to_mono
from audiotok.audio.chunking import Samples
from audiotok.errors import BadInput
from audiotok.io import downloads, files
from audiotok.io.scratch import copy_to_temporary

MAX_HOURS = 24
MAX_CHANNELS = 64
DECODER_REASONS = ("undecodable", "truncated")  # which a failed read can bring about as well
_SYSTEM_ERROR = 2  # libsndfile's
MAX_PEAK = 32.0  # 30 dB over full scale: past any overshoot, and below a quiet sound on the scale of 16-bit integers
MAX_JOINED_FILES = 10_000  # of a joined file


def _too_long() -> BadInput:
    return BadInput("too_long", f"longer than the limit of {MAX_HOURS} hours")


class _SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # soundfile seeks after every read, which in an MP3 garbles the start of the next block.
        return False


def _open_sound(file: BinaryIO) -> soundfile.SoundFile:
    file.seek(0)
    # A descriptor, since a name would be a hint. libsndfile closes it, even when it fails.
    return _SequentialFile(file if isinstance(file, BytesIO) else os.dup(file.fileno()))


def _raise_if_passing(error: soundfile.LibsndfileError) -> None:
    if error.code == _SYSTEM_ERROR:
        raise OSError(errno.EIO, "The system failed a read of an audio file") from error


def _libsndfile_blocks(file: BinaryIO, max_seconds: float | None) -> Iterator[AudioBlock]:
    with _open_sound(file) as sound:
        left = sound.frames if max_seconds is None else min(sound.frames, int(max_seconds * sound.samplerate) + 1)
        try:
            most = BLOCK_SAMPLES // sound.channels
            while left and len(samples := sound.read(min(left, most), "float32", always_2d=True)):
                left -= len(samples)
                yield AudioBlock(samples, sound.samplerate)
        except soundfile.LibsndfileError as error:
            _raise_if_passing(error)
            if sound.format == "FLAC" and not file.read(1):
                raise BadInput("truncated", "the file ends in the middle of a frame") from error
            raise BadInput("undecodable", error.error_string) from error


def _blocks(file: BinaryIO, max_seconds: float | None) -> Iterator[AudioBlock]:
    """From libsndfile wherever it gives all of the sound, and otherwise from FFmpeg."""
    if missing := containers.missing_bytes(file):
        if containers.size_counts_header(file):
            repair = "its header counts its own bytes as sound, and all the sound that it holds was read"
            return (replace(block, repair=repair) for block in _libsndfile_blocks(file, max_seconds))
        raise BadInput("truncated", f"by its own header the file lacks {missing} bytes or more")
    if containers.has_audio_past_stated_size(file):
        if containers.read_at(file, 0, 4) != b"RIFF":
            raise BadInput("undecodable", "its sound goes on past the size that its header gives")
        return ffmpeg.decode_blocks(
            file, "its sound goes on past its stated size, and was read to the end", ignore_length="1"
        )
    try:
        with _open_sound(file) as sound:
            format, subtype, limit = sound.format, sound.subtype, MAX_HOURS * 3600 * sound.samplerate
            is_long = sound.frames > limit  # as is a FLAC that states no length
            with suppress(soundfile.LibsndfileError):  # a header may overstate, so look there
                if is_long and sound.seek(limit) == limit and len(sound.read(1)):
                    raise _too_long()
    except soundfile.LibsndfileError as error:
        _raise_if_passing(error)
        return ffmpeg.decode_blocks(file)
    if subtype == "OPUS":  # libsndfile gives it at the rate of its source
        return ffmpeg.decode_blocks(file)
    if format == "FLAC" and is_long and containers.has_trailing_tag(file):  # it would take the tag for a frame
        return ffmpeg.decode_blocks(file)
    if format == "MP3" and (stated := mp3.stated_frames(file)) is None:  # it would stop at its guess of the length
        return ffmpeg.decode_blocks(file)
    if format == "MP3" and not mp3.is_regular(file, stated or 0):
        return ffmpeg.decode_blocks(file, "its frames are damaged or joined, and all that decode were taken")
    return _libsndfile_blocks(file, max_seconds)


def _joined_blocks(file: BinaryIO, starts: list[int]) -> Iterator[AudioBlock]:
    if len(starts) > MAX_JOINED_FILES:
        raise BadInput("undecodable", f"it is over {MAX_JOINED_FILES:,} files joined, which is the limit")
    for start, end in pairwise([*starts, containers.file_size(file)]):
        file.seek(start)
        with copy_to_temporary(file, end - start) as part:
            for block in _blocks(part, None):
                yield replace(block, repair="it is several files joined, and all were read") if start else block


def decode_file(file: BinaryIO, max_seconds: float | None = None) -> Iterator[AudioBlock]:
    """Yield the first sound track, or raise BadInput. Blocks stop soon after `max_seconds`.

    The file must be a BytesIO or have no buffer, since the decoders move its descriptor.
    """
    if not containers.file_size(file):
        raise BadInput("undecodable", "the file is empty")
    starts = [0, *islice(containers.joined_stream_offsets(file), MAX_JOINED_FILES)]
    seconds = 0.0
    for block in conform_to_first_block(_joined_blocks(file, starts) if starts[1:] else _blocks(file, max_seconds)):
        frames, channels = block.samples.shape
        seconds += frames / block.rate_hz
        if channels > MAX_CHANNELS:
            raise BadInput("too_many_channels", f"{channels} channels; the limit is {MAX_CHANNELS}")
        if seconds > MAX_HOURS * 3600:
            raise _too_long()
        if not (loudest := max(block.samples.max(), -block.samples.min())) <= MAX_PEAK:
            raise BadInput("not_finite", f"a sample is {loudest:g}, where full scale is 1")
        yield block
        if max_seconds is not None and seconds >= max_seconds:
            return
    if not seconds:
        raise BadInput("undecodable", "the file holds no samples")


def decode(path: str, max_seconds: float | None = None) -> Iterator[AudioBlock]:
    with open(path, "rb", buffering=0) as file:
        yield from decode_file(file, max_seconds)


def decode_user_path(path: str | os.PathLike[str], max_seconds: float | None = None) -> list[AudioBlock]:
    """Decode a file or URL that a person named, and name it in any complaint."""
    try:
        with downloads.local_copy(files.absolute(path)) as local:
            return list(decode(local, max_seconds))
    except BadInput as fault:
        raise BadInput(fault.reason, f"{path}: {fault.detail}") from fault


def read_audio(path: str | os.PathLike[str], rate: int | None = None) -> tuple[Samples, int]:
    """Read a file as mono float32, resampled if `rate` is given. Returns the samples and their rate."""
    blocks = decode_user_path(path)
    rate = rate or blocks[0].rate_hz
    return np.concatenate(list(resample_to_mono(blocks, rate))), rate
