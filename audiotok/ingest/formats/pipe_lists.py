"""Guess the column names of a pipe list from the content of its first rows.

A pipe list is a text file with no header and with rows such as `path|speaker|text`, as many text-to-speech datasets
have. The best known is LJSpeech, whose rows are `id|raw text|normalised text`. Each row here is a list of cells.

"Positional" names are column_1, column_2 and so on. `recipe_columns` are the column names that the user's recipe (YAML
file) mentions. "Prose" is text that looks like a sentence, and not like an id or a speaker's name.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher

from audiotok.ingest.cells import has_media_suffix
from audiotok.io.user_values import normalize_name
from audiotok.recipe.column_names import TEXT_NAMES

LJSPEECH_NAMES = ["id", "raw", "normalised"]
LJSPEECH_ID = r"LJ\d+-\d+"

_LANGUAGE_CODE = re.compile(r"(?i:(ar|cs|de|en|es|fr|hi|hu|it|ja|jp|ko|kr|nl|pl|pt|ru|tr|vi|yue|zh)([-_]\w{2,4})?)")
# Signs of a sentence: two words, punctuation, or five characters (more than a name has) of a script without spaces.
_PROSE = re.compile(r"\S\s+\S|[.?!,\u3002\uff01\uff0c\uff1f]|[\u0e00-\u0eff\u3040-\u9fff]{5}")
_COMPARED_ROWS = 40
_COMPARED_CHARACTERS = 100

_CellsByColumn = dict[int, list[str]]  # the cells that are not empty, by the index of their column


def positional_names(count: int) -> list[str]:
    """Return the names column_1, column_2 and so on, which are used when the columns' roles are not known."""
    return [f"column_{index + 1}" for index in range(count)]


def looks_like_header(cells: Sequence[str]) -> bool:
    """Return True for a header such as `utterance|text`, which has a known name for the text but not for the audio."""
    names = [normalize_name(cell) for cell in cells]
    all_are_identifiers = all(re.fullmatch(r"[a-z_]{2,}", name) for name in names)
    return all_are_identifiers and any(name in TEXT_NAMES for name in names[1:])


def guess_column_count(rows: Sequence[list[str]]) -> int:
    """Return the most common number of cells in a row, or 3 for LJSpeech rows that mostly leave out the last cell."""
    row_count_by_length = Counter(len(row) for row in rows)
    # In a tie the smaller count wins, since the longer rows probably have a `|` inside a caption.
    column_count = min(row_count_by_length, key=lambda length: (-row_count_by_length[length], length))
    rows_of_three = [row for row in rows if len(row) == 3]
    if column_count == 2 and rows_of_three:
        is_ljspeech = _has_ljspeech_ids(rows_of_three) or _has_raw_and_normalised_text(rows_of_three)
        return 3 if is_ljspeech else 2
    return column_count


def guess_column_names(rows: Sequence[list[str]], column_count: int, recipe_columns: Collection[str]) -> list[str]:
    """Return a name for each column, such as "id" (the audio), "text", "speaker" or "language".

    All the names are positional (column_1, ...) if the recipe uses such names, or if it is unclear which is the text.
    """
    positional = positional_names(column_count)
    if any(normalize_name(name) in positional for name in recipe_columns):
        return positional

    rows = [row for row in rows if len(row) == column_count]
    audio_index = _find_audio_column(rows, column_count)
    if audio_index == 0:
        return _guess_names_with_audio_first(rows, column_count, recipe_columns)

    # Move the audio column to the front, guess the names, and move it back.
    reordered_rows = [[row[audio_index], *row[:audio_index], *row[audio_index + 1 :]] for row in rows]
    guessed = _guess_names_with_audio_first(reordered_rows, column_count, ())[:column_count]
    if guessed == positional:
        return positional
    names = guessed[1:]
    names.insert(audio_index, "id")

    # LJSpeech's names are recognized only in LJSpeech's order, so its best text column is renamed to "text".
    text_name = "normalised" if "normalised" in names else "raw"
    for index, name in enumerate(names):
        if name == text_name:
            names[index] = "text"
        elif name.startswith("column_"):  # It was numbered while the audio was in front, so it is numbered again.
            names[index] = positional[index]
    return names


def _find_audio_column(rows: Sequence[list[str]], column_count: int) -> int:
    """Return the index of the first column in which most cells name an audio file, or 0 if there is none."""
    for index in range(column_count):
        file_count = sum(has_media_suffix(row[index]) for row in rows)
        if 2 * file_count > len(rows):
            return index
    return 0


