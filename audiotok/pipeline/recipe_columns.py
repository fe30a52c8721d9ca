"""Look up a column that a recipe names. It may be a column of a source's table, or one that a stage computes.

Terms:

- A source is one input that the recipe lists, such as a table or a folder of audio.
- A stage group is one entry of the recipe's `stages`, such as `codec`, with the stages that it stands for.
- A scalar is a stage's column that is not an array.
- A normalized name ignores differences of spelling, such as case.
- The dataset is what a run publishes. It has audiotok's own columns, the stages' columns and the tables' columns.
"""

from collections.abc import Collection, Sequence

from audiotok.errors import AudiotokError
from audiotok.ingest.source_reader import SourceReader
from audiotok.io.user_values import normalize_name
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.registry import stage_kinds
from audiotok.steps.merge.merge_partitions import CLIP_FIELDS
from audiotok.store.column_clashes import TAKEN_FROM_TABLE, rename_clashing_columns
from audiotok.store.stage_columns import Column

_COLUMNS_OF_EVERY_ROW = ("id", "source", "audio", "captions", "speaker", "group", "split")
_INTERNAL_CLIP_FIELDS = {"position", "extras", "soundprint"}  # a dataset does not show these


def scalar_stage_columns(groups: Sequence[StageGroup]) -> dict[str, Column]:
    """Return the stages' columns that are not arrays, by normalized name."""
    return {normalize_name(column.name): column for group in groups for column in group.columns if not column.is_array}


def hint_for_column(column: str) -> str | None:
    """Return the recipe text that would make a stage compute `column`, or None if no kind of stage can."""
    for settings_class in stage_kinds().values():
        if hint := settings_class.hints.get(normalize_name(column)):
            return hint
    return None


def unknown_column_error(recipe_key: str, column: str, known_columns: Collection[str]) -> AudiotokError:
    """Return the error for a recipe whose `recipe_key`, such as "filters.where", names a column that does not exist."""
    if hint := hint_for_column(column):
        return AudiotokError(f"{recipe_key}: a {column} needs `{hint}`.")
    known_names = ", ".join(dict.fromkeys(known_columns)) or "none"
    return AudiotokError(
        f"{recipe_key}: no source has a column '{column}', and no stage gives it as a value (found: {known_names})."
    )


class RecipeColumns:
    """All the columns of a recipe's tables and stages."""

    def __init__(self, readers: Sequence[SourceReader], groups: Sequence[StageGroup]) -> None:
        self.stage_scalars = scalar_stage_columns(groups)
        self.group_name_by_column = {column: group.name for group in groups for column in group.columns}
        # For each source, this maps the table's own names for its audio and caption columns to "audio" or "captions".
        self.aliases = {reader.name: reader.aliases for reader in readers}
        self._table_columns_by_source = {reader.name: [*reader.columns, *reader.aliases] for reader in readers}

        table_columns = {name for reader in readers for name in reader.columns}
        stage_columns = {column.name for column in self.group_name_by_column}
        dataset_columns = {*CLIP_FIELDS, *stage_columns} - _INTERNAL_CLIP_FIELDS
        # A table's column gets a new name, such as `table_seconds`, if the dataset has its own column of that name.
        # This maps each such column's old name to its new name.
        self.renamed = rename_clashing_columns(table_columns, dataset_columns.__contains__)
        arrays = {column.name for column in self.group_name_by_column if column.is_array}
        # These are the names under which a reader of the dataset gets the columns that are not arrays.
        self.dataset_columns = sorted(
            (dataset_columns - arrays) | {self.renamed.get(name, name) for name in table_columns}
        )

    @property
    def row_columns(self) -> list[str]:
        """Return the names of the columns that a row has before its audio is read."""
        table_columns = [name for names in self._table_columns_by_source.values() for name in names]
        return [*table_columns, *self.renamed.values(), *_COLUMNS_OF_EVERY_ROW]

    def table_has(self, source: str, column: str) -> bool:
        """Return True if the source's own table has this column, in any spelling."""
        return normalize_name(column) in {normalize_name(name) for name in self._table_columns_by_source[source]}

    def check_exists(self, recipe_key: str, column: str, extra_columns: Collection[str] = ()) -> None:
        """Raise AudiotokError if `column` is not in a table, not a stage's scalar, and not in `extra_columns`."""
        known_columns = [*self.row_columns, *extra_columns, *(scalar.name for scalar in self.stage_scalars.values())]
        if normalize_name(column) not in {normalize_name(name) for name in known_columns}:
            raise unknown_column_error(recipe_key, column, known_columns)

    def ambiguity_warning(self, recipe_key: str, column: str) -> str | None:
        """Return a warning if a condition names a column that both a table and the dataset have.

        `recipe_key` is where the condition is, such as "filters.where". A column that the dataset copies from the
        table, such as `speaker`, gets no warning.
        """
        if column not in self.renamed or column in TAKEN_FROM_TABLE:
            return None
        what_it_reads = (
            "matches both the table's value and audiotok's" if column in ("id", "source") else "reads the table's"
        )
        return (
            f"{recipe_key}: both a table and the dataset have a column {column}, and the condition {what_it_reads}. "
            f"The reader calls the table's {self.renamed[column]}. Write that here to mean it alone."
        )
