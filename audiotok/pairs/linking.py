"""Pairs that share a prompt or a clip share a split, and a published pair never moves."""

from collections import defaultdict
from collections.abc import Mapping

from scipy.cluster.hierarchy import DisjointSet

from audiotok.pairs.model import Pair, Verdict
from audiotok.settings.splits import Splits, split_of, usual_name

Node = tuple[int, str]  # a prompt (0) or a clip's content (1); prompts sort first


def _nodes(pair: Pair) -> list[Node]:
    prompts = [(0, side.prompt.strip()) for side in pair.sides if side.prompt.strip()]
    return [*prompts, *((1, side.content) for side in pair.sides)]


def assign_splits(pairs: list[Pair], splits: Splits, published: Mapping[frozenset[str], str]) -> None:
    """Set each pair's split and linked group, or reject it where it would join two splits."""
    groups = DisjointSet()
    fixed: dict[Node, set[str]] = {}  # by a group's root: the splits that its pairs are bound to

    def link(nodes: list[Node], bound: set[str]) -> None:
        for node in nodes:
            groups.add(node)
            bound |= fixed.pop(groups[node], set())
            groups.merge(nodes[0], node)
        fixed[groups[nodes[0]]] = bound

    for pair in pairs:
        pair.split = pair.sides[0].split or published.get(pair.contents)
        if pair.split:
            link(_nodes(pair), {pair.split})
    for pair in (pair for pair in pairs if not pair.split):
        nodes = _nodes(pair)
        touched = sorted({split for node in nodes if node in groups for split in fixed[groups[node]]})
        if len(set(map(usual_name, touched))) > 1:
            pair.verdict = Verdict("links_splits", f"it shares a prompt or a clip with {' and '.join(touched)}")
        else:
            link(nodes, set())

    members = defaultdict(list)
    for pair in (pair for pair in pairs if not pair.verdict):
        members[groups[_nodes(pair)[0]]].append(pair)
    for number, (root, group) in enumerate(members.items()):
        dealt = min(fixed[root], default=None) or split_of(min(groups.subset(root))[1], splits)
        for pair in group:
            pair.split, pair.linked_group = pair.split or dealt, number
