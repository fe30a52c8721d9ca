"""Inspect the headers of audio container formats, without decoding any audio.

This finds three defects that decoders accept silently: a file that is shorter than its header says, a file whose audio
goes on past the size in its header, and several files that were concatenated into one.

Most of these formats are a sequence of *chunks*, each with an id, a size and its content. The *audio chunk* is the one
that holds the samples. A *magic* is the first bytes of a file, which identify its format. A *stated* size or end is
the one that a header gives, which may differ from the real one.
"""

import math
import os
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

# A program that writes to a pipe cannot go back to fill in a size, so it leaves a huge placeholder.
# A 32-bit or 64-bit size of at least this much is taken as unknown.
_UNKNOWN_SIZE_32 = 0x7E000000
_UNKNOWN_SIZE_64 = 1 << 60

_MAX_CHUNKS = 1000  # Stop searching for the audio chunk after this many other chunks.
_SCAN_BYTES = 1 << 20
_MAX_JUNK_BYTES = 1024  # Up to this much data after the audio chunk is taken for junk, and not for more audio.

_WAV_AND_AIFF_MAGICS = (b"RIFF", b"RIFX", b"FORM", b"RF64", b"BW64")
_SPHERE_HEADER_BYTES = 1024
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")  # The magic, and the header of the STREAMINFO block.
_FLAC_START_BYTES = 8
_ID3V1_TAG_BYTES = 128
_APE_FOOTER_BYTES = 32

# An Ogg page is a header, a table with the size of each of up to 255 segments, and then the segments.
_OGG_HEADER_BYTES = 27
_OGG_FLAGS_INDEX = 5
_OGG_SEGMENT_COUNT_INDEX = 26
_OGG_FIRST_PAGE_FLAG = 2
_OGG_LAST_PAGE_FLAG = 4
_OGG_MAX_SEGMENTS = 255
_OGG_MAX_PAGE_BYTES = _OGG_HEADER_BYTES + _OGG_MAX_SEGMENTS + _OGG_MAX_SEGMENTS * 255


def file_size(file: BinaryIO) -> int:
    """Return an open file's size in bytes. This moves the file's position to its end."""
    return file.seek(0, os.SEEK_END)


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    """Read up to `count` bytes at `offset`. Past the end of the file this returns b""."""
    available = file_size(file) - offset
    if available <= 0:  # An offset from a damaged header may be larger than the system can seek to.
        return b""
    file.seek(offset)
    return file.read(min(count, available))


def missing_bytes(file: BinaryIO) -> int:
    """Return a lower bound on how many bytes the file is missing, according to its own headers.

    This is 0 for a complete file, and for a format that states no size that can be trusted, such as MP3.
    """
    return max(_stated_end(file) - file_size(file), 0)


def size_counts_header(file: BinaryIO) -> bool:
    """Return True if a WAV or AIFF header gives the whole file's size as the size of the audio, as some writers do."""
    chunk = _find_audio_chunk(file)
    real_size = file_size(file)
    # The outer header's own size field leaves out the file's first 8 bytes, and some writers copy that number.
    return chunk.end > real_size and chunk.size in (real_size, real_size - 8)


def has_audio_past_stated_size(file: BinaryIO) -> bool:
    """Return True if a WAV or AIFF file holds more audio than its header says.

    That happens when a recorder dies before it can update the header. Other chunks, tags and padding after the audio
    do not count as more audio.
    """
    audio_end = _find_audio_chunk(file).end
    if not audio_end or read_at(file, 0, 4) in (b"RF64", b"BW64"):
        return False
    trailing_size = file_size(file) - audio_end
    if trailing_size <= _MAX_JUNK_BYTES:
        return False

    trailing_content = read_at(file, audio_end, _SCAN_BYTES)
    if _starts_with_chunk(trailing_content, max_size=trailing_size):
        return False
    is_tag = re.match(rb"\0?(ID3|TAG|APETAGEX|LIST|id3 )", trailing_content) is not None
    is_all_zeros = len(trailing_content) == trailing_size and not trailing_content.strip(b"\0")
    return not is_tag and not is_all_zeros


