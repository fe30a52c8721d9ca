"""Store NumPy arrays in the cells of an Arrow table.

A cell holds an array's raw bytes. The dtype and the shape are in the metadata of the column's field.
"""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SHAPE_HEADER_DTYPE = np.dtype("<i8")


def array_field(name: str, dtype: str, shape: tuple[int, ...], varying: int = 0, lengths: str = "") -> pa.Field:
    """Return the Arrow field for a column that holds one array in each cell.

    Args:
        name: The column's name.
        dtype: The arrays' NumPy dtype.
        shape: The arrays' shape, with -1 for a length that is not known in advance. One such length can be worked out
            from a cell's size. If there are several, each cell starts with a header that gives its own shape.
        varying: How many of the leading dimensions differ from one array to the next.
        lengths: The name of the column that says how much of the first dimension is data and not padding.
    """
    metadata = {"dtype": np.dtype(dtype).str, "shape": json.dumps(shape), "varying": str(varying), "lengths": lengths}
    return pa.field(name, pa.large_binary(), metadata=metadata)


def tokens_field(codebook_sizes: Sequence[int]) -> pa.Field:
    """Return the field for a codec's tokens, [frames, codebooks]. They take 16 bits each if they fit, or else 32."""
    dtype = "<u2" if max(codebook_sizes) < 1 << 16 else "<u4"
    return array_field("tokens", dtype, (-1, len(codebook_sizes)), varying=1)


def is_array(field: pa.Field) -> bool:
    """Return True if the field was made by `array_field`."""
    return b"dtype" in (field.metadata or {})


def to_cell(field: pa.Field, value: Any) -> Any:
    """Return an array's bytes for a cell of `field`. If the field does not hold arrays, return the value unchanged.

    If the field's shape has several unknown lengths, the bytes start with the array's own shape.
    """
    if not is_array(field):
        return value
    array = np.asarray(value, field.metadata[b"dtype"].decode())
    unknown_lengths = field.metadata[b"shape"].count(b"-")  # Counts each -1 in JSON text such as [-1, 8].
    header = np.array(array.shape, _SHAPE_HEADER_DTYPE).tobytes() if unknown_lengths > 1 else b""
    return header + array.tobytes()


def from_cell(field: pa.Field, cell: pa.Scalar) -> NDArray[Any]:
    """Return a writable copy of the array that `to_cell` stored in a cell."""
    content = cell.as_buffer()
    dtype = field.metadata[b"dtype"].decode()
    shape = json.loads(field.metadata[b"shape"])
    header_bytes = 0
    if shape.count(-1) > 1:  # With several unknown lengths, the cell starts with the array's own shape.
        shape = np.frombuffer(content, _SHAPE_HEADER_DTYPE, len(shape))
        header_bytes = shape.nbytes
    array: NDArray[Any] = np.frombuffer(content, dtype, offset=header_bytes).reshape(shape).copy()
    return array


def npy_bytes(array: NDArray[Any]) -> bytes:
    """Return the content of a .npy file for this array.

    Write these bytes yourself. If `np.save` is given a real file, it writes from C and may not report a full disk.
    """
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
