"""Open a recipe's sources and make its stages, and work out from their declarations which serves which."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from audiotok.audio.facts import FACTS
from audiotok.compute.step import Entry
from audiotok.errors import AudiotokError
from audiotok.ingest.reader import Reader
from audiotok.ingest.sources import name_sources, open_reader
from audiotok.io.values import plain
from audiotok.merge.holding import HeldOut
from audiotok.merge.step import CLIP_FIELDS
from audiotok.models.checkpoints import Pins
from audiotok.pipeline.columns import hint_for, stage_values, unknown_column
from audiotok.pipeline.filtering import Filtering, hold_out, place_filters
from audiotok.probe.ready_made import ReadyMadeTokens
from audiotok.recipe import Recipe
from audiotok.settings.pairs import PairTable
from audiotok.stages.base import Stage
from audiotok.store.columns import Column, find_column
from audiotok.store.shards import index_schema


@dataclass(frozen=True)
class Wiring:
    readers: list[Reader]
    entries: list[Entry]
    filters: Filtering
    held_out: HeldOut
    ready_made: ReadyMadeTokens | None
    pair_tables: dict[str, PairTable]
    scores: dict[str, Column]  # for each pair table that is mined by a stage's column
    pair_tokens: str | None  # the stage whose tokens pairs are made of
    constants: dict[str, dict[str, Any]]  # by source

    @property
    def stages(self) -> list[Stage[Any]]:
        """Those whose results a version has."""
        return [*filter(None, [self.ready_made]), *(stage for entry in self.entries for stage in entry.stages)]

    @property
    def columns(self) -> list[Column]:
        return [column for entry in self.entries for column in entry.columns]

    @property
    def notes(self) -> list[str]:
        return [*(note for reader in self.readers for note in reader.notes), *self.filters.notes]


def wire(recipe: Recipe, pins: Pins, recompute: Collection[str]) -> Wiring:
    origins = name_sources([*recipe.sources, *recipe.pairs])
    tables = {name: it for name, it in origins.items() if isinstance(it, PairTable)}
    clips = [name for name in origins if name not in tables]
    # Tables before models, which may be a long download. But how takes are read depends on what the stages give.
    unmined = {name: it for name, it in origins.items() if name in clips or not tables[name].mine}
    opened = {name: open_reader(name, it, remember=pins.remember) for name, it in unmined.items()}
    entries = _build_entries(recipe, pins, recompute)
    scores = _mining_scores(tables, entries, [column for name in clips for column in opened[name].columns])
    opened |= {name: open_reader(name, it, name in scores) for name, it in tables.items() if it.mine and it.table}
    readers = [opened[name] for name in origins if name in opened]

    # Every stage serves the clips. A pair table gets only tokens, and the column that it is mined by.
    tokens = find_column([column for entry in entries for column in entry.columns], "tokens")
    with_audio = [name for name, table in tables.items() if table.table and not table.tokens]
    entries = [
        replace(it, sources=[*clips, *(name for name in with_audio if {tokens, scores.get(name)} & set(it.columns))])
        for it in entries
    ]
    filters = place_filters(recipe.filters, readers, clips, [*clips, *with_audio], entries)
    held_out = hold_out(recipe.held_out, readers, clips, entries)
    ready_made = next((ReadyMadeTokens(table.tokens) for table in tables.values() if table.tokens), None)
    pair_tokens = ready_made.name if ready_made else tokens.stage if tokens else None
    constants = {name: getattr(origin, "constants", {}) for name, origin in origins.items()}
    return Wiring(readers, entries, filters, held_out, ready_made, tables, scores, pair_tokens, constants)


def _build_entries(recipe: Recipe, pins: Pins, recompute: Collection[str]) -> list[Entry]:
    entries = []
    for name, settings in recipe.stages.items():
        kind, stages = settings.kind or name, settings.build(pins)
        for stage in stages:
            stage.name = name + stage.kind.removeprefix(kind)
        entries.append(Entry(name, kind, stages, forced=name in recompute))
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
    tables: Mapping[str, PairTable], entries: Sequence[Entry], columns: Sequence[str]
) -> dict[str, Column]:
    """For each table that is mined by a stage's column, that column. `columns` are the sources' own."""
    values, scores = stage_values(entries), {}
    for name, table in tables.items():
        if not table.mine:
            continue
        if (by := plain(table.mine.by)) in values and not table.tokens:
            scores[name] = values[by]
        elif table.tokens and hint_for(by):
            raise AudiotokError(f"pairs.mine.by: ready-made `tokens` have no {by}. Name a column of their table.")
        elif hint_for(by) or not (table.table or by in map(plain, [*columns, *FACTS])):
            raise unknown_column(
                "pairs.mine.by", table.mine.by, [*columns, *FACTS, *(it.name for it in values.values())]
            )
    return scores
