"""Find who speaks in each cue, and turn the cues into segments of speech. A cue is one subtitle.

Subtitles show the speaker in three ways:

    voice   the format's own field: WebVTT's <v Name>, or SubStation's Name. It holds for its cue only.
    label   a name in the text, as in "ANN: Hello". It holds until the speaker next changes.
    mark    ">>" or a dash at the start of a line. The speaker changes to someone whose name is not given.

A *piece* is a line of a cue, or the part of a line between two marks.
"""

import re
from collections.abc import Iterator
from itertools import count

from audiotok.models.speech.cutting import SpeechSegment
from audiotok.models.speech.subtitles.cues import Cue
from audiotok.models.speech.subtitles.labels import LinePiece, remove_labels
from audiotok.models.speech.text_joining import join_texts

_DASHES = "-\u2010\u2013—\uff0d"
# The dash of "-5 degrees" or of "--and then" is no mark.
_MARK = re.compile(rf"(>>+|\uff1e\uff1e|[{_DASHES}](?![{_DASHES}\d])) ?")
_BEFORE_INNER_ARROWS = re.compile(r"(?<=[.?!…,\"]) (?=>>)| (?=>>+ ?[A-Z])")
_BEFORE_INNER_DASH = re.compile(rf"(?<=[.?!…。\uff01\uff1f]) (?=[{_DASHES}])")
_SENTENCE_ENDS = tuple('.?!…;:"”')

Speaker = str | int  # a name, or a number that tells one unnamed speaker from the next


def assign_speakers(cues: list[Cue]) -> tuple[list[SpeechSegment], bool]:
    """Return a segment for each cue, with its speaker and without labels and marks. Segments may still overlap.

    A cue in which several people speak is rejected, because it does not say when each of them does. Also return True
    if some text was left that may be a label.
    """
    texts_before = ["", *(cue.text for cue in cues)]
    pieces_by_cue = [list(_split_into_pieces(cue, before)) for cue, before in zip(cues, texts_before, strict=False)]
    pieces_by_cue, has_unsure_labels = remove_labels(pieces_by_cue)

    segments = []
    previous_speaker: Speaker | None = None
    for cue, pieces, speakers in zip(cues, pieces_by_cue, _follow_speakers(pieces_by_cue), strict=True):
        if not speakers:  # The cue has only a label or a mark.
            continue
        text = join_texts(piece.text for piece in pieces)
        speaker = speakers[0]
        starts_turn = previous_speaker is not None and speaker != previous_speaker
        name = speaker if isinstance(speaker, str) else None
        segment = SpeechSegment(cue.start, cue.end, text=text, speaker=name, starts_turn=starts_turn)
        if len(set(speakers)) > 1:
            segment = segment._replace(speaker=None, reason="several_speakers", detail="one cue has several speakers")
        segments.append(segment)
        previous_speaker = speakers[-1]
    return segments, has_unsure_labels


def _split_into_pieces(cue: Cue, previous_cue_text: str) -> Iterator[LinePiece]:
    """Yield the pieces of a cue, each with its mark taken off its text."""
    opens_with_dash = cue.lines[0].text[0] in _DASHES
    text_before = previous_cue_text
    for index, line in enumerate(cue.lines):
        texts = _BEFORE_INNER_ARROWS.split(line.text)
        if opens_with_dash:
            texts = [part for text in texts for part in _BEFORE_INNER_DASH.split(text)]
        for text in texts:
            mark = _MARK.match(text)
            if mark and mark[1] in _DASHES and text[mark.end() :][:1].islower():
                # A dash before a small letter may be the punctuation of a sentence that goes on.
                follows_dash = text_before.endswith(tuple(_DASHES))
                is_inside_sentence = index > 0 and not opens_with_dash and not text_before.endswith(_SENTENCE_ENDS)
                if follows_dash or is_inside_sentence:
                    mark = None
            yield LinePiece(text[mark.end() :], line.voice, mark[1]) if mark else LinePiece(text, line.voice)
            text_before = text


def _follow_speakers(pieces_by_cue: list[list[LinePiece]]) -> Iterator[list[Speaker]]:
    """Yield, for each cue, the speaker of each of its pieces that has any text."""
    unnamed_speakers = count()
    speaker: Speaker = next(unnamed_speakers)
    previous_voice = None
    for pieces in pieces_by_cue:
        speakers: list[Speaker] = []
        for piece in pieces:
            # SubStation has one voice for a whole cue, even if a mark in it shows a second speaker.
            is_interruption = piece.mark and speakers and piece.voice == previous_voice
            if piece.voice and not is_interruption:
                speaker = piece.voice
            elif piece.label:
                speaker = piece.label
            elif piece.mark or previous_voice:
                speaker = next(unnamed_speakers)
            previous_voice = piece.voice
            if piece.text:
                speakers.append(speaker)
        yield speakers
