"""A Hugging Face dataset, as the Arrow files that the `datasets` library keeps for it."""

import os
import re
from typing import Any
from unittest.mock import patch

import pyarrow.compute as pc

from audiotok.errors import AudiotokError, import_optional
from audiotok.ingest.table_files import TableFile
from audiotok.recipe.source_settings import Source

REWRITE_BATCH_ROWS = 64


def _as_it_is(_feature: Any, audio: Any) -> dict[str, Any]:
    """What `datasets` stores for a file's path or bytes. Its own method asks for torchcodec, and never uses it."""
    if isinstance(audio, dict):
        return {"bytes": audio.get("bytes"), "path": audio.get("path")}
    return {"bytes": audio, "path": None} if isinstance(audio, bytes) else {"bytes": None, "path": str(audio)}


def _is_in_an_archive(dataset: Any) -> bool:
    """Whether some path is like `zip://a.wav::clips.zip`, which only `datasets` can open."""
    columns = [dataset.data[name] for name, feature in dataset.features.items() if type(feature).__name__ == "Audio"]
    return any(pc.any(pc.match_substring(pc.struct_field(it, "path"), "::")).as_py() for it in columns)


def _whole_files(dataset: Any, is_sliced: bool) -> list[str]:
    """Files that hold just these rows, with all that is needed to read their audio."""
    if (in_archive := _is_in_an_archive(dataset)) or is_sliced:
        embed = import_optional("datasets.table", "A `dataset` source").embed_table_storage
        rewrite = embed if in_archive else lambda table: table
        dataset = dataset.with_format("arrow").map(rewrite, batched=True, batch_size=REWRITE_BATCH_ROWS)
    return [file["filename"] for file in dataset.cache_files] if len(dataset) else []


def load_dataset_files(source: Source) -> list[TableFile]:
    datasets = import_optional("datasets", "A `dataset` source")
    name = str(source.dataset)
    saved = any(os.path.isfile(f"{name}/{marker}") for marker in ("state.json", "dataset_dict.json"))
    try:
        if saved:
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            with patch.object(datasets.Audio, "encode_example", _as_it_is):
                loaded = datasets.load_dataset(name, source.configuration, revision=source.revision, split=source.split)
    except (FileNotFoundError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise AudiotokError(f"Cannot load the dataset {name}: {error.__cause__ or error}") from error

    unsliced = source.split and re.sub(r"\[.*?\]", "", source.split)  # as in train[:100]
    splits = dict(loaded) if isinstance(loaded, dict) else {source.split: loaded}
    if source.split and (source.split not in splits or (saved and unsliced != source.split)):
        found = ", ".join(map(str, loaded)) if isinstance(loaded, dict) else "a saved dataset cannot be sliced"
        raise AudiotokError(f"{name} has no split '{source.split}' (found: {found}).")
    parts = [
        TableFile(uri, unsliced or (split and str(split)))
        for split, dataset in splits.items()
        if source.split in (None, split)
        for uri in _whole_files(dataset, unsliced != source.split)
    ]
    if not parts:
        raise AudiotokError(f"The dataset {name} has no rows.")
    return parts
