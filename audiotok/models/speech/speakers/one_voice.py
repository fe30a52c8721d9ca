"""Change a recording's speech segments so that no clip that is joined from them has two voices.

A *segment* is a stretch of speech between two pauses, a sentence, or a subtitle. A *turn* is a stretch in which one
person speaks, or one that is to be left out. A *piece* is the part of a segment that lies in one turn. All times are
whole milliseconds.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from audiotok.models.speech.cutting import SpeechSegment
from audiotok.models.speech.speakers.turns import NOT_IN_RTTM, OVERLAP, SEVERAL_SPEAKERS, SpeakerTurns, Turn

# The times of a subtitle or a sentence are rough. This much of another turn at either end is trimmed off.
MAX_TRIMMED_MS = 200

_EXPLANATION_BY_REASON = {
    OVERLAP: "has overlapped speech",
    SEVERAL_SPEAKERS: "has several speakers, and its text cannot be divided",
    NOT_IN_RTTM: "has speech that is in none of the RTTM file's turns",
}


class _Piece(NamedTuple):
    start: int
    end: int
    turn: Turn

    @property
    def speech_ms(self) -> int:
        """Return the piece's length without its part of the pauses between turns."""
        return min(self.end, self.turn.end) - max(self.start, self.turn.start)


def keep_voices_apart(segments: Sequence[SpeechSegment], speaker_turns: SpeakerTurns) -> list[SpeechSegment]:
    """Return segments that each lie in one turn, and that are marked wherever the speaker changes.

    A segment with no text is split where the turn changes. A text cannot be split, so a segment that has one is
    trimmed or rejected.
    """
    turns = _join_turns_of_one_speaker(speaker_turns.turns)
    if not turns:
        return list(segments)
    # The pause between two turns is divided equally between them.
    borders = [(earlier.end + later.start) // 2 for earlier, later in pairwise(turns)]

    result: list[SpeechSegment] = []
    previous_piece = None
    for segment in segments:
        if segment.reason:
            result.append(segment)
            continue
        pieces = _split_into_pieces(segment, turns, borders)
        kept_pieces = _as_one_piece(pieces) if segment.text else _without_slivers(pieces)
        for piece in kept_pieces:
            part = segment._replace(start=piece.start, end=piece.end, speaker=segment.speaker or piece.turn.speaker)
            if piece.turn.reason:
                part = rejected_segment(part, piece.turn.reason)
            elif previous_piece and _may_change_between(previous_piece, piece, speaker_turns.possible_changes):
                part = part._replace(starts_turn=True)
            result.append(part)
            previous_piece = piece
    return result


def rejected_segment(segment: SpeechSegment, reason: str) -> SpeechSegment:
    """Return the segment with one of the reject reasons of `turns.py`, and its explanation."""
    detail = f"{segment.start / 1000:.2f} s to {segment.end / 1000:.2f} s {_EXPLANATION_BY_REASON[reason]}"
    return segment._replace(speaker=None, reason=reason, detail=detail)


def _join_turns_of_one_speaker(turns: list[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        if joined and turn.speaker and turn.speaker == joined[-1].speaker:
            joined[-1] = joined[-1]._replace(end=turn.end)
        else:
            joined.append(turn)
    return joined


def _split_into_pieces(segment: SpeechSegment, turns: list[Turn], borders: list[int]) -> list[_Piece]:
    first = bisect_right(borders, segment.start)
    last = max(bisect_left(borders, segment.end), first)
    times = [segment.start, *borders[first:last], segment.end]
    return [_Piece(*span, turn) for span, turn in zip(pairwise(times), turns[first : last + 1], strict=True)]


def _without_slivers(pieces: list[_Piece]) -> Iterator[_Piece]:
    """Yield the pieces, except those that exist only because a segment's margin reaches into another turn."""
    for piece in pieces:
        min_speech_ms = 0 if piece.turn.reason else MAX_TRIMMED_MS
        if len(pieces) == 1 or piece.speech_ms > min_speech_ms:
            yield piece


def _as_one_piece(pieces: list[_Piece]) -> Iterator[_Piece]:
    """Yield the longest piece if the others can be trimmed off, and otherwise all as one piece with a reject reason."""
    speech_ms = [max(piece.speech_ms, 0) for piece in pieces]
    longest = speech_ms.index(max(speech_ms))
    if max(sum(speech_ms[:longest]), sum(speech_ms[longest + 1 :])) <= MAX_TRIMMED_MS:
        yield pieces[longest]
        return
    reasons = (piece.turn.reason for piece in pieces if piece.turn.reason)
    start, end = pieces[0].start, pieces[-1].end
    yield _Piece(start, end, Turn(start, end, reason=next(reasons, SEVERAL_SPEAKERS)))


def _may_change_between(earlier: _Piece, later: _Piece, possible_changes: list[int]) -> bool:
    if earlier.turn != later.turn:
        return True
    first_change = bisect_left(possible_changes, earlier.end - MAX_TRIMMED_MS)
    return first_change < bisect_right(possible_changes, later.start + MAX_TRIMMED_MS)
