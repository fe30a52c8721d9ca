"""Feed a dataset to PyTorch, with a shuffled stream of clips for each rank, and a function that pads batches.

A rank is one process of distributed training, and `world_size` is the number of ranks. A clip is a dict of values by
column name. A run is a sequence of clips that are neighbours in the dataset.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

from audiotok.errors import AudiotokError

# Shuffling has two levels, so that one read from storage serves many clips. First, runs of neighbouring clips are put
# in a random order. Then the clips are shuffled inside each window of that order.
RUN_CLIPS = 32
WINDOW_CLIPS = 8192

# The first dimension of these arrays varies from clip to clip. The names may also have a prefix, as in `snac_tokens`.
_VARIABLE_LENGTH_NAMES = ("tokens", "chosen", "rejected", "text_seq", "text_pool")
_VARIABLE_LENGTH_SUFFIXES = tuple(f"_{name}" for name in _VARIABLE_LENGTH_NAMES)


class ClipSource(Protocol):
    """The part of a dataset's interface that a stream needs."""

    def __len__(self) -> int: ...

    def take(self, indexes: Iterable[int]) -> Iterator[dict[str, Any]]:
        """Yield the clips at these indexes, in this order."""


@dataclass(eq=False)
class ClipStream(IterableDataset[dict[str, Any]]):
    """One rank's share of the clips in one epoch. `Dataset.stream` creates it."""

    data: ClipSource
    rank: int
    world_size: int
    seed: int
    epoch: int
    shuffle: bool
    even: bool  # If True, up to world_size - 1 clips are left out, so that all ranks have the same number.
    start: int  # how many of this rank's clips to skip, in order to resume an epoch
    batch_size: int  # the DataLoader's batch size

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise AudiotokError(f"rank is {self.rank}; it should be from 0 to world_size - 1 = {self.world_size - 1}.")
        if min(self.start, self.seed, self.epoch) < 0 or self.batch_size < 1:
            raise AudiotokError("seed, epoch and start should be 0 or more, and batch_size 1 or more.")

    def _rank_positions(self) -> range:
        """Return this rank's slice of the epoch's order of all clips.

        The ranks get consecutive slices of nearly equal length. With 10 clips and 3 ranks, they are range(0, 3),
        range(3, 6) and range(6, 10).
        """
        clip_count = len(self.data)
        if self.even:
            clip_count -= clip_count % self.world_size
        first = clip_count * self.rank // self.world_size
        end = clip_count * (self.rank + 1) // self.world_size
        return range(first, end)

    def __len__(self) -> int:
        """Return the number of clips that this rank has left in the epoch, after skipping the first `start`."""
        return len(self._rank_positions()[self.start :])

    def _rank_order(self) -> NDArray[np.int64]:
        """Return the indexes of this rank's clips, in the order in which to yield them.

        To shuffle, all ranks compute the same random order of runs. Each rank takes its own slice of that order, and
        shuffles the clips inside each window of WINDOW_CLIPS.
        """
        clip_count = len(self.data)
        positions = self._rank_positions()
        if not self.shuffle or not clip_count:
            return np.arange(positions.start, positions.stop)

        rng = np.random.default_rng([self.seed, self.epoch])  # All ranks get the same numbers.
        order = _shuffle_runs(clip_count, rng)[positions.start : positions.stop]
        for window_start in range(0, len(order), WINDOW_CLIPS):
            rng.shuffle(order[window_start : window_start + WINDOW_CLIPS])
        return order

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield this rank's clips after the first `start`. A DataLoader worker yields only its share of them."""
        order = self._rank_order()[self.start :]
        clips_per_read = WINDOW_CLIPS
        if worker := get_worker_info():
            # A DataLoader takes one batch from each worker in turn, so this worker gets every num_workers-th batch.
            batch_numbers = np.arange(len(order)) // self.batch_size
            order = order[batch_numbers % worker.num_workers == worker.id]
            clips_per_read = max(clips_per_read // worker.num_workers, 1)
        for first in range(0, len(order), clips_per_read):
            yield from self.data.take(order[first : first + clips_per_read].tolist())


def _shuffle_runs(clip_count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return a permutation of range(clip_count) that consists of runs of consecutive indexes in a random order.

    For example, 6 clips in runs of 2 may give [4, 5, 0, 1, 2, 3], which a shift of 1 turns into [5, 0, 1, 2, 3, 4].
    """
    run_length = min(RUN_CLIPS, clip_count // WINDOW_CLIPS + 1)  # A small dataset gets shorter runs.
    run_count = (clip_count + run_length - 1) // run_length  # rounded up
    run_starts = rng.permutation(run_count) * run_length
    indexes_by_run = run_starts[:, None] + np.arange(run_length)  # [runs, run_length]
    order = indexes_by_run.ravel()
    order = order[order < clip_count]  # The last run may be incomplete.
    # A random shift gives the runs different boundaries in each epoch.
    shifted: NDArray[np.int64] = (order + rng.integers(clip_count)) % clip_count
    return shifted


def collate(items: Sequence[dict[str, Any]], pad: int = 0) -> dict[str, Any]:
    """Combine clips, or the pairs of `open_pairs`, into a batch. Use it as a DataLoader's `collate_fn`.

    Arrays become tensors, and all other values become lists. Arrays whose first dimension varies are padded at the end:
    tokens with `pad`, and others with 0. For those, the batch also gets `NAME_mask`, which is False for padding. Arrays
    that differ in any other dimension stay a list.
    """
    batch: dict[str, Any] = {}
    column_names = dict.fromkeys(name for example in items for name in example)
    for name in column_names:
        values: list[Any] = [example.get(name) for example in items]
        are_arrays = all(isinstance(value, np.ndarray) for value in values)
        can_be_padded = are_arrays and len({array.shape[1:] for array in values}) == 1  # Only axis 0 may differ.
        if can_be_padded:
            batch |= _collate_arrays(name, [np.asarray(array) for array in values], pad)
        else:
            batch[name] = values
    return batch


def _collate_arrays(name: str, arrays: list[NDArray[Any]], token_pad: int) -> dict[str, torch.Tensor]:
    """Stack one column's arrays, which differ at most in their first dimension, into a tensor.

    Return {name: tensor}. If the arrays are padded, the result also has `NAME_mask` [batch, length], which is False for
    padding. Tokens become int64 and are padded with `token_pad`. Other arrays are padded with 0.
    """
    # These columns get a mask in every batch, even one whose lengths happen to be equal.
    always_padded = name in _VARIABLE_LENGTH_NAMES or name.endswith(_VARIABLE_LENGTH_SUFFIXES)
    are_tokens = always_padded and arrays[0].dtype.kind in "iu"  # signed or unsigned integers
    if are_tokens:
        arrays = [array.astype(np.int64) for array in arrays]
    tensors = [torch.from_numpy(array) for array in arrays]

    have_same_shape = len({array.shape for array in arrays}) == 1
    if have_same_shape and not always_padded:
        return {name: torch.stack(tensors)}

    padded = pad_sequence(tensors, batch_first=True, padding_value=token_pad if are_tokens else 0)
    lengths = torch.tensor([len(array) for array in arrays])
    mask = torch.arange(padded.shape[1]) < lengths[:, None]
    return {name: padded, f"{name}_mask": mask}
