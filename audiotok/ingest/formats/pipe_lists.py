"""Name the columns of a list that has no header, such as `path|speaker|text`, by what its first rows hold."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher

from audiotok.ingest.cells import TEXT_NAMES, has_media_suffix
from audiotok.io.user_values import normalize_name

LJSPEECH_NAMES = ["id", "raw", "normalised"]
LJSPEECH_ID = r"LJ\d+-\d+"

_LANGUAGE = re.compile(r"(?i:(ar|cs|de|en|es|fr|hi|hu|it|ja|jp|ko|kr|nl|pl|pt|ru|tr|vi|yue|zh)([-_]\w{2,4})?)")
# Two words, a sentence's end, or more than a name's length of a script that has no spaces.
_WORDS = re.compile(r"\S\s+\S|[.?!,\u3002\uff01\uff0c\uff1f]|[\u0e00-\u0eff\u3040-\u9fff]{5}")


def positional_names(count: int) -> list[str]:
    return [f"column_{at + 1}" for at in range(count)]


def looks_like_header(cells: Sequence[str]) -> bool:
    """Of a list whose first column has a name that we do not know."""
    are_names = all(re.fullmatch(r"[a-z_]{2,}", normalize_name(cell)) for cell in cells)
    return are_names and any(normalize_name(cell) in TEXT_NAMES for cell in cells[1:])


def guess_column_count(rows: Sequence[list[str]]) -> int:
    """Most rows'. But LJSpeech's last column may be left out, and a tie is likelier a `|` in a caption."""
    counts = Counter(map(len, rows))
    width = min(counts, key=lambda it: (-counts[it], it))
    wider = [row for row in rows if len(row) == 3]
    return 3 if width == 2 and wider and (_has_ljspeech_ids(wider) or _are_one_text(wider)) else width


def guess_column_names(rows: Sequence[list[str]], width: int, named: Collection[str]) -> list[str]:
    """They go by their places where the text's is in doubt, or where the recipe names them so."""
    if any(normalize_name(name) in positional_names(width) for name in named):
        return positional_names(width)
    rows = [row for row in rows if len(row) == width]
    audio = next((at for at in range(width) if 2 * sum(has_media_suffix(row[at]) for row in rows) > len(rows)), 0)
    if not audio:
        return _after_the_audio(rows, width, named)
    names = _after_the_audio([[row[audio], *row[:audio], *row[audio + 1 :]] for row in rows], width, ())[:width]
    if names == positional_names(width):
        return names
    names = [*names[1 : audio + 1], "id", *names[audio + 1 :]]
    last_text = {"normalised" if "normalised" in names else "raw": "text"}
    return [
        place if name.startswith("column_") else last_text.get(name, name)
        for name, place in zip(names, positional_names(width), strict=True)
    ]


def _after_the_audio(rows: Sequence[list[str]], width: int, named: Collection[str]) -> list[str]:
    if width <= 2 or (width == 3 and {"raw", "normalised"} & set(map(normalize_name, named))):
        return LJSPEECH_NAMES
    columns = {at: [cell for row in rows if (cell := row[at].strip())] for at in range(1, width)}
    languages = [at for at, cells in columns.items() if cells and all(map(_LANGUAGE.fullmatch, cells))]
    rest = [at for at, cells in columns.items() if at not in languages and not all(map(_is_number, cells))]
    wordy = [at for at in rest if _is_wordy(columns[at])]
    texts = [at for at in wordy if _is_varied(columns[at])] or (rest if wordy else [])
    if width == 3 and _are_one_text(rows):
        return LJSPEECH_NAMES
    # Two texts beside a bare id are as LJSpeech has them, though normalising may leave little alike.
    has_ids = not any(has_media_suffix(row[0]) for row in rows)
    two_texts = width == 3 and has_ids and len(rest) == 2 and all(map(_is_varied, columns.values()))
    if two_texts and (_has_ljspeech_ids(rows) or (len(wordy) == 2 and not _look_like_names(columns))):
        return LJSPEECH_NAMES
    if len(texts) != 1:
        return positional_names(width)
    roles = {0: "id", texts[0]: "text"} | dict.fromkeys(languages[:1], "language")
    others = [at for at in columns if at not in roles]
    if others and not any(re.fullmatch(r"\d+\.\d+", cell) for cell in columns[others[0]]):  # a length, or a score
        roles[others[0]] = "speaker"
    return [roles.get(at, name) for at, name in enumerate(positional_names(width))]


def _has_ljspeech_ids(rows: Sequence[list[str]]) -> bool:
    return any(re.fullmatch(LJSPEECH_ID, row[0]) for row in rows)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?\d+(\.\d+)?", cell) is not None


def _is_wordy(cells: list[str]) -> bool:
    return 2 * sum(1 for cell in cells if _WORDS.search(cell) and not _is_number(cell)) > len(cells)


def _is_varied(cells: list[str]) -> bool:
    """A speaker's name repeats."""
    return 2 * len(set(cells)) > len(cells)


def _look_like_names(columns: dict[int, list[str]]) -> bool:
    """Whether one column is much shorter than the other."""
    shorter, longer = sorted(sum(map(len, cells)) / len(cells) for cells in columns.values())
    return 2 * shorter < longer


def _are_one_text(rows: Sequence[list[str]]) -> bool:
    """Whether most rows hold a text as written and as normalised, or leave the second out."""

    def alike(raw: str, normalised: str) -> bool:
        return (
            not normalised.strip() or SequenceMatcher(None, raw[:100].lower(), normalised[:100].lower()).ratio() > 0.5
        )

    return 2 * sum(alike(*row[1:]) for row in rows[:40]) >= len(rows[:40])
