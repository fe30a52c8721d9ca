"""Decide at which point of a run each filter is applied, and so which stages must run before the others.

A filter is applied as soon as the columns that it reads are known, so that no work is spent on a rejected clip. There
are three points: after ingest, after the probe, and after the measures. A measure is a stage group (one key of the
recipe's `stages`) whose columns a filter reads.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.errors import AudiotokError
from audiotok.io.user_values import normalize_name
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.recipe_columns import RecipeColumns, hint_for_column, unknown_column_error
from audiotok.recipe.conditions import Condition, OptionalCondition, Where
from audiotok.recipe.filters import Filter
from audiotok.recipe.filters.clip_ids import ids_in_condition, widen_to_recordings
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.recipe.source_settings import Source
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.steps.merge.held_out import HeldOutRules
from audiotok.store.stage_columns import Column

# For each source's name, this maps each filter's name to its setting, in the order in which the filters are applied.
FilterSettingsBySource = dict[str, dict[str, Any]]

_PROBE_COLUMNS = ("content", *AUDIO_STAT_TYPES)


@dataclass(frozen=True)
class FilterPlacement:
    """A recipe's filters, divided among the three points at which they are applied."""

    after_ingest: FilterSet
    after_probe: FilterSet
    after_measures: FilterSet
    notes: list[str]  # for the run's summary
    ambiguity_warnings: list[str]
    named_ids: list[str]  # the audiotok ids of the clips and recordings that conditions name
    row_columns: Collection[str]  # the names of the columns that the sources' rows have

    def warnings(self, absent_reads: Collection[tuple[str, str]]) -> Iterator[str]:
        """Yield the warnings about ambiguous conditions, and about filters that read columns that exist nowhere.

        `absent_reads` has a filter's name and a column for each time that a plug-in filter read what a clip lacked.
        """
        yield from self.ambiguity_warnings
        for filter_name, column in sorted(absent_reads, key=str):
            if column not in self.row_columns:
                hint = hint_for_column(str(column))
                advice = f" It needs `{hint}`." if hint else ""
                yield f"The filter {filter_name} read {column!r}, which no table has and no stage gives.{advice}"


def place_filters(
    recipe: Recipe,
    columns: RecipeColumns,
    groups: Sequence[StageGroup],
    sources: Mapping[str, Source],
    pair_tables: Sequence[str],
) -> FilterPlacement:
    """Put each of the recipe's filters at the earliest possible point.

    `pair_tables` names the tables of pairs that have audio. Only the filters that run after the probe apply to them.
    """
    placer = _FilterPlacer(columns, groups, sources, pair_tables)
    definitions = recipe.filter_definitions
    conditions_by_key = {f"held_out.{split}": where for split, where in recipe.held_out.items()}
    for name, setting in recipe.filters.items():
        is_built_in = definitions[name].is_built_in
        if setting is False:
            continue
        if is_built_in and name == "require_caption" and placer.transcriber:  # which gives every clip a caption
            continue
        if is_built_in and name == "where":
            conditions_by_key["filters.where"] = setting
            for column, condition in setting.items():
                placer.place_condition(column, condition)
        else:
            placer.place_filter(name, definitions[name], setting)

    after_ingest, after_probe, after_measures = placer.build_filter_sets(definitions)
    return FilterPlacement(
        after_ingest=after_ingest,
        after_probe=after_probe,
        after_measures=after_measures,
        notes=placer.notes,
        ambiguity_warnings=list(_ambiguity_warnings(conditions_by_key, columns)),
        named_ids=_named_ids(conditions_by_key.values(), columns, sources),
        row_columns=frozenset(columns.row_columns),
    )


def build_held_out(conditions: Mapping[str, Where], columns: RecipeColumns, sources: Collection[str]) -> HeldOutRules:
    """Check the recipe's `held_out` conditions, by split, and return the rules that apply them.

    If a table and a stage have a column of the same name, a condition reads the table's.
    """
    for split, where in conditions.items():
        for column in where:
            columns.check_exists(f"held_out.{split}", column, AUDIO_STAT_TYPES)

    visible = {name: name for name in AUDIO_STAT_TYPES}
    visible |= {scalar.name: scalar.in_records for scalar in columns.stage_scalars.values()}
    shadowed = _names_in_each_table(visible, columns, sources)
    no_filters: FilterSettingsBySource = {source: {} for source in sources}
    view = FilterSet(no_filters, columns.aliases, visible, definitions={}, renamed=columns.renamed, shadowed=shadowed)
    return HeldOutRules(conditions, view)


