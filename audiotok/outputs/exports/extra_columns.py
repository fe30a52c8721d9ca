"""The other columns of users' tables, for formats whose every row needs one schema."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from audiotok.store.column_clashes import is_redundant_cell, rename_clashing_columns
from audiotok.store.versions import Version

_PLAIN_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "float int": pa.float64()}
_OURS = ("speaker", "split")  # an export has these already, unless the recipe overrode the table


class ExtraColumns:
    """A column whose cells are not all of one plain type becomes text. One whose name is taken becomes table_NAME."""

    def __init__(self, version: Version, is_taken: Callable[[str], bool]) -> None:
        kinds, overridden = defaultdict(set), set()
        for clip in version.rows("clips", ["extras", *_OURS]):
            for name, cell in json.loads(clip["extras"]).items():
                kinds[name].add("huge" if isinstance(cell, int) and abs(cell) > 2**53 else type(cell).__name__)
                if name in _OURS and not is_redundant_cell(cell, clip[name]):
                    overridden.add(name)

        names = [name for name in kinds if name not in _OURS or name in overridden]
        renamed = rename_clashing_columns(names, lambda name: name in _OURS or is_taken(name))
        self._names = {name: renamed.get(name, name) for name in names}
        self.types = {
            new: _PLAIN_TYPES.get(" ".join(sorted(kinds[name] - {"NoneType"})), pa.string())
            for name, new in self._names.items()
        }

    def of(self, clip: dict[str, Any]) -> dict[str, Any]:
        given = json.loads(clip["extras"])
        return {new: _as_type(given.get(name), self.types[new]) for name, new in self._names.items()}


def _as_type(cell: Any, column_type: pa.DataType) -> Any:
    """A reader of JSON may take a column's type from its first rows, so a float column holds no ints."""
    if cell is None:
        return None
    if column_type == pa.string() and not isinstance(cell, str):
        return json.dumps(cell, ensure_ascii=False)
    return float(cell) if column_type == pa.float64() else cell
