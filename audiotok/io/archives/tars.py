"""List the members of a tar by reading its headers in order.

Python's `tarfile` is not used. It takes ten times as long for each header, and headers are most of the time that
reading a tar source takes.

A tar is a sequence of 512-byte blocks. Each *member*, which is one file in the tar, has one header block, and then its
content, padded to a whole number of blocks. Blocks of zeros mark the end. An *extended header* is an extra header in
front of a member, whose content holds fields that are too long for the member's own header, such as a long path.
"""

import errno
import gzip
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from audiotok.errors import BadInput
from audiotok.io.archives.members import (
    ArchiveMember,
    TruncatedArchive,
    is_hidden,
    normalize_member_name,
    size_limit_error,
)

BLOCK_BYTES = 512
MAX_READ_BYTES = 4_000_000  # `walk` does not return the content of a larger member.
_ZERO_BLOCK = bytes(BLOCK_BYTES)

# The fields of a header.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_TYPE_FLAG = slice(156, 157)
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)

# The values of the type flag, one byte each.
_FILE_TYPES = b"07\0"
_LINK_OR_SPARSE_TYPES = b"12S"
_LISTED_TYPES = _FILE_TYPES + _LINK_OR_SPARSE_TYPES
_TYPES_WITHOUT_CONTENT = b"123456"  # Links, devices, folders and pipes.
_GNU_LONG_NAME_TYPE = b"L"
_EXTENDED_HEADER_TYPES = b"xXL"  # Their content holds fields of the next member that do not fit in its own header.


def walk(
    tar: BinaryIO, wants_content: Callable[[str], bool] = lambda _name: False
) -> Iterator[tuple[ArchiveMember, bytes | None]]:
    """Yield `(member, content)` for each complete file in the tar, except hidden files.

    `content` is None unless `wants_content(name)` is true and the member has at most `MAX_READ_BYTES`.
    Links and sparse files are yielded with an error. If several tars were concatenated, all of them are read.
    Raises TruncatedArchive at the point where the tar is cut short or damaged.
    """
    offset = 0  # The current position in the uncompressed tar.
    name = ""  # The member that is being read, for error messages.
    extended_fields: dict[bytes, bytes] = {}  # From extended headers. They override the next member's own header.
    try:
        while True:
            header = tar.read(BLOCK_BYTES)
            if header == _ZERO_BLOCK:
                header = _first_header_of_next_tar(tar)
                if not header:
                    return
                offset = tar.tell() - BLOCK_BYTES
            _check_header(header)
            type_flag = header[_TYPE_FLAG]
            size = _parse_number(header[_SIZE])
            offset += BLOCK_BYTES

            if type_flag in _EXTENDED_HEADER_TYPES and size <= MAX_READ_BYTES:
                extended_fields |= _read_extended_fields(tar, type_flag, size)
                offset += size + _padding(size)
                continue

            size = 0 if type_flag in _TYPES_WITHOUT_CONTENT else int(extended_fields.get(b"size", size))
            raw_name = extended_fields.get(b"path") or _name_in_header(header)
            name = normalize_member_name(raw_name.decode(errors="backslashreplace"))
            member_error = _member_error(tar, name, type_flag, size)
            if size <= MAX_READ_BYTES and wants_content(name):
                content = _read_content(tar, size)
            else:
                content = None
                _skip_content(tar, offset, size)
            if type_flag in _LISTED_TYPES and not is_hidden(name) and not name.endswith("/"):
                yield ArchiveMember(name, f"tar:{offset}:{size}", member_error), content

            offset += size + _padding(size)
            name = ""
            extended_fields = {}
    except EOFError:
        place = f"in {name}" if name else f"at byte {offset:,}"
        raise TruncatedArchive(f"the tar is cut short {place}", name) from None
    except (OSError, OverflowError, ValueError, zlib.error) as error:
        # An error with an errno is a failure of the disk, except for EINVAL: a seek to a damaged offset gives that.
        is_failed_read = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_failed_read:
            raise
        raise TruncatedArchive(f"the file is damaged, or no tar, at byte {offset:,}", name, "undecodable") from None


