"""The `npy` export, which writes mel spectrograms and text embeddings for text-to-audio diffusion models.

In this format, a "pair" is a clip with one of its captions, and not a preference pair. A caption has two embeddings:
"seq" has a vector for each text token, and "pool" is one vector for the whole caption. A version's table of clips holds
only the location of each array in the store, in a column named `STAGE_at`.

A version is one immutable snapshot of a dataset, and its manifest is the JSON file that describes it. The store is the
folder that keeps a dataset's versions and arrays. A stage is a computation that runs on every clip: `mel` makes the
spectrograms, and `clap` the embeddings. `folder.draft(name)` adds a file to the export, and returns the local path at
which to write it.
"""

import json
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.output_folder import OutputFolder, safe_file_name
from audiotok.store.array_reader import ArrayReader
from audiotok.store.stage_columns import Column
from audiotok.store.versions import Version

_EMBEDDING_NAMES = ("seq", "pool")
_MEL_SETTINGS = ("x_res", "y_res", "hop_length", "n_fft", "sample_rate", "top_db")


class NpyExport(Export):
    """The export of each split's mel spectrograms and text embeddings as .npy arrays, with a JSON file of metadata."""

    def lack(self, contents: set[str]) -> str | None:
        """Return a phrase that names what the export needs and the recipe lacks, or None if nothing is missing.

        `contents` names what the recipe produces, such as "clips", "pairs", "codec" or "mel".
        """
        has_arrays = "mel" in contents or "clap" in contents
        return None if "clips" in contents and has_arrays else "`sources` and the mel or clap stage"

    def sample_files(self) -> tuple[str, ...]:
        return ("train_meta.json",)

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the embeddings of the empty caption, for classifier-free guidance, and then each split's files."""
        array_reader = ArrayReader(version)
        for name, column in _text_columns(version).items():
            embedding = array_reader.of_empty_caption(column.name)
            _write_array(folder, f"null_{name}.npy", "float16", embedding.shape, [embedding])

        clip_counts = version.manifest["clips"]
        caption_count = 0
        for split in clip_counts:
            caption_count += _write_split(version, folder, split)
        return {"summary": {"clips": sum(clip_counts.values()), "captions": caption_count}}


def _text_columns(version: Version) -> dict[str, Column]:
    """Return the columns of text embeddings under the names "seq" and "pool". Without a clap stage there are none."""
    column_by_embedding_name = {}
    for name in _EMBEDDING_NAMES:
        if column := version.column(f"text_{name}"):
            column_by_embedding_name[name] = column
    return column_by_embedding_name


def _clips_in_split(version: Version, split: str, column: str) -> Iterator[Clip]:
    """Yield the clips of one split, reading only the given column."""
    return (clip for clip in version.rows("clips", ["split", column]) if clip["split"] == split)


def _write_split(version: Version, folder: OutputFolder, split: str) -> int:
    """Write one split's files, and return its number of captions.

    They are SPLIT_mel.npy [clips, bands, frames] if there is a mel stage, SPLIT_text_seq.npy and SPLIT_text_pool.npy
    [captions, ...] if there is a clap stage, and SPLIT_meta.json.
    """
    array_reader = ArrayReader(version)
    stem = safe_file_name(split)
    clip_count = version.manifest["clips"][split]
    caption_count = sum(len(clip["captions"]) for clip in _clips_in_split(version, split, "captions"))

    def read_arrays(column: Column) -> Iterator[NDArray[Any]]:
        """Yield each clip's array in this column. For embeddings, that array has a row for each caption."""
        for clip in _clips_in_split(version, split, f"{column.stage}_at"):
            yield array_reader.of(clip, column.name)

    shape: tuple[int, ...]
    mel_settings = {}
    if mel_column := version.column("mel"):
        mel_settings = version.stages[mel_column.stage]
        shape = (clip_count, mel_settings["y_res"], mel_settings["x_res"])
        _write_array(folder, f"{stem}_mel.npy", "uint8", shape, read_arrays(mel_column))

    embedding_shapes = {}  # The shape for one caption. It is the same for all, so the empty caption's is used.
    for name, column in _text_columns(version).items():
        embedding_shapes[name] = array_reader.of_empty_caption(column.name).shape
        shape = (caption_count, *embedding_shapes[name])
        _write_array(folder, f"{stem}_text_{name}.npy", "float16", shape, read_arrays(column))

    meta_values = _meta_values(clip_count, embedding_shapes, mel_settings)
    _write_meta(folder.draft(f"{stem}_meta.json"), _meta_lists(version, split), meta_values)
    return caption_count


def _meta_lists(version: Version, split: str) -> dict[str, Iterable[Any]]:
    """Return the long lists of SPLIT_meta.json as generators, so that they are never held in memory.

    `pair_clip_idx` has the index of each caption's clip, `captions` has the texts, and `clip_files` has each clip's
    file name without its folder.
    """

    def clip_index_of_each_caption() -> Iterator[int]:
        for index, clip in enumerate(_clips_in_split(version, split, "captions")):
            yield from [index] * len(clip["captions"])

    def captions() -> Iterator[str]:
        for clip in _clips_in_split(version, split, "captions"):
            yield from clip["captions"]

    def file_names() -> Iterator[str]:
        for clip in _clips_in_split(version, split, "name"):
            yield posixpath.basename(clip["name"].replace("\\", "/"))

    return {"pair_clip_idx": clip_index_of_each_caption(), "captions": captions(), "clip_files": file_names()}


def _meta_values(
    clip_count: int, embedding_shapes: dict[str, tuple[int, ...]], mel_settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the single values of SPLIT_meta.json. Those of a stage that did not run are None.

    `embedding_shapes` has one caption's shapes: [text tokens, width] under "seq", and [width] under "pool".
    """
    values: dict[str, Any] = {"n_clips": clip_count}
    for name in _EMBEDDING_NAMES:
        values[f"{name}_dim"] = embedding_shapes[name][-1] if embedding_shapes else None
    for key in _MEL_SETTINGS:
        values[key] = mel_settings.get(key)
    values["max_tokens"] = embedding_shapes["seq"][0] if embedding_shapes else None
    return values


def _write_array(
    folder: OutputFolder, name: str, dtype: str, shape: tuple[int, ...], rows: Iterable[NDArray[Any]]
) -> None:
    """Stream arrays into one .npy file. They must have this `dtype`, and together fill this `shape`."""
    with folder.draft(name, dtype=dtype, shape=shape).open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(row.tobytes() for row in rows)


def _write_meta(path: Path, lists: dict[str, Iterable[Any]], values: dict[str, Any]) -> None:
    """Write one JSON object with the keys of `lists`, which are streamed item by item, and then those of `values`."""
    with path.open("w") as file:
        file.write("{")
        for key, items in lists.items():
            file.write(f'"{key}": [')
            separator = ""
            for item in items:
                file.write(separator + json.dumps(item))
                separator = ", "
            file.write("], ")
        file.write(json.dumps(values).removeprefix("{"))  # The object is already open, and this closes it.
