"""Read a `dpo` export of either layout."""

import json
import os
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.outputs.exports.dpo_export import TOKEN_DTYPE, short_split_name
from audiotok.outputs.exports.output_folder import read_layout


class _Split:
    def __init__(self, folder: str, name: str, layout: dict[str, Any]) -> None:
        shape = layout["files"][f"data_{name}.bin"]["shape"]
        self._tokens = np.memmap(f"{folder}/data_{name}.bin", TOKEN_DTYPE, "r").reshape(-1, shape[-1])
        self.prompts, lengths = [], []
        with open(f"{folder}/meta_{name}.jsonl", "rb") as lines:
            for meta in map(json.loads, lines):
                self.prompts.append(meta["text"])
                frames = round(meta["original_duration_s"] * layout["frame_rate_hz"])
                lengths.append(min(frames - layout["options"]["drop_last_frame"], layout["frames"]))
        if layout["options"]["layout"] == "ragged":
            self._starts = np.fromfile(f"{folder}/offsets_{name}.bin", "<i8")[:-1]
        else:
            self._starts = np.arange(len(lengths)) * layout["frames"]
        self._ends = self._starts + lengths

    def tokens(self, row: int) -> NDArray[np.uint16]:
        return self._tokens[self._starts[row] : self._ends[row]]


class DpoPairs:
    """Each item has `prompt`, and `chosen` and `rejected` as unpadded views [frames, codebooks] of the memory map."""

    def __init__(self, folder: str, split: str | None) -> None:
        self._opened_as = folder, split
        layout = None if files.is_remote(folder) else read_layout(folder)
        if layout is None or layout["format"] != "dpo":
            raise AudiotokError(f"{folder} is not a local folder with a finished dpo export.")
        self.layout = layout
        names = [name[len("data_") : -len(".bin")] for name in layout["files"] if name.startswith("data_")]
        if split is not None and short_split_name(split) not in names:
            raise AudiotokError(f"{folder} has no pairs in '{split}' (found: {', '.join(names)}).")
        self._splits = [
            _Split(folder, name, layout) for name in (names if split is None else [short_split_name(split)])
        ]
        self._firsts = [0, *accumulate(len(it.prompts) // 2 for it in self._splits)]

    def __reduce__(self) -> tuple[type["DpoPairs"], tuple[str, str | None]]:
        return DpoPairs, self._opened_as  # a pickled memory map would be a copy of the whole file

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        which = bisect_right(self._firsts, index) - 1
        split, row = self._splits[which], 2 * (index - self._firsts[which])
        return {"prompt": split.prompts[row + 1], "chosen": split.tokens(row + 1), "rejected": split.tokens(row)}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


def open_pairs(folder: str | os.PathLike[str], split: str | None = None) -> DpoPairs:
    """Memory-map one split of a `dpo` export, or all of them one after another."""
    return DpoPairs(files.absolute(folder), split)