def _guess_names_with_audio_first(
    rows: Sequence[list[str]], column_count: int, recipe_columns: Collection[str]
) -> list[str]:
    """Return the column names for rows whose first cell is the audio's path or id.

    The result is LJSpeech's names if there are at most two columns, or if two columns are versions of one text.
    Otherwise the text is the one column of varied sentences. If there is not exactly one, the names are positional.
    """
    recipe_uses_ljspeech_names = any(normalize_name(name) in ("raw", "normalised") for name in recipe_columns)
    if column_count <= 2:
        return LJSPEECH_NAMES
    if column_count == 3 and (recipe_uses_ljspeech_names or _has_raw_and_normalised_text(rows)):
        return LJSPEECH_NAMES

    # Each of the lists below holds indexes of columns.
    cells_by_column = {index: _filled_cells(rows, index) for index in range(1, column_count)}
    language_indexes = [index for index, cells in cells_by_column.items() if _is_language_column(cells)]
    maybe_text_indexes = [
        index for index, cells in cells_by_column.items() if index not in language_indexes and not _is_numeric(cells)
    ]
    prose_indexes = [index for index in maybe_text_indexes if _is_mostly_prose(cells_by_column[index])]

    # Two text columns after a bare id are LJSpeech's layout, even if normalising has made the two very different.
    if column_count == 3 and len(maybe_text_indexes) == 2 and _has_bare_ids_and_varied_columns(rows, cells_by_column):
        both_are_sentences = len(prose_indexes) == 2 and not _one_column_is_much_shorter(cells_by_column)
        if _has_ljspeech_ids(rows) or both_are_sentences:
            return LJSPEECH_NAMES

    text_indexes = [index for index in prose_indexes if _is_mostly_unique(cells_by_column[index])]
    if prose_indexes and not text_indexes:
        # The sentences repeat, so they may be labels. Any column of words could be the text.
        text_indexes = maybe_text_indexes
    if len(text_indexes) != 1:
        return positional_names(column_count)
    return _name_columns(
        cells_by_column, text_index=text_indexes[0], language_index=language_indexes[0] if language_indexes else None
    )


def _name_columns(columns: _CellsByColumn, text_index: int, language_index: int | None) -> list[str]:
    """Return the names of all columns, given the text and the language. `columns` lacks column 0, which is the audio.

    The first remaining column is the speaker, unless it holds decimal numbers, which would be a duration or a score.
    """
    names = positional_names(1 + len(columns))
    names[0] = "id"
    names[text_index] = "text"
    if language_index is not None:
        names[language_index] = "language"
    remaining = [index for index in columns if index not in (text_index, language_index)]
    if remaining and not any(re.fullmatch(r"\d+\.\d+", cell) for cell in columns[remaining[0]]):
        names[remaining[0]] = "speaker"
    return names


def _filled_cells(rows: Sequence[list[str]], index: int) -> list[str]:
    """Return the cells of the column at `index` that are not blank, without spaces around them."""
    return [row[index].strip() for row in rows if row[index].strip()]


def _has_ljspeech_ids(rows: Sequence[list[str]]) -> bool:
    return any(re.fullmatch(LJSPEECH_ID, row[0]) for row in rows)


def _has_bare_ids_and_varied_columns(rows: Sequence[list[str]], columns: _CellsByColumn) -> bool:
    """Return True if no row starts with a file name, and no other column mostly repeats itself."""
    if any(has_media_suffix(row[0]) for row in rows):
        return False
    return all(_is_mostly_unique(cells) for cells in columns.values())


def _is_language_column(cells: list[str]) -> bool:
    return bool(cells) and all(_LANGUAGE_CODE.fullmatch(cell) for cell in cells)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?\d+(\.\d+)?", cell) is not None


def _is_numeric(cells: list[str]) -> bool:
    return all(_is_number(cell) for cell in cells)


def _is_mostly_prose(cells: list[str]) -> bool:
    """Return True if over half of the cells look like sentences."""
    prose_count = sum(1 for cell in cells if _PROSE.search(cell) and not _is_number(cell))
    return 2 * prose_count > len(cells)


def _is_mostly_unique(cells: list[str]) -> bool:
    """Return True if there are over half as many distinct values as cells. Transcripts differ, but speakers repeat."""
    return 2 * len(set(cells)) > len(cells)


def _one_column_is_much_shorter(columns: _CellsByColumn) -> bool:
    """Return True if one of two columns has under half the mean length of the other, as names beside sentences do."""
    mean_lengths = [sum(len(cell) for cell in cells) / len(cells) for cells in columns.values()]
    shorter, longer = sorted(mean_lengths)
    return 2 * shorter < longer


def _has_raw_and_normalised_text(rows: Sequence[list[str]]) -> bool:
    """Return True if, in at least half of these rows of three cells, the third is empty or is like the second."""
    sample = rows[:_COMPARED_ROWS]
    matches = sum(not normalised.strip() or _is_similar(raw, normalised) for _, raw, normalised in sample)
    return 2 * matches >= len(sample)


def _is_similar(text: str, other_text: str) -> bool:
    """Return True if over half of the characters at the start of two texts match, ignoring case."""
    matcher = SequenceMatcher(None, text[:_COMPARED_CHARACTERS].lower(), other_text[:_COMPARED_CHARACTERS].lower())
    return matcher.ratio() > 0.5
