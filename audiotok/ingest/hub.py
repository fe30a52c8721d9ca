"""A Hugging Face dataset, as the Arrow files that the `datasets` library keeps for it."""

import os

from audiotok.errors import AudiotokError, optional
from audiotok.ingest.table import Part
from audiotok.settings.sources import Source


def dataset_parts(source: Source) -> list[Part]:
    datasets = optional("datasets", "A `dataset` source")
    name = str(source.dataset)
    saved = any(os.path.isfile(f"{name}/{marker}") for marker in ("state.json", "dataset_dict.json"))
    try:
        if saved:
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            loaded = datasets.load_dataset(name, source.configuration, revision=source.revision, split=source.split)
    except (FileNotFoundError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise AudiotokError(f"Cannot load the dataset {name}: {error.__cause__ or error}") from error

    splits = dict(loaded) if isinstance(loaded, dict) else {source.split: loaded}
    if source.split and source.split not in splits:
        raise AudiotokError(f"{name} has no split '{source.split}' (found: {', '.join(map(str, splits))}).")
    return [
        Part(file["filename"], split and str(split))
        for split, dataset in splits.items()
        if source.split in (None, split)
        for file in dataset.cache_files
    ]
