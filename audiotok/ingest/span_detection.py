"""Detect which columns of a table give each row's span and channel, and in which unit.

A span is the part of a recording between a start and an end time. Its columns are found by their names, such as
`start_time`, `onset` or `end (ms)`. If no name is known, they are looked for among the numbers in the first rows.

The recipe is the user's YAML file, and a `Source` is its settings for one table. `header.sample` holds the table's
first rows. A column's "base word" is its name without "time" and a unit, such as "start" for `start_time_ms`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, permutations

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import Header, Row, TableKind
from audiotok.ingest.span_columns import CHANNEL_BY_LETTER, SpanColumns, normalize_channel
from audiotok.io.user_values import normalize_name, parse_number
from audiotok.recipe.column_names import TIME_UNIT_BY_SUFFIX, time_column_base_word
from audiotok.recipe.source_settings import Source

# A name that hints at a time, but not clearly enough for the column to be used.
_POSSIBLE_TIME_COLUMN = re.compile(r"start|begin|onset|stop|end|time|^(t_?[012]|from|to|in|out|st|et)$")
# This matches 1,5 and 0,125. It does not match 1,500, where the comma may separate thousands.
_NUMBER_WITH_DECIMAL_COMMA = re.compile(r"\d+,(\d{1,2}|\d{4,})|0,\d+")
_MAX_SEARCHED_COLUMNS = 50
_ADVICE = "Set columns.start and columns.end in the recipe, or `spans: false`."

_NumbersByColumn = dict[str, list[float]]  # each list has one number for each of the table's first rows


def detect_span_columns(
    header: Header, source: Source, files_are_clips: bool, get_file: Callable[[Row], object]
) -> SpanColumns:
    """Return the span and channel columns of a table. `get_file` returns the audio file that a row names.

    `files_are_clips` means that each file has already been cut out of a longer recording. Then times and channels only
    say where the clip came from, so they are ignored unless the recipe names their columns.

    The result also has the times' units, from the recipe or the column names, and says whether the first rows write
    decimal commas. Raise AudiotokError if only one of the two times is in samples.
    """
    recipe_columns = source.columns
    spans = SpanColumns()
    if source.spans and (recipe_columns.start or not files_are_clips):
        spans = _find_times_by_name(header, source)
        if not spans.start and not source.cut_by:
            spans = _find_times_by_content(header, get_file)

    may_guess_channel = source.spans and source.channel is None and not files_are_clips
    if recipe_columns.channel or may_guess_channel:
        spans.channel, spans.first_channel = _find_channel(header, recipe_columns.channel)

    start_unit = source.time_unit or _unit_in_name(spans.start) or "seconds"
    end_unit = source.time_unit or _unit_in_name(spans.end or spans.duration) or start_unit
    if (start_unit == "samples") != (end_unit == "samples"):
        raise AudiotokError(f"{header.table} has one time in samples and one not. Set `time_unit` or `columns`.")
    spans.units = (start_unit, end_unit)

    time_columns = [column for column in (spans.start, spans.end, spans.duration) if column]
    time_cells = (str(row.get(column)).strip() for row in header.sample for column in time_columns)
    spans.decimal_comma = any(_NUMBER_WITH_DECIMAL_COMMA.fullmatch(cell) for cell in time_cells)
    return spans


def _find_times_by_name(header: Header, source: Source) -> SpanColumns:
    """Return the start column and the end or duration column, as the recipe names them or by their usual names.

    An end column is preferred to a duration column, unless the recipe names a duration. If the table has no usable
    start column, the result has no columns.
    """
    recipe_columns = source.columns
    # An "offset" is usually where a row starts. But beside "onset" or "begin", it is where the row ends.
    onset_columns = _columns_with_base_word(header, "onset", "begin")
    offset_columns = _columns_with_base_word(header, "offset")

    if onset_columns and offset_columns:
        start_names = onset_columns
    else:
        start_names = ["offset", "start", "start_s", "start_time"]
        start_names += _columns_with_base_word(header, "start", "begin", "onset", "offset")
    start = _pick_column(header, "start", recipe_columns.start, start_names)
    if not start:
        return SpanColumns()

    if not recipe_columns.duration:
        end_names = ["end", "end_s", "end_time", *_columns_with_base_word(header, "end", "stop", "finish")]
        if onset_columns and start not in offset_columns:
            end_names += offset_columns
        if end := _pick_column(header, "end", recipe_columns.end, end_names):
            return SpanColumns(start, end=end)

    duration_names = ["duration", *_columns_with_base_word(header, "duration", "dur")]
    if duration := _pick_column(header, "duration", recipe_columns.duration, duration_names):
        return SpanColumns(start, duration=duration)

    # A start with no end is used only if the recipe names it, or if it is called "offset".
    if recipe_columns.start or start in offset_columns:
        return SpanColumns(start)
    return SpanColumns()


def _columns_with_base_word(header: Header, *words: str) -> list[str]:
    """Return the columns whose name is one of `words`, perhaps with "time" and a unit, in the order of `words`."""
    return [column for word in words for column in header.names if time_column_base_word(column) == word]


def _pick_column(header: Header, role: str, recipe_name: str | None, usual_names: Sequence[str]) -> str | None:
    """Return the column that the recipe names for a role, or else the first with one of the usual names, or None."""
    # `header.pick` would take a repeated name for two columns of the same name, so repeats are removed.
    unique_names = dict.fromkeys(normalize_name(name) for name in usual_names)
    return header.pick(role, recipe_name, *unique_names)


def _unit_in_name(column: str | None) -> str | None:
    """Return the unit that a name such as `start_ms`, `startms` or `end (samples)` ends with, if any."""
    # Group 1 is the last word, perhaps before a closing bracket. Group 2 is "ms" joined to the word before it.
    match = re.search(r"[^a-z]([a-z]+)\)?$|(ms)$", normalize_name(column or ""))
    return TIME_UNIT_BY_SUFFIX.get(match[1] or match[2]) if match else None


def _find_times_by_content(header: Header, get_file: Callable[[Row], object]) -> SpanColumns:
    """Return two numeric columns that behave like a start and an end in the first rows, whatever their names.

    Some file must have several rows, and the spans of one file's rows must not overlap. The user is warned of the
    guess, and also if columns that may be times are left unused.
    """
    numbers_by_column = _numeric_columns(header)
    if not numbers_by_column:
        return SpanColumns()

    row_indexes_per_file = _rows_that_share_a_file(header.sample, get_file)
    if row_indexes_per_file:
        for start, end in _start_end_candidates(numbers_by_column):
            starts = numbers_by_column[start]
            ends = numbers_by_column[end]
            if not any(_spans_overlap(starts, ends, row_indexes) for row_indexes in row_indexes_per_file):
                header.warnings.append(f"{header.table}: took {start} and {end} for each row's span. {_ADVICE}")
                return SpanColumns(start, end=end)

    _warn_of_unused_times(header, numbers_by_column, row_indexes_per_file)
    return SpanColumns()


def _numeric_columns(header: Header) -> _NumbersByColumn:
    """Return the values of each column that has a number in every one of the table's first rows."""
    numbers_by_column = {}
    for column in header.names[:_MAX_SEARCHED_COLUMNS]:
        # Our own exports add this prefix to a column so that it is not given a role when it is read back.
        if column.startswith("table_"):
            continue
        values = [parse_number(row.get(column)) for row in header.sample]
        if values and None not in values:
            # No value is None here. The `or` is only for the type checker.
            numbers_by_column[column] = [value or 0.0 for value in values]
    return numbers_by_column


