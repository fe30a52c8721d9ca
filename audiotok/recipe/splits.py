"""Deal a group to a split by a hash of its name, so that it keeps its split as the corpus grows."""

from itertools import accumulate

from audiotok.io.digests import hash_to_fraction

Splits = dict[str, float]


def choose_split(group: str, splits: Splits) -> str:
    names = sorted(name for name, share in splits.items() if share)  # sorted, so the recipe's order does not matter
    drawn = hash_to_fraction("split", group) * sum(splits.values())
    bounds = accumulate(splits[name] for name in names)
    return next((name for name, bound in zip(names, bounds, strict=True) if drawn < bound), names[-1])


def canonical_split_name(split: str) -> str:
    """Two spellings that trainers take for one split."""
    return "val" if split == "validation" else split
