"""The filter step."""

from collections.abc import Sequence

import pyarrow as pa
from attrs import frozen

from audiotok.io.database import select_in_memory
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.runtime.run_stage_group import StageGroupResults, read_with_results
from audiotok.steps.probe.probe_records import ProbedPartition


@frozen
class FilteredPartition(ProbedPartition):
    """Probed records that have met the filters. One whose `verdict` is still null goes on to the stages."""

    stage_results: tuple[StageGroupResults, ...]  # whose columns it now has as well


def filter_records(
    probed: ProbedPartition, filters: FilterSet, stage_results: Sequence[StageGroupResults] = ()
) -> FilteredPartition:
    """`measured` are the results that these filters read. They travel on with the records.

    In a dry run, a record that lacks one of them is let through.
    """
    before = probed.stage_results if isinstance(probed, FilteredPartition) else ()
    lacking = [
        name for it in (*before, *stage_results) if it.group_name in filters.stage_groups for name in it.missing_columns
    ]
    records = read_with_results(probed, stage_results, [*filters.columns, *lacking])
    unmeasured = " OR ".join(f"list_bool_or({it})" if pa.types.is_list(records[it].type) else it for it in lacking)
    verdicts = filters.rejections(
        records, select_in_memory(unmeasured, records)[0].fill_null(False) if lacking else None
    )
    *earlier, own = probed.add_columns(pa.table({"verdict": verdicts}))
    files = (*earlier, *(path for it in stage_results for path in it.files), own)
    return FilteredPartition(
        probed.number, files, probed.reading, probed.added_rows, probed.recordings, False, (*before, *stage_results)
    )
