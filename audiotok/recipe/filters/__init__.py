"""Filters: each answers one question about one row, and never touches audio. Counting them is the ledger's job."""

from audiotok.recipe.filters.built_in import DropShort
from audiotok.recipe.filters.registry import FILTERS, After, Check, Clip, Filter, register_filter

__all__ = ["FILTERS", "After", "Check", "Clip", "DropShort", "Filter", "register_filter"]
