"""Walk a tar's headers in order. `tarfile` takes ten times as long over each, which is most of ingest's time."""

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
MAX_READ_BYTES = 4_000_000  # of a member that is read on the way
_END = bytes(BLOCK_BYTES)
_FILES, _LINKS, _ABOUT_THE_NEXT = b"07\0", b"12S", b"xXL"


def walk(
    tar: BinaryIO, wanted: Callable[[str], bool] = lambda _name: False
) -> Iterator[tuple[ArchiveMember, bytes | None]]:
    """Each whole member, with its content if that is `wanted` and small. Raises Cut where there is no going on."""
    offset, name = 0, ""
    given: dict[bytes, bytes] = {}  # by a header before, for what does not fit in its own
    try:
        while (header := tar.read(BLOCK_BYTES)) != _END or (after := _past_zeros(tar)):
            if header == _END:  # tars that were joined
                header, offset = after, tar.tell() - BLOCK_BYTES
            kind, size, offset = _kind(header), _number(header[124:136]), offset + BLOCK_BYTES
            if kind in _ABOUT_THE_NEXT and size <= MAX_READ_BYTES:
                content = _pass_over(tar, offset, size, keep=True) or b""
                given |= {b"path": content.rstrip(b"\0")} if kind == b"L" else _pax(content)
                offset += size + -size % BLOCK_BYTES
                continue
            size = 0 if kind in b"123456" else int(given.get(b"size", size))
            name = normalize_member_name((given.get(b"path") or _name(header)).decode(errors="backslashreplace"))
            if (fault := size_limit_error(size)) and isinstance(tar, gzip.GzipFile):  # it cannot be skipped
                raise TruncatedArchive(f"{name} is refused, as {fault.detail}", name, fault.reason)
            found = _pass_over(tar, offset, size, keep=size <= MAX_READ_BYTES and wanted(name))
            if kind in _LINKS:
                fault = BadInput(
                    "missing_audio", f"{name} is a link or a sparse file, which the tar does not hold whole"
                )
            if kind in _FILES + _LINKS and not (is_hidden(name) or name.endswith("/")):
                yield ArchiveMember(name, f"tar:{offset}:{size}", fault), found
            offset, name, given = offset + size + -size % BLOCK_BYTES, "", {}
    except EOFError:
        raise TruncatedArchive(
            f"the tar is cut short {f'in {name}' if name else f'at byte {offset:,}'}", name
        ) from None
    except (OSError, OverflowError, ValueError, zlib.error) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # a failed read
            raise
        raise TruncatedArchive(f"the file is damaged, or no tar, at byte {offset:,}", name, "undecodable") from None


def _pass_over(tar: BinaryIO, offset: int, size: int, keep: bool) -> bytes | None:
    """Go on to the next header. A seek can pass a file's end, so the last byte at least is read."""
    if size > 1 and not keep:
        tar.seek(offset + size - 1)
    if len(content := tar.read((wanted := size if keep else min(size, 1)) + -size % BLOCK_BYTES)) < wanted:
        raise EOFError
    return content[:size] if keep else None


def _past_zeros(tar: BinaryIO) -> bytes:
    """What follows the end, if anything does. Old writers pad with what happened to be in memory."""
    while (block := tar.read(BLOCK_BYTES)) == _END:
        pass
    return block if block[257:262] == b"ustar" else b""


def _kind(header: bytes) -> bytes:
    if len(header) < BLOCK_BYTES:
        raise EOFError
    # Adler's lower half is a sum of bytes, and 256 of them cannot overflow it.
    total = (zlib.adler32(header[:256], 0) & 0xFFFF) + (zlib.adler32(header[256:], 0) & 0xFFFF)
    if total - sum(header[148:156]) + 8 * ord(" ") != _number(header[148:156]):
        raise ValueError
    return header[156:157]


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else abs(int(field.partition(b"\0")[0].strip() or b"0", 8))


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    return header[345:500].partition(b"\0")[0] + b"/" + name if header[345] and header[257:263] == b"ustar\0" else name


def _pax(content: bytes) -> dict[bytes, bytes]:
    """Each record is its own length, a space, `key=value` and a line break."""
    records = {}
    while content:
        if (length := int(content.partition(b" ")[0])) < 1:
            raise ValueError
        key, _, value = content[: length - 1].partition(b" ")[2].partition(b"=")
        if key == b"size" and not value.isdigit():
            raise ValueError
        records[key], content = value, content[length:]
    return records
