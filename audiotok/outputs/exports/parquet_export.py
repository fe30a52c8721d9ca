"""Everything, for the Hugging Face ecosystem."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import PositiveInt

from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.base import Export, with_warnings
from audiotok.outputs.exports.dataset_card import hf_split_name as hf_split_name  # it was released under this module
from audiotok.outputs.exports.dataset_card import renaming_warning, unique_hf_split_names, write_parquet_card
from audiotok.outputs.exports.extra_columns import ExtraColumns
from audiotok.outputs.exports.numbered_parts import write_parts
from audiotok.outputs.exports.output_folder import OutputFolder
from audiotok.store.array_reader import ArrayReader
from audiotok.store.stage_columns import Column
from audiotok.store.versions import Version

ROW_GROUP_CLIPS, ROW_GROUP_BYTES = 100, 64 << 20
_FIELDS = {
    "id": pa.string(),
    "audio": pa.string(),
    "captions": pa.list_(pa.string()),
    "speaker": pa.string(),
    "seconds": pa.float64(),
    "start_s": pa.float64(),
    "end_s": pa.float64(),
}


def _lists(values: pa.Array, lengths: Any) -> pa.Array:
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), values)


def _nested(arrays: list[NDArray[Any]]) -> pa.Array:
    """Arrays of one count of dimensions, as one column of nested lists."""
    shapes = np.array([array.shape for array in arrays])
    column = pa.array(np.concatenate([array.ravel() for array in arrays]))
    for depth in reversed(range(shapes.shape[1])):
        column = _lists(column, np.repeat(shapes[:, depth], shapes[:, :depth].prod(axis=1)))
    return column


def _groups(clips: Iterator[Clip], stored: ArrayReader) -> Iterator[list[tuple[Clip, dict[str, NDArray[Any]]]]]:
    """Row groups of clips and their arrays."""
    group, size = [], 0
    for clip in clips:
        group.append((clip, arrays := {name: stored.of(clip, name) for name in stored.columns}))
        size += sum(array.nbytes for array in arrays.values())
        if len(group) == ROW_GROUP_CLIPS or size >= ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class ParquetExport(Export):
    rows_per_file: PositiveInt = 5000
    tensors: Literal["lists", "bytes"] = "lists"

    def lack(self, contents: set[str]) -> str | None:
        return None if "clips" in contents else "`sources`"

    def sample_files(self) -> tuple[str, ...]:
        return ("train-00000.parquet",)

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        fields = _FIELDS | {it.name: it.arrow_type for it in version.columns if not it.is_array}
        suffixes = ("", "_bytes", "_shape", "_dtype") if self.tensors == "bytes" else ("",)
        taken = {*fields, *(name + suffix for name in ArrayReader(version).columns for suffix in suffixes)}
        extras = ExtraColumns(version, taken.__contains__)

        def write_part(path: Path, clips: Iterator[Clip]) -> None:
            stored = ArrayReader(version)
            tables = (table(*zip(*group, strict=True)) for group in _groups(clips, stored))
            first = next(tables)
            with path.open("wb") as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
                writer.write_table(first)
                for group in tables:
                    writer.write_table(group)

        def table(clips: Sequence[Clip], arrays: Sequence[dict[str, NDArray[Any]]]) -> pa.Table:
            columns = {name: pa.array([clip[name] for clip in clips], kind) for name, kind in fields.items()}
            others = list(map(extras.of, clips))
            columns |= {name: pa.array([row[name] for row in others], kind) for name, kind in extras.types.items()}
            for column in (column for column in version.columns if column.is_array):
                columns |= self._array_columns(column, clips, [it[column.name] for it in arrays])
            return pa.table(columns)

        wanted = [
            *fields,
            "split",
            "extras",
            *dict.fromkeys(f"{it.stage}_at" for it in version.columns if it.is_array),
        ]
        names = unique_hf_split_names(version.manifest["clips"])
        clips = ((names[clip["split"]], clip) for clip in version.rows("clips", wanted))
        settings = (
            self.tensors,
            [stage["folder"] for stage in version.stages.values()],
            list(map(str, extras.types.items())),
        )
        count = write_parts(folder, clips, self.rows_per_file, ".parquet", settings, write_part)
        about = (
            "`layout.json` gives each array's type and shape.\nThe `audio` column holds each clip's URI, not its sound."
        )
        write_parquet_card(folder, version, version.manifest["clips"], "clips", about, names)
        summary = with_warnings({"clips": count}, renaming_warning(names))
        return {"arrays": self._describe_arrays(version), "summary": summary}

    def _describe_arrays(self, version: Version) -> dict[str, Any]:
        """A length that varies from clip to clip is None."""
        stored, clip = ArrayReader(version), next(version.rows("clips"), None)
        described = {}
        for name, array in ((name, stored.of(clip, name)) for name in stored.columns) if clip else ():
            column = stored.columns[name]
            shape = [*[None] * column.varying, *array.shape[column.varying :]]
            as_bytes = self.tensors == "bytes"
            dtype = "float32" if as_bytes and array.dtype.kind == "f" else array.dtype.name
            described[name] = {
                "dtype": dtype,
                "shape": shape[1:] if as_bytes and column.lengths and column.per_caption else shape,
            }
        return described

    def _array_columns(self, column: Column, clips: Sequence[Clip], arrays: list[NDArray[Any]]) -> dict[str, pa.Array]:
        name, lengths = column.name, column.lengths if column.per_caption else ""
        if lengths:  # each clip's captions end to end, without their padded positions
            arrays = [
                sequences[np.arange(sequences.shape[1]) < np.array(clip[lengths], int)[:, None]]
                for clip, sequences in zip(clips, arrays, strict=True)
            ]
        if self.tensors == "bytes":
            arrays = [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]
            return {
                f"{name}_bytes": pa.array([array.tobytes() for array in arrays], pa.binary()),
                f"{name}_shape": pa.array([array.shape for array in arrays], pa.list_(pa.int64())),
                f"{name}_dtype": pa.array([array.dtype.name for array in arrays]),
            }
        cells = _nested(arrays)
        if lengths:
            by_caption = _lists(cells.flatten(), [count for clip in clips for count in clip[lengths]])
            cells = _lists(by_caption, [len(clip["captions"]) for clip in clips])
        return {name: cells}
