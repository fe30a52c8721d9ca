"""Read a published version."""

import json
import operator
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from audiotok.errors import AudiotokError
from audiotok.store.shards import RowReader
from audiotok.store.versions import Store, Version, read_batches

if TYPE_CHECKING:
    import pandas as pd

Clip = dict[str, Any]

# Each array, and the stage that makes it. `clap` makes one for each caption.
ARRAYS = {"mel": "mel", "tokens": "codec", "text_seq": "clap", "text_pool": "clap", "audio_embedding": "clap_audio"}
REJECT_COLUMNS = ["source", "row", "audio", "reason", "detail"]


class Results:
    """The arrays that a version's rows point at."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self._reader = RowReader()
        self.names = [name for name, stage in ARRAYS.items() if stage in version.manifest["stages"]]

    def at(self, stage: str, at: dict[str, Any], name: str) -> NDArray[Any]:
        return self._reader.array(*self._version.place(stage, at), name)

    def of(self, clip: Clip, name: str) -> NDArray[Any]:
        stage = ARRAYS[name]
        at = clip[f"{stage}_at"]
        if name == "tokens":  # stored narrower, but users add offsets to them, and torch has no arithmetic on uint16
            return self.at(stage, at, name).astype(np.int32)
        if stage != "clap":
            return self.at(stage, at, name)
        return np.stack([self.at(stage, one, name) for one in at]) if at else self.of_empty_caption(name)[None][:0]

    def of_empty_caption(self, name: str) -> NDArray[Any]:
        return self.at("clap", self._version.stages["clap"]["empty_caption_at"], name)


def rejected_rows(version: Version) -> Iterator[pa.RecordBatch]:
    for batch in read_batches(version.table("ledger"), REJECT_COLUMNS):
        yield batch.filter(batch["reason"].is_valid())


class Dataset:
    """One version's clips, in the tables' row order. It holds no file open, so it can be pickled and forked."""

    def __init__(self, version: Version, split: str | None = None) -> None:
        self.version = version.number
        self.splits: dict[str, int] = version.manifest["clips"]
        self._version = version
        self._results = Results(version)
        self._reader = RowReader()
        self._rows: range | NDArray[np.int64] = range(sum(self.splits.values()))
        if split is not None:
            if split not in {*self.splits, *version.manifest["recipe"]["splits"]}:
                raise AudiotokError(f"Version {self.version} has no split '{split}' (found: {', '.join(self.splits)}).")
            chosen = (pc.equal(batch["split"], split) for batch in read_batches(version.table("clips"), ["split"]))
            self._rows = np.flatnonzero(pa.chunked_array(chosen, pa.bool_()))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Clip:
        [clip] = self._reader.row(self._version.table("clips"), int(self._rows[operator.index(index)])).to_pylist()
        arrays = {name: self._results.of(clip, name) for name in self._results.names}
        fields = {name: value for name, value in clip.items() if name != "extras" and not name.endswith("_at")}
        return dict(json.loads(clip["extras"])) | fields | arrays

    def __iter__(self) -> Iterator[Clip]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<audiotok dataset: version {self.version} of {self._version.store}, {len(self)} clips>"

    def empty_caption(self) -> tuple[NDArray[np.float16], NDArray[np.float16]]:
        """The `text_seq` and `text_pool` of "", for classifier-free guidance."""
        if "text_seq" not in self._results.names:
            raise AudiotokError(f"Version {self.version} was made without the clap stage.")
        return self._results.of_empty_caption("text_seq"), self._results.of_empty_caption("text_pool")

    def rejects(self) -> "pd.DataFrame":
        """Every rejected row of the version, whatever the split: source, row, audio, reason, detail."""
        frame: pd.DataFrame = pa.Table.from_batches(rejected_rows(self._version)).to_pandas()
        return frame


def open_dataset(store: str | os.PathLike[str], version: int | None = None, split: str | None = None) -> Dataset:
    """Open a store's current version, or the one of that number."""
    return Dataset(Store(store).version(version), split)
