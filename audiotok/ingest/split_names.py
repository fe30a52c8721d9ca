"""Infer dataset splits from the names of folders and files, such as `dev-clean/` or `test-00000-of-00002.parquet`."""

import re
from collections.abc import Sequence

_SPLIT = r"(train|training|dev|devel|development|val|valid|validation|test|testing|eval|evaluation)"
_SPLIT_FOLDER = re.compile(rf"{_SPLIT}(?:[-_](?:clean|other|\d+))*", re.IGNORECASE)  # as in train-clean-100
_SPLIT_FILE = re.compile(rf"{_SPLIT}-\d{{5}}.*", re.IGNORECASE)  # as in train-00000-of-00002.parquet


def infer_splits(paths: Sequence[str], use_file_names: bool = False) -> list[str] | None:
    """Return the split of each relative path, or None if the paths do not say.

    At one depth, every path must have a folder (or with `use_file_names`, a file) that is named for a split. A single
    folder named `train` among others may just hold the sounds of trains. If all the paths are for training, the result
    is None too, so that the recipe's `splits` setting still applies.
    """
    if not paths:
        return None
    # Depth 0 is a path's first name. Only the depths that every path has are tried.
    folder_depth = min(path.count("/") for path in paths)
    depth_count = folder_depth + 1 if use_file_names else folder_depth
    for depth in range(depth_count):
        if splits := _splits_at_depth(paths, depth):
            all_are_training = set(splits) <= {"train", "training"}
            return None if all_are_training else splits
    return None


def _splits_at_depth(paths: Sequence[str], depth: int) -> list[str] | None:
    """Return the split that each path names at this depth, or None if any path names none.

    For "data/dev-clean/a.wav", depth 1 is "dev-clean", which gives "dev".
    """
    splits = []
    for path in paths:
        names = path.split("/", depth + 1)
        is_folder = len(names) > depth + 1
        pattern = _SPLIT_FOLDER if is_folder else _SPLIT_FILE
        match = pattern.fullmatch(names[depth])
        if not match:
            return None
        splits.append(match[1].lower())
    return splits
