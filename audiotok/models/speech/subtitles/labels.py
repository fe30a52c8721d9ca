"""Decide which words before a colon are a speaker's label, as in "ANN: Hello", and which are speech, as in "Note: ...".

One line seldom shows which it is, so the whole file is the evidence. A name is a label if any of these holds:

- It is in capitals while the file's speech is not, or is in square brackets, or follows the mark `>>`.
- It is a role, such as "Narrator" or "Speaker 2".
- It is capitalised, and the file labels its speakers: most of its cues have such names, or it opens with one of
  several.
- It is written in any way, but nearly every cue starts with one of a few names, as in the transcript of a video call.

A *cue* is one subtitle. A *piece* is a line of a cue, or the part of a line between two marks for a change of speaker.
"""

import re
from collections import Counter
from typing import NamedTuple

# A colon must be followed by a space, unless it is the full-width one. So "10:30" and "https://" do not match.
_LABEL = re.compile(
    r"(?:\[(?P<bracketed>[^][]{1,40})\]|(?P<name>[^\W\d_][^][:\uff1a,;!?\"“”()。、\uff0c]{0,39}?))"
    r" ?(?:\([^()]{0,60}\) ?)?"  # such as "(on the phone)"
    r"(?::(?: |$)|\uff1a ?)"
)
_MAX_NAME_WORDS = 4
_ROLE = re.compile(r"(?:narrator|speaker|host|guest|interviewer|announcer|man|woman)[ _#]*\d*", re.IGNORECASE)
_NAME_PARTICLES = frozenset({"al", "bin", "da", "de", "del", "der", "di", "du", "la", "le", "van", "von"})
# People say these words before a colon, and they are in nobody's name.
_SPOKEN_WORD = re.compile(
    r"\b(?:notes?|warning|caution|attention|important|remember|reminder|tip|hint|example|question|answer|problem|solution"
    r"|step|chapter|part|section|lesson|rule|number|first|second|third|next|finally|again|update|summary|fact|result"
    r"|look|listen|well|so|now|okay|ok|yes|no|i|we|you|it|this|is|are|was|said|says|asked|wrote|quote)\b"
    r"|[说說道问問答曰是]$|^注意$",  # Chinese for "says", "asks", "answers", "is" and "note"
    re.IGNORECASE,
)


class LinePiece(NamedTuple):
    """A line of a cue, or a part of a line, that one person says."""

    text: str  # This is empty if the line has only a mark or a label.
    voice: str | None  # the speaker that the file's format names, as in WebVTT's <v Name>
    mark: str = ""  # the ">>" or the dash before it, which shows that the speaker changes
    label: str | None = None  # the name that was removed from the start of `text`


class _Candidate(NamedTuple):
    """The words before a colon at the start of a piece."""

    name: str
    speech: str  # the text after the colon
    is_set_apart: bool  # It is in square brackets, or follows ">>".
    starts_cue: bool


def remove_labels(cues: list[list[LinePiece]]) -> tuple[list[list[LinePiece]], bool]:
    """Move each label from its piece's `text` to its `label`. Each cue is given as the list of its pieces.

    Also return True if some text was left that may be a label.
    """
    candidates = [[_find_candidate(piece, index == 0) for index, piece in enumerate(pieces)] for pieces in cues]
    speech_texts = [
        found[0].speech if found[0] else pieces[0].text for pieces, found in zip(cues, candidates, strict=True)
    ]
    is_in_capitals = sum(text.isupper() for text in speech_texts) > len(cues) / 2
    names, unsure_names = _choose_names(candidates, is_in_capitals)

    labelled_cues = []
    for pieces, found in zip(cues, candidates, strict=True):
        labelled_pieces = []
        for piece, candidate in zip(pieces, found, strict=True):
            if candidate and candidate.name in names:
                piece = piece._replace(text=candidate.speech, label=candidate.name)
            labelled_pieces.append(piece)
        labelled_cues.append(labelled_pieces)
    return labelled_cues, bool(unsure_names)


def _find_candidate(piece: LinePiece, starts_cue: bool) -> _Candidate | None:
    """Return the words before the colon at the start of a piece, or None if they cannot be a label."""
    match = _LABEL.match(piece.text)
    if not match:
        return None
    name = (match["bracketed"] or match["name"]).strip()
    if len(name.split()) > _MAX_NAME_WORDS or (_SPOKEN_WORD.search(name) and not match["bracketed"]):
        return None
    if piece.voice and name.casefold() != piece.voice.casefold():  # The speaker is known, and this is someone else.
        return None
    is_set_apart = bool(match["bracketed"] or piece.voice) or piece.mark.startswith(">")
    return _Candidate(name, piece.text[match.end() :], is_set_apart, starts_cue)


def _choose_names(candidates_by_cue: list[list[_Candidate | None]], is_in_capitals: bool) -> tuple[set[str], set[str]]:
    """Return the names that are labels by the rules at the top of this file, and the other names that may be labels."""
    cue_count = len(candidates_by_cue)
    candidates = [candidate for found in candidates_by_cue for candidate in found if candidate]
    opening_counts = Counter(candidate.name for candidate in candidates if candidate.starts_cue)
    nearly_all_cues_have_one = opening_counts.total() >= max(0.9 * cue_count, 3)
    names = set(opening_counts) if nearly_all_cues_have_one and len(opening_counts) <= cue_count / 2 else set()

    capitalised = [candidate for candidate in candidates if _is_capitalised(candidate.name)]
    counts = Counter(candidate.name for candidate in capitalised)
    first_candidate = candidates_by_cue[0][0] if candidates_by_cue else None
    first_name = first_candidate.name if first_candidate else None
    most_cues_have_one = len(capitalised) > max(cue_count / 2, 1)
    labels_its_speakers = most_cues_have_one or (first_name in counts and len(counts) > 1)
    half_of_cues_have_one = len(capitalised) >= cue_count / 2

    for name, speech, is_set_apart, starts_cue in capitalised:
        stands_out = is_set_apart or _ROLE.fullmatch(name) or (name.isupper() and not is_in_capitals)
        # In a file with few labels, a name that occurs once must also be followed by the start of a sentence.
        fits_the_file = counts[name] > 1 or (starts_cue and (half_of_cues_have_one or not speech[:1].islower()))
        if stands_out or (labels_its_speakers and fits_the_file):
            names.add(name)
    unsure_names = {name for name, count in counts.items() if count > 1 or name == first_name}
    return names, unsure_names - names


def _is_capitalised(name: str) -> bool:
    """Return True if no word of a name starts in lower case, except a word such as "van". Some scripts have no case."""
    first_word, *other_words = name.split() or [""]
    words = [first_word, *(word for word in other_words if word not in _NAME_PARTICLES)]
    return bool(first_word) and not any(word[0].islower() for word in words)
