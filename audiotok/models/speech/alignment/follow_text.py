"""Follow a reader through a text of any length, and find the letter of the text that each heard letter stands for.

The *heard letters* are those of Whisper's transcript. A *piece* is a part of the text that lies within one line and one
sentence. The heard letters are aligned one *chunk* at a time, with only a few *candidate* pieces: those just after the
*cursor*, where the reader has got to, and those that share runs of letters with the chunk. So the time is linear in the
length of the recording, and the memory of the search does not depend on it.

A *seed* is a run of `SEED_LETTERS` letters that is looked up in the text. A heard letter is *settled* once its
alignment is final.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.alignment.known_text import Piece
from audiotok.models.speech.alignment.letters import Letters
from audiotok.models.speech.alignment.viterbi import BOUNDARY, best_path

CHUNK_LETTERS = 1500  # about two minutes of speech
# The end of a chunk is aligned again with the next chunk, because what follows may change the best path there.
SETTLED_LETTERS = 1100
SEED_LETTERS = 10  # A piece becomes a candidate if the chunk has this many of its letters in a row.
MAX_SEED_CANDIDATE_LETTERS = 3 * CHUNK_LETTERS
NEIGHBOUR_PIECES = 2  # on each side of a piece with seeds, since a short or misheard piece has no seed of its own
NOT_IN_TEXT = -1
_HASH_MULTIPLIER = np.uint64(1_000_003)


class LetterAlignment(NamedTuple):
    """Where each heard letter belongs in the text. Each array has one value for each heard letter."""

    # The text's letter that it stands for, or that it was inserted after. Between two pieces, it is `NOT_IN_TEXT`.
    text_letter: NDArray[np.int64]
    is_aligned: NDArray[np.bool_]  # False if it was inserted


def find_piece_starts(text: Letters, pieces: Sequence[Piece]) -> NDArray[np.int64]:
    """Return the index of each piece's first letter in the text, and then the number of the text's letters."""
    first_words = [piece.first_word for piece in pieces]
    return text.word_starts[[*first_words, -1]]


def _seed_hashes(codes: NDArray[np.uint32]) -> NDArray[np.uint64]:
    """Return a hash of the `SEED_LETTERS` letters that start at each position."""
    count = max(len(codes) - SEED_LETTERS + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(SEED_LETTERS):
        hashes = hashes * _HASH_MULTIPLIER + codes[offset : offset + count]
    return hashes


class _SeedIndex:
    """An index of every run of `SEED_LETTERS` letters in a text."""

    def __init__(self, codes: NDArray[np.uint32]) -> None:
        self._length = len(codes) + 1
        self._distinct_hashes, seed_ids = np.unique(_seed_hashes(codes), return_inverse=True)
        # Each occurrence is the one number `seed id * length + position`, so they sort by seed and then by position.
        self._occurrences = np.sort(seed_ids * self._length + np.arange(len(seed_ids)))

    def find(self, heard: NDArray[np.uint32], cursor_letter: int) -> NDArray[np.int64]:
        """Return where the text has each heard seed: its next occurrence from the cursor on, or else its last one."""
        if not len(self._occurrences):
            return np.zeros(0, np.int64)
        hashes = _seed_hashes(heard)
        seed_ids = self._distinct_hashes.searchsorted(hashes).clip(max=len(self._distinct_hashes) - 1)
        seed_ids = seed_ids[self._distinct_hashes[seed_ids] == hashes]
        next_occurrence = self._occurrences.searchsorted(seed_ids * self._length + cursor_letter)
        last_occurrence = self._occurrences.searchsorted((seed_ids + 1) * self._length) - 1
        positions: NDArray[np.int64] = self._occurrences[np.minimum(next_occurrence, last_occurrence)] % self._length
        return positions


class _TextFollower:
    """An aligner of one chunk of heard letters at a time with one text."""

    def __init__(self, text: Letters, pieces: Sequence[Piece]) -> None:
        self._codes = text.codes
        self._pieces = pieces
        self._piece_starts = find_piece_starts(text, pieces)
        self._seeds = _SeedIndex(text.codes)

    def piece_of(self, letters: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._piece_starts.searchsorted(letters, side="right") - 1

    def align_chunk(self, heard: NDArray[np.uint32], cursor: int) -> LetterAlignment:
        """Align heard letters with the text, for a reader who is about to start the piece `cursor`."""
        node_codes: list[NDArray[np.uint32]] = []
        node_letters: list[NDArray[np.int64]] = []  # each node's index among the text's letters
        skips = []  # (boundary before, boundary after) for each optional piece
        node_count = 0
        start_node = 0

        def add_boundary() -> None:
            nonlocal node_count
            node_codes.append(np.array([BOUNDARY], np.uint32))
            node_letters.append(np.array([NOT_IN_TEXT]))
            node_count += 1

        previous_piece = -1
        add_boundary()
        for piece in self._candidates(heard, cursor):
            if piece != previous_piece + 1:
                add_boundary()  # A path cannot cross two boundary nodes in a row, except by a jump.
            boundary_before = node_count - 1
            letters = np.arange(self._piece_starts[piece], self._piece_starts[piece + 1])
            node_codes.append(self._codes[letters])
            node_letters.append(letters)
            node_count += len(letters)
            add_boundary()
            if self._pieces[piece].is_optional:
                skips.append((boundary_before, node_count - 1))
            if piece == cursor - 1:
                start_node = node_count - 1
            previous_piece = piece

        skip_from = np.full(node_count, -1)
        for boundary_before, boundary_after in skips:
            skip_from[boundary_after] = boundary_before
        node_of_letter, is_aligned = best_path(heard, np.concatenate(node_codes), skip_from, start_node)
        return LetterAlignment(np.concatenate(node_letters)[node_of_letter], is_aligned)

    def _candidates(self, heard: NDArray[np.uint32], cursor: int) -> list[int]:
        """Return the pieces that a chunk may hold, in order. They include the piece before the cursor."""
        cursor_letter = int(self._piece_starts[cursor])
        end_of_chunk = int(self._piece_starts.searchsorted(cursor_letter + len(heard))) + NEIGHBOUR_PIECES
        candidates = set(range(max(cursor - NEIGHBOUR_PIECES, 0), min(end_of_chunk, len(self._pieces))))

        seeded_pieces, seed_counts = np.unique(
            self.piece_of(self._seeds.find(heard, cursor_letter)), return_counts=True
        )
        added_letters = 0
        for piece in seeded_pieces[np.argsort(-seed_counts, kind="stable")].tolist():
            first = max(piece - NEIGHBOUR_PIECES, 0)
            end = min(piece + NEIGHBOUR_PIECES + 1, len(self._pieces))
            for new_piece in set(range(first, end)) - candidates:
                candidates.add(new_piece)
                added_letters += self._piece_starts[new_piece + 1] - self._piece_starts[new_piece]
            if added_letters > MAX_SEED_CANDIDATE_LETTERS:
                break
        return sorted(candidates)


def follow_text(heard: NDArray[np.uint32], text: Letters, pieces: Sequence[Piece]) -> LetterAlignment:
    """Align all of a recording's heard letters with a text's letters."""
    alignment = LetterAlignment(np.full(len(heard), NOT_IN_TEXT), np.zeros(len(heard), bool))
    follower = _TextFollower(text, pieces)
    cursor = 0
    done = 0  # how many heard letters are settled
    while done < len(heard):
        chunk = follower.align_chunk(heard[done : done + CHUNK_LETTERS].copy(), cursor)
        piece_by_letter = follower.piece_of(chunk.text_letter)  # This is -1 for a letter that is not in the text.
        is_last_chunk = done + CHUNK_LETTERS >= len(heard)
        settled = len(piece_by_letter) if is_last_chunk else _last_boundary(piece_by_letter)
        alignment.text_letter[done : done + settled] = chunk.text_letter[:settled]
        alignment.is_aligned[done : done + settled] = chunk.is_aligned[:settled]
        done += settled
        read_pieces = piece_by_letter[:settled][piece_by_letter[:settled] >= 0]
        if len(read_pieces):
            cursor = int(read_pieces[-1]) + 1
    return alignment


def _last_boundary(piece_by_letter: NDArray[np.int64]) -> int:
    """Return the largest count of letters, up to `SETTLED_LETTERS`, after which the path is between two pieces."""
    before = piece_by_letter[:SETTLED_LETTERS]
    after = piece_by_letter[1 : SETTLED_LETTERS + 1]
    boundaries = np.flatnonzero((before != after) | (before < 0)) + 1
    return int(boundaries[-1]) if len(boundaries) else SETTLED_LETTERS
