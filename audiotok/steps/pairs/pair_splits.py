"""Assign preference pairs to splits, so that pairs that share a prompt or a clip are in the same split.

Prompts and clips are the nodes of a graph, and each pair connects its nodes. SQL numbers the nodes, and a union-find
joins them into groups. A pair's split is "fixed" if the user named it or if the pair is already published. Such a pair
never moves, and the other pairs of its group follow it. A group without a fixed split gets one by a hash.

A pair's `number` identifies it. A group's root is its lowest node. A conflict is a pair that is left out because it
would join groups with different fixed splits. `splits` maps each split's name to its share of the data.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from audiotok.io.database import Database, sql_rejection, sql_strip
from audiotok.io.scratch_tables import new_scratch_path
from audiotok.recipe.splits import Splits, canonical_split_name, choose_split

# One row for each node of each pair. A node's `name` is a prompt or a clip's digest, and an empty prompt is no node.
# Prompts get the lowest node numbers. So a group's split is hashed from a prompt, if the group has one.
_PAIR_NODES_SQL = f"""
    SELECT number, split, name, (dense_rank() OVER (ORDER BY is_clip, name) - 1)::INT AS node
    FROM (
        SELECT DISTINCT
            number,
            split,
            unnest([false, false, true, true]) AS is_clip,
            unnest([{sql_strip("chosen_prompt")}, {sql_strip("rejected_prompt")}, chosen_content, rejected_content])
                AS name
        FROM standing
    )
    WHERE name <> ''"""
# One row for each pair that is not a conflict. `root_name` is null unless the pair uses its group's root node.
_MEMBERS_SQL = """
    SELECT
        number,
        any_value(split) AS split,
        any_value(root) AS root,
        any_value(fixed_split) AS fixed_split,
        any_value(name) FILTER (node = root) AS root_name
    FROM pair_nodes
    JOIN roots USING (node)
    ANTI JOIN conflicts USING (number)
    GROUP BY number"""
_LINKED_SQL = f"""
    SELECT number, coalesce(split, group_split) AS split, linked_group, NULL AS verdict
    FROM members JOIN groups USING (root)
    UNION ALL
    SELECT number, NULL, NULL, {sql_rejection("'links_splits'", "detail", "false")}
    FROM conflicts"""

_CONFLICTS_SCHEMA = pa.schema({"number": pa.int64(), "detail": pa.string()})
_ROOTS_SCHEMA = pa.schema({"node": pa.int32(), "root": pa.int32(), "fixed_split": pa.string()})
_GROUPS_SCHEMA = pa.schema({"root": pa.int32(), "group_split": pa.string(), "linked_group": pa.int64()})


class _UnionFind:
    """Disjoint groups of numbered nodes, each with the set of its pairs' fixed splits. The lowest node is the root.

    The arrays are memory-mapped scratch files, which start as all zeros. So a node stores the distance down to its
    parent, where 0 means that it is a root, and the index of its set of splits, where 0 is the empty set.
    """

    def __init__(self, scratch: str, node_count: int) -> None:
        # One extra column, because an empty file cannot be mapped.
        arrays = np.memmap(new_scratch_path(scratch), np.int32, "w+", shape=(2, node_count + 1))
        # A memoryview is faster than a NumPy array for single elements.
        self._parent_distance = arrays[0].data
        self._split_set_index = arrays[1].data
        self._split_sets: list[frozenset[str]] = [frozenset()]

    def find_root(self, node: int) -> int:
        """Return the root of this node's group, and shorten the path to it for later calls (path halving).

        A node's parent is `node - parent_distance[node]`. Each step points a node at its grandparent, and moves there.
        """
        parent_distance = self._parent_distance
        while to_parent := parent_distance[node]:
            to_grandparent = to_parent + parent_distance[node - to_parent]
            parent_distance[node] = to_grandparent
            node -= to_grandparent
        return node

    def fixed_splits(self, root: int) -> frozenset[str]:
        """Return the fixed splits of the pairs in the group with this root."""
        return self._split_sets[int(self._split_set_index[root])]

    def union(self, roots: set[int], fixed_splits: frozenset[str]) -> None:
        """Join the groups with these roots into one group, whose fixed splits become `fixed_splits`."""
        new_root = min(roots)
        for root in roots:
            self._parent_distance[root] = root - new_root  # 0 for `new_root` itself, which stays a root
        # Each distinct set of splits is stored once, and a root holds only that set's index.
        if fixed_splits not in self._split_sets:
            self._split_sets.append(fixed_splits)
        self._split_set_index[new_root] = self._split_sets.index(fixed_splits)


def assign_pair_splits(db: Database, splits: Splits) -> None:
    """Read the pairs in the table `standing`, and create the view `linked` with each pair's split.

    `standing` has each pair's `number`, its fixed `split` or null, and the prompt and content (audio digest) of each
    side. `linked` has the `number`, the `split` and the `linked_group`. A pair that would connect two splits has a
    rejection in `verdict` instead.
    """
    db.create("pair_nodes", _PAIR_NODES_SQL)
    node_count = db.value("SELECT coalesce(max(node) + 1, 0) FROM pair_nodes")
    groups = _UnionFind(db.scratch, node_count)
    # `_join_groups` is a generator, so `groups` is complete only after this line has consumed it.
    db.load_rows("conflicts", _CONFLICTS_SCHEMA, _join_groups(db, groups))
    db.load_rows("roots", _ROOTS_SCHEMA, _list_roots(groups, node_count))
    db.create("members", _MEMBERS_SQL)
    db.load_rows("groups", _GROUPS_SCHEMA, _choose_group_splits(db, splits))
    db.view("linked", _LINKED_SQL)


def _join_groups(db: Database, groups: _UnionFind) -> Iterator[tuple[int, str]]:
    """Join each pair's nodes in `groups`, and yield (pair number, explanation) for each pair that is a conflict.

    Pairs with a fixed split are joined first, and are never conflicts. Any other pair is a conflict if it would connect
    two different fixed splits. Its nodes are then not joined.
    """
    pair_nodes = db.stream("SELECT number, split, node FROM pair_nodes ORDER BY split IS NULL, number")
    for (number, pair_split), node_rows in groupby(pair_nodes, itemgetter(0, 1)):  # one iteration for each pair
        roots = {groups.find_root(node) for _, _, node in node_rows}
        fixed_splits = frozenset([pair_split] if pair_split else [])
        for root in roots:
            fixed_splits |= groups.fixed_splits(root)
        # Two spellings of one split, such as "val" and "validation", have the same canonical name.
        if not pair_split and len({canonical_split_name(split) for split in fixed_splits}) > 1:
            yield number, f"it shares a prompt or a clip with {' and '.join(sorted(fixed_splits))}"
        else:
            groups.union(roots, fixed_splits)


def _list_roots(groups: _UnionFind, node_count: int) -> Iterator[tuple[int, int, str | None]]:
    """Yield (node, its root, its group's fixed split or None). Of several fixed splits, the first by name is used."""
    for node in range(node_count):
        root = groups.find_root(node)
        yield node, root, min(groups.fixed_splits(root), default=None)


def _choose_group_splits(db: Database, splits: Splits) -> Iterator[tuple[int, str, int]]:
    """Yield (root, split, group number) for each group in the table `members`, in the order of their first pairs.

    A group takes its fixed split if it has one. Otherwise its split is chosen by a hash of `root_name`, which is the
    prompt or the clip's digest that its root node stands for.
    """
    groups = db.stream("""
        SELECT root, any_value(fixed_split), any_value(root_name)
        FROM members
        GROUP BY root
        ORDER BY min(number)""")
    for group_number, (root, fixed_split, root_name) in enumerate(groups):
        yield root, fixed_split or choose_split(root_name, splits), group_number
