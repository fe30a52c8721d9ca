"""A text file's lines, in bounded memory."""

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


def text_codec_name(encoding: str) -> str:
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


@contextmanager
def open_text(uri: str, encoding: str, stamp: files.FileStat | None = None) -> Iterator[TextIO]:
    try:
        with archive_paths.open_path(uri, stamp) as file:
            yield io.TextIOWrapper(
                gzip.GzipFile(fileobj=file) if uri.lower().endswith(".gz") else file, text_codec_name(encoding)
            )
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DamagedFile(f"{uri} is damaged, cut short or not gzip: {error}") from error
    except UnicodeError as error:
        raise DamagedFile(
            f"{uri} is not {encoding} text. Save it as UTF-8, or set the source's `encoding` in the recipe, "
            "such as cp1252, cp949 or utf-16."
        ) from error


def read_lines(text: TextIO) -> Iterator[str | BadInput]:
    while line := text.readline(MAX_ROW_CHARACTERS):
        if len(line) < MAX_ROW_CHARACTERS:
            yield line.removeprefix("\ufeff")  # as where two files were joined
            continue
        while line and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)
        yield malformed_row(f"the line is past the limit of {MAX_ROW_CHARACTERS:,} characters")


def read_keyed_lines(uri: str, encoding: str, stamp: files.FileStat | None = None) -> dict[str, str | BadInput]:
    """Of a list whose lines are a key, a space or tab, and the rest."""
    listed: dict[str, str | BadInput] = {}
    with open_text(uri, encoding, stamp) as text:
        for line in read_lines(text):
            if isinstance(line, BadInput):
                raise DamagedFile(f"In {uri}, {line.detail}.")
            if words := line.split(maxsplit=1):
                key, rest = words[0], "".join(words[1:]).strip()
                listed[key] = rest if listed.get(key, rest) == rest else malformed_row(f"{uri} has two lines for {key}")
    return listed