def _starts_with_chunk(content: bytes, max_size: int) -> bool:
    """Return True if `content` starts with the header of a chunk whose size, in either byte order, fits `max_size`."""
    # A header is an optional padding byte, a four-letter id, and a 4-byte size.
    chunk_header = re.match(rb"\0?[\w ]{4}(?P<size>.{4})", content, re.DOTALL)
    if not chunk_header:
        return False
    size_field = chunk_header["size"]
    return min(int.from_bytes(size_field, "little"), int.from_bytes(size_field, "big")) <= max_size


def has_trailing_tag(file: BinaryIO) -> bool:
    """Return True if the file ends with an ID3v1 or APE tag."""
    tail = read_at(file, max(file_size(file) - _ID3V1_TAG_BYTES, 0), _ID3V1_TAG_BYTES)
    return tail.startswith(b"TAG") or tail[-_APE_FOOTER_BYTES:].startswith(b"APETAGEX")


def joined_stream_offsets(file: BinaryIO) -> Iterator[int]:
    """Yield the offset of each further WAV, AIFF, FLAC or Ogg file that was appended to this one.

    A decoder stops silently at the first of these offsets, so each part has to be decoded separately.
    """
    magic = read_at(file, 0, 4)
    if magic == b"fLaC":
        yield from _appended_flac_offsets(file)
    elif magic == b"OggS":
        yield from _appended_ogg_offsets(file)
    elif magic in (b"RIFF", b"FORM"):
        yield from _appended_wav_or_aiff_offsets(file, magic)


def _appended_flac_offsets(file: BinaryIO) -> Iterator[int]:
    """Yield the offset of every FLAC header but the first. FLAC states no size in bytes, so the file is scanned."""
    overlap = _FLAC_START_BYTES - 1  # Reads overlap, so that a header on a boundary is found.
    offset = 1  # This skips the first header, which is at offset 0.
    while True:
        content = read_at(file, offset, _SCAN_BYTES + overlap)
        if len(content) <= overlap:
            return
        for match in _FLAC_START.finditer(content):
            yield offset + match.start()
        offset += _SCAN_BYTES


def _appended_ogg_offsets(file: BinaryIO) -> Iterator[int]:
    """Yield the offset of each Ogg page that starts a new stream after the pages of an earlier stream."""
    offset = 0
    # A file with several tracks starts with one first page for each track. Those are not appended files.
    previous_was_first_page = True
    while True:
        page = read_at(file, offset, _OGG_HEADER_BYTES + _OGG_MAX_SEGMENTS)
        if len(page) < _OGG_HEADER_BYTES or not page.startswith(b"OggS"):
            return
        is_first_page = bool(page[_OGG_FLAGS_INDEX] & _OGG_FIRST_PAGE_FLAG)
        if is_first_page and not previous_was_first_page:
            yield offset
        previous_was_first_page = is_first_page
        offset += _ogg_page_bytes(page)


def _appended_wav_or_aiff_offsets(file: BinaryIO, magic: bytes) -> Iterator[int]:
    """Yield the offset of each WAV or AIFF header that comes right after the stated end of the file before it."""
    byte_order: Literal["little", "big"] = "little" if magic == b"RIFF" else "big"
    header_pattern = rb"\0?(%s....(WAVE|AIF))" % magic  # One byte of padding may come first.
    offset = 0
    while True:
        # A file starts with a 4-byte magic, the 4-byte size of all that follows, and a 4-byte type such as WAVE.
        offset += 8 + _read_int(file, offset + 4, 4, byte_order)
        header = re.match(header_pattern, read_at(file, offset, 13), re.DOTALL)  # Those 12 bytes, and the padding.
        if not header:
            return
        offset += header.start(1)  # Skip the padding byte, if there is one.
        yield offset


def _read_int(file: BinaryIO, offset: int, width: int, byte_order: Literal["little", "big"]) -> int:
    """Read an unsigned integer of `width` bytes. Past the end of the file this returns 0."""
    return int.from_bytes(read_at(file, offset, width), byte_order)


