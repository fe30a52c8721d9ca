"""At which point of a run each filter is asked, and so which stages must run first."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from audiotok.audio.facts import FACTS
from audiotok.compute.step import Entry
from audiotok.errors import AudiotokError
from audiotok.filters import FILTERS
from audiotok.filters.asking import Filters
from audiotok.ingest.reader import Reader
from audiotok.io.values import plain
from audiotok.merge.holding import HeldOut
from audiotok.pipeline.columns import stage_values, unknown_column
from audiotok.settings.conditions import IfKnown, Where

_ROW_COLUMNS = ("id", "source", "audio", "captions", "speaker", "group", "split")


@dataclass(frozen=True)
class Filtering:
    after_ingest: Filters
    after_probe: Filters
    after_measures: Filters
    notes: list[str]


def _check_column(key: str, column: str, readers: Sequence[Reader], more: Sequence[str]) -> None:
    known = [*(name for it in readers for name in (*it.columns, *it.aliases)), *_ROW_COLUMNS, *more]
    if plain(column) not in map(plain, known):
        raise unknown_column(key, column, known)


def hold_out(
    conditions: Mapping[str, Where], readers: Sequence[Reader], clips: Sequence[str], entries: Sequence[Entry]
) -> HeldOut:
    """A table's own column goes before a stage's of the same name."""
    own = {plain(column) for it in readers for column in (*it.columns, *it.aliases)}
    values = {name: name for name in FACTS} | {it.name: it.in_records for it in stage_values(entries).values()}
    for split, where in conditions.items():
        for column in where:
            _check_column(f"held_out.{split}", column, readers, list(values))
    shown = {name: column for name, column in values.items() if plain(name) not in own}
    return HeldOut(conditions, Filters({name: {} for name in clips}, {it.name: it.aliases for it in readers}, shown))


def place_filters(
    chosen: Mapping[str, Any],
    readers: Sequence[Reader],
    clips: Sequence[str],
    with_audio: Sequence[str],
    entries: Sequence[Entry],
    cut: Collection[str],
) -> Filtering:
    """Ask each filter as soon as what it reads is known. Only those after the probe apply to pairs as well.

    The sources that are `cut` have no captions until then.
    """
    if any(it.amends == "captions" for it in entries):  # so every clip that stands has one
        chosen = {name: setting for name, setting in chosen.items() if name != "require_caption"}
    values = stage_values(entries)
    own = {it.name: {plain(column) for column in (*it.columns, *it.aliases)} for it in readers}
    in_tables = set().union(*own.values())
    entry_of = {column: entry.name for entry in entries for column in entry.columns}
    points: dict[str, dict[str, Any]] = {"ingest": {}, "probe": {}, "measures": {}}
    measures: set[str] = set()
    for name, setting in chosen.items():
        if setting is False:
            continue
        after, reads = FILTERS[name].after, FILTERS[name].reads
        if unknown := [column for column in reads if plain(column) not in values]:
            raise unknown_column(f"filters.{name}", unknown[0], [it.name for it in values.values()])
        in_code = FILTERS[name].names_in_code
        spelled = [it for it in values.values() if it.name in in_code and plain(it.name) not in in_tables]
        needed = {entry_of[column] for column in (*spelled, *(values[plain(it)] for it in reads))}
        named = [it.name for it in entries if after == it.name] or [it.name for it in entries if after == it.kind]
        if after not in ("ingest", "probe") and not named:
            raise AudiotokError(f"filters.{name} runs after the stage {after}, which the recipe does not have.")
        measures |= {*needed, *named}
        points["measures" if needed or named else after][name] = setting

    late = {source: dict(points["measures"]) for source in clips}
    notes = []
    for column, condition in chosen.get("where", {}).items():
        _check_column("filters.where", column, readers, [it.name for it in values.values()])
        for source in clips if plain(column) in values else ():
            entry = entry_of[values[plain(column)]]
            if plain(column) in own[source]:
                notes.append(f"filters.where: {source} has its own column {column}, so that is read and not {entry}'s.")
            else:
                measures.add(entry)
                late[source] = {"where": {}} | late[source]
                is_optional = values[plain(column)].optional
                late[source]["where"][column] = IfKnown(**dict(condition)) if is_optional else condition

    early = {source: dict(points["ingest"]) for source in clips}
    probed = {source: dict(points["probe"]) for source in with_audio}
    for source in cut:
        where = dict(early[source].pop("where", {}))
        on_captions = {column: where.pop(column) for column in list(where) if plain(column) == "captions"}
        put_off = {"require_caption": early[source].pop("require_caption", None), "where": on_captions}
        probed[source] = {name: it for name, it in put_off.items() if it} | probed[source]
        early[source] = ({"where": where} if where else {}) | early[source]

    aliases = {reader.name: reader.aliases for reader in readers}
    facts = {name: name for name in ("content", *FACTS)}
    measured = {column.name: column.in_records for column in values.values() if entry_of[column] in measures}
    return Filtering(
        Filters(early, aliases),
        Filters(probed, aliases, facts),
        Filters(late, aliases, facts | measured, frozenset(measures)),
        notes,
    )
