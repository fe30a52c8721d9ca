"""The `parquet` export, which writes every column of every clip to files that Hugging Face `datasets` can load.

A clip's columns are its own fields, the extra columns of the user's table, and the results of the recipe's stages, such
as tokens or embeddings. A version's table holds only the location of each array in the store, in a `STAGE_at` column.

A version is one immutable snapshot of a dataset, and its manifest is the JSON file that describes it. The store is the
folder that keeps a dataset's versions and arrays. A stage is a computation that runs on every clip, such as a codec. A
row group is a block of rows in a Parquet file. A dataset card is a README.md that tells `datasets` which files belong
to which split. An export's layout.json lists its files and the options that they were written with.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import PositiveInt

from audiotok.outputs.dataset.dataset import Clip
from audiotok.outputs.exports.audio.parts_with_audio import RowWithAudio, write_parts_with_audio
from audiotok.outputs.exports.audio.write_clips import describe_clip_audio
from audiotok.outputs.exports.base import Export, with_warnings
from audiotok.outputs.exports.card_fields import CardFields
from audiotok.outputs.exports.dataset_card import hf_split_name as hf_split_name  # Plug-ins import it from here.
from audiotok.outputs.exports.dataset_card import renaming_warning, unique_hf_split_names, write_parquet_card
from audiotok.outputs.exports.embedded_audio import (
    AUDIO_TYPE,
    MAX_FILE_AUDIO_BYTES,
    SCHEMA_METADATA,
    describe_row_audio,
    with_audio_cell,
)
from audiotok.outputs.exports.extra_columns import ExtraColumns
from audiotok.outputs.exports.local_paths import LocalPathRemover, without_model_folder
from audiotok.outputs.exports.numbered_parts import changed_parts, write_parts
from audiotok.outputs.exports.output_folder import OutputFolder
from audiotok.recipe.column_names import is_recognized_column
from audiotok.store.array_reader import ArrayReader
from audiotok.store.stage_columns import Column
from audiotok.store.versions import Version

# A row group ends when it reaches either limit.
ROW_GROUP_CLIPS = 100
ROW_GROUP_BYTES = 64 << 20

_CLIP_FIELD_TYPES = {
    "id": pa.string(),
    "audio": pa.string(),
    "captions": pa.list_(pa.string()),
    "speaker": pa.string(),
    "seconds": pa.float64(),
    "start_s": pa.float64(),
    "end_s": pa.float64(),
}
_ARRAYS_TEXT = "`layout.json` gives each array's type and shape."
_LOCATED_AUDIO_TEXT = "The `audio` column holds each clip's URI, not its sound."
_EMBEDDED_AUDIO_TEXT = "The `audio` column holds each clip's sound, as mono 16-bit FLAC."

_RowGroup = list[tuple[Clip, dict[str, NDArray[Any]]]]  # each clip, with its arrays by column name


class ParquetExport(Export):
    """The export of all columns to files named SPLIT-NUMBER.parquet, with a dataset card."""

    rows_per_file: PositiveInt = 5000
    # An array is written as nested lists, or as the three columns NAME_bytes, NAME_shape and NAME_dtype.
    tensors: Literal["lists", "bytes"] = "lists"
    embed_audio: bool = False  # Write each clip's sound in place of its location, and leave out all local paths.
    card: CardFields | None = None

    added_options = ("embed_audio", "card")

    def lack(self, contents: set[str]) -> str | None:
        """Return a phrase that names what the export needs and the recipe lacks, or None if nothing is missing.

        `contents` names what the recipe produces, such as "clips", "pairs", "codec" or "mel".
        """
        return None if "clips" in contents else "`sources`"

    def sample_files(self) -> tuple[str, ...]:
        return ("train-00000.parquet",)

    def write(self, version: Version, folder: OutputFolder) -> dict[str, Any]:
        """Write the Parquet files that have changed, and the dataset card.

        Return the keys to add to layout.json: `arrays`, with each array's dtype and shape, and `summary`.
        """
        extras = self._find_extra_columns(version)
        clip_counts = version.manifest["clips"]
        split_names = unique_hf_split_names(clip_counts)
        path_remover = LocalPathRemover()
        rows = ((split_names[clip["split"]], clip) for clip in self._read_clips(version, path_remover))

        # A file is written again if its rows or these settings change.
        # A stage's folder in the store changes whenever its model or its options do.
        stage_folders = [stage["folder"] for stage in version.stages.values()]
        extra_types = [str(name_and_type) for name_and_type in extras.types.items()]
        settings = (self.tensors, stage_folders, extra_types)

        if self.embed_audio:
            parts = changed_parts(folder, rows, self.rows_per_file, ".parquet", settings, self._weigh_audio)
            write_with_audio = partial(self._write_file_with_audio, version, extras)
            write_parts_with_audio(folder, parts, describe_row_audio, write_with_audio)
        else:
            write_file = partial(self._write_file, version, extras)
            write_parts(folder, rows, self.rows_per_file, ".parquet", settings, write_file)
        clip_count = sum(clip_counts.values())
        card_text = f"{_ARRAYS_TEXT}\n{_EMBEDDED_AUDIO_TEXT if self.embed_audio else _LOCATED_AUDIO_TEXT}"
        write_parquet_card(folder, version, clip_counts, "clips", card_text, split_names, self.card)
        summary = with_warnings({"clips": clip_count}, renaming_warning(split_names), path_remover.warning())
        return {"arrays": self._describe_arrays(version), "summary": summary}

    def _find_extra_columns(self, version: Version) -> ExtraColumns:
        """Return the columns of the user's table, renamed where their names are taken."""
        used_names = self._reserved_column_names(version)

        def is_taken(name: str) -> bool:
            # Embedded audio can be read back as a source, where a column such as `start` would cut it a second time.
            return name in used_names or (self.embed_audio and is_recognized_column(name))

        return ExtraColumns(version, is_taken)

    def _read_clips(self, version: Version, path_remover: LocalPathRemover) -> Iterator[Clip]:
        """Yield each clip's fields. With `embed_audio`, its `audio` is a `ClipAudio`."""
        location_columns = dict.fromkeys(f"{column.stage}_at" for column in version.columns if column.is_array)
        names = [*_non_array_types(version), "split", "extras", *location_columns]
        if not self.embed_audio:
            yield from version.rows("clips", names)
            return
        for clip in version.rows("clips", [*names, "cell", "content", "sample_rate"]):
            audio = describe_clip_audio(version, clip, clip["sample_rate"], "flac")
            # `audio_signature` is never written. It is part of the row so that the file's signature depends on it.
            yield path_remover.without_paths(clip) | {"audio": audio, "audio_signature": audio.signature}

    def _weigh_audio(self, clip: Clip) -> float:
        """Return how many of a file's `rows_per_file` a clip takes up. Long embedded audio takes more than one."""
        pcm_bytes: float = 2 * clip["sample_rate"] * clip["seconds"]
        return max(1, self.rows_per_file * pcm_bytes / MAX_FILE_AUDIO_BYTES)

    def _describe_stage(self, stage: dict[str, Any]) -> dict[str, Any]:
        description = super()._describe_stage(stage)
        return without_model_folder(description) if self.embed_audio else description

    def _plain_column_types(self, version: Version) -> dict[str, pa.DataType]:
        """Return the type of each column that is neither an array nor from the user's table."""
        types = _non_array_types(version)
        if self.embed_audio:  # The audio is already cut to its span.
            del types["start_s"], types["end_s"]
            types["audio"] = AUDIO_TYPE
        return types

    def _reserved_column_names(self, version: Version) -> set[str]:
        """Return the column names that the export uses itself, which a column of the user's table cannot have."""
        names = set(_non_array_types(version))
        for column in version.columns:
            if column.is_array:
                names.add(column.name)
                if self.tensors == "bytes":
                    names.update(column.name + suffix for suffix in ("_bytes", "_shape", "_dtype"))
        return names

    def _write_file_with_audio(
        self, version: Version, extras: ExtraColumns, path: Path, rows: Iterator[RowWithAudio]
    ) -> None:
        clips = (with_audio_cell(clip, audio_path) for clip, audio_path in rows)
        self._write_file(version, extras, path, clips)

    def _write_file(self, version: Version, extras: ExtraColumns, path: Path, clips: Iterator[Clip]) -> None:
        """Write these clips and their arrays to one Parquet file, one row group at a time."""
        row_groups = _read_row_groups(clips, ArrayReader(version))
        tables = (self._build_table(version, extras, row_group) for row_group in row_groups)
        first_table = next(tables)  # The writer needs its schema. A file always has at least one clip.
        with path.open("wb") as file, pq.ParquetWriter(file, first_table.schema, compression="zstd") as writer:
            writer.write_table(first_table)
            for table in tables:
                writer.write_table(table)

    def _build_table(self, version: Version, extras: ExtraColumns, row_group: _RowGroup) -> pa.Table:
        """Return one row group as a table: plain values first, then the user's extra columns, and then the arrays."""
        clips = [clip for clip, _ in row_group]
        columns = {}
        for name, column_type in self._plain_column_types(version).items():
            columns[name] = pa.array([clip[name] for clip in clips], column_type)

        extra_rows = [extras.of(clip) for clip in clips]
        for name, column_type in extras.types.items():
            columns[name] = pa.array([row[name] for row in extra_rows], column_type)

        for column in version.columns:
            if column.is_array:
                arrays = [arrays_by_name[column.name] for _, arrays_by_name in row_group]
                columns |= self._array_columns(column, clips, arrays)
        return pa.table(columns, metadata=SCHEMA_METADATA if self.embed_audio else None)

    def _array_columns(self, column: Column, clips: Sequence[Clip], arrays: list[NDArray[Any]]) -> dict[str, pa.Array]:
        """Convert one array for each clip to Arrow columns, and return those by name.

        The result is one column of nested lists, or with `tensors: bytes` the three columns NAME_bytes, NAME_shape and
        NAME_dtype. If an array has a padded sequence for each caption, the padding is removed first.
        `clip[column.lengths]` has the real length of each of those sequences.
        """
        has_padding = _has_padded_captions(column)
        if has_padding:
            arrays = [_remove_padding(array, clip[column.lengths]) for clip, array in zip(clips, arrays, strict=True)]
        if self.tensors == "bytes":
            return _as_bytes_columns(column.name, arrays)

        cells = _as_nested_lists(arrays)
        if has_padding:  # Regroup [clips, positions, width] as [clips, captions, positions, width].
            caption_lengths = [length for clip in clips for length in clip[column.lengths]]
            by_caption = _group_into_lists(cells.flatten(), caption_lengths)
            cells = _group_into_lists(by_caption, [len(clip["captions"]) for clip in clips])
        return {column.name: cells}

    def _describe_arrays(self, version: Version) -> dict[str, Any]:
        """Return the exported `dtype` and `shape` of each array column. A dimension that varies by clip is None."""
        array_reader = ArrayReader(version)
        first_clip = next(version.rows("clips"), None)
        if not first_clip:
            return {}

        descriptions = {}
        for name, column in array_reader.columns.items():
            array = array_reader.of(first_clip, name)
            dtype = array.dtype.name
            # `varying` is the number of leading dimensions whose size differs from clip to clip.
            shape = [None] * column.varying + list(array.shape[column.varying :])
            if self.tensors == "bytes" and array.dtype.kind == "f":
                dtype = "float32"
            if self.tensors == "bytes" and _has_padded_captions(column):
                shape = shape[1:]  # The captions are concatenated, so they have no dimension of their own.
            descriptions[name] = {"dtype": dtype, "shape": shape}
        return descriptions