def _stated_end(file: BinaryIO) -> int:
    """Return the size in bytes that the file must at least have according to its headers, or 0 if they do not say."""
    head = read_at(file, 0, 8)
    magic = head[:4]
    if magic in _WAV_AND_AIFF_MAGICS:
        # The headers state the end of the file and the end of the audio. A file that was cut short reaches neither.
        # If it reaches one of them, the other field is simply wrong. So the smaller one counts.
        chunk = _find_audio_chunk(file)
        return min(chunk.file_end, chunk.end)
    if magic == b"riff":
        return _wave64_end(file)
    if magic == b"caff":
        return _caf_end(file)
    if magic == b".snd":
        return _au_end(file)
    if magic == b"NIST":
        return _sphere_end(file)
    if magic == b"OggS":
        return _ogg_end(file)
    if magic == _MATROSKA_MAGIC:
        return _matroska_end(file)
    if head[4:] == b"ftyp":
        return _mp4_end(file)
    return 0


class _AudioChunk(NamedTuple):
    """The sizes and offsets, in bytes, that the headers of a WAV or AIFF file state."""

    file_end: int = 0  # The end of the whole file.
    start: int = 0  # The start of the audio chunk's content.
    size: int = 0  # The size of that content.

    @property
    def end(self) -> int:
        return self.start + self.size


def _find_audio_chunk(file: BinaryIO) -> _AudioChunk:
    """Locate the audio in a WAV or AIFF file. The result is all zeros for another format, or if no size is stated."""
    magic = read_at(file, 0, 4)
    if magic not in _WAV_AND_AIFF_MAGICS:
        return _AudioChunk()
    byte_order: Literal["little", "big"] = "big" if magic in (b"RIFX", b"FORM") else "little"
    file_end = 8 + _read_int(file, 4, 4, byte_order)
    audio_size_64 = 0  # Only an RF64 or BW64 file states this.
    offset = 12  # The first chunk comes after the magic, the file's size and the file's type, of 4 bytes each.
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 8)  # A 4-byte id and a 4-byte size.
        chunk_id = header[:4]
        size = int.from_bytes(header[4:], byte_order)
        content_start = offset + 8
        if chunk_id == b"ds64":  # RF64 keeps the sizes of the file and of the audio here, in 64 bits each.
            file_end = 8 + _read_int(file, content_start, 8, byte_order)
            audio_size_64 = _read_int(file, content_start + 8, 8, byte_order)
        if chunk_id == b"data" and 0 < audio_size_64 < _UNKNOWN_SIZE_64:
            return _AudioChunk(file_end, content_start, audio_size_64)
        if len(header) < 8 or size >= _UNKNOWN_SIZE_32:
            break
        if chunk_id in (b"data", b"SSND"):  # The id of the audio chunk in WAV and in AIFF.
            return _AudioChunk(file_end, content_start, size)
        offset = content_start + size + size % 2  # A chunk is padded to an even size.
    return _AudioChunk()


def _wave64_end(file: BinaryIO) -> int:
    """Return the offset at which a Wave64 file says that its audio ends, or 0 if it does not say."""
    # The file starts with a 16-byte id, its own 8-byte size and a 16-byte type. The chunks come after those.
    file_end = _read_int(file, 16, 8, "little")
    offset = 40
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 24)  # A 16-byte id, and an 8-byte size that includes this header.
        size = int.from_bytes(header[16:], "little")
        if not 24 <= size < _UNKNOWN_SIZE_64:
            break
        if header[:4] == b"data":
            return min(file_end, offset + size)
        offset += size + (-size % 8)  # A chunk is padded to a multiple of 8 bytes.
    return 0


def _caf_end(file: BinaryIO) -> int:
    """Return the offset at which an Apple CAF file says that its audio ends, or 0 if it does not say."""
    offset = 8  # The first chunk comes after the file's 8-byte header.
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 12)  # A 4-byte id and an 8-byte size.
        size = int.from_bytes(header[4:], "big")
        if len(header) < 12 or size >= _UNKNOWN_SIZE_64:
            break
        offset += 12 + size
        if header[:4] == b"data":
            return offset
    return 0


