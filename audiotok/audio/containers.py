"""What a file's framing says of its length, and of where another file was joined to it."""

import math
import os
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

# A program that writes to a pipe cannot go back to fill in the size, and leaves a huge one.
_UNKNOWN_SIZE = 0x7E000000
_UNKNOWN_LARGE_SIZE = 1 << 60
_SPHERE_HEADER_BYTES = 1024
_MAX_CHUNKS = 1000
_MAX_OGG_PAGE = 27 + 255 + 255 * 255
_OGG_FIRST, _OGG_LAST = 2, 4  # a page's flags
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_SCAN_BYTES = 1 << 20
_JUNK_BYTES = 1024  # so much after a sound chunk is taken for junk, not for more sound


def file_size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    if (left := file_size(file) - offset) <= 0:  # a damaged size may point further than the system can seek
        return b""
    file.seek(offset)
    return file.read(min(count, left))


class _SoundChunk(NamedTuple):
    """What the header of a WAV or AIFF file says. All zeros for any other file, or one that states no size."""

    file_end: int = 0
    start: int = 0
    size: int = 0

    @property
    def end(self) -> int:
        return self.start + self.size


def _sound_chunk(file: BinaryIO) -> _SoundChunk:
    if (kind := read_at(file, 0, 4)) not in (b"RIFF", b"RIFX", b"FORM", b"RF64", b"BW64"):
        return _SoundChunk()
    order: Literal["little", "big"] = "big" if kind in (b"RIFX", b"FORM") else "little"
    file_end = 8 + int.from_bytes(read_at(file, 4, 4), order)
    large_size = 0
    offset = 12
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 8)
        size = int.from_bytes(header[4:], order)
        if header[:4] == b"ds64":  # RF64 gives its two sizes here, in 64 bits
            file_end = 8 + int.from_bytes(read_at(file, offset + 8, 8), order)
            large_size = int.from_bytes(read_at(file, offset + 16, 8), order)
        if header[:4] == b"data" and 0 < large_size < _UNKNOWN_LARGE_SIZE:
            return _SoundChunk(file_end, offset + 8, large_size)
        if len(header) < 8 or size >= _UNKNOWN_SIZE:
            break
        if header[:4] in (b"data", b"SSND"):
            return _SoundChunk(file_end, offset + 8, size)
        offset += 8 + size + size % 2
    return _SoundChunk()


def size_counts_header(file: BinaryIO) -> bool:
    """Return True if a WAV or AIFF gives the whole file's size as that of its sound, as some writers do."""
    chunk, size = _sound_chunk(file), file_size(file)
    return chunk.end > size and chunk.size in (size, size - 8)


def _wave64_end(file: BinaryIO) -> int:
    file_end = int.from_bytes(read_at(file, 16, 8), "little")
    offset = 40
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 24)  # a 16-byte id, and a size that counts this header
        size = int.from_bytes(header[16:], "little")
        if not 24 <= size < _UNKNOWN_LARGE_SIZE:
            break
        if header[:4] == b"data":
            return min(file_end, offset + size)
        offset += size + -size % 8
    return 0


def _caf_end(file: BinaryIO) -> int:
    offset = 8
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 12)
        size = int.from_bytes(header[4:])
        if len(header) < 12 or size >= _UNKNOWN_LARGE_SIZE:
            break
        offset += 12 + size
        if header[:4] == b"data":
            return offset
    return 0


def _au_end(file: BinaryIO) -> int:
    start, size = int.from_bytes(read_at(file, 4, 4)), int.from_bytes(read_at(file, 8, 4))
    return start + size if size < _UNKNOWN_SIZE else 0


def _sphere_end(file: BinaryIO) -> int:
    """Return 0 for a compressed file, whose header does not give its size."""
    header = read_at(file, 0, _SPHERE_HEADER_BYTES)
    sizes = re.findall(rb"^(?:sample_count|channel_count|sample_n_bytes) -\w+ (\d+)$", header, re.MULTILINE)
    if len(sizes) != 3 or b"embedded-" in header:
        return 0
    return _SPHERE_HEADER_BYTES + math.prod(map(int, sizes))


