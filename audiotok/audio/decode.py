"""Decode an audio file into a stream of blocks, so that memory use does not grow with the file's length.

The format is detected from the file's content, never from its name. libsndfile decodes the files that it reads
completely and correctly, and FFmpeg decodes the rest. A *repair* is a note on a block which says how a defect of the
file was worked around. A *block* is an `AudioBlock`: consecutive samples, [time, channels], with their sample rate.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from itertools import islice, pairwise
from typing import BinaryIO, NamedTuple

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
MAX_JOINED_FILES = 10_000  # The most files that may be concatenated into one.
# This is 30 dB over full scale. It is more than any codec overshoots by, and less than quiet audio that was saved on
# the scale of 16-bit integers by mistake.
MAX_PEAK = 32.0
# The reject reasons that a failed read of a good file can also cause.
DECODER_REASONS = ("undecodable", "truncated")

_MAX_SECONDS = MAX_HOURS * 3600
_LIBSNDFILE_SYSTEM_ERROR = 2


def read_audio(path: str | os.PathLike[str], rate: int | None = None) -> tuple[Samples, int]:
    """Read a local file or a URL as mono float32 samples, resampled to `rate` if that is given.

    Returns the samples and their sample rate. Raises BadInput if the file cannot be decoded.
    """
    blocks = decode_user_path(path)
    rate = rate or blocks[0].rate_hz
    samples = np.concatenate(list(resample_to_mono(blocks, rate)))
    return samples, rate


def decode_user_path(path: str | os.PathLike[str], max_seconds: float | None = None) -> list[AudioBlock]:
    """Decode a path or URL that a user typed into a list of blocks. A BadInput's message names that path."""
    try:
        with downloads.local_copy(files.absolute(path)) as local_path:
            return list(decode(local_path, max_seconds))
    except BadInput as error:
        raise BadInput(error.reason, f"{path}: {error.detail}") from error


def decode(path: str, max_seconds: float | None = None) -> Iterator[AudioBlock]:
    """Open a local file, and yield its blocks as `decode_file` does."""
    with open(path, "rb", buffering=0) as file:
        yield from decode_file(file, max_seconds)


def decode_file(file: BinaryIO, max_seconds: float | None = None) -> Iterator[AudioBlock]:
    """Yield the blocks of a file's first audio track, all with the same sample rate and channel count.

    The blocks stop soon after `max_seconds`. Raises BadInput if the file is damaged or exceeds a limit.
    If the file is several audio files that were concatenated, all of them are decoded, one after another.
    `file` must be a BytesIO or an unbuffered file, because the decoders read from its descriptor directly.
    """
    if not containers.file_size(file):
        raise BadInput("undecodable", "the file is empty")
    appended_offsets = list(islice(containers.joined_stream_offsets(file), MAX_JOINED_FILES))
    if appended_offsets:
        blocks = _decode_joined_files(file, [0, *appended_offsets])
    else:
        blocks = _decode_single_file(file, max_seconds)

    total_seconds = 0.0
    for block in conform_to_first_block(blocks):
        total_seconds += len(block.samples) / block.rate_hz
        _check_limits(block, total_seconds)
        yield block
        if max_seconds is not None and total_seconds >= max_seconds:
            return
    if not total_seconds:
        raise BadInput("undecodable", "the file holds no samples")


def _check_limits(block: AudioBlock, total_seconds: float) -> None:
    """Raise BadInput for too many channels, too long a file, or a sample that is NaN or absurdly large."""
    channels = block.samples.shape[1]
    if channels > MAX_CHANNELS:
        raise BadInput("too_many_channels", f"{channels} channels; the limit is {MAX_CHANNELS}")
    if total_seconds > _MAX_SECONDS:
        raise _too_long_error()
    peak = max(block.samples.max(), -block.samples.min())
    if np.isnan(peak) or peak > MAX_PEAK:
        raise BadInput("not_finite", f"a sample is {peak:g}, where full scale is 1")


def _too_long_error() -> BadInput:
    return BadInput("too_long", f"longer than the limit of {MAX_HOURS} hours")


def _decode_joined_files(file: BinaryIO, offsets: list[int]) -> Iterator[AudioBlock]:
    """Decode a file that is several audio files concatenated, one after another.

    `offsets` are the byte offsets at which those files start. The blocks of every file but the first get a repair note.
    """
    if len(offsets) > MAX_JOINED_FILES:
        raise BadInput("undecodable", f"it is over {MAX_JOINED_FILES:,} files joined, which is the limit")
    for start, end in pairwise([*offsets, containers.file_size(file)]):
        file.seek(start)
        with copy_to_temporary(file, end - start) as single_file:
            for block in _decode_single_file(single_file, max_seconds=None):
                if start == 0:
                    yield block
                else:
                    yield replace(block, repair="it is several files joined, and all were read")


def _decode_single_file(file: BinaryIO, max_seconds: float | None) -> Iterator[AudioBlock]:
    """Decode one file. If its size differs from the size in its header, repair it where that is safe, or reject it."""
    if missing_bytes := containers.missing_bytes(file):
        # Some writers give the whole file's size as the size of the audio. Such a file only seems to be cut short.
        if not containers.size_counts_header(file):
            raise BadInput("truncated", f"by its own header the file lacks {missing_bytes} bytes or more")
        repair = "its header counts its own bytes as sound, and all the sound that it holds was read"
        return (replace(block, repair=repair) for block in _decode_with_libsndfile(file, max_seconds))

    if containers.has_audio_past_stated_size(file):
        is_wav = containers.read_at(file, 0, 4) == b"RIFF"  # FFmpeg can ignore the stated size only for a WAV.
        if not is_wav:
            raise BadInput("undecodable", "its sound goes on past the size that its header gives")
        repair = "its sound goes on past its stated size, and was read to the end"
        return ffmpeg.decode_blocks(file, repair, ignore_length="1")

    return _decode_with_best_decoder(file, max_seconds)


