"""Read the clips of a published version.

A store is the folder that keeps a dataset, and a version is one immutable snapshot of that dataset. A version's table
of clips has three kinds of columns:

- Fields are plain values, such as `id`, `captions` or a quality score.
- `extras` holds the other columns of the user's own table, as one JSON object.
- `STAGE_at` holds the location in the store of the arrays that a stage computed, such as a codec's tokens.

A stage is a computation that runs on every clip. A version's manifest is the JSON file that describes it. In the
manifest, `clips` maps each split to its number of clips, and `columns` lists the names inside `extras`.
"""

import json
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from audiotok.errors import AudiotokError, format_validation_error
from audiotok.io import files
from audiotok.io.parquet_batches import BATCH_ROWS, read_batches
from audiotok.store.array_reader import LEGACY_ARRAY_STAGES as LEGACY_ARRAY_STAGES  # Plug-ins import it from here.
from audiotok.store.array_reader import ArrayReader
from audiotok.store.array_reader import Results as Results  # Plug-ins import it from here.
from audiotok.store.column_clashes import TAKEN_FROM_TABLE, is_redundant_cell, rename_clashing_columns
from audiotok.store.rejects import REJECT_COLUMNS as REJECT_COLUMNS  # Plug-ins import it from here.
from audiotok.store.rejects import read_rejects
from audiotok.store.shards import RowReader
from audiotok.store.versions import Store, Version

if TYPE_CHECKING:
    import pandas as pd

    from audiotok.outputs.dataset.loader import ClipStream
    from audiotok.store.selection import SelectedClips

Clip = dict[str, Any]  # a clip's values by column name

CACHE_BYTES = 128 << 20  # Each reading process caches this much of the table, and as much again of the arrays.


def rejected_rows(version: Version) -> Iterator[pa.RecordBatch]:
    """Yield the rejected rows from the version's ledger, which is its table of every row that was read.

    Each batch has the columns source, row, audio, reason and detail.
    """
    return read_rejects(version.table("ledger"))


def _rows_of_split(version: Version, split: str) -> NDArray[np.int64]:
    """Return the row numbers of a split's clips. A split that the recipe defines is valid even if it is empty."""
    clip_counts = version.manifest["clips"]
    recipe = version.manifest["recipe"]
    known_splits = {*clip_counts, *recipe["splits"], *recipe.get("held_out", ())}
    if split not in known_splits:
        raise AudiotokError(f"Version {version.number} has no split '{split}' (found: {', '.join(clip_counts)}).")
    masks = (pc.equal(batch["split"], split) for batch in read_batches(version.table("clips"), ["split"]))
    return np.flatnonzero(pa.chunked_array(masks, pa.bool_()))


def _select(version: Version, select: Mapping[str, Any]) -> "SelectedClips":
    # These imports are late, so that a data loader with no selection does not wait for pydantic.
    from pydantic import ValidationError

    from audiotok.recipe.selection import Selection
    from audiotok.store.selection import select_clips

    try:
        selected = select_clips(version, Selection.model_validate(select))
    except ValidationError as error:
        raise AudiotokError(format_validation_error(error, "select")) from None
    for warning in selected.warnings:
        warnings.warn(warning, stacklevel=4)
    return selected