def _non_array_types(version: Version) -> dict[str, pa.DataType]:
    """Return the Arrow type of each of a clip's own fields, and of each stage's result that is not an array."""
    stage_types = {column.name: column.arrow_type for column in version.columns if not column.is_array}
    return _CLIP_FIELD_TYPES | stage_types


def _read_row_groups(clips: Iterator[Clip], array_reader: ArrayReader) -> Iterator[_RowGroup]:
    """Read each clip's arrays from the store, and yield the clips with their arrays, one row group at a time."""
    row_group: _RowGroup = []
    group_bytes = 0
    for clip in clips:
        arrays = {name: array_reader.of(clip, name) for name in array_reader.columns}
        row_group.append((clip, arrays))
        group_bytes += sum(array.nbytes for array in arrays.values())
        if isinstance(clip["audio"], dict):  # The audio is embedded.
            group_bytes += len(clip["audio"]["bytes"])
        if len(row_group) == ROW_GROUP_CLIPS or group_bytes >= ROW_GROUP_BYTES:
            yield row_group
            row_group = []
            group_bytes = 0
    if row_group:
        yield row_group


def _has_padded_captions(column: Column) -> bool:
    """Return True if a clip's array in this column has one padded sequence for each caption.

    Only a padded column has `lengths`, which names the column with the sequences' real lengths.
    """
    return column.per_caption and bool(column.lengths)