def _mp4_end(file: BinaryIO) -> int:
    offset = end = 0
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 16)
        size = int.from_bytes(header[:4])
        offset += int.from_bytes(header[8:]) if size == 1 else size
        if not size:
            break
        if header[4:8] in (b"mdat", b"moov"):
            end = offset
    return end


def _matroska_end(file: BinaryIO) -> int:
    head = read_at(file, 0, 128)
    start = head.find(b"\x18\x53\x80\x67") + 4  # the Segment's id; its size follows, in 1 to 8 bytes
    if not 4 <= start < len(head) - 8:
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size


def _ogg_end(file: BinaryIO, size: int) -> int:
    offset = max(size - _MAX_OGG_PAGE, 0)
    tail = read_at(file, offset, _MAX_OGG_PAGE)
    page = tail.rfind(b"OggS\0")
    if page < 0:
        return 0
    segments = int.from_bytes(tail[page + 26 : page + 27])
    is_last = int.from_bytes(tail[page + 5 : page + 6]) & _OGG_LAST  # or else another page is due
    return offset + page + 27 + segments + sum(tail[page + 27 : page + 27 + segments]) + 27 * (not is_last)


def missing_bytes(file: BinaryIO) -> int:
    """How many bytes, at least, the file lacks by its own account. An MP3 gives no account that can be trusted."""
    size = file_size(file)
    head = read_at(file, 0, 8)
    match head[:4]:
        case b"RIFF" | b"RIFX" | b"FORM" | b"RF64" | b"BW64":
            chunk = _sound_chunk(file)
            end = min(chunk.file_end, chunk.end)  # a cut file falls short of both; one alone is a wrong header
        case b"riff":
            end = _wave64_end(file)
        case b"caff":
            end = _caf_end(file)
        case b".snd":
            end = _au_end(file)
        case b"NIST":
            end = _sphere_end(file)
        case b"OggS":
            end = _ogg_end(file, size)
        case b"\x1a\x45\xdf\xa3":
            end = _matroska_end(file)
        case _:
            end = _mp4_end(file) if head[4:] == b"ftyp" else 0
    return max(end - size, 0)


def has_audio_past_stated_size(file: BinaryIO) -> bool:
    """Past the size that a WAV or AIFF gives it, as when a recorder dies before it can write that."""
    end = _sound_chunk(file).end
    if read_at(file, 0, 4) in (b"RF64", b"BW64"):
        return False
    if not end or (left := file_size(file) - end) <= _JUNK_BYTES:
        return False
    after = read_at(file, end, _SCAN_BYTES)
    chunk = re.match(rb"\0?[\w ]{4}(.{4})", after, re.DOTALL)
    if chunk and min(int.from_bytes(chunk[1], order) for order in ("little", "big")) <= left:
        return False
    return not re.match(rb"\0?(ID3|TAG|APETAGEX|LIST|id3 )", after) and bool(left > len(after) or after.strip(b"\0"))


def has_trailing_tag(file: BinaryIO) -> bool:
    tail = read_at(file, max(file_size(file) - 128, 0), 128)
    return tail.startswith(b"TAG") or tail[-32:].startswith(b"APETAGEX")


def joined_stream_offsets(file: BinaryIO) -> Iterator[int]:
    """Where a further WAV, AIFF, FLAC or Ogg stream begins. Decoders stop at the first such place."""
    kind, offset = read_at(file, 0, 4), 0
    if kind == b"fLaC":
        while len(part := read_at(file, offset + 1, _SCAN_BYTES + 7)) > 7:
            yield from (offset + 1 + found.start() for found in _FLAC_START.finditer(part))
            offset += _SCAN_BYTES
    elif kind == b"OggS":
        was_first = True
        while len(page := read_at(file, offset, 27 + 255)) >= 27 and page[:4] == kind:
            if page[5] & _OGG_FIRST and not was_first:
                yield offset
            was_first = bool(page[5] & _OGG_FIRST)
            offset += 27 + page[26] + sum(page[27 : 27 + page[26]])
    elif kind in (b"RIFF", b"FORM"):
        while True:
            offset += 8 + int.from_bytes(read_at(file, offset + 4, 4), "little" if kind == b"RIFF" else "big")
            if not (found := re.match(rb"\0?(%s....(WAVE|AIF))" % kind, read_at(file, offset, 13), re.DOTALL)):
                return
            yield (offset := offset + found.start(1))
