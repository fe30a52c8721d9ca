"""Find all that a recipe reads, and refuse an export that would touch any of it."""

import glob
import os
from collections.abc import Iterator, Mapping
from typing import Any

from audiotok.ingest.cells import MEDIA_SUFFIXES
from audiotok.ingest.table_files import glob_root
from audiotok.io import files
from audiotok.io.export_overlap import ExportFolder, folder_contains

RecipeDict = Mapping[str, Any]  # a recipe as a version's manifest records it


def _is_pattern(location: str) -> bool:
    """A file or folder may have a wildcard in its very name."""
    return bool(set(location) & set("*?[")) and not files.path_type(location)


def _tables(recipe: RecipeDict) -> Iterator[str]:
    return (origin["table"] for origin in (*recipe["sources"], *recipe["pairs"]) if origin["table"])


def _other_files(recipe: RecipeDict) -> list[str]:
    """Return the plug-ins, and each dataset, model and tokenizer that is named by its path."""
    values = [source["dataset"] for source in recipe["sources"]]
    values += [value for stage in recipe["stages"].values() for value in (stage or {}).values()]
    values += [export.get("tokenizer") for export in recipe["exports"]]
    return [*recipe["plugins"], *(value for value in values if isinstance(value, str) and os.path.isabs(value))]


def _audio_folders(recipe: RecipeDict) -> Iterator[str]:
    """Yield the folder or pattern of each source that has no table."""
    return (source["audio"] for source in recipe["sources"] if not (source.get("table") or source.get("dataset")))


def check_no_input_overlap(folder: ExportFolder, recipe: RecipeDict) -> None:
    """Raise Overlap if the export's folder holds an input, or a source would read what the export writes.

    The files that a table's rows name are known only later. Ingest checks those against the same folder.
    """
    folder.check_files(_other_files(recipe))

    for table in _tables(recipe):
        is_pattern = _is_pattern(table)
        folder.check_pattern(table if is_pattern else glob.escape(table))
        folder.check_files([table])
        if is_pattern and folder_contains(glob_root(table), folder.location):
            folder.check_files(files.expand_glob(table))

    audio_suffixes = {os.path.splitext(name)[1] for name in folder.sample_files if name.endswith(MEDIA_SUFFIXES)}
    for location in _audio_folders(recipe):
        for suffix in audio_suffixes:
            folder.check_pattern(location if _is_pattern(location) else f"{glob.escape(location)}/**/*{suffix}")
        if not folder.is_project_folder:
            folder.check_files([location])