class Dataset:
    """The clips of one version, as a sequence of dicts in the order of the version's table.

    It holds no file open, so it can be pickled and forked. The attribute `version` is the version's number, and
    `splits` maps each of the version's splits to its number of clips. `left_out` maps each key of `select` to the
    number of clips that it left out.
    """

    def __init__(
        self,
        version: Version,
        split: str | None = None,
        columns: Sequence[str] | None = None,
        select: Mapping[str, Any] | None = None,
    ) -> None:
        """Open a version's clips. The arguments are those of `open_dataset`."""
        self.version = version.number
        self.splits: dict[str, int] = version.manifest["clips"]
        self._version = version
        self._array_reader = ArrayReader(version, CACHE_BYTES)
        self._row_reader = RowReader(CACHE_BYTES)
        # These are the rows of the version's table that belong to this dataset: all of them, or those of one split.
        self._row_numbers: range | NDArray[np.int64] = range(sum(self.splits.values()))
        if split is not None:
            self._row_numbers = _rows_of_split(version, split)
        self.left_out: dict[str, int] = {}
        if select is not None:
            selected = _select(version, select)
            self._row_numbers = np.intersect1d(self._row_numbers, selected.rows, assume_unique=True)
            self.splits = selected.counts_by_split
            self.left_out = selected.left_out

        stored_columns = self._row_reader.columns(version.table("clips"))
        self._field_names = [name for name in stored_columns if name != "extras" and not name.endswith("_at")]
        self._array_names = list(self._array_reader.columns)
        audiotok_names = [*self._field_names, *self._array_names]
        # A column of the user's table is renamed to table_NAME if audiotok has a column of the same name.
        extra_names = version.manifest["columns"]
        self._new_name_by_extra = rename_clashing_columns(extra_names, lambda name: name in audiotok_names)

        self._selected_columns: list[str] | None = None  # None means all columns.
        self._columns_to_read = tuple(stored_columns)
        if columns is not None:
            available = audiotok_names + [self._new_name_by_extra.get(name, name) for name in extra_names]
            self._select_columns([columns] if isinstance(columns, str) else list(columns), available)

    def _select_columns(self, names: list[str], available: list[str]) -> None:
        """Restrict the dataset to these columns, so that nothing else is read. Raise if one is not `available`."""
        for name in names:
            if name not in available:
                raise AudiotokError(f"Version {self.version} has no column '{name}' (found: {', '.join(available)}).")
        self._selected_columns = names
        self._array_names = [name for name in self._array_names if name in names]
        stored_columns = [self._stored_column_of(name) for name in names]
        self._columns_to_read = tuple(dict.fromkeys(stored_columns))  # without duplicates

    def _stored_column_of(self, name: str) -> str:
        """Return the column of the version's table that must be read to get a clip's value of this name."""
        if name in self._field_names:
            return name
        if name in self._array_names:
            return f"{self._array_reader.columns[name].stage}_at"
        return "extras"

    def __len__(self) -> int:
        return len(self._row_numbers)

    def __getitem__(self, index: int) -> Clip:
        return next(self.take([index]))

    def __iter__(self) -> Iterator[Clip]:
        for start in range(0, len(self), BATCH_ROWS):
            yield from self.take(range(start, min(start + BATCH_ROWS, len(self))))

    def take(self, indexes: Iterable[int]) -> Iterator[Clip]:
        """Yield the clips at these indexes, in this order.

        Each clip combines the user's extra columns, the fields and the arrays, or has only the selected columns if
        there is a selection. The table's rows are read together, and the arrays are read one clip at a time.
        """
        row_numbers = [int(self._row_numbers[operator.index(index)]) for index in indexes]
        for row in self._row_reader.rows(self._version.table("clips"), row_numbers, self._columns_to_read):
            clip = self._parse_extras(row) if "extras" in row else {}
            clip |= {name: row[name] for name in self._field_names if name in row}
            clip |= {name: self._array_reader.of(row, name) for name in self._array_names}
            if self._selected_columns is not None:
                clip = {name: clip.get(name) for name in self._selected_columns}
            yield clip

    def _parse_extras(self, row: dict[str, Any]) -> Clip:
        """Return the values of the user's own table, parsed from a stored row's `extras`.

        A value whose name audiotok also uses is added a second time, as table_NAME. The exception is a column that
        audiotok copies from the user's table, such as `speaker`. Unless columns were selected, it gets no table_NAME if
        the user's value is empty or equals audiotok's.
        """
        extras: Clip = json.loads(row["extras"])
        reads_all_columns = self._selected_columns is None
        for name, new_name in self._new_name_by_extra.items():
            if name not in extras:
                continue
            # TAKEN_FROM_TABLE lists the copied columns. `row[name]` is audiotok's value.
            if reads_all_columns and name in TAKEN_FROM_TABLE and is_redundant_cell(extras[name], row[name]):
                continue
            extras[new_name] = extras[name]
        return extras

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
        """Return a PyTorch `IterableDataset` of one rank's clips.

        Across all ranks and all DataLoader workers, each clip comes exactly once.

        Args:
            rank: The number of this process in distributed training, from 0 to `world_size` - 1.
            world_size: The number of training processes.
            seed: The seed for shuffling. It must be the same on all ranks.
            epoch: The epoch's number. Each epoch has a different order.
            shuffle: If False, the clips come in the dataset's order.
            even: If True, leave out up to `world_size` - 1 clips, so that all ranks have the same number.
            start: The number of clips that this rank has already had in this epoch, in order to resume.
            batch_size: The DataLoader's batch size. With it, the order is the same for any number of workers.
        """
        from audiotok.outputs.dataset.loader import ClipStream  # This imports torch, which is slow.

        return ClipStream(self, rank, world_size, seed, epoch, shuffle, even, start, batch_size)

    def __repr__(self) -> str:
        return f"<audiotok dataset: version {self.version} of {self._version.store}, {len(self)} clips>"

    def empty_caption(self) -> tuple[NDArray[np.float16], NDArray[np.float16]]:
        """Return the text embeddings `text_seq` and `text_pool` of the caption "", for classifier-free guidance."""
        sequence_column = self._version.column("text_seq")
        pooled_column = self._version.column("text_pool")
        if not (sequence_column and pooled_column):
            raise AudiotokError(f"Version {self.version} was made without the clap stage.")
        sequence = self._array_reader.of_empty_caption(sequence_column.name)
        pooled = self._array_reader.of_empty_caption(pooled_column.name)
        return sequence, pooled

    def rejects(self) -> "pd.DataFrame":
        """Return the version's rejected rows from all splits, with the columns source, row, audio, reason, detail."""
        frame: pd.DataFrame = pa.Table.from_batches(rejected_rows(self._version)).to_pandas()
        return frame

    def recordings(self) -> "pd.DataFrame":
        """Return a row for each long recording that was cut into clips.

        A row has the recording's total `seconds`, and how many of them were kept, silent, too short and too long.
        """
        if "recordings" not in self._version.manifest["digests"]:  # `digests` has a hash for each of its tables.
            raise AudiotokError(f"Version {self.version} has no recording that was cut.")
        with files.open_read(self._version.table("recordings")) as file:
            frame: pd.DataFrame = pq.read_table(file).to_pandas()
        return frame


def open_dataset(
    store: str | os.PathLike[str],
    version: int | None = None,
    split: str | None = None,
    columns: Sequence[str] | None = None,
    select: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a dataset for reading.

    Args:
        store: The store's folder or S3 URI.
        version: The version's number. By default, the current version is opened.
        split: The split to read. By default, the clips of all splits are read.
        columns: The keys that each clip should have. Nothing else is read from storage. By default, all are read.
        select: Which clips to take, as in an export's `select`. It chooses among all splits, and then `split` applies.
    """
    return Dataset(Store(store).version(version), split, columns, select)
