"""Look up a column that a recipe names."""

from collections.abc import Collection, Sequence

from audiotok.compute.step import Entry
from audiotok.errors import AudiotokError
from audiotok.io.values import plain
from audiotok.stages.registry import kinds
from audiotok.store.columns import Column


def stage_values(entries: Sequence[Entry]) -> dict[str, Column]:
    """The stages' columns that are no arrays, by their plain names."""
    return {plain(column.name): column for entry in entries for column in entry.columns if not column.is_array}


def hint_for(column: str) -> str | None:
    """What to write in the recipe, if some kind of stage gives this column only when asked."""
    return next(filter(None, (settings.hints.get(plain(column)) for settings in kinds().values())), None)


def unknown_column(key: str, column: str, known: Collection[str]) -> AudiotokError:
    if hint := hint_for(column):
        return AudiotokError(f"{key}: a {column} needs `{hint}`.")
    found = ", ".join(dict.fromkeys(known)) or "none"
    return AudiotokError(
        f"{key}: no source has a column '{column}', and no stage gives it as a value (found: {found})."
    )
