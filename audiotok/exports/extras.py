"""The other columns of users' tables, for formats whose every row needs one schema."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from audiotok.store.table_columns import adds_nothing, renamed_columns
from audiotok.store.versions import Version

_PLAIN_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "float int": pa.float64()}
_OURS = ("speaker", "split")  # an export has these already, unless the recipe overrode the table


class Extras:
    """A column whose cells are not all of one plain type becomes text. One whose name is taken becomes table_NAME."""

    def __init__(self, version: Version, is_taken: Callable[[str], bool]) -> None:
        kinds, overridden = defaultdict(set), set()
        for clip in version.rows("clips", ["extras", *_OURS]):
            for name, cell in json.loads(clip["extras"]).items():
                kinds[name].add("huge" if isinstance(cell, int) and abs(cell) > 2**53 else type(cell).__name__)
                if name in _OURS and not adds_nothing(cell, clip[name]):
                    overridden.add(name)

        names = [name for name in kinds if name not in _OURS or name in overridden]
        renamed = renamed_columns(names, lambda name: name in _OURS or is_taken(name))
        self._names = {name: renamed.get(name, name) for name in names}
        self.types = {
            new: _PLAIN_TYPES.get(" ".join(sorted(kinds[name] - {"NoneType"})), pa.string())
            for name, new in self._names.items()
        }

    def of(self, clip: dict[str, Any]) -> dict[str, Any]:
        given = json.loads(clip["extras"])
        cells = {new: given.get(name) for name, new in self._names.items()}
        return {
            name: json.dumps(it, ensure_ascii=False)
            if self.types[name] == pa.string() and not isinstance(it, str | None)
            else it
            for name, it in cells.items()
        }
