"""Read the preference pairs of a `dpo` export, in either the padded or the ragged layout.

In each split's files, row 2k is pair k's rejected clip, and row 2k + 1 is its chosen clip. The export's `layout.json`
lists its files and options.

In the padded layout all rows have the same number of frames. In the ragged layout the rows follow one another with no
padding. File names use a split's short name, such as "tr" for "train". A variable named `layout` holds the parsed
layout.json.
"""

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


class _DpoSplit:
    """The prompts and the memory-mapped tokens of one split."""

    def __init__(self, folder: str, short_name: str, layout: dict[str, Any]) -> None:
        """Memory-map the split's tokens, read its prompts, and find each row's first and last frame."""
        data_file = f"data_{short_name}.bin"
        codebook_count = layout["files"][data_file]["shape"][-1]
        # The shape is [all frames, codebooks] in both layouts, so a row is a range of frames.
        self._tokens = np.memmap(f"{folder}/{data_file}", TOKEN_DTYPE, "r").reshape(-1, codebook_count)

        max_frames = layout["frames"]
        dropped_frames = 1 if layout["options"]["drop_last_frame"] else 0
        self.prompts: list[str] = []  # one for each row
        row_lengths = []  # in frames, without padding
        with open(f"{folder}/meta_{short_name}.jsonl", "rb") as lines:
            for line in lines:
                metadata = json.loads(line)
                self.prompts.append(metadata["text"])
                original_frames = round(metadata["original_duration_s"] * layout["frame_rate_hz"])
                row_lengths.append(min(original_frames - dropped_frames, max_frames))

        if layout["options"]["layout"] == "ragged":
            # The file holds each row's first frame as int64, and then the total, which is not needed.
            self._row_starts = np.fromfile(f"{folder}/offsets_{short_name}.bin", "<i8")[:-1]
        else:
            self._row_starts = np.arange(len(row_lengths)) * max_frames
        self._row_ends = self._row_starts + row_lengths

    def tokens(self, row: int) -> NDArray[np.uint16]:
        """Return a view [frames, codebooks] of a row's tokens, without padding."""
        return self._tokens[self._row_starts[row] : self._row_ends[row]]


class DpoPairs:
    """The sequence of preference pairs in a `dpo` export.

    Each item is a dict with `prompt`, `chosen` and `rejected`. The last two are views [frames, codebooks] of the memory
    map, without padding. The attribute `layout` holds the export's layout.json.
    """

    def __init__(self, folder: str, split: str | None) -> None:
        """Open one split, or all splits if `split` is None. Raise if the folder or the split is not there."""
        self._init_arguments = (folder, split)
        layout = None if files.is_remote(folder) else read_layout(folder)
        if layout is None or layout["format"] != "dpo":
            raise AudiotokError(f"{folder} is not a local folder with a finished dpo export.")
        self.layout = layout

        data_files = [name for name in layout["files"] if name.startswith("data_")]
        short_names = [name.removeprefix("data_").removesuffix(".bin") for name in data_files]
        if split is not None:
            if short_split_name(split) not in short_names:
                raise AudiotokError(f"{folder} has no pairs in '{split}' (found: {', '.join(short_names)}).")
            short_names = [short_split_name(split)]
        self._splits = [_DpoSplit(folder, name, layout) for name in short_names]

        pair_counts = [len(dpo_split.prompts) // 2 for dpo_split in self._splits]
        self._split_starts = [0, *accumulate(pair_counts)]  # the index of each split's first pair, and then the total

    def __reduce__(self) -> tuple[type["DpoPairs"], tuple[str, str | None]]:
        """Pickle only the arguments, because a pickled memory map would be a copy of the whole file."""
        return DpoPairs, self._init_arguments

    def __len__(self) -> int:
        return self._split_starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return the pair at this index, counting through the splits in order."""
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError as a list does.
        split_index = bisect_right(self._split_starts, index) - 1  # the last split that starts at or before it
        split = self._splits[split_index]
        rejected_row = 2 * (index - self._split_starts[split_index])
        chosen_row = rejected_row + 1
        return {
            "prompt": split.prompts[chosen_row],
            "chosen": split.tokens(chosen_row),
            "rejected": split.tokens(rejected_row),
        }

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for index in range(len(self)):
            yield self[index]


def open_pairs(folder: str | os.PathLike[str], split: str | None = None) -> DpoPairs:
    """Memory-map one split of a `dpo` export. With no `split`, the pairs of all splits follow one another."""
    return DpoPairs(files.absolute(folder), split)
