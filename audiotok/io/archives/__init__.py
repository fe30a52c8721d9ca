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
from audiotok.io.scratch import spooled

SUFFIX = r"\.(?:zip|tar|tgz|tar\.gz)"
COMPRESSED_TAR = r"\.(?:tgz|tar\.gz)$"


def is_archive(uri: str) -> bool:
    return re.search(rf"{SUFFIX}$", uri, re.IGNORECASE) is not None


def is_compressed_tar(uri: str) -> bool:
    return re.search(COMPRESSED_TAR, uri, re.IGNORECASE) is not None


def is_zip(uri: str) -> bool:
    return uri.lower().endswith(".zip")


@contextmanager
def opened(uri: str, stamp: files.Stamp | None = None) -> Iterator[BinaryIO]:
    """A compressed tar comes as the tar inside it, in which only a seek forwards is cheap."""
    with downloads.opened(uri, stamp) as file:
        yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if is_compressed_tar(uri) else file


def offset_of(cell: str) -> int:
    return int(cell.split(":")[1])


def read_member(archive: BinaryIO, cell: str) -> BinaryIO:
    """A copy of the member at a `Member.cell`."""
    kind, offset, size, *packing = cell.split(":")
    try:
        archive.seek(int(offset))
        return spooled(open_member(archive, int(size), *map(int, packing)) if kind == "zip" else archive, int(size))
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput("undecodable", f"the archive is damaged there: {error}") from error
