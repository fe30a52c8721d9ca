"""Find each file that a table names, and its stamp, without opening it."""

import os
import posixpath
import stat
import unicodedata
from collections import defaultdict
from functools import lru_cache

from audiotok.errors import BadInput
from audiotok.io import files


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


class Locator:
    """The exact spelling wins. Failing that, accents, spaces around a name and the kind of slash may differ."""

    def __init__(self) -> None:
        self._remote_stamps = lru_cache(8)(files.stamps_in)
        self._spellings = lru_cache(64)(self._list_spellings)

    def find(self, uri: str) -> tuple[str, tuple[int, str]]:
        """Give the file's own URI and its stamp, or raise BadInput."""
        if stamp := self._stamp(uri):
            return uri, stamp
        respelled = files.resolve(uri.replace("\\", "/"), "/")
        found = [(other, stamp) for other in self._like(respelled) if (stamp := self._stamp(other))]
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
            if error.errno in files.ABSENT:
                return None
            raise
        if status is None or not os.access(uri, os.R_OK):
            raise BadInput("missing_audio", f"no permission to read {uri}")
        return files.status_stamp(status) if stat.S_ISREG(status.st_mode) else None

    def _like(self, uri: str) -> list[str]:
        folder, name = posixpath.split(uri)
        if not name or folder.endswith(":") or "\0" in uri or uri.count("/") > 100:
            return []
        folders = [folder] if self._spellings(folder) else self._like(folder)
        return [posixpath.join(at, spelled) for at in folders for spelled in self._spellings(at).get(_loose(name), [])]

    @staticmethod
    def _list_spellings(folder: str) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        try:
            for name in files.names(folder):
                spellings[_loose(name)].append(name)
        except PermissionError:
            pass
        return spellings
