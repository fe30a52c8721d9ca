"""Feed a dataset to PyTorch: a shuffled stream for each rank, and batches that are padded and masked."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

from audiotok.errors import AudiotokError

# Runs of neighbours are shuffled, and then the clips inside each window. So one read of storage serves many clips.
RUN_CLIPS, WINDOW_CLIPS = 32, 8192
_RAGGED = ("tokens", "chosen", "rejected", "text_seq", "text_pool")  # in their first dimension, under any prefix


class ClipSource(Protocol):
    def __len__(self) -> int: ...

    def take(self, indexes: Iterable[int]) -> Iterator[dict[str, Any]]: ...


@dataclass(eq=False)
class ClipStream(IterableDataset[dict[str, Any]]):
    """One rank's share of an epoch. See `Dataset.stream`."""

    data: ClipSource
    rank: int
    world_size: int
    seed: int
    epoch: int
    shuffle: bool
    even: bool
    start: int
    batch_size: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise AudiotokError(f"rank is {self.rank}; it should be from 0 to world_size - 1 = {self.world_size - 1}.")
        if min(self.start, self.seed, self.epoch) < 0 or self.batch_size < 1:
            raise AudiotokError("seed, epoch and start should be 0 or more, and batch_size 1 or more.")

    def _share(self) -> range:
        count = len(self.data) - (len(self.data) % self.world_size if self.even else 0)
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def __len__(self) -> int:
        return len(self._share()[self.start :])

    def _order(self) -> NDArray[np.int64]:
        count, share = len(self.data), self._share()
        if not self.shuffle or not count:
            return np.arange(share.start, share.stop)
        rng = np.random.default_rng([self.seed, self.epoch])
        run = min(RUN_CLIPS, count // WINDOW_CLIPS + 1)
        order = (rng.permutation(-(-count // run))[:, None] * run + np.arange(run)).ravel()
        order = ((order[order < count] + rng.integers(count)) % count)[share.start : share.stop]
        for at in range(0, len(order), WINDOW_CLIPS):
            rng.shuffle(order[at : at + WINDOW_CLIPS])
        return order

    def __iter__(self) -> Iterator[dict[str, Any]]:
        order, window = self._order()[self.start :], WINDOW_CLIPS
        if worker := get_worker_info():  # a DataLoader asks its workers for a batch each, in turn
            order = order[np.arange(len(order)) // self.batch_size % worker.num_workers == worker.id]
            window = max(window // worker.num_workers, 1)
        for at in range(0, len(order), window):
            yield from self.data.take(order[at : at + window].tolist())


def collate(items: Sequence[dict[str, Any]], pad: int = 0) -> dict[str, Any]:
    """Batch clips, or the pairs of `open_pairs`. Arrays become tensors, and all else lists.

    An array whose length varies is padded at its end, tokens with `pad`, and `NAME_mask` is True where it is real.
    Arrays that differ in another dimension stay a list.
    """
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for item in items for name in item):
        batch[name] = values = [item.get(name) for item in items]
        if not all(isinstance(value, np.ndarray) for value in values):
            continue
        arrays = [np.asarray(value) for value in values]
        if len({array.shape[1:] for array in arrays}) > 1:
            continue
        known = f"_{name}".endswith(tuple(f"_{it}" for it in _RAGGED))
        is_tokens = known and arrays[0].dtype.kind in "iu"
        tensors = [torch.from_numpy(array.astype(np.int64) if is_tokens else array) for array in arrays]
        if known or len({array.shape for array in arrays}) > 1:
            batch[name] = pad_sequence(tensors, batch_first=True, padding_value=pad if is_tokens else 0)
            batch[f"{name}_mask"] = torch.arange(batch[name].shape[1]) < torch.tensor([[len(it)] for it in arrays])
        else:
            batch[name] = torch.stack(tensors)
    return batch
