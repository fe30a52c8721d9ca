"""The filter task."""

from collections.abc import Sequence

from audiotok.compute.step import Results
from audiotok.filters.asking import Filters
from audiotok.filters.step import Kept, keep
from audiotok.probe.step import Probed
from audiotok.tasks.policy import numbered, step


def _label(probed: Probed, filters: Filters, measured: Sequence[Results]) -> str:
    return numbered(f"filter by {', '.join(it.entry for it in measured)}" if measured else "filter", probed.number)


@step(_label, name="filter")
def filter_rows(probed: Probed, filters: Filters, measured: Sequence[Results] = ()) -> Kept:
    """Put a partition's rows to the recipe's filters, so that no later stage computes a rejected one."""
    return keep(probed, filters, measured)
