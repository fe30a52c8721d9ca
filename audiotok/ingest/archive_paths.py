"""Work with paths that may lead into a zip or a plain tar as if it were a folder: `clips.zip/train/metadata.csv`.

Each function also accepts an ordinary path, local or on S3. A file's "stat", or `stamp`, is its size and
its etag, which is a string that changes when the file does. A "member" is a file inside an archive.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import BinaryIO

from audiotok.errors import AudiotokError, BadInput
from audiotok.io import archives, downloads, files
from audiotok.io.archives import tars, zips
from audiotok.io.archives.members import ArchiveMember, TruncatedArchive

_ARCHIVE_SUFFIX_IN_PATH = re.compile(rf"{archives.SUFFIX_PATTERN}(?=/|$)", re.IGNORECASE)


def fold_name(name: str) -> str:
    """Return a form of a name for comparisons that ignore case, the Unicode form of accents, and spaces around it."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def prefer_exact_case(paths: list[str], wanted: str) -> list[str]:
    """Choose among `paths`, which all equal `wanted` when case is ignored.

    Return those whose upper and lower case is the same as in `wanted`, or all the paths if there are none such. This
    comparison ignores the Unicode form of accents, and spaces around the name of a folder or file.
    """

    def normalized_names(path: str) -> list[str]:
        return [unicodedata.normalize("NFC", name).strip() for name in path.split("/")]

    same_case = [path for path in paths if normalized_names(path) == normalized_names(wanted)]
    return same_case or paths


class Archive:
    """An index of the files (members) in a zip or a plain tar. It does not keep the archive open."""

    def __init__(self, uri: str, stamp: files.FileStat) -> None:
        """Read the archive's list of members. If the archive is cut short, keep the members before the cut."""
        if archives.is_compressed_tar(uri):
            raise AudiotokError(
                f"{uri} is a gzipped tar, which can only be read in order. Give it as `table` if it is a WebDataset "
                "shard, and otherwise gunzip it to a plain .tar."
            )
        self.uri = uri
        self.stamp = stamp  # the archive's size and etag
        self.members: dict[str, ArchiveMember] = {}  # by full path, which starts with the archive's URI
        self.truncation: TruncatedArchive | None = None  # why the index stops early, if it does
        with archives.open_archive(uri, stamp) as file:
            try:
                members = zips.walk(file) if archives.is_zip(uri) else (member for member, _ in tars.walk(file))
                for member in members:
                    self.members[f"{uri}/{member.name}"] = member
            except TruncatedArchive as truncation:
                self.truncation = truncation

    @cached_property
    def folders(self) -> set[str]:
        """The full paths of all the folders in the archive, including the archive itself."""
        folders = {self.uri}
        for path in self.members:
            folder = path.rpartition("/")[0]
            while folder not in folders:
                folders.add(folder)
                folder = folder.rpartition("/")[0]
        return folders

    @cached_property
    def _paths_by_folded_path(self) -> dict[str, list[str]]:
        """The members' full paths, grouped by their `fold_name`, which ignores case."""
        paths = defaultdict(list)
        for path in self.members:
            paths[fold_name(path)].append(path)
        return paths

    def cell_of(self, path: str) -> str:
        """Return a member's "cell", a string that says where its bytes are in the archive.

        Raise BadInput if the member is missing or unreadable.
        """
        member = self.members.get(path) or self._find_similar_member(path)
        if member.error:
            raise BadInput(member.error.reason, member.error.detail)
        return member.cell

    def _find_similar_member(self, path: str) -> ArchiveMember:
        """Return the one member whose path differs from `path` only in case, accents or slashes, or raise BadInput."""
        normalized_path = files.resolve(path.replace("\\", "/"), "/")
        similar_paths = self._paths_by_folded_path.get(fold_name(normalized_path), [])
        matches = prefer_exact_case(similar_paths, normalized_path)
        if not matches:
            damage = f", and {self.truncation}" if self.truncation else ""
            raise BadInput("missing_audio", f"no file at {path}{damage}")
        if len(matches) > 1:
            raise BadInput("ambiguous_audio", f"{path} could be {matches[0]!a} or {matches[1]!a}")
        return self.members[matches[0]]


_load_archive = lru_cache(maxsize=4)(Archive)  # Indexing reads the archive, so recent indexes are reused.


def find_archive(path: str, stamp: files.FileStat | None = None) -> Archive | None:
    """Return the archive that a path names or leads into, or None for an ordinary path.

    If the archive's size and etag are passed as `stamp`, repeated calls make no request to S3.
    """
    uri = _find_archive_uri(path, stamp)
    if not uri:
        return None
    return _load_archive(uri, stamp or files.stat(uri))


def _find_archive_uri(path: str, archive_stat: files.FileStat | None = None) -> str | None:
    """Return the archive file in a path, such as `a/clips.zip` for `a/clips.zip/b.wav`, or None if there is none.

    The leftmost archive is chosen, and a folder with a name such as `a.zip` is not an archive. If `archive_stat` is
    given, the check that the archive is a file is cached.
    """
    for match in _ARCHIVE_SUFFIX_IN_PATH.finditer(path):
        uri = path[: match.end()]
        is_file = _is_file_cached(uri, archive_stat) if archive_stat else files.path_type(uri) == "file"
        if is_file:
            return uri
    return None


@lru_cache(16)
def _is_file_cached(uri: str, _file_stat: files.FileStat) -> bool:
    """Return True if `uri` is a file. The stat is only part of the cache key, so a changed file is checked again."""
    return files.path_type(uri) == "file"


def path_kind(path: str) -> str | None:
    """Return "file", "directory", or None if the path does not exist. An archive itself counts as a directory."""
    archive = find_archive(path)
    if not archive:
        return files.path_type(path)
    if path in archive.folders:
        return "directory"
    return "file" if path in archive.members else None


def stat_path(path: str) -> files.FileStat:
    """Return a file's size and etag. For a file inside an archive, return those of the archive."""
    archive_uri = _find_archive_uri(posixpath.dirname(path))
    return files.stat(archive_uri or path)


def glob_paths(pattern: str) -> list[str]:
    """Return the paths that match a glob pattern, which may lead into an archive, as `clips.zip/*.csv` does."""
    archive = find_archive(posixpath.dirname(pattern))
    if not archive:
        return files.expand_glob(pattern)

    # In `fnmatch`, `*` also matches slashes. So the depth is checked separately, unless the pattern has `**`.
    inner_pattern = pattern.removeprefix(archive.uri)
    is_recursive = "**" in inner_pattern
    fnmatch_pattern = inner_pattern.replace("**/", "*")
    candidates = [path for path in archive.members if is_recursive or path.count("/") == pattern.count("/")]
    return sorted(path for path in candidates if fnmatchcase(path.removeprefix(archive.uri), fnmatch_pattern))


@contextmanager
def open_path(path: str, stamp: files.FileStat | None = None) -> Iterator[BinaryIO]:
    """Open a file to read its bytes. `stamp` is the result of `stat_path`, if the caller already has it.

    A file inside an archive is copied out first. Raise BadInput if the archive lacks it or it is unreadable.
    """
    archive = find_archive(posixpath.dirname(path), stamp)
    if not archive:
        with downloads.open_cached(path, stamp) as file:
            yield file
        return

    try:
        with archives.open_archive(archive.uri, archive.stamp) as archive_file:
            member_copy = archives.read_member(archive_file, archive.cell_of(path))
    except BadInput as error:
        raise BadInput(error.reason, f"{path}: {error.detail}") from error
    with member_copy:
        yield member_copy