def _rows_that_share_a_file(rows: Sequence[Row], get_file: Callable[[Row], object]) -> list[list[int]]:
    """Return a list of row indexes for each file that more than one row names."""
    indexes_by_file = defaultdict(list)
    for index, row in enumerate(rows):
        with suppress(BadInput):
            indexes_by_file[get_file(row)].append(index)
    return [indexes for indexes in indexes_by_file.values() if len(indexes) > 1]


def _start_end_candidates(numbers: _NumbersByColumn) -> Iterator[tuple[str, str]]:
    """Yield each pair of columns (start, end) for which 0 <= start < end in every row."""
    for start_column, end_column in permutations(numbers, 2):
        spans = zip(numbers[start_column], numbers[end_column], strict=True)
        if all(0 <= start < end for start, end in spans):
            yield start_column, end_column


def _spans_overlap(starts: list[float], ends: list[float], row_indexes: list[int]) -> bool:
    """Return True if any two of the given rows have overlapping spans. `starts` and `ends` are indexed by row."""
    spans = sorted((starts[index], ends[index]) for index in row_indexes)
    return any(end > next_start for (_, end), (next_start, _) in pairwise(spans))


def _warn_of_unused_times(header: Header, numbers: _NumbersByColumn, row_indexes_per_file: list[list[int]]) -> None:
    """Add a warning if numeric columns are named like times and also behave like times.

    They behave like times if one is always below another, or if one differs between the rows of a file. Each list in
    `row_indexes_per_file` holds the indexes of the rows that name one file.
    """
    possible_times = {
        column: values for column, values in numbers.items() if _POSSIBLE_TIME_COLUMN.search(normalize_name(column))
    }
    could_be_start_and_end = any(_start_end_candidates(possible_times))
    varies_within_a_file = any(
        len({values[index] for index in rows}) > 1
        for values in possible_times.values()
        for rows in row_indexes_per_file
    )
    if could_be_start_and_end or varies_within_a_file:
        columns = ", ".join(possible_times)
        header.warnings.append(f"{header.table}: {columns} may be times, but whole files are read. {_ADVICE}")


def _find_channel(header: Header, recipe_name: str | None) -> tuple[str | None, int]:
    """Return the channel column, if any, and the number that it gives to the first channel (0 or 1)."""
    column = header.pick("channel", recipe_name, "channel", "channel_selector")
    if not column:
        return None, 0
    cells = {normalize_channel(str(row[column])) for row in header.sample if row.get(column) is not None}
    cells.discard("")

    # A column named "channel" may hold something else, such as the name of a TV or YouTube channel.
    holds_audio_channels = all(cell in CHANNEL_BY_LETTER or (cell.isdecimal() and len(cell) < 3) for cell in cells)
    if not recipe_name and not holds_audio_channels:
        return None, 0

    # People count channels from 0 or from 1. The other kinds of table always count from 0.
    may_count_from_1 = header.kind in (TableKind.PLAIN, TableKind.PIPES)
    if may_count_from_1 and "0" not in cells and ("1" in cells or "2" in cells):
        # Only a table with both 1 and 2, and no 0, is taken to count from 1. The note tells the user of the guess.
        first_channel = 1 if {"1", "2"} <= cells else 0
        header.notes.append(f"{header.table}: took {column} to count from {first_channel}.")
        return column, first_channel
    return column, 0
