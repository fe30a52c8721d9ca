"""Open a recipe's sources and make its stages, and work out from their declarations which serves which."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.errors import AudiotokError
from audiotok.ingest.open_sources import name_sources, open_reader
from audiotok.ingest.source_reader import SourceReader
from audiotok.ingest.vote_reader import MissingScoreColumn
from audiotok.io.user_values import normalize_name
from audiotok.models.checkpoints import ModelPins
from audiotok.outputs.exports.token_export import TokenExport
from audiotok.pipeline.filter_placement import FilterPlacement, build_held_out, place_filters
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.recipe_columns import RecipeColumns, hint_for_column, scalar_stage_columns, unknown_column_error
from audiotok.recipe.filters.filter_set import FilterSet
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.plugins import catching_plugin_errors
from audiotok.recipe.source_settings import Source
from audiotok.runtime.run_stage_group import StageGroup, runs_per_caption
from audiotok.stages.base import Stage
from audiotok.stages.loudness_gain import loudness_stages
from audiotok.steps.cut.cut_recordings import CutConfig
from audiotok.steps.merge.held_out import HeldOutRules
from audiotok.steps.merge.merge_partitions import CLIP_FIELDS
from audiotok.steps.probe.ready_made_tokens import ReadyMadeTokens
from audiotok.store.shards import index_schema
from audiotok.store.stage_columns import Column, find_column


@dataclass(frozen=True)
class Wiring:
    readers: list[SourceReader]
    entries: list[StageGroup]
    filters: FilterPlacement
    held_out: HeldOutRules
    cutting: CutConfig | None
    ready_made: ReadyMadeTokens | None
    pair_tables: dict[str, PairTable]
    scores: dict[str, dict[str, Column]]  # for each mined table: those of its scores that are stages' columns
    pair_tokens: str | None  # the stage whose tokens pairs are made of
    more_pair_tokens: list[str]  # the other codecs that exports of pairs name
    constants: dict[str, dict[str, Any]]  # by source

    @property
    def stages(self) -> list[Stage[Any]]:
        """Those whose results a version has."""
        return [*filter(None, [self.ready_made]), *(stage for entry in self.entries for stage in entry.stages)]

    @property
    def columns(self) -> list[Column]:
        return [column for entry in self.entries for column in entry.columns]

    @property
    def rounds(self) -> list[tuple[list[StageGroup], FilterSet]]:
        """The entries that run before the rest, side by side in each round, and the filters that follow it.

        A gain comes before all that hears it, and a transcript before all that reads captions.
        """
        last, is_labelled = self.filters.after_measures, any(it.amends == "captions" for it in self.entries)

        def turn(entry: StageGroup) -> int:
            if entry.amends:
                return int(entry.amends == "captions")
            return 1 + (is_labelled and any(map(runs_per_caption, entry.stages)))

        early = [it for it in self.entries if it.amends or it.name in last.stage_groups]
        rounds = [entries for nth in range(3) if (entries := [it for it in early if turn(it) == nth])]
        return [(entries, last if entries is rounds[-1] else FilterSet({}, {})) for entries in rounds]

    @property
    def notes(self) -> list[str]:
        return [*(note for reader in self.readers for note in reader.notes), *self.filters.notes]


def wire_recipe(recipe: Recipe, pins: ModelPins, recompute: Collection[str]) -> Wiring:
    origins = name_sources([*recipe.sources, *recipe.pairs])
    tables = {name: it for name, it in origins.items() if isinstance(it, PairTable)}
    clips = [name for name in origins if name not in tables]
    # Tables before models, which may be a long download. But how takes are read depends on what the stages give.
    unmined = {name: it for name, it in origins.items() if name in clips or not tables[name].mine}
    opened = {name: open_reader(name, it, remember=pins.remember) for name, it in unmined.items()}
    entries = _build_entries(recipe, pins, recompute)
    scores = _mining_scores(tables, entries, [column for name in clips for column in opened[name].columns])
    opened |= {name: _open_takes(name, it, scores[name]) for name, it in tables.items() if it.mine and it.table}
    readers = [opened[name] for name in origins if name in opened]

    # Every stage serves the clips. A pair table gets only tokens, and the columns that it is mined by, at their gain.
    tokens = find_column([column for entry in entries for column in entry.columns], "tokens")
    with_audio = [name for name, table in tables.items() if table.table and not table.tokens]

    named = {it.codec for it in recipe.exports if isinstance(it, TokenExport) and it.takes_pairs}
    more_tokens = [it.name for it in entries if it.name in named and tokens not in it.columns]
    if more_tokens and len(with_audio) < sum(bool(table.table) for table in tables.values()):
        raise AudiotokError(f"Ready-made `tokens` have no audio for `{more_tokens[0]}` to encode. Remove `codec`.")

    def serves(entry: StageGroup, table: str) -> bool:
        columns = {tokens, *scores.get(table, {}).values()}
        return entry.amends == "gain_db" or entry.name in more_tokens or not columns.isdisjoint(entry.columns)

    entries = [replace(it, sources=[*clips, *(name for name in with_audio if serves(it, name))]) for it in entries]
    sources = {name: origin for name, origin in origins.items() if isinstance(origin, Source)}
    cutting = CutConfig.from_sources(sources, "cut" in recompute)
    columns = RecipeColumns(readers, entries)
    filters = place_filters(recipe, columns, entries, sources, with_audio)
    tables = {name: _directed(table, scores.get(name, {})) for name, table in tables.items()}
    held_out = build_held_out(recipe.held_out, columns, sources)
    ready_made = next((ReadyMadeTokens(table.tokens) for table in tables.values() if table.tokens), None)
    pair_tokens = ready_made.name if ready_made else tokens.stage if tokens else None
    constants = {name: getattr(origin, "constants", {}) for name, origin in origins.items()}
    return Wiring(
        readers, entries, filters, held_out, cutting, ready_made, tables, scores, pair_tokens, more_tokens, constants
    )


def _build_entries(recipe: Recipe, pins: ModelPins, recompute: Collection[str]) -> list[StageGroup]:
    entries = []
    if recipe.loudness is not None:
        entries.append(
            StageGroup("loudness", "loudness", loudness_stages(recipe.loudness), (), "loudness" in recompute, "gain_db")
        )
    for name, settings in recipe.stages.items():
        kind = settings.kind or name
        with catching_plugin_errors(type(settings), f"The stage {name} could not be built"):
            stages = list(settings.build(pins))
            for stage in stages:
                stage.name = name + stage.kind.removeprefix(kind)
                _ = stage.fingerprint, stage.description(), stage.schema.names  # so that a mistake in one shows here
        amended = {entry.amends for entry in entries}  # of two that would, the first does
        amends = next((stage.amends for stage in stages if stage.amends and stage.amends not in amended), None)
        entries.append(StageGroup(name, kind, stages, recompute=name in recompute, amends=amends))
    names = [stage.name.lower() for entry in entries for stage in entry.stages]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise AudiotokError(f"Two stages would be named {twice}. Give one another name, and its `kind`.")
    taken = dict.fromkeys(CLIP_FIELDS, "every clip")
    for entry in entries:
        fields = {name for stage in entry.stages for name in stage.schema.names}
        if clash := min(fields.intersection(index_schema(pa.schema([])).names), default=None):
            raise AudiotokError(
                f"The stage {entry.name} gives a column '{clash}', a name that the store has its own use for. "
                f"Rename it, as in {entry.name}_{clash}."
            )
        for name in (column.name for column in entry.columns):
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name.lower().endswith("_at"):
                raise AudiotokError(
                    f"The stage {entry.name} gives a column {name!r}. Name it with letters, digits and _, "
                    "starting with a letter and not ending in _at."
                )
            if name.lower() in taken:
                raise AudiotokError(
                    f"The stage {entry.name} gives a column '{name}', as does {taken[name.lower()]}. Rename it, "
                    f"or list the stage as `my: {{kind: {entry.kind}}}`, which makes it my_{name}."
                )
            taken[name.lower()] = f"the stage {entry.name}"
    return entries


def _mining_scores(
    tables: Mapping[str, PairTable], entries: Sequence[StageGroup], columns: Sequence[str]
) -> dict[str, dict[str, Column]]:
    """For each mined table, those of its scores that a stage gives. `columns` are the sources' own."""
    values = scalar_stage_columns(entries)
    scores: dict[str, dict[str, Column]] = {}
    for name, table in tables.items():
        scores[name] = {}
        for given in table.mine.score_names if table.mine else ():
            if (by := normalize_name(given)) in values and not table.tokens:
                scores[name][given] = values[by]
            elif not table.table and by not in map(normalize_name, [*columns, *AUDIO_STAT_TYPES]):
                raise unknown_column_error(
                    "pairs.mine.by", given, [*columns, *AUDIO_STAT_TYPES, *(it.name for it in values.values())]
                )
    return scores


def _open_takes(name: str, table: PairTable, scored: Collection[str]) -> SourceReader:
    try:
        return open_reader(name, table, scored)
    except MissingScoreColumn as error:
        if not hint_for_column(error.column):
            raise
        if table.tokens:
            why = f"pairs.mine.by: ready-made `tokens` have no {error.column}. Name a column of their table."
            raise AudiotokError(why) from None
        raise unknown_column_error("pairs.mine.by", error.column, []) from None


def _directed(table: PairTable, scores: Mapping[str, Column]) -> PairTable:
    """Where the recipe does not say which way a score is better, the stage that gives it does."""
    if not (mine := table.mine) or not any(it.better for it in scores.values()):
        return table
    if isinstance(mine.better, str) and "better" in mine.model_fields_set:
        return table
    better = {name: it.better for name, it in scores.items() if it.better}
    better |= mine.better if isinstance(mine.better, dict) else {}
    return table.model_copy(update={"mine": mine.model_copy(update={"better": better})})
