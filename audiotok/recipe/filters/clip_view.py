"""What a filter or a condition sees of one record."""

from collections.abc import Mapping
from typing import Any

from audiotok.io.user_values import normalize_name
from audiotok.recipe.conditions import Aliases
from audiotok.recipe.filters.clip_ids import recording_id


class ClipView(dict[str, Any]):
    """A table's cells and audiotok's own columns. It notes each name that was asked for and is not there."""

    def __init__(self, cells: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        # A table's own `id` or `source` column is what a user who writes that name means.
        super().__init__({**cells, **ours, **{name: cells[name] for name in ("id", "source") if name in cells}})
        self.missed: list[str] = []
        self._cells, self._ours = cells, ours

    def __missing__(self, name: str) -> Any:
        self.missed.append(name)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        is_there = super().__contains__(name)
        if not is_there and isinstance(name, str):
            self.missed.append(name)
        return is_there

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401  this is `get` itself

    def for_conditions(self) -> dict[str, Any]:
        """Return the cells for a `where`. There, `id` and `source` match the table's value as well as audiotok's."""
        clip_id = self._ours["id"]
        known_by = {"id": Aliases([clip_id, recording_id(clip_id)]), "source": Aliases([self._ours["source"]])}
        for column, cell in self._cells.items():
            if normalize_name(column) in known_by:
                known_by[normalize_name(column)][:0] = cell if isinstance(cell, list) else [cell]
        return {**self, **known_by}
