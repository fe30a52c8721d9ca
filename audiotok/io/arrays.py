"""NumPy arrays as cells of an Arrow table: raw bytes, with the type and shape in the field's metadata."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def array_field(name: str, dtype: str, shape: tuple[int, ...]) -> pa.Field:
    """One length of `shape` may be -1."""
    return pa.field(name, pa.large_binary(), metadata={"dtype": np.dtype(dtype).str, "shape": json.dumps(shape)})


def tokens_field(codebook_sizes: Sequence[int]) -> pa.Field:
    return array_field("tokens", "<u2" if max(codebook_sizes) < 1 << 16 else "<u4", (-1, len(codebook_sizes)))


def is_array(field: pa.Field) -> bool:
    return b"dtype" in (field.metadata or {})


def to_cell(field: pa.Field, value: Any) -> Any:
    return np.asarray(value, field.metadata[b"dtype"].decode()).tobytes() if is_array(field) else value


def from_cell(field: pa.Field, cell: pa.Scalar) -> NDArray[Any]:
    flat = np.frombuffer(cell.as_buffer(), field.metadata[b"dtype"].decode())
    array: NDArray[Any] = flat.reshape(json.loads(field.metadata[b"shape"])).copy()
    return array
