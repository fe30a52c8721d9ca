"""Pairs that share a prompt or a clip share a split, and a published pair never moves.

Prompts and clips are the nodes of a graph. They are numbered in SQL, and joined in arrays that lie in scratch files.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from audiotok.io.database import Database, sql_rejection, sql_strip
from audiotok.io.scratch_tables import new_scratch_path
from audiotok.recipe.splits import Splits, canonical_split_name, choose_split

# A group is dealt by its least node, and prompts sort first.
_USES = f"""
    SELECT number, split, name, (dense_rank() OVER (ORDER BY is_clip, name) - 1)::INT AS node FROM (
        SELECT DISTINCT number, split, unnest([false, false, true, true]) AS is_clip,
            unnest([{sql_strip("chosen_prompt")}, {sql_strip("rejected_prompt")}, chosen_content, rejected_content])
                AS name
        FROM standing
    ) WHERE name <> ''"""
_REFUSED = pa.schema({"number": pa.int64(), "detail": pa.string()})
_ROOTS = pa.schema({"node": pa.int32(), "root": pa.int32(), "bound": pa.string()})
_DEALT = pa.schema({"root": pa.int32(), "dealt": pa.string(), "linked_group": pa.int64()})


class _Groups:
    """A group's root is its least node. Each knows the splits that its pairs are bound to."""

    def __init__(self, scratch: str, nodes: int) -> None:
        arrays = np.memmap(new_scratch_path(scratch), np.int32, "w+", shape=(2, nodes + 1))
        self._below, self._bound = arrays[0].data, arrays[1].data  # how far below a node its parent is; a place in:
        self._sets: list[frozenset[str]] = [frozenset()]

    def root(self, node: int) -> int:
        below = self._below
        while step := below[node]:
            below[node] = step = step + below[node - step]
            node -= step
        return node

    def bound(self, root: int) -> frozenset[str]:
        return self._sets[int(self._bound[root])]

    def join(self, roots: set[int], bound: frozenset[str]) -> None:
        least = min(roots)
        for root in roots:
            self._below[root] = root - least
        if bound not in self._sets:
            self._sets.append(bound)
        self._bound[least] = self._sets.index(bound)


def assign_pair_splits(db: Database, splits: Splits) -> None:
    """Make `linked`: for each pair's `number`, its `split` and `linked_group`, or a `verdict` if it joins two splits.

    `standing` has each pair's `number`, any `split` that it is bound to, and each side's prompt and content.
    """
    db.create("uses", _USES)
    groups = _Groups(db.scratch, nodes := db.value("SELECT coalesce(max(node) + 1, 0) FROM uses"))

    def refused() -> Iterator[tuple[int, str]]:
        uses = db.stream("SELECT number, split, node FROM uses ORDER BY split IS NULL, number")
        for (number, split), own in groupby(uses, itemgetter(0, 1)):
            roots = {groups.root(node) for *_, node in own}
            bound = frozenset([split] if split else ()).union(*map(groups.bound, roots))
            if not split and len(set(map(canonical_split_name, bound))) > 1:
                yield number, f"it shares a prompt or a clip with {' and '.join(sorted(bound))}"
            else:
                groups.join(roots, bound)

    db.load_rows("refused", _REFUSED, refused())
    roots = ((node, root := groups.root(node), min(groups.bound(root), default=None)) for node in range(nodes))
    db.load_rows("roots", _ROOTS, roots)
    db.create(
        "members",
        """SELECT number, any_value(split) AS split, any_value(root) AS root, any_value(bound) AS bound,
            any_value(name) FILTER (node = root) AS name
        FROM uses JOIN roots USING (node) ANTI JOIN refused USING (number) GROUP BY number""",
    )
    each = db.stream("SELECT root, any_value(bound), any_value(name) FROM members GROUP BY root ORDER BY min(number)")
    dealt = ((root, bound or choose_split(name, splits), nth) for nth, (root, bound, name) in enumerate(each))
    db.load_rows("groups", _DEALT, dealt)
    db.view(
        "linked",
        f"""
        SELECT number, coalesce(split, dealt) AS split, linked_group, NULL AS verdict
        FROM members JOIN groups USING (root)
        UNION ALL SELECT number, NULL, NULL, {sql_rejection("'links_splits'", "detail", "false")} FROM refused""",
    )
