"""Give each of a recipe's sources and pair tables a name, and open the right kind of reader for it.

A source holds clips. A pair table holds preference votes, or clips from which pairs are mined. The name is the start of
the id of each of their clips. An "origin" is either of the two, as the recipe (the user's YAML file) gives it. A reader
turns an origin's rows or files into records, which each hold the location of some audio and its captions.
"""

import posixpath
from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.ingest.clip_reader import ClipReader
from audiotok.ingest.folder_reader import FolderReader
from audiotok.ingest.formats.kaldi import WAV_SCP
from audiotok.ingest.hf_dataset import load_dataset_files
from audiotok.ingest.source_reader import SourceReader
from audiotok.ingest.table_files import find_table_files
from audiotok.ingest.table_reader import Memoize
from audiotok.ingest.vote_reader import VoteReader
from audiotok.io import archives, files
from audiotok.io.glob_patterns import glob_root
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.source_settings import Source


def name_sources(origins: list[Source | PairTable]) -> dict[str, Source | PairTable]:
    """Return the sources and pair tables by name. One with no `name` in the recipe is named after its file or folder.

    If two default names clash, the later source gets another. So adding a source at the end changes no clip's id.
    """
    recipe_names = [origin.name for origin in origins if origin.name]
    for name in recipe_names:
        if recipe_names.count(name) > 1:
            raise AudiotokError(f"Two sources are named '{name}'. Give each its own `name`.")

    origin_by_name: dict[str, Source | PairTable] = {}
    for origin in origins:
        free_names = (
            name for name in _default_names(origin) if name not in origin_by_name and name not in recipe_names
        )
        origin_by_name[origin.name or next(free_names)] = origin
    return origin_by_name


def _default_names(origin: Source | PairTable) -> Iterator[str]:
    """Yield endless possible names for a source, best first: STEM, FOLDER-STEM, STEM-2, STEM-3 and so on."""
    folder, stem = _folder_and_stem(origin)
    yield stem
    if folder:
        yield f"{folder}-{stem}"
    for number in count(2):
        yield f"{stem}-{number}"


def _folder_and_stem(origin: Source | PairTable) -> tuple[str, str]:
    """Return the names of a source's parent folder and of the source itself: ("data", "train") for data/train.csv."""
    if isinstance(origin, PairTable) and not origin.table:
        return "", "mined"  # With no table of its own, it mines pairs from the clips of the recipe's sources.
    location = origin.table or getattr(origin, "dataset", None) or str(origin.audio)
    has_wildcard = any(character in location for character in "*?[")
    if has_wildcard and not files.path_type(location):  # A path that exists is not a glob, even with a `[` in it.
        location = glob_root(location)
    elif origin.table or (archives.is_archive(location) and files.path_type(location) == "file"):
        # Drop the file's suffixes. A Kaldi table, which is always called wav.scp, is named after its folder.
        location = location.removesuffix(".gz").removesuffix(f"/{WAV_SCP}")
        location = posixpath.splitext(location)[0]
    folder, stem = posixpath.split(location)
    return posixpath.basename(folder), stem


def _always_compute(_key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return `compute()`. This is the default for `open_reader`'s `remember`, and it stores nothing."""
    return compute()


def open_reader(
    name: str, origin: Source | PairTable, scored: Collection[str] = (), remember: Memoize = _always_compute
) -> SourceReader:
    """Return a reader for a source or a pair table. Raise AudiotokError if it cannot be read.

    `scored` names the scores that stages compute, so a table that is mined for pairs need not have those columns.
    `remember` keeps the columns of a WebDataset shard between runs. By default they are read every time.
    """
    if isinstance(origin, PairTable):
        return VoteReader(name, origin, find_table_files(str(origin.table)), scored, remember)
    if origin.dataset:
        return ClipReader(name, origin, load_dataset_files(origin), remember)
    if origin.table:
        return ClipReader(name, origin, find_table_files(origin.table), remember)
    return FolderReader(name, origin)
