"""Read Parquet and Arrow tables, one row group at a time.

Audio that is stored in the table is not copied. Its cell becomes an `EmbeddedAudio`, which says where the audio is:
"COLUMN:ROW_INDEX". An audio column is usually a Hugging Face struct with the fields `bytes` and `path`.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.errors import wrap_parser_errors
from audiotok.ingest.cells import EmbeddedAudio, Row
from audiotok.ingest.formats.row_stream import ReadOptions, RowStream, with_parse_errors
from audiotok.io.row_groups import RowGroups, open_row_groups

SLICE_ROWS = 10_000  # how many rows are converted to Python objects at a time
_FORMAT_NAME = "Parquet or Arrow"


@contextmanager
def open_arrow(uri: str, _options: ReadOptions) -> Iterator[RowStream]:
    """Open a Parquet or Arrow file as a stream of rows."""
    with ExitStack() as stack:
        with wrap_parser_errors(uri, _FORMAT_NAME):
            row_groups = stack.enter_context(open_row_groups(uri))
            audio_columns = [field.name for field in row_groups.schema if _audio_field(field.type)]
            rows = with_parse_errors(_read_rows(row_groups), uri, _FORMAT_NAME)
            table = RowStream(row_groups.schema.names, rows, audio_columns)
        # The yield is outside `wrap_parser_errors`, so that an error in the caller is not blamed on the file.
        yield table


def _read_rows(row_groups: RowGroups) -> Iterator[Row]:
    """Yield every row that has at least one cell that is not null."""
    column_names = row_groups.schema.names
    class_names_by_column = _class_label_names(row_groups.schema)
    first_row_index = 0
    for group_index in range(len(row_groups.sizes)):
        row_group = row_groups.read(group_index, column_names)
        for start in range(0, len(row_group), SLICE_ROWS):
            batch = row_group.slice(start, SLICE_ROWS)
            columns = [
                _column_to_cells(batch[name], name, first_row_index, class_names_by_column.get(name))
                for name in column_names
            ]
            for cells in zip(*columns, strict=True):
                if any(cell is not None for cell in cells):
                    yield dict(zip(column_names, cells, strict=True))
            first_row_index += len(batch)


def _class_label_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each Hugging Face `ClassLabel` column. Its cells hold only indexes into that list."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }


def _column_to_cells(
    column: pa.ChunkedArray, column_name: str, first_row: int, class_names: list[str] | None
) -> list[Any]:
    """Return the cells of the column called `column_name` as Python values.

    Audio becomes an `EmbeddedAudio`, which needs `first_row`: the index in the whole file of the column's first cell.
    If `class_names` is given, each cell is an index into that list, and is replaced with the class name.
    """
    if _audio_field(column.type) or column.type in (pa.binary(), pa.large_binary()):
        return _audio_cells(column, column_name, first_row)
    values: list[Any] = column.to_pylist()
    if not class_names:
        return values
    name_by_index = dict(enumerate(class_names))
    return [name_by_index.get(index) for index in values]


def _audio_cells(column: pa.ChunkedArray, column_name: str, first_row: int) -> list[EmbeddedAudio | str | None]:
    """Return an `EmbeddedAudio` for each cell that holds audio. For any other cell, return its path if it has one.

    `first_row` is the index in the whole file of the column's first cell.
    """
    audio_field = _audio_field(column.type)
    audio = pc.struct_field(column, audio_field) if audio_field else column
    is_filled = audio.is_valid().to_pylist()
    has_paths = "path" in _field_names(column.type)
    paths = pc.struct_field(column, "path").to_pylist() if has_paths else [None] * len(column)
    return [
        EmbeddedAudio(path or column_name, f"{column_name}:{row_index}") if has_audio else path
        for row_index, (has_audio, path) in enumerate(zip(is_filled, paths, strict=True), first_row)
    ]


def _audio_field(dtype: pa.DataType) -> str | None:
    """Return the field of a struct that holds audio: "bytes" for an encoded file, "array" for samples, or None."""
    fields = _field_names(dtype)
    if "bytes" in fields:
        return "bytes"
    if "array" in fields and "sampling_rate" in fields:
        return "array"
    return None


def _field_names(dtype: pa.DataType) -> list[str]:
    return [field.name for field in dtype] if pa.types.is_struct(dtype) else []
