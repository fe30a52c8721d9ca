"""A table's headers and cells, as people write them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from audiotok.errors import AudiotokError, BadInput, UnknownLayout
from audiotok.io.user_values import normalize_name, parse_number, short_repr

Row = dict[str, Any]

MAX_CELL_CHARACTERS = 1_000_000
MAX_ROW_CHARACTERS = 4 * MAX_CELL_CHARACTERS
SUBTITLE_SUFFIXES = (".srt", ".vtt")
MEDIA_SUFFIXES = (
    *(".aac", ".afc", ".aif", ".aifc", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".m4b", ".mka", ".mp3"),
    *(".oga", ".ogg", ".opus", ".sph", ".w64", ".wav", ".wma", ".avi", ".mkv", ".mov", ".mp4", ".webm"),
)
AUDIO_NAMES = (
    *("file_name", "filename", "file", "path", "audio", "audio_path", "wav", "audio_filepath"),
    *("audio_file", "audio_filename", "wav_file", "wav_filename", "wav_path", "file_path", "filepath"),
)
TEXT_NAMES = ("caption", "captions", "text", "sentence", "transcript", "transcription", "label", "cap", "prompt")


class TableKind(Enum):
    """Of table, where that bears on how its columns are taken."""

    PLAIN = "a table"
    PIPES = "a pipe list"
    SHARD = "WebDataset shards"
    CUTS = "Lhotse cuts"
    KALDI = "a Kaldi folder"
    PATHS = "paths"


@dataclass(frozen=True)
class EmbeddedAudio:
    """Audio that lies in a table's cell, or in a shard beside its text."""

    name: str
    cell: str  # as an `AudioRef` has it


def has_media_suffix(cell: str) -> bool:
    return cell.strip('" \n').lower().endswith(MEDIA_SUFFIXES)


def malformed_row(detail: str) -> BadInput:
    return BadInput("malformed_row", detail)


class Header:
    def __init__(
        self,
        table: str,
        names: Iterable[str],
        embedded: Iterable[str] = (),
        kind: TableKind = TableKind.PLAIN,
        sample: Sequence[Row] = (),
    ) -> None:
        self.table, self.kind = table, kind
        self.sample = sample  # the first rows
        self.names = [name for name in names if name]
        self.embedded = list(embedded)  # the columns that hold audio itself
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def all_of(self, *usual: str) -> list[str]:
        return [name for wanted in usual for name in self.names if normalize_name(name) == normalize_name(wanted)]

    def pick(self, role: str, given: str | None, *usual: str) -> str | None:
        """Give the column that the recipe names, or else the first of the usual names that the table has."""
        found = self.all_of(given) if given else self.all_of(*usual)
        if given in found:
            found = [name for name in found if name == given]
        if given and not found:
            raise self.lacks(f"column {short_repr(given)}", f"Correct columns.{role} in the recipe.")
        if len(found) > 1 and normalize_name(found[0]) == normalize_name(found[1]):
            raise AudiotokError(f"{self.table} has two columns named {short_repr(found[0])}. Rename one of them.")
        if len(found) > 1:
            self.notes.append(f"{self.table}: took {short_repr(found[0])} for {role}, not {short_repr(found[1])}.")
        return found[0] if found else None

    def lacks(self, what: str, way_out: str) -> UnknownLayout:
        found = ", ".join(name[:40] for name in self.names[:20])
        return UnknownLayout(f"{self.table} has no {what} (found: {found}). {way_out}")


class PathTemplate:
    """A path made from cells, such as `Y{youtube_id}.wav`, or just one column."""

    def __init__(self, header: Header, role: str, pattern: str) -> None:
        parts = re.split(r"\{([^{}]+)\}", pattern) if "{" in pattern else ["", pattern, ""]
        self._texts = parts[::2]
        self.columns = [str(header.pick(role, name)) for name in parts[1::2]]
        self.is_one_column = self._texts == ["", ""]

    def fill(self, row: Row) -> str | EmbeddedAudio:
        value = row.get(self.columns[0]) if self.columns else None
        if isinstance(value, EmbeddedAudio):
            return value
        path = self._texts[0]
        for column, after in zip(self.columns, self._texts[1:], strict=True):
            if not (cell := cell_text(row, column)).strip():
                raise malformed_row(f"{column} is empty")
            path += cell + after
        return path


def cell_text(row: Row, column: str | None) -> str:
    """A cell as text, exactly as written."""
    value = row.get(column) if column else None
    if isinstance(value, str):
        return value
    if isinstance(value, BadInput):  # which costs the row only if the cell is used
        raise value
    if isinstance(value, dict) and "path" in value:  # Hugging Face's audio column, with no bytes
        return cell_text(value, "path")
    if isinstance(value, dict | list | EmbeddedAudio):
        raise malformed_row(f"{column} should be text, not {short_repr(value)}")
    return "" if value is None or value != value else str(value)


def cell_texts(row: Row, column: str) -> list[str]:
    """The filled texts in a cell that holds one or a list."""
    if isinstance(value := row.get(column), str):
        return [value] if value.strip() else []
    texts = (
        [cell_text({column: item}, column) for item in value] if isinstance(value, list) else [cell_text(row, column)]
    )
    return [text for text in texts if text.strip()]


def cell_number(row: Row, column: str | None, decimal_comma: bool = False) -> float | None:
    """A cell as a number, or None if it is empty."""
    if not (text := cell_text(row, column).strip()):
        return None
    if (number := parse_number(text)) is None and decimal_comma:
        number = parse_number(text.replace(",", "."))
    if number is None:
        raise malformed_row(f"{column} should be a number such as 1.5, not {short_repr(text)}")
    return number
