"""The filter step."""

from collections.abc import Sequence

import pyarrow as pa
from attrs import frozen

from audiotok.compute.step import Results, with_results
from audiotok.filters.asking import Filters
from audiotok.io.database import select
from audiotok.probe.step import Probed


@frozen
class Kept(Probed):
    """Probed records that have met the filters. One whose `verdict` is still null goes on to the stages."""

    measured: tuple[Results, ...]  # whose columns it now has as well


def keep(probed: Probed, filters: Filters, measured: Sequence[Results] = ()) -> Kept:
    """`measured` are the results that these filters read. They travel on with the records.

    In a dry run, a record that lacks one of them is let through.
    """
    before = probed.measured if isinstance(probed, Kept) else ()
    lacking = [name for it in (*before, *measured) if it.entry in filters.entries for name in it.lacking]
    records = with_results(probed, measured, [*filters.columns, *lacking])
    unmeasured = " OR ".join(f"list_bool_or({it})" if pa.types.is_list(records[it].type) else it for it in lacking)
    verdicts = filters.verdicts(records, select(unmeasured, records)[0].fill_null(False) if lacking else None)
    *earlier, own = probed.adding(pa.table({"verdict": verdicts}))
    files = (*earlier, *(path for it in measured for path in it.files), own)
    return Kept(probed.number, files, probed.reading, probed.added_rows, probed.recordings, False, (*before, *measured))
