"""At which point of a run each filter is asked, and so which stages must run first."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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

FilterSettingsBySource = dict[str, dict[str, Any]]  # for each source: each filter's setting, in the order of asking

_PROBED = ("content", *AUDIO_STAT_TYPES)


@dataclass(frozen=True)
class FilterPlacement:
    after_ingest: FilterSet
    after_probe: FilterSet
    after_measures: FilterSet
    notes: list[str]
    ambiguities: list[str]
    named_ids: list[str]  # the clips and recordings that conditions name by audiotok's id
    known_columns: Collection[str]

    def warnings(self) -> Iterator[str]:
        """Yield the warnings so far. What a user's filter reads is known only once it has been asked."""
        yield from self.ambiguities
        missed = self.after_ingest.absent_reads | self.after_probe.absent_reads | self.after_measures.absent_reads
        for name, column in sorted(missed, key=str):
            if column not in self.known_columns:
                advice = f" It needs `{hint}`." if (hint := hint_for_column(str(column))) else ""
                yield f"The filter {name} read {column!r}, which no table has and no stage gives.{advice}"


def build_held_out(conditions: Mapping[str, Where], columns: RecipeColumns, sources: Collection[str]) -> HeldOutRules:
    """A table's own column goes before a stage's of the same name."""
    for split, where in conditions.items():
        for column in where:
            columns.check(f"held_out.{split}", column, AUDIO_STAT_TYPES)
    shown = {name: name for name in AUDIO_STAT_TYPES} | {
        value.name: value.in_records for value in columns.stage_values.values()
    }
    shadowed = {source: [name for name in shown if columns.table_has(source, name)] for source in sources}
    settings: FilterSettingsBySource = {source: {} for source in sources}
    return HeldOutRules(
        conditions, FilterSet(settings, columns.aliases, shown, renamed=columns.renamed, shadowed=shadowed)
    )


class _Placer:
    """Puts each filter, for each source, at the earliest point where what it reads is known."""

    def __init__(
        self, columns: RecipeColumns, entries: Sequence[StageGroup], sources: Mapping[str, Source], pairs: Sequence[str]
    ) -> None:
        self._columns, self._entries, self._sources = columns, entries, sources
        self.transcriber = next((entry.name for entry in entries if entry.amends == "captions"), None)
        self.early: FilterSettingsBySource = {source: {} for source in sources}
        self.probed: FilterSettingsBySource = {source: {} for source in (*sources, *pairs)}
        self.late: FilterSettingsBySource = {source: {} for source in sources}
        self.measures: set[str] = set()  # the entries that run before the late filters
        self.asked_for: set[str] = (
            set()
        )  # those that a filter's registration names, so their columns go before a table's
        self.notes: list[str] = []

    def _entries_needed(self, name: str, definition: Filter) -> set[str]:
        """Return the entries that a filter's `reads` and `after` name."""
        values = self._columns.stage_values
        if unknown := [column for column in definition.reads if normalize_name(column) not in values]:
            raise unknown_column_error(f"filters.{name}", unknown[0], [value.name for value in values.values()])
        named = {entry.name for entry in self._entries if definition.after == entry.name}
        named = named or {entry.name for entry in self._entries if definition.after == entry.kind}
        if definition.after not in ("ingest", "probe") and not named:
            raise AudiotokError(
                f"filters.{name} runs after the stage {definition.after}, which the recipe does not have."
            )
        return named | {self._columns.entry_of[values[normalize_name(column)]] for column in definition.reads}

    def place(self, name: str, definition: Filter, setting: Any) -> None:
        asked_for, names_used = self._entries_needed(name, definition), definition.names_used(setting)
        self.asked_for |= asked_for
        values = [value for value in self._columns.stage_values.values() if value.name in names_used]
        for source, origin in self._sources.items():
            from_stages = [value for value in values if not self._columns.table_has(source, value.name)]
            needed = asked_for | {self._columns.entry_of[value] for value in from_stages}
            if self.transcriber and "captions" in names_used and definition.after == "probe":
                needed.add(self.transcriber)
            self.measures |= needed

            if needed:
                self.late[source][name] = setting
            elif definition.after == "probe" or (origin.cut and name == "require_caption"):
                self.probed[source][name] = setting
            else:
                self.early[source][name] = setting

        is_for_pairs = definition.after == "probe" and not asked_for
        for source in self.probed.keys() - self._sources.keys() if is_for_pairs else ():
            if all(self._columns.table_has(source, value.name) for value in values):
                self.probed[source][name] = setting

    def place_condition(self, column: str, condition: Condition) -> None:
        self._columns.check("filters.where", column)
        value = self._columns.stage_values.get(normalize_name(column))
        for source, origin in self._sources.items():
            add = partial(self._add_condition, source, column)
            if value and not self._columns.table_has(source, column):
                self.measures.add(self._columns.entry_of[value])
                add(self.late, OptionalCondition(**dict(condition)) if value.optional else condition)
            elif normalize_name(column) == "captions" and self.transcriber:
                self.measures.add(self.transcriber)
                add(self.late, condition)
            elif normalize_name(column) == "captions" and origin.cut:
                add(self.probed, condition)
            elif normalize_name(column) == "id" and origin.cut_by:
                add(self.early, widen_to_recordings(condition))
                add(self.probed, condition)
            else:
                add(self.early, condition)
                if value:
                    entry = self._columns.entry_of[value]
                    note = f"filters.where: {source} has its own column {column}, so that is read and not {entry}'s."
                    self.notes.append(note)

    @staticmethod
    def _add_condition(source: str, column: str, point: FilterSettingsBySource, condition: Condition) -> None:
        point[source].setdefault("where", {})[column] = condition


