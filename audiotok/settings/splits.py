"""Deal a group to a split by a hash of its name, so that it keeps its split as the corpus grows."""

from itertools import accumulate

from audiotok.io.digests import share_of

Splits = dict[str, float]


def split_of(group: str, splits: Splits) -> str:
    names = sorted(name for name, share in splits.items() if share)  # sorted, so the recipe's order does not matter
    drawn = share_of("split", group) * sum(splits.values())
    bounds = accumulate(splits[name] for name in names)
    return next((name for name, bound in zip(names, bounds, strict=True) if drawn < bound), names[-1])


def usual_name(split: str) -> str:
    """Two spellings that trainers take for one split."""
    return "val" if split == "validation" else split
