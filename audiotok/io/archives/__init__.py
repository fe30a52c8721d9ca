"""Read the members of tars and zips where they lie. A member's name is only ever text, and never a path to write."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

from audiotok.errors import BadInput
from audiotok.io import downloads, files
from audiotok.io.archives.zips import open_member
from audiotok.io.scratch import copy_to_temporary

SUFFIX_PATTERN = r"\.(?:zip|tar|tgz|tar\.gz)"
COMPRESSED_TAR_PATTERN = r"\.(?:tgz|tar\.gz)$"


def is_archive(uri: str) -> bool:
    return re.search(rf"{SUFFIX_PATTERN}$", uri, re.IGNORECASE) is not None


def is_compressed_tar(uri: str) -> bool:
    return re.search(COMPRESSED_TAR_PATTERN, uri, re.IGNORECASE) is not None


def is_zip(uri: str) -> bool:
    return uri.lower().endswith(".zip")


@contextmanager
def open_archive(uri: str, stamp: files.FileStat | None = None) -> Iterator[BinaryIO]:
    """A compressed tar comes as the tar inside it, in which only a seek forwards is cheap."""
    with downloads.open_cached(uri, stamp) as file:
        yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_compressed_tar(uri) else file


def member_offset(cell: str) -> int:
    return int(cell.split(":")[1])


def read_member(archive: BinaryIO, cell: str) -> BinaryIO:
    """A copy of the member at a `Member.cell`."""
    kind, offset, size, *packing = cell.split(":")
    try:
        archive.seek(int(offset))
        return copy_to_temporary(
            open_member(archive, int(size), *map(int, packing)) if kind == "zip" else archive, int(size)
        )
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput("undecodable", f"the archive is damaged there: {error}") from error