class _FilterPlacer:
    """A builder that puts each filter, for each source, at the earliest point where its columns are known."""

    def __init__(
        self,
        columns: RecipeColumns,
        groups: Sequence[StageGroup],
        sources: Mapping[str, Source],
        pair_tables: Sequence[str],
    ) -> None:
        self._columns = columns
        self._groups = groups
        self._sources = sources
        self._pair_tables = pair_tables
        # This is the name of the stage group that writes captions, if the recipe has one.
        self.transcriber = next((group.name for group in groups if group.amends == "captions"), None)
        self.notes: list[str] = []
        self._after_ingest: FilterSettingsBySource = {source: {} for source in sources}
        self._after_probe: FilterSettingsBySource = {source: {} for source in (*sources, *pair_tables)}
        self._after_measures: FilterSettingsBySource = {source: {} for source in sources}
        self._measures: set[str] = set()  # the names of the groups that must run before the last filters
        # These are the groups that a filter names in `register_filter`. Their columns win over a table's columns.
        self._declared_groups: set[str] = set()

    def place_filter(self, name: str, definition: Filter, setting: Any) -> None:
        """Place a filter other than `where`.

        A plug-in filter needs the stage groups that it declares, and those whose columns its code mentions.
        """
        declared_groups = self._groups_declared_by(name, definition)
        self._declared_groups |= declared_groups
        mentioned_names = definition.names_used(setting)
        mentioned_columns = [
            scalar for scalar in self._columns.stage_scalars.values() if scalar.name in mentioned_names
        ]

        for source_name, source in self._sources.items():
            needed_groups = declared_groups | self._groups_giving(mentioned_columns, source_name)
            if self.transcriber and "captions" in mentioned_names and definition.after == "probe":
                needed_groups.add(self.transcriber)
            self._measures |= needed_groups

            if needed_groups:
                self._after_measures[source_name][name] = setting
            elif definition.after == "probe" or (source.cut and name == "require_caption"):
                self._after_probe[source_name][name] = setting
            else:
                self._after_ingest[source_name][name] = setting

        if definition.after == "probe" and not declared_groups:
            for table in self._pair_tables:
                if not self._groups_giving(mentioned_columns, table):
                    self._after_probe[table][name] = setting

    def _groups_declared_by(self, name: str, definition: Filter) -> set[str]:
        """Return the names of the stage groups that a filter's `reads` and `after` refer to."""
        scalars = self._columns.stage_scalars
        for column in definition.reads:
            if normalize_name(column) not in scalars:
                raise unknown_column_error(f"filters.{name}", column, [scalar.name for scalar in scalars.values()])
        read_columns = [scalars[normalize_name(column)] for column in definition.reads]

        after_groups = {group.name for group in self._groups if group.name == definition.after}
        if not after_groups:
            after_groups = {group.name for group in self._groups if group.kind == definition.after}
        if not after_groups and definition.after not in ("ingest", "probe"):
            raise AudiotokError(
                f"filters.{name} runs after the stage {definition.after}, which the recipe does not have."
            )
        return after_groups | {self._columns.group_name_by_column[column] for column in read_columns}

    def _groups_giving(self, stage_columns: Sequence[Column], source: str) -> set[str]:
        """Return the groups that give these columns, leaving out columns that the source's table has itself."""
        return {
            self._columns.group_name_by_column[column]
            for column in stage_columns
            if not self._columns.table_has(source, column.name)
        }

    def place_condition(self, column: str, condition: Condition) -> None:
        """Place the `where` filter's condition on one column."""
        self._columns.check_exists("filters.where", column)
        normalized = normalize_name(column)
        stage_column = self._columns.stage_scalars.get(normalized)
        for name, source in self._sources.items():
            if stage_column and not self._columns.table_has(name, column):
                self._measures.add(self._columns.group_name_by_column[stage_column])
                stage_condition = OptionalCondition(**dict(condition)) if stage_column.optional else condition
                _add_condition(self._after_measures[name], column, stage_condition)
            elif normalized == "captions" and self.transcriber:
                self._measures.add(self.transcriber)
                _add_condition(self._after_measures[name], column, condition)
            elif normalized == "captions" and source.cut:  # the captions come from subtitles, in the cut step
                _add_condition(self._after_probe[name], column, condition)
            elif normalized == "id" and source.cut_by:  # first the recordings are filtered, and then their clips
                _add_condition(self._after_ingest[name], column, widen_to_recordings(condition))
                _add_condition(self._after_probe[name], column, condition)
            else:
                _add_condition(self._after_ingest[name], column, condition)
                if stage_column:
                    group_name = self._columns.group_name_by_column[stage_column]
                    self.notes.append(
                        f"filters.where: {name} has its own column {column}, so that is read and not {group_name}'s."
                    )

    def build_filter_sets(self, definitions: Mapping[str, Filter]) -> tuple[FilterSet, FilterSet, FilterSet]:
        """Return the filters that were placed after ingest, after the probe and after the measures."""
        columns = self._columns
        group_of = columns.group_name_by_column
        measured = [scalar for scalar in columns.stage_scalars.values() if group_of[scalar] in self._measures]
        undeclared_names = [scalar.name for scalar in measured if group_of[scalar] not in self._declared_groups]
        shadowed = _names_in_each_table(undeclared_names, columns, self._sources)

        def filter_set(
            settings: FilterSettingsBySource, visible: dict[str, str], measures: Collection[str] = ()
        ) -> FilterSet:
            return FilterSet(
                settings=settings,
                aliases=columns.aliases,
                visible_columns=visible,
                stage_groups=measures,
                definitions=definitions,
                renamed=columns.renamed,
                shadowed=shadowed,
                withheld=_withheld_columns(columns, visible),
            )

        probe_columns = {name: name for name in _PROBE_COLUMNS}
        measured_columns = {scalar.name: scalar.in_records for scalar in measured}
        return (
            filter_set(self._after_ingest, {}),
            filter_set(self._after_probe, probe_columns),
            filter_set(self._after_measures, probe_columns | measured_columns, frozenset(self._measures)),
        )


