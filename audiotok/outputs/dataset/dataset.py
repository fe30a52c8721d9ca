"""Read a published version."""

import json
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.parquet_batches import BATCH_ROWS, read_batches
from audiotok.store.array_reader import LEGACY_ARRAY_STAGES as LEGACY_ARRAY_STAGES  # it was released under this module
from audiotok.store.array_reader import ArrayReader
from audiotok.store.array_reader import Results as Results  # it was released under this module
from audiotok.store.column_clashes import TAKEN_FROM_TABLE, is_redundant_cell, rename_clashing_columns
from audiotok.store.rejects import REJECT_COLUMNS as REJECT_COLUMNS
from audiotok.store.rejects import read_rejects
from audiotok.store.shards import RowReader
from audiotok.store.versions import Store, Version

if TYPE_CHECKING:
    import pandas as pd

    from audiotok.outputs.dataset.loader import ClipStream

Clip = dict[str, Any]

CACHE_BYTES = 128 << 20  # of rows, and again of arrays, in each process that reads


def rejected_rows(version: Version) -> Iterator[pa.RecordBatch]:
    return read_rejects(version.table("ledger"))


class Dataset:
    """One version's clips, in the tables' row order. It holds no file open, so it can be pickled and forked."""

    def __init__(self, version: Version, split: str | None = None, columns: Sequence[str] | None = None) -> None:
        self.version = version.number
        self.splits: dict[str, int] = version.manifest["clips"]
        self._version = version
        self._stored = ArrayReader(version, CACHE_BYTES)
        self._reader = RowReader(CACHE_BYTES)
        self._rows: range | NDArray[np.int64] = range(sum(self.splits.values()))
        if split is not None:
            if split not in {
                *self.splits,
                *(recipe := version.manifest["recipe"])["splits"],
                *recipe.get("held_out", ()),
            }:
                raise AudiotokError(f"Version {self.version} has no split '{split}' (found: {', '.join(self.splits)}).")
            chosen = (pc.equal(batch["split"], split) for batch in read_batches(version.table("clips"), ["split"]))
            self._rows = np.flatnonzero(pa.chunked_array(chosen, pa.bool_()))
        stored = self._reader.columns(version.table("clips"))
        self._fields = [name for name in stored if name != "extras" and not name.endswith("_at")]
        self._columns = [columns] if isinstance(columns, str) else None if columns is None else list(columns)
        self._arrays = [name for name in self._stored.columns if self._columns is None or name in self._columns]
        ours, of_tables = [*self._fields, *self._stored.columns], version.manifest["columns"]
        self._renamed = rename_clashing_columns(of_tables, set(ours).__contains__)
        known = [*ours, *(self._renamed.get(name, name) for name in of_tables)]
        if unknown := [name for name in self._columns or () if name not in known]:
            raise AudiotokError(f"Version {self.version} has no column '{unknown[0]}' (found: {', '.join(known)}).")
        needs = {name: f"{self._stored.columns[name].stage}_at" for name in self._arrays} | {
            name: name for name in self._fields
        }
        self._read = tuple(stored if self._columns is None else {needs.get(it, "extras"): 0 for it in self._columns})

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Clip:
        return next(self.take([index]))

    def __iter__(self) -> Iterator[Clip]:
        for start in range(0, len(self), BATCH_ROWS):
            yield from self.take(range(start, min(start + BATCH_ROWS, len(self))))

    def take(self, indexes: Iterable[int]) -> Iterator[Clip]:
        """These clips, in this order. Their rows are read together, and their arrays one clip at a time."""
        rows = [int(self._rows[operator.index(index)]) for index in indexes]
        for row in self._reader.rows(self._version.table("clips"), rows, self._read):
            clip = self._table_cells(row) if "extras" in row else {}
            clip |= {name: row[name] for name in self._fields if name in row}
            clip |= {name: self._stored.of(row, name) for name in self._arrays}
            yield clip if self._columns is None else {name: clip.get(name) for name in self._columns}

    def _table_cells(self, row: dict[str, Any]) -> Clip:
        cells: Clip = json.loads(row["extras"])
        for name, new_name in self._renamed.items():
            is_redundant = (
                self._columns is None and name in TAKEN_FROM_TABLE and is_redundant_cell(cells.get(name), row[name])
            )
            if name in cells and not is_redundant:
                cells[new_name] = cells[name]
        return cells

    def stream(
        self,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        epoch: int = 0,
        *,
        shuffle: bool = True,
        even: bool = False,
        start: int = 0,
        batch_size: int = 1,
    ) -> "ClipStream":
        """An `IterableDataset` of one rank's clips. Over all ranks and DataLoader workers, each clip comes once.

        `even` leaves out the few clips that would make some ranks longer. To resume, `start` is how many clips this
        rank has had. With the DataLoader's `batch_size`, the order is the same for any number of workers.
        """
        from audiotok.outputs.dataset.loader import ClipStream

        return ClipStream(self, rank, world_size, seed, epoch, shuffle, even, start, batch_size)

    def __repr__(self) -> str:
        return f"<audiotok dataset: version {self.version} of {self._version.store}, {len(self)} clips>"

    def empty_caption(self) -> tuple[NDArray[np.float16], NDArray[np.float16]]:
        """The `text_seq` and `text_pool` of "", for classifier-free guidance."""
        sequence, pooled = map(self._version.column, ("text_seq", "text_pool"))
        if not (sequence and pooled):
            raise AudiotokError(f"Version {self.version} was made without the clap stage.")
        return self._stored.of_empty_caption(sequence.name), self._stored.of_empty_caption(pooled.name)

    def rejects(self) -> "pd.DataFrame":
        """Every rejected row of the version, whatever the split: source, row, audio, reason, detail."""
        frame: pd.DataFrame = pa.Table.from_batches(rejected_rows(self._version)).to_pandas()
        return frame

    def recordings(self) -> "pd.DataFrame":
        """Each recording that `cut` took: its `seconds`, and how many were kept, silent, too short and too long."""
        if "recordings" not in self._version.manifest["digests"]:
            raise AudiotokError(f"Version {self.version} has no recording that was cut.")
        with files.open_read(self._version.table("recordings")) as file:
            frame: pd.DataFrame = pq.read_table(file).to_pandas()
        return frame


def open_dataset(
    store: str | os.PathLike[str],
    version: int | None = None,
    split: str | None = None,
    columns: Sequence[str] | None = None,
) -> Dataset:
    """Open a store's current version, or the one of that number. With `columns`, nothing else is read."""
    return Dataset(Store(store).version(version), split, columns)
