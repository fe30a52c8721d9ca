"""NumPy arrays as cells of an Arrow table: raw bytes, with the type and shape in the field's metadata."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def array_field(name: str, dtype: str, shape: tuple[int, ...], varying: int = 0, lengths: str = "") -> pa.Field:
    """A length of -1 is not known beforehand. Where there are several such, each cell starts with its own shape.

    `varying` is how many of the first dimensions differ from result to result. `lengths` names the field that says how
    much of the first dimension is not padding.
    """
    about = {"dtype": np.dtype(dtype).str, "shape": json.dumps(shape), "varying": str(varying), "lengths": lengths}
    return pa.field(name, pa.large_binary(), metadata=about)


def tokens_field(codebook_sizes: Sequence[int]) -> pa.Field:
    return array_field("tokens", "<u2" if max(codebook_sizes) < 1 << 16 else "<u4", (-1, len(codebook_sizes)), 1)


def is_array(field: pa.Field) -> bool:
    return b"dtype" in (field.metadata or {})


def to_cell(field: pa.Field, value: Any) -> Any:
    if not is_array(field):
        return value
    array = np.asarray(value, field.metadata[b"dtype"].decode())
    header = np.array(array.shape, "<i8").tobytes() if field.metadata[b"shape"].count(b"-") > 1 else b""
    return header + array.tobytes()


def from_cell(field: pa.Field, cell: pa.Scalar) -> NDArray[Any]:
    content, shape, start = cell.as_buffer(), json.loads(field.metadata[b"shape"]), 0
    if shape.count(-1) > 1:
        shape, start = np.frombuffer(content, "<i8", len(shape)), 8 * len(shape)
    array: NDArray[Any] = np.frombuffer(content, field.metadata[b"dtype"].decode(), offset=start).reshape(shape).copy()
    return array


def npy_bytes(array: NDArray[Any]) -> bytes:
    """Return the content of a .npy file. NumPy's own writing goes through C, and may miss a full disk."""
    np.save(content := io.BytesIO(), array)
    return content.getvalue()
