"""Open a recipe's sources and pair tables, and give each its name."""

import posixpath
from collections.abc import Collection
from itertools import chain, count

from audiotok.errors import AudiotokError
from audiotok.ingest.clip_reader import ClipReader
from audiotok.ingest.folder_reader import FolderReader
from audiotok.ingest.formats.kaldi import WAV_SCP
from audiotok.ingest.hf_dataset import load_dataset_files
from audiotok.ingest.source_reader import SourceReader
from audiotok.ingest.table_files import find_table_files, glob_root
from audiotok.ingest.table_reader import Memoize
from audiotok.ingest.vote_reader import VoteReader
from audiotok.io import archives, files
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.source_settings import Source


def _folder_and_stem(origin: Source | PairTable) -> tuple[str, str]:
    if isinstance(origin, PairTable) and not origin.table:
        return "", "mined"
    location = origin.table or getattr(origin, "dataset", None) or str(origin.audio)
    if set(location) & set("*?[") and not files.path_type(location):  # a pattern
        location = glob_root(location)
    elif origin.table or (archives.is_archive(location) and files.path_type(location) == "file"):
        location = posixpath.splitext(location.removesuffix(".gz").removesuffix(f"/{WAV_SCP}"))[0]
    folder, stem = posixpath.split(location)
    return posixpath.basename(folder), stem


def name_sources(origins: list[Source | PairTable]) -> dict[str, Source | PairTable]:
    """A name defaults to the table's stem. Only later ones give way, so that adding a source changes no clip's id."""
    given = [origin.name for origin in origins if origin.name]
    if repeated := next((name for name in given if given.count(name) > 1), None):
        raise AudiotokError(f"Two sources are named '{repeated}'. Give each its own `name`.")
    named: dict[str, Source | PairTable] = {}
    for origin in origins:
        folder, stem = _folder_and_stem(origin)
        choices = chain([stem], [f"{folder}-{stem}"] if folder else [], (f"{stem}-{number}" for number in count(2)))
        named[origin.name or next(name for name in choices if name not in named and name not in given)] = origin
    return named


def open_reader(
    name: str, origin: Source | PairTable, scored: Collection[str] = (), remember: Memoize = lambda _name, find: find()
) -> SourceReader:
    if isinstance(origin, PairTable):
        return VoteReader(name, origin, find_table_files(str(origin.table)), scored, remember)
    if origin.dataset:
        return ClipReader(name, origin, load_dataset_files(origin), remember)
    if origin.table:
        return ClipReader(name, origin, find_table_files(origin.table), remember)
    return FolderReader(name, origin)
