"""The files that a source's `table` stands for."""

import glob
import os
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from audiotok.errors import AudiotokError
from audiotok.ingest import archive_paths
from audiotok.ingest.formats import READERS
from audiotok.ingest.formats.kaldi import WAV_SCP
from audiotok.ingest.split_names import infer_splits
from audiotok.io import archives, files

_USUAL = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "validated.tsv", "videos2caption.json", WAV_SCP)
_CUTS = ("cuts.json", "*cuts*.jsonl", "*cuts*.jsonl.gz")
_SHARDS = ("*.tar", "*.tar.gz", "*.tgz")
_TABLE = re.compile(r"(.*\.(csv|tsv|jsonl|list|xlsx)|(metadata|manifest|filelist|train)[^/.]*\.(txt|json))(\.gz)?")
MAX_TABLE_DEPTH = 3


@dataclass(frozen=True)
class TableFile:
    """One file of a table."""

    uri: str
    split: str | None = None
    usual_split: str | None = None  # by its path, for rows that name none
    name: str = ""  # its path below the pattern's fixed part


def glob_root(pattern: str) -> str:
    """The folder above a pattern's first wildcard."""
    return pattern if files.path_type(pattern) == "directory" else posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


def guess_table(names: Collection[str]) -> str | None:
    """Among the relative paths in a folder or zip: the table's, or a pattern for its parts."""
    levels = [[name for name in names if name.count("/") == depth] for depth in range(MAX_TABLE_DEPTH + 1)]
    for depth, level in enumerate(levels):
        for usual in (*_USUAL, *_CUTS, *_SHARDS):
            if found := [name for name in level if fnmatchcase(posixpath.basename(name), usual)]:
                return found[0] if len(found) == 1 and usual not in _SHARDS else "*/" * depth + usual
    top = levels[0] or levels[1]  # a zip often holds one folder
    tables = [name for name in top if _TABLE.fullmatch(posixpath.basename(name).lower())]
    return tables[0] if len(tables) == 1 else None


def _in_zip(uri: str) -> list[str]:
    archive = archive_paths.find_archive(uri)
    assert archive
    if table := guess_table([member.name for member in archive.members.values()]):
        return [path] if (path := f"{uri}/{table}") in archive.members else archive_paths.glob_paths(path)
    raise AudiotokError(
        f"{uri} holds no table of a usual name{f', and {archive.cut}' if archive.cut else ''}. "
        f"Name one, as in `table: {posixpath.basename(uri)}/train.csv`, or give the zip as `audio`."
    )


def _tables_at(uri: str) -> list[str]:
    is_table = archives.is_archive(uri) or posixpath.splitext(uri)[1] in READERS  # which spares S3 a request for each
    if not is_table and archive_paths.path_kind(uri) == "directory":
        if archive_paths.path_kind(kaldi := f"{uri}/{WAV_SCP}") != "file":
            raise AudiotokError(f"{uri} is a folder, not a table. `audiotok init` writes a recipe for a folder.")
        return [kaldi]
    return _in_zip(uri) if archives.is_zip(uri) else [uri]


def find_table_files(table: str) -> list[TableFile]:
    """The file, or those that match a pattern."""
    kind = files.path_type(table) if archives.is_archive(table) else archive_paths.path_kind(table)
    for folder in () if kind or files.is_remote(table) else glob.glob(posixpath.dirname(table) + "/"):
        if not (os.access(folder, os.R_OK | os.X_OK) or folder.endswith("/lost+found/")):
            raise AudiotokError(f"There is no permission to read {folder}, which may hold a part of {table}.")
    if not (found := [uri for it in ([table] if kind else archive_paths.glob_paths(table)) for uri in _tables_at(it)]):
        raise AudiotokError(f"There is no table at {table}.")
    root = posixpath.dirname(table) if kind else glob_root(table)
    names = [uri.removeprefix(root).lstrip("/") for uri in found]
    splits = infer_splits(names, shards=True) if len(found) > 1 else None
    return [TableFile(uri, None, splits[at] if splits else None, names[at]) for at, uri in enumerate(found)]