def _decode_with_best_decoder(file: BinaryIO, max_seconds: float | None) -> Iterator[AudioBlock]:
    """Decode with libsndfile, or with FFmpeg if libsndfile cannot open the file or would decode it wrongly."""
    header = _read_libsndfile_header(file)
    if header is None:
        return ffmpeg.decode_blocks(file)
    if header.subtype == "OPUS":
        # Opus is always 48 kHz, but libsndfile would resample it to the rate of the audio that was encoded.
        return ffmpeg.decode_blocks(file)
    if header.format == "FLAC" and header.claims_too_long and containers.has_trailing_tag(file):
        # This FLAC states no length, so libsndfile would take the tag for a damaged frame.
        return ffmpeg.decode_blocks(file)
    if header.format == "MP3":
        stated_frames = mp3.stated_frames(file)  # The number of MP3 frames, if the file has a header for it.
        if stated_frames is None:
            # libsndfile would guess the length, and stop there.
            return ffmpeg.decode_blocks(file)
        if not mp3.is_regular(file, stated_frames):
            # The frames are damaged or more than stated, so libsndfile would stop early. The text is the repair note.
            return ffmpeg.decode_blocks(file, "its frames are damaged or joined, and all that decode were taken")
    return _decode_with_libsndfile(file, max_seconds)


class _LibsndfileHeader(NamedTuple):
    """A file's header, as libsndfile reads it."""

    format: str  # The container, such as "FLAC".
    subtype: str  # The encoding, such as "OPUS".
    claims_too_long: bool  # The stated length is over `MAX_HOURS`. That is also so for a FLAC that states no length.


def _read_libsndfile_header(file: BinaryIO) -> _LibsndfileHeader | None:
    """Return the file's header, or None if libsndfile cannot open it. Raise BadInput if the audio is too long."""
    try:
        with _open_with_libsndfile(file) as sound_file:
            max_frames = _MAX_SECONDS * sound_file.samplerate
            header = _LibsndfileHeader(sound_file.format, sound_file.subtype, sound_file.frames > max_frames)
            # A header may overstate the length, so check that there really is audio past the limit.
            if header.claims_too_long and _has_audio_at(sound_file, max_frames):
                raise _too_long_error()
            return header
    except soundfile.LibsndfileError as error:
        _raise_if_read_failed(error)
        return None


def _has_audio_at(sound_file: soundfile.SoundFile, frame: int) -> bool:
    """Return True if a sample can be read at the position `frame`, which counts samples per channel."""
    with suppress(soundfile.LibsndfileError):
        return bool(sound_file.seek(frame) == frame and len(sound_file.read(1)))
    return False


def _decode_with_libsndfile(file: BinaryIO, max_seconds: float | None) -> Iterator[AudioBlock]:
    """Yield the blocks of the file's first `max_seconds`, or of all of it. A frame is one sample of each channel."""
    with _open_with_libsndfile(file) as sound_file:
        remaining_frames = sound_file.frames
        if max_seconds is not None:
            remaining_frames = min(remaining_frames, int(max_seconds * sound_file.samplerate) + 1)
        frames_per_block = BLOCK_SAMPLES // sound_file.channels
        try:
            while remaining_frames:
                samples = _read_as_float32(sound_file, min(remaining_frames, frames_per_block))
                if not len(samples):
                    break
                remaining_frames -= len(samples)
                yield AudioBlock(samples, sound_file.samplerate)
        except soundfile.LibsndfileError as error:
            _raise_if_read_failed(error)
            if sound_file.format == "FLAC" and not file.read(1):  # The error came at the very end of the file.
                raise BadInput("truncated", "the file ends in the middle of a frame") from error
            raise BadInput("undecodable", error.error_string) from error


def _read_as_float32(sound_file: soundfile.SoundFile, frames: int) -> Samples:
    """Read up to this many frames, as [time, channels]."""
    if sound_file.subtype == "PCM_16":  # NumPy converts these to the same floats as libsndfile, several times as fast.
        samples: Samples = sound_file.read(frames, "int16", always_2d=True).astype(np.float32)
        samples *= 2**-15
        return samples
    return np.asarray(sound_file.read(frames, "float32", always_2d=True))


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """A SoundFile that claims not to be seekable.

    soundfile seeks after every read of a seekable file. In an MP3, that garbles the start of the next block.
    """

    def seekable(self) -> bool:
        return False


def _open_with_libsndfile(file: BinaryIO) -> soundfile.SoundFile:
    """Open a file from its start, without letting libsndfile see its name and take that as a hint at the format."""
    file.seek(0)
    if isinstance(file, BytesIO):
        return _SequentialSoundFile(file)
    # libsndfile closes the descriptor that it is given, even when it fails. So it gets a duplicate.
    return _SequentialSoundFile(os.dup(file.fileno()))


def _raise_if_read_failed(error: soundfile.LibsndfileError) -> None:
    """Raise OSError, which is retried, if libsndfile failed because of the system and not because of the file."""
    if error.code == _LIBSNDFILE_SYSTEM_ERROR:
        raise OSError(errno.EIO, "The system failed a read of an audio file") from error
