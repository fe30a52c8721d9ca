"""Mel images and text embeddings for text-to-audio diffusion. A "pair" here is a clip and one of its captions."""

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

_MEL_KEYS = ("x_res", "y_res", "hop_length", "n_fft", "sample_rate", "top_db")


def _write_array(
    folder: OutputFolder, name: str, dtype: str, shape: tuple[int, ...], rows: Iterable[NDArray[Any]]
) -> None:
    with folder.draft(name, dtype=dtype, shape=shape).open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(row.tobytes() for row in rows)


def _write_meta(path: Path, lists: dict[str, Iterable[Any]], values: dict[str, Any]) -> None:
    with path.open("w") as file:
        file.write("{")
        for key, items in lists.items():
            file.write(f'"{key}": [')
            file.writelines(f"{', ' if index else ''}{json.dumps(item)}" for index, item in enumerate(items))
            file.write("], ")
        file.write(json.dumps(values)[1:])


class NpyExport(Export):
    def lack(self, contents: set[str]) -> str | None:
        return None if "clips" in contents and {"mel", "clap"} & contents else "`sources` and the mel or clap stage"

    def sample_files(self) -> tuple[str, ...]:
        return ("train_meta.json",)

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        stored = ArrayReader(version)
        texts = {name: column for name in ("seq", "pool") if (column := version.column(f"text_{name}"))}
        for name, column in texts.items():
            array = stored.of_empty_caption(column.name)
            _write_array(folder, f"null_{name}.npy", "float16", array.shape, [array])
        pairs = sum(self._write_split(version, folder, split, texts) for split in version.manifest["clips"])
        return {"summary": {"clips": sum(version.manifest["clips"].values()), "captions": pairs}}

    @staticmethod
    def _write_split(version: Version, folder: OutputFolder, split: str, texts: dict[str, Column]) -> int:
        def clips(column: str) -> Iterator[Clip]:
            return (clip for clip in version.rows("clips", ["split", column]) if clip["split"] == split)

        stored, stem, count = ArrayReader(version), safe_file_name(split), version.manifest["clips"][split]
        pairs = sum(len(clip["captions"]) for clip in clips("captions"))
        empty = {name: stored.of_empty_caption(column.name) for name, column in texts.items()}
        mel = {}
        if image := version.column("mel"):
            mel = version.stages[image.stage]
            images = (stored.of(clip, image.name) for clip in clips(f"{image.stage}_at"))
            _write_array(folder, f"{stem}_mel.npy", "uint8", (count, mel["y_res"], mel["x_res"]), images)
        for name, array in empty.items():
            embeddings = (stored.of(clip, texts[name].name) for clip in clips(f"{texts[name].stage}_at"))
            _write_array(folder, f"{stem}_text_{name}.npy", "float16", (pairs, *array.shape), embeddings)
        lists: dict[str, Iterable[Any]] = {
            "pair_clip_idx": (index for index, clip in enumerate(clips("captions")) for _ in clip["captions"]),
            "captions": (caption for clip in clips("captions") for caption in clip["captions"]),
            "clip_files": (posixpath.basename(clip["name"].replace("\\", "/")) for clip in clips("name")),
        }
        values = {
            "n_clips": count,
            **{f"{name}_dim": empty[name].shape[-1] if empty else None for name in ("seq", "pool")},
            **{key: mel.get(key) for key in _MEL_KEYS},
            "max_tokens": len(empty["seq"]) if empty else None,
        }
        _write_meta(folder.draft(f"{stem}_meta.json"), lists, values)
        return pairs
