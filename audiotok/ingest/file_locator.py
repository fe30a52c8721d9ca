"""Find each file that a table names, and its stamp, without opening it."""

import os
import posixpath
import stat
from collections import defaultdict
from functools import lru_cache

from audiotok.errors import BadInput
from audiotok.ingest.archive_paths import fold_name, prefer_exact_case
from audiotok.io import files


class FileLocator:
    """The exact spelling wins. Failing that, case, accents, spaces around a name and the kind of slash may differ."""

    def __init__(self) -> None:
        self._remote_stamps = lru_cache(8)(files.stat_folder)
        self._spellings = lru_cache(64)(self._list_spellings)

    def find(self, uri: str) -> tuple[str, tuple[int, str]]:
        """Give the file's own URI and its stamp, or raise BadInput."""
        if stamp := self._stamp(uri):
            return uri, stamp
        respelled = files.resolve(uri.replace("\\", "/"), "/")
        stamps = {other: stamp for other in self._like(respelled) if (stamp := self._stamp(other))}
        found = [(other, stamps[other]) for other in prefer_exact_case(list(stamps), respelled)]
        if len(found) > 1:
            raise BadInput("ambiguous_audio", f"{uri} could be {found[0][0]!a} or {found[1][0]!a}")
        if not found:
            raise BadInput("missing_audio", f"no file at {uri}")
        return found[0]

    def _stamp(self, uri: str) -> tuple[int, str] | None:
        if files.is_remote(uri):
            if not uri.startswith("s3://"):
                raise BadInput("missing_audio", f"{uri} is neither a path nor an s3:// URL")
            folder, name = posixpath.split(uri)
            return self._remote_stamps(folder).get(name)
        try:
            status = os.stat(uri)
        except PermissionError:
            status = None
        except ValueError:  # a NUL in the name
            return None
        except OSError as error:
            if error.errno in files.NOT_FOUND_ERRNOS:
                return None
            raise
        if status is None or not os.access(uri, os.R_OK):
            raise BadInput("missing_audio", f"no permission to read {uri}")
        return files.to_file_stat(status) if stat.S_ISREG(status.st_mode) else None

    def _like(self, uri: str) -> list[str]:
        folder, name = posixpath.split(uri)
        if not name or folder.endswith(":") or "\0" in uri or uri.count("/") > 100:
            return []
        folders = [folder] if self._spellings(folder) else self._like(folder)
        return [
            posixpath.join(at, spelled) for at in folders for spelled in self._spellings(at).get(fold_name(name), [])
        ]

    @staticmethod
    def _list_spellings(folder: str) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        try:
            for name in files.list_names(folder):
                spellings[fold_name(name)].append(name)
        except PermissionError:
            pass
        return spellings
