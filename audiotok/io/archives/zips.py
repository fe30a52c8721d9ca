"""List and open the members of a zip.

A zip lists its members in a central directory at its end. A zip that was cut short has lost that directory. Its
members are then found from their local headers, one of which stands in front of each member's data.

A *member* is one file in the zip, and an *entry* is the `ZipInfo` that describes it. A *data descriptor* comes after a
member's data, and holds its sizes and CRC if the writer did not know them when it wrote the local header.
"""

import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, cast

from audiotok.errors import BadInput, DamagedFile, wrap_parser_errors
from audiotok.io.archives.members import (
    MAX_MEMBER_BYTES,
    ArchiveMember,
    TruncatedArchive,
    is_hidden,
    normalize_member_name,
    size_limit_error,
)

# The signature, flags, method, CRC, compressed size, size, length of the name, and length of the extra fields.
_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_LOCAL_HEADER_SIGNATURE = b"PK\3\4"
_ZIP64_SIZES_FIELD = b"\1\0\x10\0"  # The id and length of the extra field that holds the two sizes in 64 bits.
_DESCRIPTOR_SEARCH_BYTES = 28  # The longest data descriptor, and the signature of the header after it.

_FLAG_ENCRYPTED = 1
_FLAG_DATA_DESCRIPTOR = 8  # The sizes come after the data and not in the header, as when a zip is written to a pipe.
_FLAG_UTF8 = 0x800

_SUPPORTED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_READ_BYTES = 16 << 10


def walk(archive: BinaryIO) -> Iterator[ArchiveMember]:
    """Yield each file in the zip, except hidden files.

    If the zip has no central directory, this yields the complete members and then raises TruncatedArchive.
    """
    try:
        with wrap_parser_errors("it", "a zip"):
            entries = iter(zipfile.ZipFile(archive).infolist())
    except DamagedFile:
        entries = _scan_local_headers(archive)
    for entry in entries:
        name = normalize_member_name(_decoded_name(entry))
        if name.endswith("/") or is_hidden(name):
            continue
        # This string holds all that is needed to open the member later, without reading the directory again.
        cell = f"zip:{entry.header_offset}:{entry.file_size}:{entry.compress_size}:{entry.compress_type}:{entry.CRC}"
        yield ArchiveMember(name, cell, _member_error(entry))


def open_member(archive: BinaryIO, size: int, compressed_size: int, method: int, crc: int) -> BinaryIO:
    """Open the member whose local header is at the archive's current position.

    The returned file gives at most `size` uncompressed bytes, however much the data would expand to.
    """
    entry = _read_local_header(archive)
    if entry is None:
        raise zipfile.BadZipFile("a member's header is not where the directory says")
    entry.file_size = size
    entry.compress_size = compressed_size
    entry.compress_type = method
    entry.CRC = crc
    return cast(BinaryIO, zipfile.ZipExtFile(archive, "r", entry))


def _decoded_name(entry: zipfile.ZipInfo) -> str:
    """Return the member's name, read as UTF-8 where possible. macOS and Linux write UTF-8 without setting the flag."""
    if entry.flag_bits & _FLAG_UTF8:
        return entry.filename
    try:
        # Without the flag, the name was decoded as cp437. Encoding it again gives back the original bytes.
        return entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _member_error(entry: zipfile.ZipInfo) -> BadInput | None:
    """Return the reason why a member cannot be read, or None if it can."""
    if entry.flag_bits & _FLAG_ENCRYPTED or entry.compress_type not in _SUPPORTED_METHODS or entry.header_offset < 0:
        return BadInput("undecodable", "it is encrypted, or packed by another method than deflate. Unzip it.")
    return size_limit_error(entry.file_size)


def _read_local_header(archive: BinaryIO) -> zipfile.ZipInfo | None:
    """Parse the local header at the current position, and leave the file at the member's data.

    Returns None if there is no header at this position.
    """
    entry = zipfile.ZipInfo()
    entry.header_offset = archive.tell()
    header = archive.read(_LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(_LOCAL_HEADER_SIGNATURE):
        return None
    _, flags, method, crc, compressed_size, size, name_length, extra_length = _LOCAL_HEADER.unpack(header)

    encoding = "utf-8" if flags & _FLAG_UTF8 else "cp437"
    entry.filename = archive.read(name_length).decode(encoding, "backslashreplace")
    extra = archive.read(extra_length)
    if extra.startswith(_ZIP64_SIZES_FIELD) and len(extra) >= 20:  # 4 bytes of id and length, then two 8-byte sizes.
        size, compressed_size = struct.unpack("<QQ", extra[4:20])

    entry.flag_bits = flags
    entry.compress_type = method
    entry.CRC = crc
    entry.file_size = size
    entry.compress_size = compressed_size
    return entry


def _scan_local_headers(archive: BinaryIO) -> Iterator[zipfile.ZipInfo]:
    """Yield the complete members of a zip that has no central directory. Always ends by raising TruncatedArchive."""
    archive_size = archive.seek(0, os.SEEK_END)
    archive.seek(0)
    while entry := _read_local_header(archive):
        data_start = archive.tell()
        has_descriptor = entry.flag_bits & _FLAG_DATA_DESCRIPTOR
        if has_descriptor and not _measure_by_decompressing(archive, entry):
            break
        data_end = data_start + entry.compress_size
        if data_end > archive_size:
            break
        yield entry
        archive.seek(data_end)
        if has_descriptor:
            # A descriptor's length varies, so look for the header that follows it.
            descriptor_length = archive.read(_DESCRIPTOR_SEARCH_BYTES).find(_LOCAL_HEADER_SIGNATURE)
            archive.seek(data_end + max(descriptor_length, 0))
    if entry:  # The loop was left by a `break`, at an incomplete member.
        raise TruncatedArchive(f"the zip is cut short in {entry.filename}")
    raise TruncatedArchive("the zip is cut short, damaged or no zip")


def _measure_by_decompressing(archive: BinaryIO, entry: zipfile.ZipInfo) -> bool:
    """Fill in the sizes and CRC of an entry whose header lacks them, by decompressing the data at the current position.

    Returns True if the end of the data was found. Only deflated data marks its own end, so stored data gives False.
    """
    if entry.compress_type == zipfile.ZIP_STORED:
        return False
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)  # The minus sign means raw deflate data, with no zlib header.
    data_start = archive.tell()
    size = 0
    crc = 0
    with suppress(zlib.error):
        while not decompressor.eof and size <= MAX_MEMBER_BYTES:
            compressed = archive.read(_READ_BYTES)
            if not compressed:
                break
            content = decompressor.decompress(compressed)
            size += len(content)
            crc = zlib.crc32(content, crc)
    entry.file_size = size
    entry.compress_size = archive.tell() - data_start - len(decompressor.unused_data)
    entry.CRC = crc
    return decompressor.eof
