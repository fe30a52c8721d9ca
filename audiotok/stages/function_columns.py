"""Infer and enforce the types of the values that a user's stage function returns.

A column's type is written as a string, so that it can be saved as JSON. It is "float", "int", "bool" or "str" for a
scalar. For an array it is the dtype and the number of dimensions, such as "float32[2]".
"""

import math
import numbers
from typing import Any

import numpy as np
import pyarrow as pa

from audiotok.io.array_cells import array_field
from audiotok.stages.result_checks import NUMERIC_DTYPE_KINDS, cast_without_loss

SCALAR_TYPES = {"float": pa.float64(), "int": pa.int64(), "bool": pa.bool_(), "str": pa.string()}


def infer_column_type(value: Any) -> str:
    """Return the column type for a value, or the name of its Python type if no column can hold it.

    Every number counts as "float", and so does None. A function can easily return 0 where it means 0.0, so one integer
    does not show that the column holds only integers.
    """
    if isinstance(value, str):
        return "str"
    if isinstance(value, bool | np.bool_):
        return "bool"
    if value is None or isinstance(value, numbers.Real):
        return "float"
    try:
        array = np.asarray(value)
    except ValueError:  # nested lists of unequal lengths
        return type(value).__name__
    if array.dtype.kind not in NUMERIC_DTYPE_KINDS:
        return type(value).__name__
    if array.ndim == 0:
        return infer_column_type(array.item())
    return f"{array.dtype.name}[{array.ndim}]"


def is_storable_type(column_type: str) -> bool:
    """Return True if a result of `infer_column_type` is a scalar type or an array type."""
    return column_type in SCALAR_TYPES or "[" in column_type  # only an array type, such as "float32[2]", has a bracket


def _split_array_type(column_type: str) -> tuple[str, str]:
    """Split "float32[2]" into "float32" and "2". The second part is empty if the type is not an array type."""
    dtype, _, ndim = column_type.removesuffix("]").partition("[")
    return dtype, ndim


def column_field(name: str, column_type: str) -> pa.Field:
    """Return the Arrow field for a column. Every dimension of an array may differ in length from clip to clip."""
    if column_type in SCALAR_TYPES:
        return pa.field(name, SCALAR_TYPES[column_type])
    dtype, ndim = _split_array_type(column_type)
    unknown_shape = (-1,) * int(ndim)
    return array_field(name, dtype, unknown_shape, varying=int(ndim))


def convert_to_column_type(value: Any, column_type: str) -> Any:
    """Return a value converted to its column's type. A scalar that is NaN or infinite becomes None.

    Raise TypeError if the value is of another kind, such as text for a number. Raise ValueError if the value is of the
    right kind but the type cannot hold it, such as 70000 for int16.
    """
    value_type = infer_column_type(value)
    if column_type in SCALAR_TYPES:
        return _convert_scalar(value, value_type, column_type)

    dtype, column_ndim = _split_array_type(column_type)
    _, value_ndim = _split_array_type(value_type)
    if value_ndim != column_ndim:
        raise TypeError
    return cast_without_loss(value, dtype)


def _convert_scalar(value: Any, value_type: str, column_type: str) -> Any:
    """Return a value as the Python float, int, bool or str that `column_type` names. NaN and infinity become None.

    `value_type` is the value's inferred type, which is "float" for any number. An "int" column takes a float that is a
    whole number, such as 3.0. Raise TypeError if the types do not match, or ValueError if the value does not fit.
    """
    if isinstance(value, np.generic) or hasattr(value, "ndim"):  # a NumPy scalar, an array or a tensor
        value = value.item()
    if value is None:
        return None

    is_number = value_type == "float"
    if is_number and isinstance(value, int) and column_type in ("int", "float"):
        _check_integer_fits(value, column_type)
    elif is_number and column_type != "str" and not math.isfinite(value):
        return None

    if is_number and column_type == "int" and value == int(value):
        return cast_without_loss(value, "int64").item()
    if value_type != column_type:
        raise TypeError
    if column_type == "str":
        return str(value).encode().decode()  # encoding raises ValueError for an unpaired Unicode surrogate
    if column_type == "float":
        return float(value)
    return bool(value)


def _check_integer_fits(value: int, column_type: str) -> None:
    """Raise ValueError if an integer needs more than 64 bits, or if a "float" column would round it."""
    if abs(value) >= 2**63 or (column_type == "float" and float(value) != value):
        raise ValueError(f"a column of type {column_type} cannot hold it exactly")
