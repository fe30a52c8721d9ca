"""Read single members of tar and zip archives, without unpacking the archive.

A member's name is only ever used as text. No file is written under that name, so an archive cannot write outside a
folder. A *member* is one file inside an archive. It is found by its *cell*, a string that gives its offset and size.
"""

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
def open_archive(uri: str, stat: files.FileStat | None = None) -> Iterator[BinaryIO]:
    """Open a local or remote archive as a binary file.

    A gzipped tar is decompressed while it is read. Seeking forwards in it is cheap, but seeking backwards is not.
    `stat` is the file's size and etag, if the caller knows them. They identify a remote file in the download cache.
    """
    with downloads.open_cached(uri, stat) as file:
        if is_compressed_tar(uri):
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file))
        else:
            yield file


def member_offset(cell: str) -> int:
    """Return the byte offset in a member's cell, which has the form `tar:OFFSET:...` or `zip:OFFSET:...`."""
    return int(cell.split(":")[1])


def read_member(archive: BinaryIO, cell: str) -> BinaryIO:
    """Return a temporary, uncompressed copy of one member of an open archive.

    `cell` is `tar:OFFSET:SIZE` or `zip:OFFSET:SIZE:COMPRESSED_SIZE:METHOD:CRC`.
    """
    archive_format, offset, size, *zip_fields = cell.split(":")
    try:
        archive.seek(int(offset))
        if archive_format == "zip":
            compressed_size, method, crc = (int(field) for field in zip_fields)
            content = open_member(archive, int(size), compressed_size, method, crc)
        else:
            content = archive
        return copy_to_temporary(content, int(size))
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput("undecodable", f"the archive is damaged there: {error}") from error