def _member_error(tar: BinaryIO, name: str, type_flag: bytes, size: int) -> BadInput | None:
    """Return the reason why a member cannot be used, or None if it can.

    Raises TruncatedArchive for a member of a gzipped tar that is too large, since skipping it means decompressing it.
    """
    error = size_limit_error(size)
    if error and isinstance(tar, gzip.GzipFile):
        raise TruncatedArchive(f"{name} is refused, as {error.detail}", name, error.reason)
    if type_flag in _LINK_OR_SPARSE_TYPES:
        return BadInput("missing_audio", f"{name} is a link or a sparse file, which the tar does not hold whole")
    return error


def _padding(size: int) -> int:
    """Return the number of bytes that pad `size` bytes of content to a whole number of blocks."""
    return -size % BLOCK_BYTES


def _read_content(tar: BinaryIO, size: int) -> bytes:
    """Read `size` bytes of content, and leave the file at the next header."""
    padded_content = tar.read(size + _padding(size))
    if len(padded_content) < size:
        raise EOFError
    return padded_content[:size]


def _skip_content(tar: BinaryIO, offset: int, size: int) -> None:
    """Skip the `size` bytes of content that start at `offset`, and leave the file at the next header.

    A seek past the end of a file does not fail. So the content's last byte is read, to be sure that it is there.
    """
    if size == 0:
        return
    if size > 1:
        tar.seek(offset + size - 1)
    if not tar.read(1 + _padding(size)):
        raise EOFError


def _first_header_of_next_tar(tar: BinaryIO) -> bytes:
    """Skip the zeros that end a tar. Return the first header of a tar that was appended to it, or b"" if none was.

    Other data after the zeros is ignored, because old writers pad a tar with whatever was in memory.
    """
    block = tar.read(BLOCK_BYTES)
    while block == _ZERO_BLOCK:
        block = tar.read(BLOCK_BYTES)
    return block if block[_MAGIC].startswith(b"ustar") else b""


def _check_header(header: bytes) -> None:
    """Raise EOFError if the header is incomplete, or ValueError if its checksum is wrong."""
    if len(header) < BLOCK_BYTES:
        raise EOFError
    # This is a fast `sum(header)`. The low 16 bits of Adler-32 are a sum of bytes, and 256 bytes cannot overflow it.
    byte_sum = (zlib.adler32(header[:256], 0) & 0xFFFF) + (zlib.adler32(header[256:], 0) & 0xFFFF)
    # The checksum is the sum of the header's bytes, with the checksum's own field counted as eight spaces.
    checksum_field = header[_CHECKSUM]
    computed_checksum = byte_sum - sum(checksum_field) + 8 * ord(" ")
    if computed_checksum != _parse_number(checksum_field):
        raise ValueError


def _parse_number(field: bytes) -> int:
    """Parse a numeric header field. It is octal text, or big-endian binary if its first byte is 0x80."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    octal_digits = field.partition(b"\0")[0].strip()
    return abs(int(octal_digits or b"0", 8))


def _name_in_header(header: bytes) -> bytes:
    """Return the member's path. A POSIX header keeps the start of a long path in a separate prefix field."""
    name = header[_NAME].partition(b"\0")[0]
    has_prefix = header[_NAME_PREFIX.start] != 0 and header[_MAGIC] == b"ustar\0"
    if not has_prefix:
        return name
    prefix = header[_NAME_PREFIX].partition(b"\0")[0]
    return prefix + b"/" + name


def _read_extended_fields(tar: BinaryIO, type_flag: bytes, size: int) -> dict[bytes, bytes]:
    """Read the content of a GNU or PAX extended header, and return the fields that it sets for the next member."""
    content = _read_content(tar, size)
    if type_flag == _GNU_LONG_NAME_TYPE:
        return {b"path": content.rstrip(b"\0")}
    return _parse_pax_records(content)


def _parse_pax_records(content: bytes) -> dict[bytes, bytes]:
    """Return `{KEY: VALUE}` for the records of a PAX extended header, or raise ValueError if they are malformed.

    A record is `LENGTH KEY=VALUE` and a line break, such as `14 path=a.wav`. LENGTH counts the whole record.
    """
    fields = {}
    while content:
        length = int(content.partition(b" ")[0])
        if length < 1:
            raise ValueError
        record = content[: length - 1]  # Without the line break.
        _, _, key_and_value = record.partition(b" ")
        key, _, value = key_and_value.partition(b"=")
        if key == b"size" and not value.isdigit():
            raise ValueError
        fields[key] = value
        content = content[length:]
    return fields
