"""Decide at which point of a run each filter is applied, and so which stages must run before the others.

A filter is applied as soon as the columns that it reads are known, so that no work is spent on a rejected clip. There
are four points: after ingest, after the probe, after the speaker stage has named the clips, and after the measures. A
measure is a stage group (one key of the recipe's `stages`) whose columns a filter reads.

Terms:

- A source is one input that the recipe lists, such as a table or a folder of audio.
- The probe is the step that hashes and decodes each file, to find its length and level.
- Ingest is the step that reads the sources' rows, before any audio is read.
- A condition is a test on one column, such as `{min: 3}`. A `Where` maps columns to conditions.
- A scalar is a stage's column that is not an array. Its `name` is what the user writes, and `in_records` is its name in
  the run's own tables.
- A stage's column is shadowed in a source whose table has a column of the same name. A filter reads the table's.
- The transcriber is the stage group that writes captions for clips that have none.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.errors import AudiotokError
from audiotok.io.user_values import normalize_name
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.recipe_columns import RecipeColumns, hint_for_column, unknown_column_error
from audiotok.pipeline.speaker_wiring import naming_group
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
    """A recipe's filters, divided among the four points at which they are applied."""

    after_ingest: FilterSet
    after_probe: FilterSet
    after_naming: FilterSet  # only the conditions on the speaker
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
    The conditions of the `where` filter are placed one by one. The result also has the warnings about the conditions
    in `where` and `held_out`, and the clip ids that they name.
    """
    placer = _FilterPlacer(columns, groups, sources, pair_tables)
    definitions = recipe.filter_definitions
    conditions_by_recipe_key = {f"held_out.{split}": where for split, where in recipe.held_out.items()}
    for filter_name, setting in recipe.filters.items():
        is_built_in = definitions[filter_name].is_built_in
        if setting is False:  # the recipe turns this filter off
            continue
        if is_built_in and filter_name == "require_caption" and placer.transcriber:  # which gives every clip a caption
            continue
        if is_built_in and filter_name == "where":
            conditions_by_recipe_key["filters.where"] = setting
            for column, condition in setting.items():
                placer.place_condition(column, condition)
        else:
            placer.place_filter(filter_name, definitions[filter_name], setting)

    after_ingest, after_probe, after_naming, after_measures = placer.build_filter_sets(definitions)
    return FilterPlacement(
        after_ingest=after_ingest,
        after_probe=after_probe,
        after_naming=after_naming,
        after_measures=after_measures,
        notes=placer.notes,
        ambiguity_warnings=list(_ambiguity_warnings(conditions_by_recipe_key, columns)),
        named_ids=_named_ids(conditions_by_recipe_key.values(), columns, sources),
        row_columns=frozenset(columns.row_columns),
    )


def build_held_out(conditions: Mapping[str, Where], columns: RecipeColumns, sources: Collection[str]) -> HeldOutRules:
    """Check that the columns in the recipe's `held_out` exist, and return the rules that apply its conditions.

    `conditions` has, for each split, the conditions that put a clip in that split. They may read a table's columns, the
    probe's measurements and the stages' scalars. If a table and a stage have a column of the same name, a condition
    reads the table's.
    """
    for split, where in conditions.items():
        for column in where:
            columns.check_exists(f"held_out.{split}", column, AUDIO_STAT_TYPES)

    record_column_by_name = {name: name for name in AUDIO_STAT_TYPES}
    record_column_by_name |= {scalar.name: scalar.in_records for scalar in columns.stage_scalars.values()}
    shadowed = _names_in_each_table(record_column_by_name, columns, sources)
    # This FilterSet has no filters. It is used only to read a clip's columns in the way that a filter would.
    no_filters: FilterSettingsBySource = {source: {} for source in sources}
    column_reader = FilterSet(
        no_filters, columns.aliases, record_column_by_name, definitions={}, renamed=columns.renamed, shadowed=shadowed
    )
    return HeldOutRules(conditions, column_reader)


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
        self._namer = naming_group(groups)  # the stage group that gives speakers to clips, or None
        self.notes: list[str] = []
        self._after_ingest: FilterSettingsBySource = {source: {} for source in sources}
        self._after_probe: FilterSettingsBySource = {source: {} for source in (*sources, *pair_tables)}
        self._after_naming: FilterSettingsBySource = {source: {} for source in sources}
        self._after_measures: FilterSettingsBySource = {source: {} for source in sources}
        self._measures: set[str] = set()  # the names of the groups that must run before the last filters
        # These are the groups that a filter names in `register_filter`. Their columns win over a table's columns.
        self._declared_groups: set[str] = set()

    def place_filter(self, filter_name: str, definition: Filter, setting: Any) -> None:
        """Place a filter other than `where`, for each source and each table of pairs.

        A plug-in filter needs the stage groups that it declares, and those whose columns its code mentions. If it needs
        any, they become measures and the filter runs after them. Otherwise it runs after the probe if
        `definition.after` says so, or else after ingest. `setting` is the filter's value in the recipe.
        """
        declared_groups = self._groups_declared_by(filter_name, definition)
        self._declared_groups |= declared_groups
        mentioned_names = definition.names_used(setting)
        mentioned_columns = [
            scalar for scalar in self._columns.stage_scalars.values() if scalar.name in mentioned_names
        ]

        for source_name, source in self._sources.items():
            needed_groups = declared_groups | self._groups_giving(mentioned_columns, source_name)
            if self.transcriber and "captions" in mentioned_names and definition.after == "probe":
                needed_groups.add(self.transcriber)
            reads_speaker = not mentioned_names.isdisjoint(_speaker_columns(source))
            if reads_speaker and definition.after == "probe" and (namer := self._namer_of(source)):
                needed_groups.add(namer)
            self._measures |= needed_groups

            if needed_groups:
                self._after_measures[source_name][filter_name] = setting
            elif definition.after == "probe" or (source.cut and filter_name == "require_caption"):
                # A source that is cut into clips gets its captions from subtitles, so it has none at ingest.
                self._after_probe[source_name][filter_name] = setting
            else:
                self._after_ingest[source_name][filter_name] = setting

        # A table of pairs gets only the filters that run after the probe and need no stage.
        if definition.after == "probe" and not declared_groups:
            for pair_table_name in self._pair_tables:
                if not self._groups_giving(mentioned_columns, pair_table_name):
                    self._after_probe[pair_table_name][filter_name] = setting

    def _groups_declared_by(self, filter_name: str, definition: Filter) -> set[str]:
        """Return the names of the stage groups that a filter's `reads` and `after` refer to.

        `reads` lists stage columns. `after` is "ingest", "probe", a group's name, or else a kind of group, such as
        "codec". Raise AudiotokError if either names something that the recipe does not have.
        """
        scalars = self._columns.stage_scalars
        for column in definition.reads:
            if normalize_name(column) not in scalars:
                raise unknown_column_error(
                    f"filters.{filter_name}", column, [scalar.name for scalar in scalars.values()]
                )
        read_columns = [scalars[normalize_name(column)] for column in definition.reads]

        after_groups = {group.name for group in self._groups if group.name == definition.after}
        if not after_groups:
            after_groups = {group.name for group in self._groups if group.kind == definition.after}
        if not after_groups and definition.after not in ("ingest", "probe"):
            raise AudiotokError(
                f"filters.{filter_name} runs after the stage {definition.after}, which the recipe does not have."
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
        """Place the `where` filter's condition on one column, for each source, at the point where the column is known.

        If a stage group computes the column, that group becomes a measure. But if the source's table has a column of
        the same name, the table's is read, and a note tells the user.
        """
        self._columns.check_exists("filters.where", column)
        normalized_column = normalize_name(column)
        stage_column = self._columns.stage_scalars.get(normalized_column)
        for source_name, source in self._sources.items():
            if stage_column and not self._columns.table_has(source_name, column):
                self._measures.add(self._columns.group_name_by_column[stage_column])
                # A condition on an optional column also accepts the clips that have no value in it.
                stage_condition = OptionalCondition(**dict(condition)) if stage_column.optional else condition
                _add_condition(self._after_measures[source_name], column, stage_condition)
            elif normalized_column == "captions" and self.transcriber:
                self._measures.add(self.transcriber)
                _add_condition(self._after_measures[source_name], column, condition)
            elif normalized_column == "captions" and source.cut:  # the captions come from subtitles, in the cut step
                _add_condition(self._after_probe[source_name], column, condition)
            elif normalized_column in _speaker_columns(source) and (source.cut or self._namer_of(source)):
                self._place_speaker_condition(source_name, normalized_column, condition)
            elif normalized_column == "id" and source.cut_by:  # first the recordings are filtered, and then their clips
                _add_condition(self._after_ingest[source_name], column, widen_to_recordings(condition))
                _add_condition(self._after_probe[source_name], column, condition)
            else:
                _add_condition(self._after_ingest[source_name], column, condition)
                if stage_column:
                    group_name = self._columns.group_name_by_column[stage_column]
                    self.notes.append(
                        f"filters.where: {source_name} has its own column {column}, "
                        f"so that is read and not {group_name}'s."
                    )

    def _namer_of(self, source: Source) -> str | None:
        """Return the name of the stage group that may give speakers to this source's clips, if there is one."""
        return self._namer.name if self._namer and (source.cut or self._namer.voice_names) else None

    def _place_speaker_condition(self, source_name: str, column: str, condition: Condition) -> None:
        """Place a condition on the speaker of clips that may get one from the cut step, or from the speaker stage.

        The condition is tested at each point where a clip may have gained a speaker, so that it is rejected early.
        A clip that has no speaker yet passes at every point except the last.
        """
        source = self._sources[source_name]
        points = [self._after_ingest]
        if source.cut:
            points.append(self._after_probe)
        if self._namer_of(source):
            points.append(self._after_naming)
        for point in points[:-1]:
            _add_condition(point[source_name], column, OptionalCondition(**dict(condition)))
        _add_condition(points[-1][source_name], column, condition)

    def build_filter_sets(self, definitions: Mapping[str, Filter]) -> tuple[FilterSet, ...]:
        """Return the filters of each of the four points, in order."""
        columns = self._columns
        group_name_by_column = columns.group_name_by_column
        measured_scalars = [
            scalar for scalar in columns.stage_scalars.values() if group_name_by_column[scalar] in self._measures
        ]
        # A table's column shadows a stage's column only if no filter has declared that it reads the stage.
        undeclared_names = [
            scalar.name for scalar in measured_scalars if group_name_by_column[scalar] not in self._declared_groups
        ]
        shadowed = _names_in_each_table(undeclared_names, columns, self._sources)
        transcribing_stages = {
            stage.name for group in self._groups for stage in group.stages if stage.amends == "captions"
        }
        error_rate_columns = [
            scalar.in_records for scalar in measured_scalars if scalar.stage in transcribing_stages and scalar.optional
        ]

        def filter_set(
            settings: FilterSettingsBySource, record_column_by_name: dict[str, str], measures: Collection[str] = ()
        ) -> FilterSet:
            """Return the filters of one point, which may read the columns in `record_column_by_name`."""
            return FilterSet(
                settings=settings,
                aliases=columns.aliases,
                visible_columns=record_column_by_name,
                stage_groups=measures,
                definitions=definitions,
                renamed=columns.renamed,
                shadowed=shadowed,
                error_rate_columns=error_rate_columns,
                withheld=_withheld_columns(columns, record_column_by_name),
            )

        probe_columns = {name: name for name in _PROBE_COLUMNS}
        measured_columns = {scalar.name: scalar.in_records for scalar in measured_scalars}
        namers = [self._namer.name] if self._namer and any(self._after_naming.values()) else []
        return (
            filter_set(self._after_ingest, {}),
            filter_set(self._after_probe, probe_columns),
            filter_set(self._after_naming, {}, namers),
            filter_set(self._after_measures, probe_columns | measured_columns, frozenset(self._measures)),
        )


def _speaker_columns(source: Source) -> tuple[str, ...]:
    """Return the columns that hold the speaker of a source's clip."""
    return ("speaker", "group") if source.is_split_by_speaker else ("speaker",)


def _add_condition(filter_settings: dict[str, Any], column: str, condition: Condition) -> None:
    """Add a condition to the `where` filter among one source's filters, creating that filter if needed."""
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
    """Yield a warning for each condition on a column that both a table and the dataset have.

    Each key of `conditions_by_key` is a place in the recipe, such as "filters.where" or "held_out.test".
    """
    for recipe_key, where in conditions_by_key.items():
        for column in where:
            if warning := columns.ambiguity_warning(recipe_key, column):
                yield warning


def _named_ids(wheres: Collection[Where], columns: RecipeColumns, sources: Collection[str]) -> list[str]:
    """Return the ids of the clips and recordings that the conditions on the column `id` list.

    Every id that audiotok gives starts with `SOURCE_NAME/`. If a table has an `id` column of its own, a value without
    such a prefix is taken to be the table's, and is left out.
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
