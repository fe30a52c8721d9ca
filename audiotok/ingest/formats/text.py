"""A text file's lines, in bounded memory."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import MAX_ROW_CHARACTERS, malformed
from audiotok.io import downloads, files


@contextmanager
def open_text(uri: str, encoding: str, stamp: files.Stamp | None = None) -> Iterator[TextIO]:
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with downloads.opened(uri, stamp) as file:
            yield io.TextIOWrapper(file, codec)
    except UnicodeError as error:
        raise AudiotokError(
            f"{uri} is not {encoding} text. Save it as UTF-8, or set the source's `encoding` in the recipe, "
            "such as cp1252, cp949 or utf-16."
        ) from error


def lines(text: TextIO) -> Iterator[str | BadInput]:
    while line := text.readline(MAX_ROW_CHARACTERS):
        if len(line) < MAX_ROW_CHARACTERS:
            yield line
            continue
        while line and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)
        yield malformed(f"the line is past the limit of {MAX_ROW_CHARACTERS:,} characters")