def _remove_padding(sequences: NDArray[Any], lengths: list[int]) -> NDArray[Any]:
    """Concatenate sequences [captions, positions, width] without their padding, giving [sum(lengths), width]."""
    is_real = np.arange(sequences.shape[1]) < np.array(lengths, int)[:, None]  # [captions, positions]
    return sequences[is_real]


def _as_bytes_columns(name: str, arrays: list[NDArray[Any]]) -> dict[str, pa.Array]:
    """Return the columns NAME_bytes, NAME_shape and NAME_dtype. Floats of any width are written as float32."""
    arrays = [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]
    return {
        f"{name}_bytes": pa.array([array.tobytes() for array in arrays], pa.binary()),
        f"{name}_shape": pa.array([array.shape for array in arrays], pa.list_(pa.int64())),
        f"{name}_dtype": pa.array([array.dtype.name for array in arrays]),
    }


def _as_nested_lists(arrays: list[NDArray[Any]]) -> pa.Array:
    """Return a column of nested lists with one cell for each array. All must have the same number of dimensions."""
    shapes = np.array([array.shape for array in arrays])  # [arrays, dimensions]
    column = pa.array(np.concatenate([array.ravel() for array in arrays]))
    # Group the flat values into lists, starting with the innermost axis. For the shapes (2, 3) and (1, 3), axis 1
    # gives lists of the lengths [3, 3, 3], and axis 0 then groups those lists by the lengths [2, 1].
    for axis in reversed(range(shapes.shape[1])):
        lists_per_array = shapes[:, :axis].prod(axis=1)
        list_lengths = np.repeat(shapes[:, axis], lists_per_array)
        column = _group_into_lists(column, list_lengths)
    return column


def _group_into_lists(values: pa.Array, lengths: Any) -> pa.Array:
    """Split `values` into consecutive lists of the given lengths."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values)
