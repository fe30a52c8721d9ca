"""Count what one of the cut step's slow models has to do. These are Whisper and the segmentation model."""

from typing import NamedTuple


class ModelWork(NamedTuple):
    """How many inputs a model has, and how many of them have no stored result.

    Results are missing only in a plan or with `--only cpu`, which do not run these models.
    """

    total: int = 0
    missing: int = 0
    missing_seconds: float = 0