def _withheld(columns: RecipeColumns, shown: Collection[str]) -> dict[str, str]:
    """Return each column that a filter is not given at some point, and what its author can do about that."""
    advice = {name: 'Register it with after="probe".' for name in _PROBED if name not in columns.of_rows}
    for column in columns.entry_of:
        if column.is_array:
            advice[column.name] = "A filter gets no arrays. Let a stage give the number that it needs."
        else:
            advice[column.name] = f"Register it with reads=[{column.name!r}]."
    return {name: text for name, text in advice.items() if name not in shown}


def _named_ids(conditions: Sequence[Where], columns: RecipeColumns, sources: Collection[str]) -> list[str]:
    """Where a table has ids of its own, only a value that starts with a source's name is taken for one of ours."""
    values = [
        value
        for where in conditions
        for column in where
        if normalize_name(column) == "id"
        for value in ids_in_condition(where[column])
    ]
    if any(columns.table_has(source, "id") for source in sources):
        return [value for value in values if value.startswith(tuple(f"{source}/" for source in sources))]
    return values


def place_filters(
    recipe: Recipe,
    columns: RecipeColumns,
    entries: Sequence[StageGroup],
    sources: Mapping[str, Source],
    pairs: Sequence[str],
) -> FilterPlacement:
    """Ask each filter as soon as what it reads is known. Only those after the probe apply to `pairs` as well."""
    placer, definitions = _Placer(columns, entries, sources, pairs), recipe.filter_definitions
    conditions = {f"held_out.{split}": where for split, where in recipe.held_out.items()}
    for name, setting in recipe.filters.items():
        built_in = name if definitions[name].is_built_in else None
        if setting is False or (built_in == "require_caption" and placer.transcriber):  # which gives every clip one
            continue
        if built_in == "where":
            conditions["filters.where"] = setting
            for column, condition in setting.items():
                placer.place_condition(column, condition)
        else:
            placer.place(name, definitions[name], setting)

    measured = [value for value in columns.stage_values.values() if columns.entry_of[value] in placer.measures]
    yielding = [value.name for value in measured if columns.entry_of[value] not in placer.asked_for]
    shadowed = {source: [name for name in yielding if columns.table_has(source, name)] for source in sources}

    def asked(settings: FilterSettingsBySource, shown: dict[str, str], measures: Collection[str] = ()) -> FilterSet:
        withheld = _withheld(columns, shown)
        return FilterSet(settings, columns.aliases, shown, measures, definitions, columns.renamed, shadowed, withheld)

    facts = {name: name for name in _PROBED}
    ambiguities = [columns.ambiguity(key, column) for key, where in conditions.items() for column in where]
    return FilterPlacement(
        asked(placer.early, {}),
        asked(placer.probed, facts),
        asked(placer.late, facts | {value.name: value.in_records for value in measured}, frozenset(placer.measures)),
        placer.notes,
        list(filter(None, ambiguities)),
        _named_ids(list(conditions.values()), columns, sources),
        frozenset(columns.of_rows),
    )
