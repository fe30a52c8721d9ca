"""Align a stretch of heard letters with some pieces of a text, by dynamic programming. Numba compiles the loops.

The text is given as a row of *nodes*. A *letter node* holds one letter. A *boundary node* stands before each piece, and
after the last piece of a run of consecutive pieces. A *path* visits one node after another, and its score is the sum of
its moves. Inside a piece, the moves are those of an edit distance. At a boundary, the path may also:

- wait for free, while letters are heard that are not in the text;
- skip an optional piece, such as a heading, for a small cost;
- jump to any other boundary, forward or backward, for a larger cost.
"""

import numpy as np
from numpy.typing import NDArray

from audiotok.models.networks.numba_jit import numba_compiled

BOUNDARY = 0  # the code of a boundary node, which no letter has
MATCH_SCORE = 2
EDIT_COST = 2  # of a substitution, an insertion or a deletion
SKIP_COST = 1
# This is the score of eight letters, so the path does not jump for a word or two that match the text by chance.
JUMP_COST = 16

# These are the moves by which a path can arrive at a node.
_ALIGN = 0  # from the previous node, by a heard letter that matches this node's letter or replaces it
_INSERT = 1  # from the same node, by a heard letter
_DELETE = 2  # from the previous node, with no heard letter
_SKIP = 3
_JUMP = 4
_IMPOSSIBLE = -(1 << 28)


@numba_compiled
def _fill_moves(
    heard: NDArray[np.uint32], nodes: NDArray[np.uint32], skip_from: NDArray[np.int64], start_node: int
) -> tuple[NDArray[np.int8], NDArray[np.int64], int]:
    """Find the best last move of a path to each node after each number of heard letters.

    Return those moves [heard letters + 1, nodes], the node that each row's jumps come from, and the best final node.
    """
    moves = np.empty((len(heard) + 1, len(nodes)), np.int8)
    jump_sources = np.zeros(len(heard) + 1, np.int64)
    boundaries = np.flatnonzero(nodes == BOUNDARY)
    previous_scores = np.full(len(nodes), _IMPOSSIBLE, np.int32)
    previous_scores[start_node] = 0
    scores = previous_scores.copy()

    for row in range(len(heard) + 1):
        for node in range(len(nodes)):
            move = _INSERT
            if nodes[node] == BOUNDARY:
                best = previous_scores[node]
                ends_a_piece = node > 0 and nodes[node - 1] != BOUNDARY
                if ends_a_piece and scores[node - 1] > best:
                    best = scores[node - 1]
                    move = _DELETE
                if skip_from[node] >= 0 and scores[skip_from[node]] - SKIP_COST > best:
                    best = scores[skip_from[node]] - SKIP_COST
                    move = _SKIP
            else:
                best = previous_scores[node] - EDIT_COST
                if row > 0:
                    gain = MATCH_SCORE if heard[row - 1] == nodes[node] else -EDIT_COST
                    if previous_scores[node - 1] + gain >= best:
                        best = previous_scores[node - 1] + gain
                        move = _ALIGN
                if scores[node - 1] - EDIT_COST > best:
                    best = scores[node - 1] - EDIT_COST
                    move = _DELETE
            scores[node] = best
            moves[row, node] = move

        jump_sources[row] = boundaries[scores[boundaries].argmax()]
        score_after_jump = scores[jump_sources[row]] - JUMP_COST
        for boundary in boundaries:
            if score_after_jump > scores[boundary]:
                scores[boundary] = score_after_jump
                moves[row, boundary] = _JUMP
        previous_scores, scores = scores, previous_scores
    return moves, jump_sources, int(previous_scores.argmax())


@numba_compiled
def best_path(
    heard: NDArray[np.uint32], nodes: NDArray[np.uint32], skip_from: NDArray[np.int64], start_node: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the node at which the best path takes each heard letter, and whether it aligns the letter with that node.

    A letter that is not aligned was inserted: into a piece if its node is a letter node, and between pieces otherwise.

    Args:
        heard: The code of each heard letter.
        nodes: The code of each node. The first and the last are `BOUNDARY`.
        skip_from: For the boundary after an optional piece, the boundary before that piece. Otherwise -1.
        start_node: The boundary at which the path starts.
    """
    moves, jump_sources, node = _fill_moves(heard, nodes, skip_from, start_node)
    node_of_letter = np.empty(len(heard), np.int64)
    is_aligned = np.zeros(len(heard), np.bool_)
    row = len(heard)
    while row > 0:
        move = moves[row, node]
        if move == _JUMP:
            node = jump_sources[row]
        elif move == _SKIP:
            node = skip_from[node]
        elif move == _DELETE:
            node -= 1
        else:
            row -= 1
            node_of_letter[row] = node
            if move == _ALIGN:
                is_aligned[row] = True
                node -= 1
    return node_of_letter, is_aligned
