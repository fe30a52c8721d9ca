"""Keep an export's folder apart from what a run reads.

Otherwise the export could delete the run's own input, or the next run could take the export for new input.
"""

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fsspec.utils import glob_translate

from audiotok.errors import AudiotokError
from audiotok.io import files


class ExportOverlapError(AudiotokError):
    """An export's folder holds something that the run reads."""


def _real_path(uri: str) -> str:
    return uri if files.is_remote(uri) else os.path.realpath(uri)


def folder_contains(folder: str, uri: str) -> bool:
    """Return True if `uri` is this folder, or lies anywhere inside it."""
    return f"{_real_path(uri)}/".startswith(_real_path(folder).rstrip("/") + "/")


@dataclass(frozen=True)
class ExportFolder:
    """Where an export goes. Links are followed, so another path to the same place makes no difference."""

    format: str
    location: str  # it may hold {version}
    sample_files: tuple[str, ...]  # names like those that the export writes
    # The folder of a whole project holds its inputs as a matter of course. There, only the export's own files count.
    is_project_folder: bool

    @cached_property
    def _inside(self) -> re.Pattern[str]:
        folder = re.escape(_real_path(self.location).rstrip("/")).replace(re.escape("{version}"), r"\d+")
        return re.compile(f"({folder})(?:/(.*))?", re.DOTALL)

    def check_pattern(self, pattern: str) -> None:
        """Raise if a glob pattern, by which a source finds its files, would find the export's."""
        matches = re.compile(glob_translate(_real_path(pattern))).match
        for name in self.sample_files:
            written = f"{self.location.replace('{version}', '1')}/{name}"
            if matches(_real_path(written)):
                raise ExportOverlapError(
                    f"The {self.format} export would write files like {written}, which is read as a source, by the "
                    f"pattern {pattern}. Export to a folder that the recipe does not read."
                )

    def check_files(self, uris: Iterable[str], *, follow_file_links: bool = True) -> None:
        """Raise if the folder holds any of these. Following a link to a single file costs a system call for each."""
        real_folder = lru_cache(4096)(_real_path)
        exported_files = lru_cache(16)(_exported_files)
        for uri in uris:
            folder, _, name = uri.rpartition("/")
            real = f"{real_folder(folder)}/{name}"
            if follow_file_links and os.path.islink(real):
                real = os.path.realpath(real)
            inside = self._inside.fullmatch(real)
            if inside and (not self.is_project_folder or inside[2] in exported_files(inside[1])):
                raise ExportOverlapError(
                    f"The folder of the {self.format} export, {self.location}, holds {uri}, which the run reads. "
                    "Export to a folder that the recipe does not read."
                )


def _exported_files(folder: str) -> set[str]:
    """Return the names of the files that an export has written there, and of the folders that hold them."""
    names = set(files.read_json_or_empty(f"{folder}/layout.json").get("files", ()))
    return names | {posixpath.dirname(name) for name in names if "/" in name}
