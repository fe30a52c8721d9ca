"""Parquet and Arrow, a row group at a time. Embedded audio stays where it is, and its rows get its place."""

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

SLICE_ROWS = 10_000
_KINDS = "Parquet or Arrow"


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Hugging Face stores a class label as a number, and the names in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}


def _parts(kind: pa.DataType) -> list[str]:
    return [field.name for field in kind] if pa.types.is_struct(kind) else []


def _sound_part(kind: pa.DataType) -> str | None:
    """Of a struct that holds audio: a file's bytes, or samples."""
    parts = _parts(kind)
    return "bytes" if "bytes" in parts else "array" if {"array", "sampling_rate"} <= set(parts) else None


def _values(column: pa.ChunkedArray, name: str, first_row: int, classes: list[str] | None) -> list[Any]:
    parts = _parts(column.type)
    if (sound := _sound_part(column.type)) or column.type in (pa.binary(), pa.large_binary()):
        filled = (pc.struct_field(column, sound) if sound else column).is_valid().to_pylist()
        paths = pc.struct_field(column, "path").to_pylist() if "path" in parts else [None] * len(column)
        return [
            EmbeddedAudio(path or name, f"{name}:{row}") if has_bytes else path
            for row, (has_bytes, path) in enumerate(zip(filled, paths, strict=True), first_row)
        ]
    values: list[Any] = column.to_pylist()
    return list(map(dict(enumerate(classes)).get, values)) if classes else values


def _rows(groups: RowGroups) -> Iterator[Row]:
    names, classes = groups.schema.names, _class_names(groups.schema)
    row = 0
    for group in range(len(groups.sizes)):
        table = groups.read(group, names)
        for start in range(0, len(table), SLICE_ROWS):
            part = table.slice(start, SLICE_ROWS)
            columns = [_values(part[name], name, row, classes.get(name)) for name in names]
            for cells in zip(*columns, strict=True):
                if any(cell is not None for cell in cells):
                    yield dict(zip(names, cells, strict=True))
            row += len(part)


@contextmanager
def open_arrow(uri: str, _hints: ReadOptions) -> Iterator[RowStream]:
    with ExitStack() as stack:
        with wrap_parser_errors(uri, _KINDS):
            groups = stack.enter_context(open_row_groups(uri))
            embedded = [field.name for field in groups.schema if _sound_part(field.type)]
            table = RowStream(groups.schema.names, with_parse_errors(_rows(groups), uri, _KINDS), embedded)
        yield table
