"""Split the text that a recording reads from, such as a chapter of a book, into words and pieces.

A *piece* is a run of words that lies within one line and one sentence. The aligner may find a piece in the speech or
leave it out, but always as a whole. An *optional* piece is one that readers often skip, such as a heading, a page
number or a footnote's mark. A sentence is still complete without its optional pieces.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from audiotok.models.speech.alignment.letters import weighted_letters
from audiotok.models.speech.alignment.sentence_ends import ends_with_terminal_mark, find_sentence_starts

MAX_PIECE_LETTERS = 150  # A longer line is divided, so that the aligner can work on a bounded stretch at a time.
MAX_HEADING_CHARACTERS = 60
_MAX_WORD_CHARACTERS = 50

_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff\x00-\x08\x0e-\x1f]")
_ITALICS = re.compile(r"(?<!\w)_+(?=\S)|(?<=\S)_+(?!\w)")  # Project Gutenberg writes _italics_ like this.
_MARKDOWN_HEADING = re.compile(r"^#+ ", re.MULTILINE)
_HYPHEN_AT_LINE_END = re.compile(r"(?<![^\W\d_])([^\W\d_]{1,40})-[ \t]*\n[ \t]*([^\W\d_]{1,40})(\S*)[ \t]*")
_HYPHENATED_WORD = re.compile(r"(?<![^\W\d_])[^\W\d_]{1,40}-[^\W\d_]{1,40}")
_PARAGRAPH = re.compile(r"\S.*(?:\n[^\S\n]*\S.*)*")
_LINE = re.compile(r"\S.*")
_NOTE = r"\[[^][\n]{1,200}\]|\{[^{}\n]{1,200}\}|[\u00b9\u00b2\u00b3\u2070-\u2079]{1,4}"  # such as [12] or {Page 3}
# These are the scripts that are written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, Japanese and Chinese.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_OPENING_MARKS = "\u201c\u2018\u300a\u300c\u300e\uff08"
_WORD = re.compile(
    rf"{_NOTE}"
    rf"|[{_OPENING_MARKS}]*[{_UNSPACED}][^\w\s[{{{_OPENING_MARKS}{_UNSPACED}]*"  # one character with its punctuation
    rf"|(?:(?!{_NOTE}|--|[{_OPENING_MARKS}]*[{_UNSPACED}])[^\s\u2014]){{1,{_MAX_WORD_CHARACTERS}}}(?:\u2014+|--+)?"
    r"|\u2014+|--+"
)
_OPTIONAL_WORD = re.compile(rf"{_NOTE}|\d+")
_SPACE_AT_UNSPACED_LINE_END = re.compile(rf"(?<=[{_UNSPACED}\u3000-\u303f\uff00-\uff65])\s*\n\s*(?=[{_UNSPACED}])")


class Piece(NamedTuple):
    """A run of words that lies within one line and one sentence."""

    first_word: int
    end_word: int  # the index after its last word
    ends_sentence: bool
    is_optional: bool


class KnownText:
    """A text with its words and pieces. Every word has letters. Punctuation belongs to the word next to it."""

    def __init__(self, text: str, language: str | None) -> None:
        self._language = language
        self._text = _clean(text)
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", self._text))]
        self._word_starts: list[int] = []  # These are indices into the text.
        self._word_ends: list[int] = []
        self.pieces: list[Piece] = []

        lines = _LINE.findall(self._text)
        terminal_count = sum(ends_with_terminal_mark(word) for word in _WORD.findall(self._text))
        self._lines_are_sentences = terminal_count < len(lines) / 20  # The text has almost no full stops.
        paragraphs = list(_PARAGRAPH.finditer(self._text))
        for paragraph, next_paragraph in zip(paragraphs, [*paragraphs[1:], None], strict=False):
            is_interrupted = next_paragraph is not None and _is_interrupted(paragraph[0], next_paragraph[0])
            self._add_paragraph(paragraph.start(), paragraph.end(), ends_sentence=not is_interrupted)

    @property
    def word_count(self) -> int:
        return len(self._word_starts)

    def words(self) -> Iterator[str]:
        for start, end in zip(self._word_starts, self._word_ends, strict=True):
            yield self._text[start:end]

    def line_number(self, word: int) -> int:
        """Return the number of the line that a word is on, counting from 1."""
        return bisect_right(self._line_starts, self._word_starts[word])

    def spelling(self, word: int) -> str:
        """Return a word as it is written, with one space in front if there is white space before it."""
        start = self._word_starts[word]
        written = " ".join(self._text[start : self._word_ends[word]].split())
        if word == 0 or not self._text[start - 1].isspace():
            return written
        gap_with_neighbours = self._text[self._word_ends[word - 1] - 1 : start + 1]
        return written if _SPACE_AT_UNSPACED_LINE_END.search(gap_with_neighbours) else f" {written}"

    def _add_paragraph(self, start: int, end: int, ends_sentence: bool) -> None:
        """Add the words and pieces of the paragraph between two indices of the text."""
        paragraph_first_word = self.word_count
        lines = []  # (first word, end word, True if it looks like a heading) for each line that has words
        for line in _LINE.finditer(self._text, start, end):
            first_word = self.word_count
            self._add_words(line.start(), line.end())
            if self.word_count > first_word:
                lines.append((first_word, self.word_count, _may_be_heading(line[0].strip())))

        # Each of these is the index of the word that follows a sentence's last word.
        sentence_ends = {self.word_count} if ends_sentence else set()
        for offset in find_sentence_starts(self._text[start:end], self._language):
            sentence_ends.add(bisect_left(self._word_ends, start + offset + 1, lo=paragraph_first_word))
        for first_word, end_word, is_heading in lines:
            if self._lines_are_sentences:
                sentence_ends.add(end_word)
            self._add_pieces(first_word, end_word, sentence_ends, is_heading)

    def _add_words(self, start: int, end: int) -> None:
        """Add the words of one line. A mark that stands alone joins the word before it, or else the word after it."""
        has_word = False
        pending_start = None  # where the marks before the line's first word begin
        for match in _WORD.finditer(self._text, start, end):
            if weighted_letters(match[0].strip("[]{}"), self._language):
                self._word_starts.append(match.start() if pending_start is None else pending_start)
                self._word_ends.append(match.end())
                has_word = True
                pending_start = None
            elif has_word:
                self._word_ends[-1] = match.end()
            elif pending_start is None:
                pending_start = match.start()

    def _add_pieces(self, first_word: int, end_word: int, sentence_ends: set[int], is_heading: bool) -> None:
        """Divide one line's words into pieces: at sentence ends, around optional words, and where a piece is full."""
        boundaries = {first_word, end_word}
        optional_words = set()
        letter_count = 0
        for word in range(first_word, end_word):
            written = self._text[self._word_starts[word] : self._word_ends[word]]
            letter_count += len(weighted_letters(written, self._language))
            if _OPTIONAL_WORD.fullmatch(written):
                optional_words.add(word)
                boundaries |= {word, word + 1}
            if word + 1 in sentence_ends or letter_count >= MAX_PIECE_LETTERS:
                boundaries.add(word + 1)
                letter_count = 0
        for first, end in pairwise(sorted(boundaries)):
            self.pieces.append(Piece(first, end, end in sentence_ends, is_heading or first in optional_words))


