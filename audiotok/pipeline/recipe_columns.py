"""Look up a column that a recipe names."""

from collections.abc import Collection, Sequence

from audiotok.errors import AudiotokError
from audiotok.ingest.source_reader import SourceReader
from audiotok.io.user_values import normalize_name
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.registry import stage_kinds
from audiotok.steps.merge.merge_partitions import CLIP_FIELDS
from audiotok.store.column_clashes import TAKEN_FROM_TABLE, rename_clashing_columns
from audiotok.store.stage_columns import Column

_ROW_COLUMNS = ("id", "source", "audio", "captions", "speaker", "group", "split")


def scalar_stage_columns(entries: Sequence[StageGroup]) -> dict[str, Column]:
    """The stages' columns that are no arrays, by their plain names."""
    return {normalize_name(column.name): column for entry in entries for column in entry.columns if not column.is_array}


def hint_for_column(column: str) -> str | None:
    """What to write in the recipe, if some kind of stage gives this column only when asked."""
    return next(filter(None, (settings.hints.get(normalize_name(column)) for settings in stage_kinds().values())), None)


def unknown_column_error(key: str, column: str, known: Collection[str]) -> AudiotokError:
    if hint := hint_for_column(column):
        return AudiotokError(f"{key}: a {column} needs `{hint}`.")
    found = ", ".join(dict.fromkeys(known)) or "none"
    return AudiotokError(
        f"{key}: no source has a column '{column}', and no stage gives it as a value (found: {found})."
    )


class RecipeColumns:
    """The columns of a recipe's tables and stages, and which one a name means."""

    def __init__(self, readers: Sequence[SourceReader], entries: Sequence[StageGroup]) -> None:
        self.stage_values = scalar_stage_columns(entries)
        self.entry_of = {column: entry.name for entry in entries for column in entry.columns}
        self.aliases = {reader.name: reader.aliases for reader in readers}
        self._of_tables = {reader.name: [*reader.columns, *reader.aliases] for reader in readers}

        ours = {*CLIP_FIELDS, *(column.name for column in self.entry_of)} - {"position", "extras", "soundprint"}
        self.renamed = rename_clashing_columns(
            {name for reader in readers for name in reader.columns}, ours.__contains__
        )

    @property
    def of_rows(self) -> list[str]:
        """The names that a row has before its audio is read."""
        return [*(name for names in self._of_tables.values() for name in names), *self.renamed.values(), *_ROW_COLUMNS]

    def table_has(self, source: str, column: str) -> bool:
        return normalize_name(column) in map(normalize_name, self._of_tables[source])

    def check(self, key: str, column: str, more: Collection[str] = ()) -> None:
        """Raise if a condition names a column that is in no table, no stage and not among `more`."""
        known = [*self.of_rows, *more, *(value.name for value in self.stage_values.values())]
        if normalize_name(column) not in map(normalize_name, known):
            raise unknown_column_error(key, column, known)

    def ambiguity(self, key: str, column: str) -> str | None:
        """Return a warning if a condition reads a table's column that a dataset gives under another name."""
        if column not in self.renamed or column in TAKEN_FROM_TABLE:
            return None
        reads = "matches both the table's value and audiotok's" if column in ("id", "source") else "reads the table's"
        return (
            f"{key}: both a table and the dataset have a column {column}, and the condition {reads}. "
            f"The reader calls the table's {self.renamed[column]}. Write that here to mean it alone."
        )
