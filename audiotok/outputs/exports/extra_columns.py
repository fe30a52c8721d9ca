"""Give one name and one type to each extra column, for export formats in which all rows share a schema.

An extra column is a column of the user's own table that audiotok only passes through. Each clip keeps its values as a
JSON object in its `extras` field, so the same column may have different types in different clips.

A version is one immutable snapshot of a dataset.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from audiotok.store.column_clashes import is_redundant_cell, rename_clashing_columns
from audiotok.store.versions import Version

# Every export has these columns already. If the user's table has a column of the same name, it is exported too only
# if its values differ from audiotok's, which happens when the recipe overrides them.
_BUILT_IN_COLUMNS = ("speaker", "split")
_MAX_EXACT_INT = 2**53  # A float64 cannot hold every integer beyond this.


class ExtraColumns:
    """The extra columns of a version's clips. The attribute `types` maps each exported name to its Arrow type.

    A column is exported as bool, int64 or float64 if all of its values fit that type, and otherwise as text. A column
    whose name the export already uses, according to `is_taken`, is renamed to table_NAME.
    """

    def __init__(self, version: Version, is_taken: Callable[[str], bool]) -> None:
        type_names_by_column, overridden_columns = _scan_extras(version)
        columns_to_export = [
            name for name in type_names_by_column if name not in _BUILT_IN_COLUMNS or name in overridden_columns
        ]
        new_name_by_column = rename_clashing_columns(
            columns_to_export, lambda name: name in _BUILT_IN_COLUMNS or is_taken(name)
        )
        self._exported_name_by_column = {name: new_name_by_column.get(name, name) for name in columns_to_export}
        self.types = {
            exported_name: _choose_arrow_type(type_names_by_column[name])
            for name, exported_name in self._exported_name_by_column.items()
        }

    def of(self, clip: dict[str, Any]) -> dict[str, Any]:
        """Return a clip's value in every extra column, by exported name. A value that the clip lacks is None."""
        values = json.loads(clip["extras"])
        return {
            exported_name: _convert_to_column_type(values.get(name), self.types[exported_name])
            for name, exported_name in self._exported_name_by_column.items()
        }


class _ExtrasScan(NamedTuple):
    """What the extra columns of all clips contain."""

    type_names_by_column: dict[str, set[str]]  # the names of the values' Python types, or "huge int"
    overridden_columns: set[str]  # the built-in columns in which the user's table has another value than audiotok


def _scan_extras(version: Version) -> _ExtrasScan:
    """Read the extra columns of all clips, to find their types and which built-in columns the recipe overrode."""
    type_names_by_column: dict[str, set[str]] = defaultdict(set)
    overridden_columns = set()
    for clip in version.rows("clips", ["extras", *_BUILT_IN_COLUMNS]):
        for name, value in json.loads(clip["extras"]).items():
            is_huge_int = isinstance(value, int) and abs(value) > _MAX_EXACT_INT
            type_names_by_column[name].add("huge int" if is_huge_int else type(value).__name__)
            # A redundant cell is one that is empty, or equal to audiotok's own value.
            if name in _BUILT_IN_COLUMNS and not is_redundant_cell(value, clip[name]):
                overridden_columns.add(name)
    return _ExtrasScan(type_names_by_column, overridden_columns)


def _choose_arrow_type(python_type_names: set[str]) -> pa.DataType:
    """Return the Arrow type for a column whose values have these Python types."""
    non_null = python_type_names - {"NoneType"}
    if non_null == {"bool"}:
        return pa.bool_()
    if non_null == {"int"}:
        return pa.int64()
    if non_null in ({"float"}, {"float", "int"}):
        return pa.float64()
    return pa.string()


def _convert_to_column_type(value: Any, column_type: pa.DataType) -> Any:
    """Convert a value to its column's type. In a text column, a value that is not a string is written as JSON."""
    if value is None:
        return None
    if column_type == pa.string() and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if column_type == pa.float64():
        return float(value)  # A JSON reader may infer the type from the first rows, so 1 must be written as 1.0.
    return value
