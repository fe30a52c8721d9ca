"""Check that an export's folder does not overlap with anything that a recipe reads.

Otherwise the export could overwrite an input, or the next run could read the export as new input. A recipe's sources
are its tables, folders and datasets of clips. Its `pairs` may name more tables.

An `ExportFolder` has the two basic checks, and both raise ExportOverlapError:

- `check_files(uris)` raises if any of these inputs is inside the export's folder.
- `check_pattern(pattern)` raises if the glob pattern would match a file that the export writes.
"""

import glob
import os
from collections.abc import Iterator, Mapping
from typing import Any

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.io import files
from audiotok.io.export_overlap import ExportFolder, folder_contains
from audiotok.io.glob_patterns import glob_root

RecipeDict = Mapping[str, Any]  # a recipe as plain dicts and lists, with `sources`, `pairs`, `stages` and so on


def _is_glob_pattern(location: str) -> bool:
    """Return True if `location` has a wildcard character and is not the literal name of a file or a folder."""
    has_wildcard = any(character in location for character in "*?[")
    return has_wildcard and not files.path_type(location)


def _table_locations(recipe: RecipeDict) -> Iterator[str]:
    """Yield the path or glob pattern of each table of clips or of pairs."""
    for settings in (*recipe["sources"], *recipe["pairs"]):
        if settings["table"]:
            yield settings["table"]


def _plugin_and_model_paths(recipe: RecipeDict) -> list[str]:
    """Return the plug-ins, and each dataset, model and tokenizer that the recipe names by a local path."""
    candidates = [source["dataset"] for source in recipe["sources"]]
    for stage_options in recipe["stages"].values():
        if stage_options:
            candidates.extend(stage_options.values())
    candidates.extend(export.get("tokenizer") for export in recipe["exports"])

    # Loading a recipe makes its paths absolute, so any other option is not a path.
    local_paths = [option for option in candidates if isinstance(option, str) and os.path.isabs(option)]
    return [*recipe["plugins"], *local_paths]


def _audio_locations(recipe: RecipeDict) -> Iterator[str]:
    """Yield the folder or glob pattern of each source that consists of audio files with no table."""
    for source in recipe["sources"]:
        if not source.get("table") and not source.get("dataset"):
            yield source["audio"]


def check_no_input_overlap(folder: ExportFolder, recipe: RecipeDict) -> None:
    """Raise ExportOverlapError if the export's folder holds an input, or a source would read what the export writes.

    The audio files that a table's rows name are not known yet. The ingest step checks those against the same folder.
    """
    folder.check_files(_plugin_and_model_paths(recipe))
    folder.check_files(filter(None, [recipe.get("edits")]))
    for table in _table_locations(recipe):
        _check_table(folder, table)
    for location in _audio_locations(recipe):
        _check_audio_location(folder, location)


def _check_table(folder: ExportFolder, table: str) -> None:
    """Raise if a table's path or glob pattern matches a file that the export writes, or a file in its folder."""
    is_pattern = _is_glob_pattern(table)
    folder.check_pattern(table if is_pattern else glob.escape(table))
    folder.check_files([table])
    # A pattern that starts above the export's folder may match files inside it, so its matches are checked too.
    if is_pattern and folder_contains(glob_root(table), folder.location):
        folder.check_files(files.expand_glob(table))


def _check_audio_location(folder: ExportFolder, location: str) -> None:
    """Raise if a source's folder or glob pattern would pick up exported audio, or is inside the export's folder."""
    # `sample_files` has examples of the file names that the export writes.
    exported_audio_names = [name for name in folder.sample_files if name.endswith(MEDIA_SUFFIXES)]
    exported_suffixes = {os.path.splitext(name)[1] for name in exported_audio_names}
    for suffix in exported_suffixes:
        # A source that is a folder reads the audio in all of its subfolders.
        pattern = location if _is_glob_pattern(location) else f"{glob.escape(location)}/**/*{suffix}"
        folder.check_pattern(pattern)
    if not folder.is_project_folder:  # The folder that holds the recipe or the store may hold inputs too.
        folder.check_files([location])
