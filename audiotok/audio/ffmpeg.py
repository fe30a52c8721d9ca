"""Decode with the FFmpeg inside PyAV."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np

from audiotok.audio.blocks import AudioBlock, join_short_blocks
from audiotok.audio.chunking import Samples
from audiotok.errors import BadInput

# In these, a frame has a time of its own, which is what a player shows and what a table's spans mean.
_TIMED = {"matroska", "mp4", "mpegts", "flv"}
MIN_GAP_SECONDS, MAX_GAP_SECONDS = 0.06, 600  # less is an encoder's delay or a rounded time, and more is damage
MAX_DAMAGED_PACKETS, MAX_DAMAGED_FRACTION = 4, 0.05  # so many may be skipped, and that share more


def decode_blocks(file: BinaryIO, repair: str | None = None, **options: str) -> Iterator[AudioBlock]:
    """Their rate and channels may differ."""
    return join_short_blocks(_frames(file, repair, options))


def _frames(file: BinaryIO, repair: str | None, options: dict[str, str]) -> Iterator[AudioBlock]:
    import av  # slow to import, and most corpora never need it

    file.seek(0)
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or the network.
    options["protocol_whitelist"] = "none"
    nameless = file if isinstance(file, BytesIO) else open(file.fileno(), "rb", closefd=False)  # noqa: SIM115
    try:
        with av.open(nameless, "r", metadata_errors="ignore", options=options) as container:
            if not container.streams.audio:
                raise BadInput("undecodable", "the file has no sound track")
            is_timed = _TIMED.intersection(container.format.name.split(",")) and container.start_time is not None
            due_s = (container.start_time or 0) / av.time_base
            for frame, samples, skipped in _decoded(container):
                if skipped:
                    repair = repair or "a damaged packet was skipped"
                if is_timed and frame.time is not None and (gap_s := frame.time - due_s) > MIN_GAP_SECONDS:
                    yield from _silence(gap_s, frame.sample_rate, samples.shape[1])
                    due_s = frame.time
                due_s += len(samples) / frame.sample_rate
                yield AudioBlock(samples, frame.sample_rate, repair)
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise BadInput("undecodable", getattr(error, "strerror", None) or str(error)) from error


def _decoded(container: Any) -> Iterator[tuple[Any, Samples, int]]:
    """Each frame, its samples, and how many packets were skipped before it."""
    import av

    converters: dict[tuple[str, str, int], Any] = {}
    good = skipped = 0
    codec = container.streams.audio[0].codec_context
    for packet in container.demux(container.streams.audio[0]):
        try:
            decoded = packet.decode()
        except av.InvalidDataError:
            skipped += 1
            continue
        for frame in (frame for frame in decoded if frame.samples):
            good += 1
            if codec.name.startswith("mp3"):  # whose decoder labels a frame with the rate of the one before
                frame.sample_rate = codec.sample_rate
            if frame.format.name == "fltp" and frame.layout.nb_channels <= 2:  # as most decoders give
                yield frame, np.asarray(frame.to_ndarray()).T, skipped
                continue
            if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) not in converters:
                converters[form] = av.AudioResampler(format="flt")
            for packed in converters[form].resample(frame):
                yield frame, np.asarray(packed.to_ndarray(), np.float32).reshape(packed.samples, -1), skipped
    if skipped > MAX_DAMAGED_PACKETS * bool(good) + MAX_DAMAGED_FRACTION * good:
        raise BadInput("undecodable", f"{skipped} of its {skipped + good} packets are damaged")


def _silence(seconds: float, rate_hz: int, channels: int) -> Iterator[AudioBlock]:
    if seconds > MAX_GAP_SECONDS:
        raise BadInput("undecodable", f"its sound has a gap of {seconds:,.0f} s; the limit is {MAX_GAP_SECONDS} s")
    repair = "its sound starts late or has a gap, which was filled with silence"
    for left in range(round(seconds * rate_hz), 0, -rate_hz):
        yield AudioBlock(np.zeros((min(left, rate_hz), channels), np.float32), rate_hz, repair)
