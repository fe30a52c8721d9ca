"""Find the files that a source's `table` setting refers to.

The setting may be one file, a glob pattern for a table in several files, a Kaldi folder, or a zip that holds a table.
A source is one input in the user's recipe (YAML file). A shard is a WebDataset tar.
"""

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
from audiotok.io.glob_patterns import glob_root

_USUAL_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "validated.tsv", "videos2caption.json", WAV_SCP)
_LHOTSE_GLOBS = ("cuts.json", "*cuts*.jsonl", "*cuts*.jsonl.gz")
_SHARD_GLOBS = ("*.tar", "*.tar.gz", "*.tgz")
_POSSIBLE_TABLE = re.compile(
    r"(.*\.(csv|tsv|jsonl|list|xlsx)|(metadata|manifest|filelist|train)[^/.]*\.(txt|json))(\.gz)?"
)
MAX_TABLE_DEPTH = 3  # how many folders deep `guess_table` looks


@dataclass(frozen=True)
class TableFile:
    """One of the files that make up a table."""

    uri: str
    split: str | None = None  # the split of all its rows, whatever they say, as in a Hugging Face dataset
    inferred_split: str | None = None  # the split that its path suggests, for the rows that name none
    name: str = ""  # its path relative to the table's folder, or to the root of the glob pattern


def find_table_files(table: str) -> list[TableFile]:
    """Return the files that a `table` setting refers to. Raise AudiotokError if there are none.

    If there are several files, and their paths have names such as train/ and test/, each gets that as its inferred
    split.
    """
    # An archive is checked as a plain file, so that it is not opened and indexed just to learn that it exists.
    path_type = files.path_type(table) if archives.is_archive(table) else archive_paths.path_kind(table)
    is_glob = not path_type  # A path that does not exist is tried as a glob pattern.
    if is_glob:
        _check_folders_are_readable(table)
    paths = archive_paths.glob_paths(table) if is_glob else [table]
    uris = [uri for path in paths for uri in _resolve_table_path(path)]
    if not uris:
        raise AudiotokError(f"There is no table at {table}.")

    root = glob_root(table) if is_glob else posixpath.dirname(table)
    relative_paths = [uri.removeprefix(root).lstrip("/") for uri in uris]
    splits = infer_splits(relative_paths, use_file_names=True) if len(uris) > 1 else None
    return [
        TableFile(uri, inferred_split=splits[index] if splits else None, name=relative_paths[index])
        for index, uri in enumerate(uris)
    ]


def guess_table(names: Collection[str]) -> str | None:
    """Return the path of the table among the relative paths in a folder or zip, or None if it is unclear.

    For a table in several files, such as train/metadata.csv and test/metadata.csv, return a glob pattern. The
    least deep file with a usual name is chosen. Shards always give a pattern, even if there is only one.
    """
    names_by_depth = [[name for name in names if name.count("/") == depth] for depth in range(MAX_TABLE_DEPTH + 1)]
    for depth, names_at_depth in enumerate(names_by_depth):
        for pattern in (*_USUAL_TABLES, *_LHOTSE_GLOBS, *_SHARD_GLOBS):
            matches = [name for name in names_at_depth if fnmatchcase(posixpath.basename(name), pattern)]
            if len(matches) == 1 and pattern not in _SHARD_GLOBS:
                return matches[0]
            if matches:
                return "*/" * depth + pattern

    # No file has a usual name, so accept the only file at the top that could be a table.
    top_names = names_by_depth[0] or names_by_depth[1]  # A zip often holds a single folder.
    possible_tables = [name for name in top_names if _POSSIBLE_TABLE.fullmatch(posixpath.basename(name).lower())]
    return possible_tables[0] if len(possible_tables) == 1 else None


def _check_folders_are_readable(pattern: str) -> None:
    """Raise an error if a local glob pattern covers a folder that may not be listed. A glob would silently skip it."""
    if files.is_remote(pattern):
        return
    for folder in glob.glob(posixpath.dirname(pattern) + "/"):
        if not os.access(folder, os.R_OK | os.X_OK) and not folder.endswith("/lost+found/"):
            raise AudiotokError(f"There is no permission to read {folder}, which may hold a part of {pattern}.")


def _resolve_table_path(uri: str) -> list[str]:
    """Return the table files at one path: the file itself, a Kaldi folder's wav.scp, or the table inside a zip."""
    # A known suffix shows that the path is a file, which saves one request for each file on S3.
    has_known_suffix = archives.is_archive(uri) or posixpath.splitext(uri)[1] in READERS
    if not has_known_suffix and archive_paths.path_kind(uri) == "directory":
        wav_scp = f"{uri}/{WAV_SCP}"
        if archive_paths.path_kind(wav_scp) != "file":
            raise AudiotokError(f"{uri} is a folder, not a table. `audiotok init` writes a recipe for a folder.")
        return [wav_scp]
    return _find_tables_in_zip(uri) if archives.is_zip(uri) else [uri]


def _find_tables_in_zip(uri: str) -> list[str]:
    """Return the paths of the table's files in a zip, such as `a.zip/metadata.csv`, or raise AudiotokError."""
    archive = archive_paths.find_archive(uri)
    assert archive
    table_name_or_glob = guess_table([member.name for member in archive.members.values()])
    if not table_name_or_glob:
        damage = f", and {archive.truncation}" if archive.truncation else ""
        raise AudiotokError(
            f"{uri} holds no table of a usual name{damage}. "
            f"Name one, as in `table: {posixpath.basename(uri)}/train.csv`, or give the zip as `audio`."
        )
    path = f"{uri}/{table_name_or_glob}"
    return [path] if path in archive.members else archive_paths.glob_paths(path)
