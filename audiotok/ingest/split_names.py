"""The splits that folders and files are named for."""

import re
from collections.abc import Sequence

_SPLIT = r"(train|training|dev|devel|development|val|valid|validation|test|testing|eval|evaluation)"
_FOLDER = re.compile(rf"{_SPLIT}(?:[-_](?:clean|other|\d+))*", re.IGNORECASE)
_SHARD = re.compile(rf"{_SPLIT}-\d{{5}}.*", re.IGNORECASE)  # as in train-00000-of-00002.parquet


def infer_splits(paths: Sequence[str], shards: bool = False) -> list[str] | None:
    """Each relative path's, if at one depth all of them are named for a split: `train` alone may be a class of sound.

    Where all are for training there are none, so that the recipe's `splits` still apply.
    """
    for depth in range(min((path.count("/") for path in paths), default=-1) + shards):
        found: list[str] = []
        for path in paths:
            names = path.split("/", depth + 1)
            if not (named := (_FOLDER if names[depth + 1 :] else _SHARD).fullmatch(names[depth])):
                break
            found.append(named[1].lower())
        else:
            return found if set(found) - {"train", "training"} else None
    return None
