"""Check that an MP3's frames agree with its first frame.

An MP3 is a sequence of frames, each with a 4-byte header from which its length follows. The first frame may be a Xing
or Info frame, which holds no audio but states the number of frames. If the frames are damaged, or there are more than
stated, libsndfile stops early and reports no error. Such a file has to be decoded with FFmpeg.
"""

import re
from functools import lru_cache
from typing import BinaryIO

from audiotok.audio.containers import read_at

_HEADER_BYTES = 4
_LAYER_3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # The first two bytes of a frame's header.

# The values of the header's version field, and the tables that its other fields are indices into.
_MPEG_1 = 3
_MPEG_2 = 2
_MPEG_2_5 = 0
_RATES_HZ = {
    _MPEG_1: (44_100, 48_000, 32_000),
    _MPEG_2: (22_050, 24_000, 16_000),
    _MPEG_2_5: (11_025, 12_000, 8_000),
}
_MPEG_1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG_2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RESERVED_RATE_INDEX = 3
_MONO_CHANNEL_MODE = 3

_ID3_HEADER_BYTES = 10
_READ_BYTES = 1 << 20
_SEARCH_BYTES = 16 << 20  # How far to search for more frames after a break.
_MIN_FRAMES_IN_A_ROW = 4  # Fewer could be a chance pattern in other data, such as a cover picture.
_FRAME_COUNT_SLACK = 2  # A regular file may have this many more frames than it states.


def stated_frames(file: BinaryIO) -> int | None:
    """Return the number of frames that the file's Xing or Info frame states.

    Returns 0 if that frame has no count, and None if the file does not start with such a frame.
    """
    first_frame = read_at(file, _first_frame_offset(file), 56)
    # The marker's position depends on the frame's format, but it always lies within the first 44 bytes.
    marker = re.search(rb"Xing|Info", first_frame[:44])
    if not marker:
        return None
    fields = first_frame[marker.end() :]  # Four bytes of flags, and then four bytes for the count.
    has_count = int.from_bytes(fields[:4]) & 1  # The lowest flag says whether the count is present.
    return int.from_bytes(fields[4:8]) if has_count else 0


def is_regular(file: BinaryIO, stated_count: int) -> bool:
    """Return True if the file is one unbroken run of frames of one format, and no longer than it states.

    The file may be shorter than stated, and other data may follow the frames. A `stated_count` of 0 sets no limit.
    """
    frame_count, end_offset = _scan_leading_frames(file)
    if stated_count > 0 and frame_count > stated_count + _FRAME_COUNT_SLACK:
        return False
    # If more frames come after the end of the first run, the file is damaged there or changes its format.
    return not _contains_frames(read_at(file, end_offset, _SEARCH_BYTES))


@lru_cache(1024)
def _parse_header(header: bytes) -> tuple[int, tuple[int, bool]]:
    """Return `(frame length in bytes, (sample rate, is mono))`. The length is 0 if this is not a valid header."""
    if len(header) < _HEADER_BYTES or not _LAYER_3_SYNC.match(header):
        return 0, (0, False)
    # The bits of bytes 1 to 3 are ...VV... BBBBRRP. CC......, for Version, Bitrate, Rate, Padding and Channel mode.
    version = (header[1] >> 3) & 0b11
    bitrate_index = header[2] >> 4
    rate_index = (header[2] >> 2) & 0b11
    padding_bytes = (header[2] >> 1) & 1
    is_mono = (header[3] >> 6) == _MONO_CHANNEL_MODE
    if rate_index == _RESERVED_RATE_INDEX:
        return 0, (0, False)

    rate_hz = _RATES_HZ[version][rate_index]
    if version == _MPEG_1:
        samples_per_frame = 1152
        kbps = _MPEG_1_KBPS[bitrate_index]
    else:
        samples_per_frame = 576
        kbps = _MPEG_2_KBPS[bitrate_index]
    if kbps == 0:  # The bitrate is free or invalid, so the length is unknown.
        return 0, (rate_hz, is_mono)
    bytes_per_second = kbps * 1000 // 8
    length = samples_per_frame * bytes_per_second // rate_hz + padding_bytes
    return length, (rate_hz, is_mono)


def _first_frame_offset(file: BinaryIO) -> int:
    """Return the offset just after the file's leading ID3v2 tag, or 0 if it has none."""
    tag_header = read_at(file, 0, _ID3_HEADER_BYTES)
    if not tag_header.startswith(b"ID3"):
        return 0
    tag_size = 0
    for byte in tag_header[6:]:  # The size is big-endian, with 7 bits in each byte.
        tag_size = (tag_size << 7) + byte
    return _ID3_HEADER_BYTES + tag_size


def _scan_leading_frames(file: BinaryIO) -> tuple[int, int]:
    """Follow the frames from the first one until they break off or change format. Return `(count, end offset)`."""
    offset = _first_frame_offset(file)
    # The first frame holds no audio and may be in another format. So the second frame sets the format.
    first_length, _ = _parse_header(read_at(file, offset, _HEADER_BYTES))
    _, expected_format = _parse_header(read_at(file, offset + first_length, _HEADER_BYTES))

    frame_count = 0
    while True:
        # Read a large piece of the file at a time. `offset` is the piece's start, and `position` is relative to that.
        content = read_at(file, offset, _READ_BYTES + _HEADER_BYTES)
        position = 0
        while position < _READ_BYTES:
            length, frame_format = _parse_header(content[position : position + _HEADER_BYTES])
            if length == 0 or (frame_format != expected_format and frame_count > 0):
                return frame_count, offset + position
            position += length
            frame_count += 1
        offset += position


def _contains_frames(content: bytes) -> bool:
    """Return True if several valid frames follow one another anywhere in `content`."""
    return any(_starts_run_of_frames(content, sync.start()) for sync in _LAYER_3_SYNC.finditer(content))


def _starts_run_of_frames(content: bytes, position: int) -> bool:
    """Return True if `_MIN_FRAMES_IN_A_ROW` valid frames follow one another from `position` in `content`."""
    for _ in range(_MIN_FRAMES_IN_A_ROW):
        length, _format = _parse_header(content[position : position + _HEADER_BYTES])
        if length == 0:
            return False
        position += length
    return True