def _au_end(file: BinaryIO) -> int:
    """Return the offset at which a Sun AU file says that its audio ends, or 0 if it does not say."""
    # After the 4-byte magic, the header gives the audio's offset and its size, in 4 bytes each.
    audio_start = _read_int(file, 4, 4, "big")
    audio_size = _read_int(file, 8, 4, "big")
    return audio_start + audio_size if audio_size < _UNKNOWN_SIZE_32 else 0


def _sphere_end(file: BinaryIO) -> int:
    """Return the size that a NIST SPHERE file's header implies. This is 0 for a compressed file, which states none."""
    header = read_at(file, 0, _SPHERE_HEADER_BYTES)
    # The header is lines of text such as `sample_count -i 16000`. The audio's size is the product of three of them.
    factors = re.findall(rb"^(?:sample_count|channel_count|sample_n_bytes) -\w+ (\d+)$", header, re.MULTILINE)
    is_compressed = b"embedded-" in header
    if len(factors) != 3 or is_compressed:
        return 0
    return _SPHERE_HEADER_BYTES + math.prod(int(factor) for factor in factors)


def _mp4_end(file: BinaryIO) -> int:
    """Return the offset at which an MP4 file's last box of media (`mdat`) or of metadata (`moov`) says that it ends."""
    # A box is MP4's word for a chunk. Its size includes its own header.
    offset = 0
    end = 0
    for _ in range(_MAX_CHUNKS):
        header = read_at(file, offset, 16)  # A 4-byte size, a 4-byte type, and perhaps an 8-byte size.
        size = int.from_bytes(header[:4], "big")
        if size == 0:  # There are no more boxes, or this one goes to the end of the file.
            break
        if size == 1:  # The real size follows in 64 bits.
            size = int.from_bytes(header[8:], "big")
        offset += size
        if header[4:8] in (b"mdat", b"moov"):
            end = offset
    return end


def _matroska_end(file: BinaryIO) -> int:
    """Return the offset at which a Matroska or WebM file says that its Segment ends, or 0 if it does not say."""
    # The Segment is the element that holds all the tracks. It starts with its id, followed by its size.
    head = read_at(file, 0, 128)
    id_offset = head.find(_MATROSKA_SEGMENT_ID)
    size_offset = id_offset + len(_MATROSKA_SEGMENT_ID)
    if id_offset < 0 or size_offset >= len(head) - 8:
        return 0
    # The size takes 1 to 8 bytes: one more than the leading zero bits of its first byte. Each byte holds 7 bits.
    width = 9 - head[size_offset].bit_length()
    value_mask = (1 << (7 * width)) - 1
    size = int.from_bytes(head[size_offset : size_offset + width], "big") & value_mask
    if size == value_mask:  # All ones means that the size is unknown.
        return 0
    return size_offset + width + size


def _ogg_end(file: BinaryIO) -> int:
    """Return the size that an Ogg file must at least have, judged by its final page, or 0 if no page is found."""
    tail_offset = max(file_size(file) - _OGG_MAX_PAGE_BYTES, 0)
    tail = read_at(file, tail_offset, _OGG_MAX_PAGE_BYTES)
    page_start = tail.rfind(b"OggS\0")
    if page_start < 0:
        return 0
    page = tail[page_start:]
    end = tail_offset + page_start + _ogg_page_bytes(page)
    is_marked_last = len(page) > _OGG_FLAGS_INDEX and page[_OGG_FLAGS_INDEX] & _OGG_LAST_PAGE_FLAG
    if not is_marked_last:
        end += _OGG_HEADER_BYTES  # At least the header of another page should follow.
    return end


def _ogg_page_bytes(page: bytes) -> int:
    """Return an Ogg page's full size, given its first bytes. If its header is incomplete, this is a lower bound."""
    if len(page) < _OGG_HEADER_BYTES:
        return _OGG_HEADER_BYTES
    segment_count = page[_OGG_SEGMENT_COUNT_INDEX]
    segment_sizes = page[_OGG_HEADER_BYTES : _OGG_HEADER_BYTES + segment_count]
    return _OGG_HEADER_BYTES + segment_count + sum(segment_sizes)
