"""Read a short span of a long recording quickly, for listening.

The stages decode a recording from its start, because after a seek a lossy format gives slightly different samples.
A listener cannot hear that difference, and should not wait for an hour of audio to be decoded.
"""

import math
from contextlib import suppress
from itertools import takewhile
from typing import BinaryIO

import av
import numpy as np
import soundfile

from audiotok.audio.blocks import AudioBlock
from audiotok.audio.chunking import Samples
from audiotok.audio.decode import decode_file
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput

MIN_SEEK_SECONDS = 60  # An earlier span is decoded in the usual way, which is quick enough.
WARM_UP_SECONDS = 0.5  # A lossy decoder needs some audio before its output is right.


def read_for_listening(recording: AudioRef, start_s: float, end_s: float) -> tuple[Samples, int]:
    """Return a span's mono samples and their rate. They end early if the recording does, and may be empty.

    Only the `channel` of the reference is used, and not its own span. Raise BadInput if the file cannot be decoded.
    """
    with AudioOpener([recording]).file(recording) as file:
        block = None
        if start_s >= MIN_SEEK_SECONDS:
            block = _seek_with_libsndfile(file, start_s, end_s) or _seek_with_ffmpeg(file, start_s, end_s)
        block = block or _decode_from_start(file, start_s, end_s)
    if recording.channel is None:
        return block.mono(), block.rate_hz
    if recording.channel >= block.samples.shape[1]:
        raise BadInput("bad_channel", f"there is no channel {recording.channel}")
    return np.ascontiguousarray(block.samples[:, recording.channel]), block.rate_hz


def _seek_with_libsndfile(file: BinaryIO, start_s: float, end_s: float) -> AudioBlock | None:
    """Read the span after a seek. Return None if libsndfile cannot open the file or reach the span."""
    file.seek(0)
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as sound_file:
        rate_hz = sound_file.samplerate
        first_frame = round((start_s - WARM_UP_SECONDS) * rate_hz)
        if first_frame < sound_file.frames and sound_file.seek(first_frame) == first_frame:
            samples = sound_file.read(round(end_s * rate_hz) - first_frame, "float32", always_2d=True)
            block = AudioBlock(samples[round(start_s * rate_hz) - first_frame :], rate_hz)
            # libsndfile guesses the length of some MP3 files, and stops there.
            is_cut_short = sound_file.format == "MP3" and len(block.samples) < (end_s - start_s) * rate_hz - 1
            return None if is_cut_short else block
    return None


def _seek_with_ffmpeg(file: BinaryIO, start_s: float, end_s: float) -> AudioBlock | None:
    """Seek in an MP4 file, whose index has the exact time of every packet. Return None for any other format."""
    file.seek(0)
    if file.read(8)[4:] != b"ftyp":
        return None
    file.seek(0)
    with suppress(av.FFmpegError, IndexError), av.open(file, "r", format="mp4") as container:
        stream = container.streams.audio[0]
        first_time = next((frame.time or 0.0 for frame in container.decode(stream)), 0.0)
        container.seek(round((first_time + start_s - WARM_UP_SECONDS) * av.time_base))
        frames = list(takewhile(lambda frame: (frame.time or 0) - first_time < end_s, container.decode(stream)))
        landed_s = (frames[0].time or 0) - first_time if frames else math.inf
        if landed_s <= start_s:
            rate_hz = frames[0].sample_rate
            to_float = av.AudioResampler(format="fltp")
            samples = np.hstack([part.to_ndarray() for frame in frames for part in to_float.resample(frame)]).T
            start, end = (round((time - landed_s) * rate_hz) for time in (start_s, end_s))
            return AudioBlock(samples[start:end].astype(np.float32), rate_hz)
    return None


def _decode_from_start(file: BinaryIO, start_s: float, end_s: float) -> AudioBlock:
    file.seek(0)
    parts = []
    position = 0
    for block in decode_file(file, end_s):
        start, end = (max(round(time * block.rate_hz) - position, 0) for time in (start_s, end_s))
        parts.append(block.samples[start:end].copy())  # A view would keep the whole block in memory.
        position += len(block.samples)
    return AudioBlock(np.concatenate(parts), block.rate_hz)
