"""Read text files line by line, in bounded memory. A file may be gzipped, inside an archive, or on S3."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from audiotok.errors import BadInput, DamagedFile
from audiotok.ingest import archive_paths
from audiotok.ingest.cells import MAX_ROW_CHARACTERS, malformed_row
from audiotok.io import files

_BYTE_ORDER_MARK = "\ufeff"


def text_codec_name(encoding: str) -> str:
    """Return the name of the Python codec for an encoding. For UTF-8, it is the one that skips a byte order mark."""
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


@contextmanager
def open_text(uri: str, encoding: str, file_stat: files.FileStat | None = None) -> Iterator[TextIO]:
    """Open a text file. If it turns out to be broken gzip or in another encoding, raise DamagedFile.

    Passing the file's size and etag as `file_stat` saves a request on S3.
    """
    try:
        with archive_paths.open_path(uri, file_stat) as file:
            binary = gzip.GzipFile(fileobj=file) if uri.lower().endswith(".gz") else file
            yield io.TextIOWrapper(binary, text_codec_name(encoding))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DamagedFile(f"{uri} is damaged, cut short or not gzip: {error}") from error
    except UnicodeError as error:
        raise DamagedFile(
            f"{uri} is not {encoding} text. Save it as UTF-8, or set the source's `encoding` in the recipe, "
            "such as cp1252, cp949 or utf-16."
        ) from error


def read_lines(text: TextIO) -> Iterator[str | BadInput]:
    """Yield each line. A line that is too long is skipped, and a BadInput is yielded in its place."""
    while line := text.readline(MAX_ROW_CHARACTERS):
        if len(line) < MAX_ROW_CHARACTERS:
            yield line.removeprefix(_BYTE_ORDER_MARK)  # Concatenating two files can put one in the middle.
            continue
        while line and not line.endswith("\n"):  # Discard the remainder of the long line.
            line = text.readline(MAX_ROW_CHARACTERS)
        yield malformed_row(f"the line is past the limit of {MAX_ROW_CHARACTERS:,} characters")


def read_keyed_lines(uri: str, encoding: str, file_stat: files.FileStat | None = None) -> dict[str, str | BadInput]:
    """Return the values by key of a file whose lines are a key, a space or tab, and a value.

    A key that has two different values maps to a BadInput.
    """
    value_by_key: dict[str, str | BadInput] = {}
    with open_text(uri, encoding, file_stat) as text:
        for line in read_lines(text):
            if isinstance(line, BadInput):
                raise DamagedFile(f"In {uri}, {line.detail}.")
            fields = line.split(maxsplit=1)
            if not fields:
                continue
            key = fields[0]
            value = fields[1].strip() if len(fields) == 2 else ""
            if key in value_by_key and value_by_key[key] != value:
                value_by_key[key] = malformed_row(f"{uri} has two lines for {key}")
            else:
                value_by_key[key] = value
    return value_by_key
