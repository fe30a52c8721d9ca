"""Open a recipe's sources and pair tables, and give each its name."""

import posixpath
from itertools import chain, count

from audiotok.errors import AudiotokError
from audiotok.ingest.clips import ClipTable
from audiotok.ingest.folder import AudioFolder, fixed_part
from audiotok.ingest.hub import dataset_parts
from audiotok.ingest.records import Reader
from audiotok.ingest.table import table_parts
from audiotok.ingest.votes import VoteTable
from audiotok.io import files
from audiotok.io.values import plain
from audiotok.recipe import Recipe
from audiotok.settings.pairs import PairTable
from audiotok.settings.sources import Source
from audiotok.stages.probe import FACTS

_BUILT_IN_COLUMNS = ("id", "source", "audio", "captions", "speaker", "group", "split")


def _folder_and_stem(origin: Source | PairTable) -> tuple[str, str]:
    if isinstance(origin, PairTable) and not origin.table:
        return "", "mined"
    location = origin.table or getattr(origin, "dataset", None) or str(origin.audio)
    if set(location) & set("*?[") and not files.kind(location):  # a pattern
        location = fixed_part(location)
    elif origin.table:
        location = posixpath.splitext(location)[0]
    folder, stem = posixpath.split(location)
    return posixpath.basename(folder), stem


def name_origins(recipe: Recipe) -> dict[str, Source | PairTable]:
    """A name defaults to the table's stem. Only later ones give way, so that adding a source changes no clip's id."""
    origins: list[Source | PairTable] = [*recipe.sources, *recipe.pairs]
    given = [origin.name for origin in origins if origin.name]
    if repeated := next((name for name in given if given.count(name) > 1), None):
        raise AudiotokError(f"Two sources are named '{repeated}'. Give each its own `name`.")
    named: dict[str, Source | PairTable] = {}
    for origin in origins:
        folder, stem = _folder_and_stem(origin)
        choices = chain([stem], [f"{folder}-{stem}"] if folder else [], (f"{stem}-{number}" for number in count(2)))
        named[origin.name or next(name for name in choices if name not in named and name not in given)] = origin
    return named


def open_reader(name: str, origin: Source | PairTable) -> Reader:
    if isinstance(origin, PairTable):
        return VoteTable(name, origin, table_parts(str(origin.table)))
    if origin.dataset:
        return ClipTable(name, origin, dataset_parts(origin))
    return ClipTable(name, origin, table_parts(origin.table)) if origin.table else AudioFolder(name, origin)


def open_readers(recipe: Recipe, origins: dict[str, Source | PairTable]) -> list[Reader]:
    readers = [
        open_reader(name, origin) for name, origin in origins.items() if isinstance(origin, Source) or origin.table
    ]
    columns = [column for reader in readers for column in reader.columns]
    filterable = [*columns, *(alias for reader in readers for alias in reader.aliases), *_BUILT_IN_COLUMNS]
    wanted = [("filters.where", column, filterable) for column in recipe.filters.get("where", {})]
    rankable = [*columns, *FACTS, "clap_score"]
    wanted += [("pairs.mine.by", table.mine.by, rankable) for table in recipe.pairs if table.mine and not table.table]
    for key, column, known in wanted:
        if plain(column) not in map(plain, known):
            raise AudiotokError(f"{key}: no source has a column '{column}' (found: {', '.join(dict.fromkeys(known))}).")
    return readers
