"""Find columns in a table's header and read values from its cells, allowing for the many ways that people write them.

A role is what a column is used for, such as audio, text or speaker. The recipe may name the column for a role under
`columns`. Otherwise the column is found by its usual names. The recipe is the user's YAML file of settings.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import AudiotokError, BadInput, UnknownLayout
from audiotok.io.user_values import normalize_name, parse_number, short_repr

Row = dict[str, Any]  # cells by column name

MAX_CELL_CHARACTERS = 1_000_000
MAX_ROW_CHARACTERS = 4 * MAX_CELL_CHARACTERS
SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")


class TableKind(Enum):
    """The kinds of table whose columns are interpreted differently. Each value is the name that users see."""

    PLAIN = "a table"
    PIPES = "a pipe list"  # rows such as `id|text`, usually with no header
    SHARD = "WebDataset shards"
    CUTS = "Lhotse cuts"
    KALDI = "a Kaldi folder"
    PATHS = "paths"  # no real table: the columns are parsed from file names


@dataclass(frozen=True, repr=False)
class EmbeddedAudio:
    """A reference to audio that is stored inside the table itself, in a Parquet cell or a WebDataset shard."""

    name: str
    cell: str  # where the audio is in the table's file, such as "COLUMN:ROW_INDEX" in a Parquet file

    def __repr__(self) -> str:
        # This text is stored in `Record.extras` when a table has a second audio column, so it must not change.
        return f"Embedded(name={self.name!r}, cell={self.cell!r})"


def has_media_suffix(cell: str) -> bool:
    """Return True if a cell looks like the name of an audio or video file. Quotes and spaces around it are ignored."""
    return cell.strip('" \n').lower().endswith(MEDIA_SUFFIXES)


def malformed_row(detail: str) -> BadInput:
    """Return the error that rejects one row with the reason `malformed_row`."""
    return BadInput("malformed_row", detail)


class Header:
    """The column names of a table, with methods to find the column for a role. Case and spacing are ignored."""

    def __init__(
        self,
        table: str,
        names: Iterable[str],
        embedded: Iterable[str] = (),
        kind: TableKind = TableKind.PLAIN,
        sample: Sequence[Row] = (),
    ) -> None:
        self.table = table  # what messages call the table, usually its path
        self.names = [name for name in names if name]
        self.embedded = list(embedded)  # the columns that hold audio itself, not a path
        self.kind = kind
        self.sample = sample  # the table's first rows
        # Messages for the user about how the columns were chosen.
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def find_all(self, *wanted_names: str) -> list[str]:
        """Return the columns that match any of the names, in the order of `wanted_names`."""
        return [
            column
            for wanted in wanted_names
            for column in self.names
            if normalize_name(column) == normalize_name(wanted)
        ]

    def pick(self, role: str, recipe_name: str | None, *usual_names: str) -> str | None:
        """Return the column for a role: the one that the recipe names, or else the first with one of the usual names.

        Return None if the recipe names no column and none has a usual name. Raise an error if the recipe's column is
        missing, or if two columns have the same name. If several usual names are present, add a note of the choice.
        """
        if recipe_name:
            matches = self.find_all(recipe_name)
            if not matches:
                raise self.missing_error(f"column {short_repr(recipe_name)}", f"Correct columns.{role} in the recipe.")
            if recipe_name in matches:  # The exact spelling wins.
                matches = [column for column in matches if column == recipe_name]
        else:
            matches = self.find_all(*usual_names)

        if len(matches) > 1:
            chosen, runner_up = matches[:2]
            if normalize_name(chosen) == normalize_name(runner_up):
                raise AudiotokError(f"{self.table} has two columns named {short_repr(chosen)}. Rename one of them.")
            self.notes.append(f"{self.table}: took {short_repr(chosen)} for {role}, not {short_repr(runner_up)}.")
        return matches[0] if matches else None

    def pick_reference(self, recipe_name: str | Literal[False] | None) -> str | None:
        """Return the column of reference audio, with which the speaker stage compares each row's voice.

        `recipe_name` is the recipe's `columns.reference`. False means that the table has no such column.
        """
        if recipe_name is None:
            return next(iter(self.find_all("reference")), None)
        return self.pick("reference", recipe_name) if recipe_name else None

    def missing_error(self, missing: str, advice: str) -> UnknownLayout:
        """Return an error that says what is missing from the table, which columns it does have, and what to do."""
        column_list = ", ".join(name[:40] for name in self.names[:20])
        return UnknownLayout(f"{self.table} has no {missing} (found: {column_list}). {advice}")


class PathTemplate:
    """A rule that builds a file's path from a row: one column's name, or a template such as `Y{youtube_id}.wav`."""

    def __init__(self, header: Header, role: str, template: str) -> None:
        """Find the template's columns in the header, or raise an error that names `role` if one is missing."""
        # The parts alternate between literal text and column names, and both ends are literal text.
        # For example, "Y{youtube_id}.wav" gives ["Y", "youtube_id", ".wav"].
        parts = re.split(r"\{([^{}]+)\}", template) if "{" in template else ["", template, ""]
        self._literals = parts[::2]
        self.columns = [str(header.pick(role, name)) for name in parts[1::2]]
        self.is_one_column = self._literals == ["", ""]

    def fill(self, row: Row) -> str | EmbeddedAudio:
        """Return the row's path, or its embedded audio. Raise BadInput if a cell that the path needs is empty."""
        first_cell = row.get(self.columns[0]) if self.columns else None
        if isinstance(first_cell, EmbeddedAudio):
            return first_cell
        path = self._literals[0]
        for column, following_literal in zip(self.columns, self._literals[1:], strict=True):
            cell = cell_text(row, column)
            if not cell.strip():
                raise malformed_row(f"{column} is empty")
            path += cell + following_literal
        return path


def cell_text(row: Row, column: str | None) -> str:
    """Return a cell as text, exactly as it was written. The text is empty for a null, a NaN or a missing column.

    Raise BadInput if the cell could not be read, or holds a list, a dict or audio.
    """
    cell = row.get(column) if column else None
    if isinstance(cell, str):
        return cell
    if isinstance(cell, BadInput):  # An unreadable cell rejects its row only if the cell is used.
        raise cell
    if isinstance(cell, dict) and "path" in cell:  # This is Hugging Face's audio column, with a path and no bytes.
        return cell_text(cell, "path")
    if isinstance(cell, dict | list | EmbeddedAudio):
        raise malformed_row(f"{column} should be text, not {short_repr(cell)}")
    is_nan = cell != cell
    return "" if cell is None or is_nan else str(cell)


def cell_texts(row: Row, column: str) -> list[str]:
    """Return the texts that are not blank in a cell, which may hold one text or a list of them."""
    cell = row.get(column)
    if isinstance(cell, str):
        return [cell] if cell.strip() else []
    elements = cell if isinstance(cell, list) else [cell]
    # `cell_text` takes a row, so each element is wrapped in a row of one cell.
    texts = [cell_text({column: element}, column) for element in elements]
    return [text for text in texts if text.strip()]


def cell_number(row: Row, column: str | None, decimal_comma: bool = False) -> float | None:
    """Return a cell as a number, or None if it is empty. Raise BadInput if it is not a number.

    A cell such as `1,500` is ambiguous, and is refused unless `decimal_comma` says that it means 1.5.
    """
    text = cell_text(row, column).strip()
    if not text:
        return None
    number = parse_number(text)
    if number is None and decimal_comma:
        number = parse_number(text.replace(",", "."))
    if number is None:
        raise malformed_row(f"{column} should be a number such as 1.5, not {short_repr(text)}")
    return number
