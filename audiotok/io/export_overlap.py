"""Check that an export's folder does not overlap with the files that a run reads.

If it did, the export could delete the run's own input, or the next run could take the exported files for new input.

An *export* writes the finished dataset to a folder, in a trainer's format. A *source* is an input that the user lists
in the *recipe*, which is their YAML file. A *version* is a numbered snapshot of the dataset.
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
    """An export's folder contains something that the run reads."""


def _real_path(uri: str) -> str:
    """Resolve the symbolic links in a local path. A URL is returned unchanged."""
    return uri if files.is_remote(uri) else os.path.realpath(uri)


def folder_contains(folder: str, uri: str) -> bool:
    """Return True if `uri` is this folder, or is anywhere inside it."""
    folder_prefix = _real_path(folder).rstrip("/") + "/"
    return f"{_real_path(uri)}/".startswith(folder_prefix)


@dataclass(frozen=True)
class ExportFolder:
    """The folder that an export writes to. The checks resolve symbolic links before they compare paths."""

    format: str  # The export's format, for messages.
    location: str  # The folder's URI. It may contain `{version}`, which stands for any version number.
    sample_files: tuple[str, ...]  # Examples of the file names that the export writes.
    # True if this is the user's project folder, which normally contains the inputs too. An input in that folder is then
    # refused only if an earlier export wrote it.
    is_project_folder: bool

    @cached_property
    def _path_regex(self) -> re.Pattern[str]:
        """A regex for the paths in this folder. Its groups are the folder, and the path relative to the folder."""
        folder = re.escape(_real_path(self.location).rstrip("/"))
        folder = folder.replace(re.escape("{version}"), r"\d+")
        return re.compile(f"({folder})(?:/(.*))?", re.DOTALL)

    def check_pattern(self, pattern: str) -> None:
        """Raise ExportOverlapError if a source's glob pattern would match the files that the export writes."""
        source_regex = re.compile(glob_translate(_real_path(pattern)))
        example_folder = self.location.replace("{version}", "1")
        for name in self.sample_files:
            example_uri = f"{example_folder}/{name}"
            if source_regex.match(_real_path(example_uri)):
                raise ExportOverlapError(
                    f"The {self.format} export would write files like {example_uri}, which is read as a source, by the "
                    f"pattern {pattern}. Export to a folder that the recipe does not read."
                )

    def check_files(self, uris: Iterable[str], *, follow_file_links: bool = True) -> None:
        """Raise ExportOverlapError if any of these input files is in the export's folder.

        If `is_project_folder` is set, only a file that an earlier export wrote there counts.

        Links to folders are always followed. `follow_file_links` also follows links to single files, which costs one
        system call for each file.
        """
        cached_real_path = lru_cache(4096)(_real_path)
        cached_exported_paths = lru_cache(16)(_exported_paths)
        for uri in uris:
            folder, _, name = uri.rpartition("/")
            real_path = f"{cached_real_path(folder)}/{name}"
            if follow_file_links and os.path.islink(real_path):
                real_path = os.path.realpath(real_path)
            match = self._path_regex.fullmatch(real_path)
            if not match:
                continue
            export_folder, relative_path = match.groups()
            if not self.is_project_folder or relative_path in cached_exported_paths(export_folder):
                raise ExportOverlapError(
                    f"The folder of the {self.format} export, {self.location}, holds {uri}, which the run reads. "
                    "Export to a folder that the recipe does not read."
                )


def _exported_paths(folder: str) -> set[str]:
    """Return the relative paths of the files that an earlier export wrote in a folder, and of their subfolders."""
    # Every export writes a `layout.json`, which lists the export's files under "files".
    layout = files.read_json_or_empty(f"{folder}/layout.json")
    file_paths = set(layout.get("files", ()))
    subfolders = {posixpath.dirname(path) for path in file_paths if "/" in path}
    return file_paths | subfolders
