"""Decode audio with the FFmpeg that comes inside the PyAV package.

A *repair* is a note on a block which says how a defect of the file was worked around.
A *block* is an `AudioBlock`: consecutive samples, [time, channels], with their sample rate. In FFmpeg's terms, a
*container* is the open file, a *packet* is a piece of compressed audio, and a *frame* is the samples decoded from it.
"""

from collections.abc import Iterator
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np

from audiotok.audio.blocks import AudioBlock, join_short_blocks
from audiotok.audio.chunking import Samples
from audiotok.errors import BadInput

# The containers in which each frame has its own timestamp. Those timestamps are what a player shows, and what the start
# and end times in a user's table refer to. So a gap between them is filled with silence.
_TIMED = {"matroska", "mp4", "mpegts", "flv"}
MIN_GAP_SECONDS = 0.06  # A shorter gap is an encoder's delay or a rounded timestamp, and is ignored.
MAX_GAP_SECONDS = 600  # A longer gap means that the file is damaged.

# A file may have this many damaged packets, plus this fraction of its number of good ones. They are skipped.
MAX_DAMAGED_PACKETS = 4
MAX_DAMAGED_FRACTION = 0.05


def decode_blocks(file: BinaryIO, repair: str | None = None, **options: str) -> Iterator[AudioBlock]:
    """Yield the blocks of a file's first audio track. Their sample rate and channel count may change along the way.

    `repair` is set on every block. `options` go to FFmpeg's demuxer.
    """
    return join_short_blocks(_decode_frame_blocks(file, repair, options))


def _decode_frame_blocks(file: BinaryIO, repair: str | None, options: dict[str, str]) -> Iterator[AudioBlock]:
    """Open a file with FFmpeg, and yield one short block for each frame. FFmpeg's errors are raised as BadInput."""
    import av  # This is slow to import, and most corpora never need it.

    file.seek(0)
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or the network.
    options["protocol_whitelist"] = "none"
    # Reopening the file by its descriptor hides its name, which FFmpeg would take as a hint at the format.
    nameless_file = file if isinstance(file, BytesIO) else open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
    try:
        with av.open(nameless_file, "r", metadata_errors="ignore", options=options) as container:
            if not container.streams.audio:
                raise BadInput("undecodable", "the file has no sound track")
            yield from _blocks_with_gaps_filled(container, repair)
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise BadInput("undecodable", getattr(error, "strerror", None) or str(error)) from error


def _blocks_with_gaps_filled(container: Any, repair: str | None) -> Iterator[AudioBlock]:
    """Yield a block for each frame of an open container, and silence wherever the frames' timestamps leave a gap.

    `repair` is set on each frame's block. If it is None, the blocks after a damaged packet get a note that says so.
    """
    import av

    format_names = container.format.name.split(",")
    has_timestamps = not _TIMED.isdisjoint(format_names) and container.start_time is not None
    expected_time_s = (container.start_time or 0) / av.time_base  # When the next frame starts, if there is no gap.
    for frame, samples, damaged_count in _decode_frames(container):
        if damaged_count:
            repair = repair or "a damaged packet was skipped"
        if has_timestamps and frame.time is not None:
            gap_s = frame.time - expected_time_s
            if gap_s > MIN_GAP_SECONDS:
                yield from _silence_for_gap(gap_s, frame.sample_rate, samples.shape[1])
                expected_time_s = frame.time
        expected_time_s += len(samples) / frame.sample_rate
        yield AudioBlock(samples, frame.sample_rate, repair)


def _decode_frames(container: Any) -> Iterator[tuple[Any, Samples, int]]:
    """Yield `(frame, its float32 samples [time, channels], damaged packets skipped so far)` for the first audio track.

    Raises BadInput at the end if too many packets were damaged.
    """
    import av

    track = container.streams.audio[0]
    codec = track.codec_context
    # A converter to interleaved float32 ("flt") for each (sample format, channel layout, sample rate) that occurs.
    converter_by_format: dict[tuple[str, str, int], Any] = {}
    good_count = 0
    damaged_count = 0
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            damaged_count += 1
            continue
        for frame in frames:
            if not frame.samples:
                continue
            good_count += 1
            if codec.name.startswith("mp3"):  # The MP3 decoder labels each frame with the previous frame's rate.
                frame.sample_rate = codec.sample_rate
            if frame.format.name == "fltp" and frame.layout.nb_channels <= 2:
                # Most decoders give planar float32, which only has to be transposed.
                yield frame, np.asarray(frame.to_ndarray()).T, damaged_count
                continue
            frame_format = (frame.format.name, frame.layout.name, frame.sample_rate)
            if frame_format not in converter_by_format:
                converter_by_format[frame_format] = av.AudioResampler(format="flt")
            for converted in converter_by_format[frame_format].resample(frame):
                samples = np.asarray(converted.to_ndarray(), np.float32).reshape(converted.samples, -1)
                yield frame, samples, damaged_count

    # If nothing could be decoded, even one damaged packet is too many.
    max_damaged_count = MAX_DAMAGED_PACKETS + MAX_DAMAGED_FRACTION * good_count if good_count else 0
    if damaged_count > max_damaged_count:
        raise BadInput("undecodable", f"{damaged_count} of its {damaged_count + good_count} packets are damaged")


def _silence_for_gap(seconds: float, rate_hz: int, channels: int) -> Iterator[AudioBlock]:
    """Yield `seconds` of silence in blocks of up to one second. Raise BadInput if the gap is too long."""
    if seconds > MAX_GAP_SECONDS:
        raise BadInput("undecodable", f"its sound has a gap of {seconds:,.0f} s; the limit is {MAX_GAP_SECONDS} s")
    repair = "its sound starts late or has a gap, which was filled with silence"
    total_samples = round(seconds * rate_hz)
    for start in range(0, total_samples, rate_hz):
        length = min(total_samples - start, rate_hz)
        yield AudioBlock(np.zeros((length, channels), np.float32), rate_hz, repair)
