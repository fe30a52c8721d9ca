"""Assign a group of clips to a split, such as train or val, by a hash of the group's name.

A group is a set of clips that must stay in one split, such as the clips of one recording.
"""

from audiotok.io.digests import hash_to_fraction

Splits = dict[str, float]  # each split's share of the data, such as {"train": 0.95, "val": 0.05}


def choose_split(group: str, splits: Splits) -> str:
    """Return the split for a group. It depends only on the arguments, so a group keeps its split as the corpus grows.

    The group's name is hashed to a number from 0 to the sum of the shares. With {"train": 0.9, "val": 0.1}, a number
    below 0.9 gives "train", and any other number gives "val".
    """
    # Sort the names, so that their order in the recipe does not matter.
    names = sorted(name for name, share in splits.items() if share)
    point = hash_to_fraction("split", group) * sum(splits.values())
    upper_bound = 0.0
    for name in names:
        upper_bound += splits[name]
        if point < upper_bound:
            return name
    return names[-1]  # rounding put the point just past the end


def canonical_split_name(split: str) -> str:
    """Return "val" for "validation", since trainers treat them as one split. Other names are returned unchanged."""
    return "val" if split == "validation" else split


def canonical_split_sql(column: str) -> str:
    """Return SQL that applies `canonical_split_name` to the split in `column`."""
    return f"if({column} = 'validation', 'val', {column})"
