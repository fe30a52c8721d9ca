"""List a zip's members, by its directory or, where a cut has taken that, by their own headers."""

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

_HEADER, _SIGNATURE = struct.Struct("<4s2xHH4xIIIHH"), b"PK\3\4"
_ENCRYPTED, _SIZES_FOLLOW, _UTF8 = 1, 8, 0x800  # flags
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_STEP_BYTES = 16 << 10


def walk(archive: BinaryIO) -> Iterator[ArchiveMember]:
    """Raises Cut after the last whole member of a zip that has no directory."""
    try:
        with wrap_parser_errors("it", "a zip"):
            entries = iter(zipfile.ZipFile(archive).infolist())
    except DamagedFile:
        entries = _by_own_headers(archive)
    for it in entries:
        name = it.filename
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 and do not say so
            name = name if it.flag_bits & _UTF8 else name.encode("cp437").decode()
        fault = size_limit_error(it.file_size)
        if it.flag_bits & _ENCRYPTED or it.compress_type not in _METHODS or it.header_offset < 0:
            fault = BadInput("undecodable", "it is encrypted, or packed by another method than deflate. Unzip it.")
        if not ((name := normalize_member_name(name)).endswith("/") or is_hidden(name)):
            yield ArchiveMember(
                name, f"zip:{it.header_offset}:{it.file_size}:{it.compress_size}:{it.compress_type}:{it.CRC}", fault
            )


def open_member(archive: BinaryIO, size: int, packed: int, method: int, crc: int) -> BinaryIO:
    """`archive` is at its header. It unpacks no further than `size`."""
    if not (entry := _header(archive)):
        raise zipfile.BadZipFile("a member's header is not where the directory says")
    entry.file_size, entry.compress_size, entry.compress_type, entry.CRC = size, packed, method, crc
    return cast(BinaryIO, zipfile.ZipExtFile(archive, "r", entry))


def _header(archive: BinaryIO) -> zipfile.ZipInfo | None:
    entry = zipfile.ZipInfo()
    entry.header_offset = archive.tell()
    if len(header := archive.read(_HEADER.size)) < _HEADER.size or header[:4] != _SIGNATURE:
        return None
    _, entry.flag_bits, entry.compress_type, entry.CRC, packed, size, name_bytes, extra_bytes = _HEADER.unpack(header)
    entry.filename = archive.read(name_bytes).decode(
        "utf-8" if entry.flag_bits & _UTF8 else "cp437", "backslashreplace"
    )
    if (extra := archive.read(extra_bytes))[:4] == b"\1\0\x10\0" and len(extra) >= 20:  # sizes of 64 bits
        size, packed = struct.unpack("<QQ", extra[4:20])
    entry.file_size, entry.compress_size = size, packed
    return entry


def _by_own_headers(archive: BinaryIO) -> Iterator[zipfile.ZipInfo]:
    end, _ = archive.seek(0, os.SEEK_END), archive.seek(0)
    while entry := _header(archive):
        start = archive.tell()
        if entry.flag_bits & _SIZES_FOLLOW and not _measure(archive, entry):
            break
        if start + entry.compress_size > end:
            break
        yield entry
        archive.seek(start + entry.compress_size)
        if entry.flag_bits & _SIZES_FOLLOW:
            archive.seek(start + entry.compress_size + max(archive.read(28).find(_SIGNATURE), 0))
    raise TruncatedArchive(f"the zip is cut short{f' in {entry.filename}' if entry else ', damaged or no zip'}")


def _measure(archive: BinaryIO, entry: zipfile.ZipInfo) -> bool:
    """Fill in the sizes of a member that was written to a pipe. Only deflate marks its own end."""
    stream, start, size, crc = zlib.decompressobj(-zlib.MAX_WBITS), archive.tell(), 0, 0
    with suppress(zlib.error):
        while (
            entry.compress_type and not stream.eof and size <= MAX_MEMBER_BYTES and (step := archive.read(_STEP_BYTES))
        ):
            size, crc = size + len(content := stream.decompress(step)), zlib.crc32(content, crc)
    entry.file_size, entry.compress_size, entry.CRC = size, archive.tell() - start - len(stream.unused_data), crc
    return stream.eof