def _clean(text: str) -> str:
    """Remove what belongs to the file and not to the author's words. Every line keeps its number."""
    text = re.sub("\r\n?", "\n", text).replace("\f", " ")
    for markup in (_INVISIBLE, _ITALICS, _MARKDOWN_HEADING):
        text = markup.sub("", text)
    words_with_hyphens = set(_HYPHENATED_WORD.findall(text.casefold()))

    def rejoin(match: re.Match[str]) -> str:
        """Move a divided word's second half up a line. Its hyphen stays if the text has it elsewhere too."""
        first_half, second_half, punctuation = match.groups()
        keeps_hyphen = second_half[0].isupper() or f"{first_half}-{second_half}".casefold() in words_with_hyphens
        return f"{first_half}{'-' if keeps_hyphen else ''}{second_half}{punctuation}\n"

    return _HYPHEN_AT_LINE_END.sub(rejoin, text)


def _may_be_heading(line: str) -> bool:
    """Return True for a short line that could be a heading, a page number, or a page's header or footer."""
    if len(line) > MAX_HEADING_CHARACTERS:
        return False
    has_digit = any(char.isdigit() for char in line)
    is_roman_numeral = re.fullmatch("[ivxlc]+", line) is not None
    is_title = not line[0].islower() and not ends_with_terminal_mark(line) and line[-1].isalnum()
    return has_digit or is_roman_numeral or is_title or line.isupper()


def _is_interrupted(paragraph: str, next_paragraph: str) -> bool:
    """Return True if a paragraph's last sentence continues after the blank line, as it does at the end of a page."""
    if ends_with_terminal_mark(paragraph):
        return False
    is_page_number = len(next_paragraph) <= MAX_HEADING_CHARACTERS and any(char.isdigit() for char in next_paragraph)
    return is_page_number or next_paragraph[0].islower()
