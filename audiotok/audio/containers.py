"""What a file's framing says of its length."""

import os
from typing import BinaryIO, Literal

# A program that writes to a pipe cannot go back to fill in the size, and leaves a huge one.
_UNKNOWN_SIZE = 0x7E000000
_MAX_CHUNKS = 1000
_MAX_OGG_PAGE = 27 + 255 + 255 * 255


def _at(file: BinaryIO, offset: int, count: int) -> bytes:
    if offset > os.fstat(file.fileno()).st_size:  # a damaged size may point further than the system can seek
        return b""
    file.seek(offset)
    return file.read(count)


def _chunked_end(file: BinaryIO, order: Literal["little", "big"], sound_chunk: bytes) -> int:
    """WAV and AIFF. A cut file falls short of both its own size and its sound chunk's; one alone is a wrong header."""
    file_end = 8 + int.from_bytes(_at(file, 4, 4), order)
    offset = 12
    for _ in range(_MAX_CHUNKS):
        header = _at(file, offset, 8)
        size = int.from_bytes(header[4:], order)
        if len(header) < 8 or size >= _UNKNOWN_SIZE:
            break
        if header[:4] == sound_chunk:
            return min(file_end, offset + 8 + size)
        offset += 8 + size + size % 2
    return 0


def _mp4_end(file: BinaryIO) -> int:
    offset = end = 0
    for _ in range(_MAX_CHUNKS):
        header = _at(file, offset, 16)
        size = int.from_bytes(header[:4])
        offset += int.from_bytes(header[8:]) if size == 1 else size
        if not size:
            break
        if header[4:8] in (b"mdat", b"moov"):
            end = offset
    return end


def _matroska_end(file: BinaryIO) -> int:
    head = _at(file, 0, 128)
    start = head.find(b"\x18\x53\x80\x67") + 4  # the Segment's id; its size follows, in 1 to 8 bytes
    if not 4 <= start < len(head) - 8:
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size


def _ogg_end(file: BinaryIO, size: int) -> int:
    offset = max(size - _MAX_OGG_PAGE, 0)
    tail = _at(file, offset, _MAX_OGG_PAGE)
    page = tail.rfind(b"OggS\0")
    if page < 0:
        return 0
    segments = int.from_bytes(tail[page + 26 : page + 27])
    return offset + page + 27 + segments + sum(tail[page + 27 : page + 27 + segments])


def missing_bytes(file: BinaryIO) -> int:
    """How many bytes, at least, the file lacks by its own account. An MP3 gives no account that can be trusted."""
    size = os.fstat(file.fileno()).st_size
    head = _at(file, 0, 8)
    match head[:4]:
        case b"RIFF":
            end = _chunked_end(file, "little", b"data")
        case b"RIFX":
            end = _chunked_end(file, "big", b"data")
        case b"FORM":
            end = _chunked_end(file, "big", b"SSND")
        case b"OggS":
            end = _ogg_end(file, size)
        case b"\x1a\x45\xdf\xa3":
            end = _matroska_end(file)
        case _:
            end = _mp4_end(file) if head[4:] == b"ftyp" else 0
    return max(end - size, 0)


def mp3_states_its_length(file: BinaryIO) -> bool:
    """Whether the first frame, after any ID3 tag, is a Xing or Info frame."""
    tag = _at(file, 0, 10)
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
    frame = _at(file, start, 44)
    return b"Xing" in frame or b"Info" in frame
