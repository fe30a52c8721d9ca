"""Load a Hugging Face dataset, and return the Arrow files in which the `datasets` library caches it.

Those files are then read like any other Arrow table, without `datasets`. A `Source` is the settings for one input in
the user's recipe (YAML file).
"""

import os
import re
from typing import Any
from unittest.mock import patch

import pyarrow.compute as pc

from audiotok.errors import AudiotokError, import_optional
from audiotok.ingest.table_files import TableFile
from audiotok.recipe.source_settings import Source

REWRITE_BATCH_ROWS = 64
_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these.


def load_dataset_files(source: Source) -> list[TableFile]:
    """Return the Arrow files of the source's `dataset`, each with its split. The dataset is downloaded if necessary."""
    dataset_name = str(source.dataset)
    is_saved_to_disk = any(os.path.isfile(f"{dataset_name}/{file_name}") for file_name in _SAVE_TO_DISK_FILES)
    loaded = _load_dataset(source, is_saved_to_disk)
    has_splits = isinstance(loaded, dict)
    dataset_by_split = dict(loaded) if has_splits else {source.split: loaded}

    # The recipe's split may be a slice, such as "train[:100]", whose rows go to the split "train".
    recipe_split = re.sub(r"\[.*?\]", "", source.split) if source.split else None
    is_sliced = recipe_split != source.split
    if source.split and (source.split not in dataset_by_split or (is_saved_to_disk and is_sliced)):
        available = ", ".join(map(str, loaded)) if has_splits else "a saved dataset cannot be sliced"
        raise AudiotokError(f"{dataset_name} has no split '{source.split}' (found: {available}).")

    table_files = []
    for split, dataset in dataset_by_split.items():
        if source.split in (None, split):  # A source that names no split takes them all.
            dataset_split = str(split) if split else split
            table_files += [TableFile(uri, recipe_split or dataset_split) for uri in _arrow_files(dataset, is_sliced)]
    if not table_files:
        raise AudiotokError(f"The dataset {dataset_name} has no rows.")
    return table_files


def _load_dataset(source: Source, is_saved_to_disk: bool) -> Any:
    """Return the `Dataset`, or the dict of them by split, that the `datasets` library loads for a source."""
    datasets = import_optional("datasets", "A `dataset` source")
    name = str(source.dataset)
    try:
        if is_saved_to_disk:
            return datasets.load_from_disk(name, keep_in_memory=False)
        with patch.object(datasets.Audio, "encode_example", _encode_audio_example):
            return datasets.load_dataset(name, source.configuration, revision=source.revision, split=source.split)
    except (FileNotFoundError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise AudiotokError(f"Cannot load the dataset {name}: {error.__cause__ or error}") from error


def _encode_audio_example(_feature: Any, audio: Any) -> dict[str, Any]:
    """Return the cell that `datasets` stores for an audio file's path or bytes.

    This replaces `datasets.Audio.encode_example`, which requires torchcodec although it does not use it for these.
    """
    if isinstance(audio, dict):
        return {"bytes": audio.get("bytes"), "path": audio.get("path")}
    if isinstance(audio, bytes):
        return {"bytes": audio, "path": None}
    return {"bytes": None, "path": str(audio)}


def _arrow_files(dataset: Any, is_sliced: bool) -> list[str]:
    """Return the paths of Arrow files that hold exactly the dataset's rows, with audio that audiotok can open.

    New files are written if the audio must be copied out of an archive, or if the dataset is a slice of its files.
    """
    needs_embedding = _has_audio_in_archive(dataset)
    if needs_embedding or is_sliced:
        embed_audio = import_optional("datasets.table", "A `dataset` source").embed_table_storage
        # `map` writes its output to new Arrow files, even when the function changes nothing.
        rewrite = embed_audio if needs_embedding else lambda table: table
        dataset = dataset.with_format("arrow").map(rewrite, batched=True, batch_size=REWRITE_BATCH_ROWS)
    return [file["filename"] for file in dataset.cache_files] if len(dataset) else []


def _has_audio_in_archive(dataset: Any) -> bool:
    """Return True if any audio path is like `zip://a.wav::clips.zip`, which only `datasets` can open."""
    for column, feature in dataset.features.items():
        if type(feature).__name__ == "Audio":
            paths = pc.struct_field(dataset.data[column], "path")
            if pc.any(pc.match_substring(paths, "::")).as_py():
                return True
    return False
