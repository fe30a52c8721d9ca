"""Keep just enough pairs of near duplicates to connect each group of them.

A group of N clips that sound alike, such as a jingle's, has up to N² pairs. A *spanning forest* connects the same
groups with fewer than N. A *row* is the number of a clip, and an array of shape [2, pairs] has a pair in each column.

SciPy is imported late here, because that is slow and many corpora have no near duplicates.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


def label_groups(pairs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Return the distinct values in some pairs, in order, and for each the number of its connected component."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    values, nodes = np.unique(pairs.ravel(), return_inverse=True)
    graph = coo_array((np.ones(pairs.shape[1], bool), nodes.reshape(2, -1)), shape=(len(values), len(values)))
    _, components = connected_components(graph, directed=False)
    return values, components


class SpanningForest:
    """The pairs that were kept so far, and the groups that they connect.

    `groups[row]` is the row that stands for that row's whole group.
    """

    def __init__(self, row_count: int) -> None:
        self.groups = np.arange(row_count, dtype=np.uint32)
        self.pairs: Rows = np.zeros((2, 0), np.int64)
        self.sort_passes = np.zeros(0, np.uint8)  # for each pair, the pass of the search that found it

    def needed(self, pairs: Rows) -> Rows:
        """Return the fewest of these pairs that join the same groups as all of them. Earlier ones are preferred."""
        ends = self.groups[pairs].astype(np.int64)  # [2, pairs]; the group at each end of each pair
        joins_two_groups = ends[0] != ends[1]
        pairs = pairs[:, joins_two_groups]
        ends = ends[:, joins_two_groups]
        if not pairs.size:
            return pairs
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import minimum_spanning_tree

        values, nodes = np.unique(ends.ravel(), return_inverse=True)
        lower, higher = np.sort(nodes.reshape(2, -1), axis=0)
        _, first = np.unique(lower * len(values) + higher, return_index=True)  # one pair for each two groups
        # A pair's weight is its index plus 1, since a weight of 0 would mean that there is no edge.
        edges = lower[first].astype(np.int32), higher[first].astype(np.int32)
        graph = coo_array((first + 1.0, edges), shape=(len(values), len(values)))
        return pairs[:, np.sort(minimum_spanning_tree(graph).data.astype(np.int64) - 1)]

    def add(self, pairs: Rows, sort_passes: NDArray[np.uint8] | int) -> None:
        """Keep these pairs, and join their groups."""
        if not pairs.size:
            return
        self.pairs = np.concatenate([self.pairs, pairs], axis=1)
        self.sort_passes = np.concatenate([self.sort_passes, np.full(pairs.shape[1], sort_passes, np.uint8)])
        old_groups, components = label_groups(self.groups[pairs].astype(np.int64))
        _, first_of_component = np.unique(components, return_index=True)
        new_by_old = np.arange(len(self.groups), dtype=np.uint32)
        new_by_old[old_groups] = old_groups[first_of_component][components]
        self.groups = new_by_old[self.groups]
