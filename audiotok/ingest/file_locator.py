"""Find a file that a table names, locally or on S3, even if the table spells its path a little differently.

A file's "stat" is its size and its etag, which is a string that changes when the file does. A "folded" name is a form
of the name for comparisons that ignore case, the Unicode form of accents, and spaces around it.
"""

import os
import posixpath
import stat
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache

from audiotok.errors import BadInput
from audiotok.ingest.archive_paths import fold_name, prefer_exact_case
from audiotok.io import files

_MAX_PATH_DEPTH = 100  # Deeper paths must be spelled exactly, since the search for other spellings is recursive.


class FileLocator:
    """A finder of files, which caches the listings of recent folders and never opens a file.

    The exact path wins. If there is no such file, the path may differ in case, in the Unicode form of its accents, in
    spaces around a name, and in using backslashes.
    """

    def __init__(self) -> None:
        self._stat_remote_folder = lru_cache(8)(files.stat_folder)
        self._names_by_folded_name = lru_cache(64)(_list_by_folded_name)

    def find(self, uri: str) -> tuple[str, files.FileStat]:
        """Return the file's real URI with its size and etag. Raise BadInput if no file, or more than one, matches."""
        if file_stat := self._stat(uri):
            return uri, file_stat

        normalized_uri = files.resolve(uri.replace("\\", "/"), "/")
        stat_by_uri = {}
        for similar_uri in self._find_similar(normalized_uri):
            if file_stat := self._stat(similar_uri):
                stat_by_uri[similar_uri] = file_stat

        matches = prefer_exact_case(list(stat_by_uri), normalized_uri)
        if not matches:
            raise BadInput("missing_audio", f"no file at {uri}")
        if len(matches) > 1:
            raise BadInput("ambiguous_audio", f"{uri} could be {matches[0]!a} or {matches[1]!a}")
        return matches[0], stat_by_uri[matches[0]]

    def _stat(self, uri: str) -> files.FileStat | None:
        """Return the size and etag of the file at exactly this URI, or None if there is no such file."""
        if not files.is_remote(uri):
            return _stat_local_file(uri)
        if not uri.startswith("s3://"):
            raise BadInput("missing_audio", f"{uri} is neither a path nor an s3:// URL")
        folder, name = posixpath.split(uri)
        stat_by_file_name = self._stat_remote_folder(folder)
        return stat_by_file_name.get(name)

    def _find_similar(self, uri: str) -> list[str]:
        """Return the existing paths that equal `uri` except in case, accents, or spaces around names."""
        folder, name = posixpath.split(uri)
        is_root_or_bucket = not name or folder.endswith(":")  # The folder of s3://bucket is "s3:".
        if is_root_or_bucket or "\0" in uri or uri.count("/") > _MAX_PATH_DEPTH:
            return []
        # If the folder has nothing in it, then its own name may be the one that is misspelled.
        real_folders = [folder] if self._names_by_folded_name(folder) else self._find_similar(folder)
        return [
            posixpath.join(real_folder, real_name)
            for real_folder in real_folders
            for real_name in self._names_by_folded_name(real_folder).get(fold_name(name), [])
        ]


def _stat_local_file(path: str) -> files.FileStat | None:
    """Return a regular file's size and etag, or None if there is no such file. Raise BadInput if it is unreadable."""
    try:
        status = os.stat(path)
    except PermissionError:
        status = None  # This is reported below, in the same way as a file that may not be read.
    except ValueError:  # The name has a NUL character.
        return None
    except OSError as error:
        if error.errno in files.NOT_FOUND_ERRNOS:
            return None
        raise
    if status is None or not os.access(path, os.R_OK):
        raise BadInput("missing_audio", f"no permission to read {path}")
    return files.to_file_stat(status) if stat.S_ISREG(status.st_mode) else None


def _list_by_folded_name(folder: str) -> dict[str, list[str]]:
    """Return the names in a folder, grouped by their `fold_name`. A folder that may not be listed counts as empty."""
    names_by_folded_name = defaultdict(list)
    with suppress(PermissionError):
        for name in files.list_names(folder):
            names_by_folded_name[fold_name(name)].append(name)
    return names_by_folded_name
