"""The mapping of column names to values that a filter, or a recipe's `where` condition, gets for one row.

A source is one of the recipe's inputs, such as a table. A recording is a long audio file that a clip was cut from.
`Aliases` is a list of equivalent values of one cell, and a condition may match any of them.
"""

from collections.abc import Mapping
from typing import Any

from audiotok.io.user_values import normalize_name
from audiotok.recipe.conditions import Aliases
from audiotok.recipe.filters.clip_ids import recording_id


class ClipView(dict[str, Any]):
    """A dict of one row's cells from the user's table, together with the columns that audiotok adds.

    Every name that is looked up and not found is appended to `absent_names`. That is how a run notices a filter that
    reads a column which it was not given.
    """

    def __init__(self, table_cells: Mapping[str, Any], audiotok_columns: Mapping[str, Any]) -> None:
        # If both have a column of the same name, audiotok's value is used. The exceptions are `id` and `source`,
        # because a user whose table has such a column expects the filter to see the table's value.
        merged = {**table_cells, **audiotok_columns}
        for name in ("id", "source"):
            if name in table_cells:
                merged[name] = table_cells[name]
        super().__init__(merged)
        self.absent_names: list[str] = []
        self._table_cells = table_cells
        self._audiotok_columns = audiotok_columns

    def __missing__(self, name: str) -> Any:
        """Record the absent name and raise KeyError. `dict` calls this when `clip[name]` finds nothing."""
        self.absent_names.append(name)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        """Return True if the row has this column, and otherwise record the absent name."""
        is_present = super().__contains__(name)
        if not is_present and isinstance(name, str):
            self.absent_names.append(name)
        return is_present

    def get(self, name: str, default: Any = None) -> Any:
        """Look a name up as `dict.get` does, but through `__contains__`, so that an absent name is recorded."""
        return self[name] if name in self else default  # noqa: SIM401  This method is `get` itself.

    def for_conditions(self) -> dict[str, Any]:
        """Return the row as a plain dict for a `where` condition, in which `id` and `source` have several values.

        A condition on `id` matches the table's own id, audiotok's id for the clip, or the id of the clip's recording.
        A condition on `source` matches the table's own value, or the source's name in the recipe.
        """
        clip_id = self._audiotok_columns["id"]
        aliases_by_name = {
            "id": Aliases([clip_id, recording_id(clip_id)]),
            "source": Aliases([self._audiotok_columns["source"]]),
        }
        for column, cell in self._table_cells.items():
            name = normalize_name(column)
            if name in aliases_by_name:
                # The table's values go first, because a message shows the first value.
                table_values = cell if isinstance(cell, list) else [cell]
                aliases_by_name[name] = Aliases([*table_values, *aliases_by_name[name]])
        return {**self, **aliases_by_name}
