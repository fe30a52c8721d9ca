"""Users' paths, which may lead into a zip or a plain tar as into a folder: `clips.zip/train/metadata.csv`."""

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


def fold_name(name: str) -> str:
    """Without regard to case, the form of accents, or spaces around it."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def prefer_exact_case(found: list[str], wanted: str) -> list[str]:
    """Of paths that are loosely alike, those in the wanted case if there are any."""

    def cased(path: str) -> list[str]:
        return [unicodedata.normalize("NFC", name).strip() for name in path.split("/")]

    return [path for path in found if cased(path) == cased(wanted)] or found


class Archive:
    """Its members by their paths, each of which starts with its own."""

    def __init__(self, uri: str, stamp: files.FileStat) -> None:
        if archives.is_compressed_tar(uri):
            raise AudiotokError(
                f"{uri} is a gzipped tar, which can only be read in order. Give it as `table` if it is a WebDataset "
                "shard, and otherwise gunzip it to a plain .tar."
            )
        self.uri, self.stamp = uri, stamp
        self.members: dict[str, ArchiveMember] = {}
        self.cut: TruncatedArchive | None = None
        with archives.open_archive(uri, stamp) as file:
            try:
                for member in zips.walk(file) if archives.is_zip(uri) else (it for it, _ in tars.walk(file)):
                    self.members[f"{uri}/{member.name}"] = member
            except TruncatedArchive as cut:
                self.cut = cut

    @cached_property
    def folders(self) -> set[str]:
        folders = {self.uri}
        for path in self.members:
            while (path := path.rpartition("/")[0]) not in folders:
                folders.add(path)
        return folders

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for path in self.members:
            spellings[fold_name(path)].append(path)
        return spellings

    def cell_of(self, path: str) -> str:
        """Or raise BadInput. It is found as a file in a folder would be."""
        if not (member := self.members.get(path)):
            respelled = files.resolve(path.replace("\\", "/"), "/")
            if len(found := prefer_exact_case(self._spellings.get(fold_name(respelled), []), respelled)) > 1:
                raise BadInput("ambiguous_audio", f"{path} could be {found[0]!a} or {found[1]!a}")
            if not found:
                raise BadInput("missing_audio", f"no file at {path}" + (f", and {self.cut}" if self.cut else ""))
            member = self.members[found[0]]
        if member.error:
            raise BadInput(member.error.reason, member.error.detail)
        return member.cell


_archive = lru_cache(4)(Archive)


@lru_cache(16)
def _was_a_file(uri: str, _stamp: files.FileStat) -> bool:
    return files.path_type(uri) == "file"


def _archive_uri(path: str, stamp: files.FileStat | None = None) -> str | None:
    uris = (path[: found.end()] for found in re.finditer(rf"{archives.SUFFIX_PATTERN}(?=/|$)", path, re.IGNORECASE))
    return next((it for it in uris if (_was_a_file(it, stamp) if stamp else files.path_type(it) == "file")), None)


def find_archive(path: str, stamp: files.FileStat | None = None) -> Archive | None:
    """The one that the path names or leads into. With its stamp, one on S3 costs no request."""
    return _archive(uri, stamp or files.stat(uri)) if (uri := _archive_uri(path, stamp)) else None


def path_kind(path: str) -> str | None:
    if not (archive := find_archive(path)):
        return files.path_type(path)
    return "directory" if path in archive.folders else "file" if path in archive.members else None


def stat_path(path: str) -> files.FileStat:
    """A member has its archive's."""
    return files.stat(_archive_uri(posixpath.dirname(path)) or path)


def glob_paths(pattern: str) -> list[str]:
    if not (archive := find_archive(posixpath.dirname(pattern))):
        return files.expand_glob(pattern)
    inner = pattern.removeprefix(archive.uri)
    alike = (it for it in archive.members if "**" in inner or it.count("/") == pattern.count("/"))
    return sorted(it for it in alike if fnmatchcase(it.removeprefix(archive.uri), inner.replace("**/", "*")))


@contextmanager
def open_path(path: str, stamp: files.FileStat | None = None) -> Iterator[BinaryIO]:
    if not (archive := find_archive(posixpath.dirname(path), stamp)):
        with downloads.open_cached(path, stamp) as file:
            yield file
        return
    try:
        with archives.open_archive(archive.uri, archive.stamp) as whole:
            copy = archives.read_member(whole, archive.cell_of(path))
    except BadInput as fault:
        raise BadInput(fault.reason, f"{path}: {fault.detail}") from fault
    with copy:
        yield copy
