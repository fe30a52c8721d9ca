"""The filter step, which runs a recipe's filters on one partition.

A *partition* is a slice of the corpus that fits in memory. Each of its *records* is one use of a piece of audio.
A *stage* is a computation that runs on every clip. Some stages, such as a quality score, add columns that filters read.

A record's `verdict` column says why it was rejected, and is null while the record is accepted. A partition's columns
are spread over several files, and each step adds a file. A *stage group* is one key of the recipe's `stages`.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import with_columns
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.runtime.run_stage_group import StageGroupResults, read_with_results
from audiotok.steps.probe.probe_records import ProbedPartition

_EDIT_COLUMNS = ("is_kept", "has_edited_text")  # A partition has these only if the edit step has run.


@frozen
class FilteredPartition(ProbedPartition):
    """A partition on which filters have run. The records whose `verdict` is still null go on to the stages."""

    stage_results: tuple[StageGroupResults, ...]  # The results whose columns have been added to this partition.


def filter_records(
    probed: ProbedPartition, filters: FilterSet, stage_results: Sequence[StageGroupResults] = ()
) -> FilteredPartition:
    """Run the filters on a partition, and return it with the new rejections in its `verdict` column.

    `stage_results` are the results of the stages that have just run. The filters can read their columns, and those
    columns stay in the returned partition. A dry run computes nothing, so a record may lack a result that the filters
    read. Such a record is kept, and so is one that an edit keeps. A clip whose text an edit gives is judged as if it
    had no error rates, since a high one then means that Whisper is wrong.
    """
    earlier_results = probed.stage_results if isinstance(probed, FilteredPartition) else ()
    all_results = (*earlier_results, *stage_results)
    # In a dry run, these boolean columns flag the records that have no stored result.
    missing_flag_columns: list[str] = []
    for group_results in all_results:
        if group_results.group_name in filters.stage_groups:
            missing_flag_columns.extend(group_results.missing_columns)

    records = read_with_results(probed, stage_results, [*filters.columns, *missing_flag_columns, *_EDIT_COLUMNS])
    exempting_columns = missing_flag_columns
    if "is_kept" in records.column_names:
        exempting_columns = [*missing_flag_columns, "is_kept"]
        is_corrected = records["has_edited_text"]
        error_rates = [name for name in filters.error_rate_columns if name in records.column_names]
        records = with_columns(records, {name: pc.if_else(is_corrected, None, records[name]) for name in error_rates})
    is_exempt = _any_flag_set(records, exempting_columns) if exempting_columns else None
    rejections = filters.rejections(records, is_exempt)

    # The file with the new `verdict` goes last, because a later file's column replaces an earlier file's.
    # `add_columns` writes a new file, and returns the paths of the partition's files with that file at the end.
    *earlier_files, verdict_file = probed.add_columns(pa.table({"verdict": rejections}))
    result_files = [path for group_results in stage_results for path in group_results.files]
    files = (*earlier_files, *result_files, verdict_file)
    return FilteredPartition(
        probed.number,
        files,
        probed.ingest_totals,
        probed.added_rows,
        probed.recordings,
        reused=False,
        warnings=probed.warnings,
        stage_results=all_results,
    )


def _any_flag_set(records: pa.Table, flag_columns: Sequence[str]) -> pa.ChunkedArray:
    """Return a mask of the records for which any of these columns is true. A column holds booleans or lists of them."""
    conditions = []
    for name in flag_columns:
        is_list = pa.types.is_list(records[name].type)
        conditions.append(f"list_bool_or({name})" if is_list else name)
    [mask] = select_in_memory(" OR ".join(conditions), records).columns
    return mask.fill_null(False)
