"""Filters, which decide which rows go into a dataset.

A filter is a function that looks at the columns of one row, and either keeps the row or says why it is rejected.
It never reads audio. It does not count rejections either: the run's ledger, its table of all input rows, does that.
"""

from audiotok.recipe.filters.built_in import DropShort
from audiotok.recipe.filters.registry import FILTERS, After, Check, Clip, Filter, register_filter

__all__ = ["FILTERS", "After", "Check", "Clip", "DropShort", "Filter", "register_filter"]