def _add_condition(filter_settings: dict[str, Any], column: str, condition: Condition) -> None:
    filter_settings.setdefault("where", {})[column] = condition


def _names_in_each_table(
    names: Collection[str], columns: RecipeColumns, sources: Collection[str]
) -> dict[str, list[str]]:
    """Return, for each source, those of `names` that are also columns of its own table."""
    return {source: [name for name in names if columns.table_has(source, name)] for source in sources}


def _withheld_columns(columns: RecipeColumns, visible: Collection[str]) -> dict[str, str]:
    """Return the columns that exist but are not `visible` to a filter, each with advice for the filter's author."""
    advice = {name: 'Register it with after="probe".' for name in _PROBE_COLUMNS if name not in columns.row_columns}
    for column in columns.group_name_by_column:
        if column.is_array:
            advice[column.name] = "A filter gets no arrays. Let a stage give the number that it needs."
        else:
            advice[column.name] = f"Register it with reads=[{column.name!r}]."
    return {name: text for name, text in advice.items() if name not in visible}


def _ambiguity_warnings(conditions_by_key: Mapping[str, Where], columns: RecipeColumns) -> Iterator[str]:
    for recipe_key, where in conditions_by_key.items():
        for column in where:
            if warning := columns.ambiguity_warning(recipe_key, column):
                yield warning


def _named_ids(wheres: Collection[Where], columns: RecipeColumns, sources: Collection[str]) -> list[str]:
    """Return the audiotok ids that conditions on `id` name.

    If a table has an `id` column of its own, only a value that starts with a source's name counts as an audiotok id.
    """
    ids: list[str] = []
    for where in wheres:
        for column, condition in where.items():
            if normalize_name(column) == "id":
                ids += ids_in_condition(condition)
    if any(columns.table_has(source, "id") for source in sources):
        source_prefixes = tuple(f"{source}/" for source in sources)
        return [clip_id for clip_id in ids if clip_id.startswith(source_prefixes)]
    return ids
