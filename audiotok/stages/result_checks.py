"""Check that a stage's result can be stored in the types of its Arrow schema without losing information.

A stage's *result* is a dict of column values for one clip or caption. A field that holds arrays declares their dtype
and shape in its metadata.
"""

import json
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from audiotok.io.array_cells import is_array
from audiotok.io.user_values import short_repr

NUMERIC_DTYPE_KINDS = "biuf"  # NumPy's codes for bool, signed integer, unsigned integer and float
_ANY_LENGTH = -1  # marks a dimension of a declared shape that may have any length


def cast_without_loss(value: Any, dtype: str) -> NDArray[Any]:
    """Return `value` as an array of `dtype`, or raise ValueError if the cast would change an element.

    A cast from one float type to another may round, but may not overflow to infinity.
    """
    original = np.asarray(value)
    if original.dtype == dtype:
        return original
    if original.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise ValueError("it is not an array of numbers")

    with np.errstate(all="ignore"):
        converted = original.astype(dtype)
        if original.dtype.kind == converted.dtype.kind == "f":
            changed = np.isfinite(original) & ~np.isfinite(converted)
        else:
            # Comparing two dtypes may itself round, as int64 and float64 do. So also compare after casting back.
            round_trip = converted.astype(original.dtype)
            changed = (converted != original) | (round_trip != original)
    if changed.any():
        raise ValueError(f"{original[changed][0]} does not fit {converted.dtype.name}")
    return converted


def _validate_array(field: pa.Field, value: Any) -> NDArray[Any]:
    """Return `value` in the dtype and shape that the field's metadata declares, or raise ValueError."""
    array = cast_without_loss(value, field.metadata[b"dtype"].decode())
    declared_shape = json.loads(field.metadata[b"shape"])

    # A flat array is accepted if the declared shape has at most one unknown length, since readers can reshape it.
    if array.ndim <= 1 and declared_shape.count(_ANY_LENGTH) <= 1:
        return array.reshape(declared_shape) if array.size else array
    if not _matches_shape(array.shape, declared_shape):
        raise ValueError(f"its shape is {array.shape}, not {tuple(declared_shape)}")
    return array


def _matches_shape(shape: tuple[int, ...], declared_shape: list[int]) -> bool:
    """Return True if `shape` equals `declared_shape`, in which -1 matches any length."""
    if len(shape) != len(declared_shape):
        return False
    return all(declared in (_ANY_LENGTH, length) for length, declared in zip(shape, declared_shape, strict=True))


def _check_scalar(field: pa.Field, value: Any) -> None:
    """Raise an error if the field's type cannot hold `value`. Rounding is allowed only from one float to another."""
    stored = pa.scalar(value, field.type).as_py()
    must_be_exact = pa.types.is_integer(field.type) or isinstance(value, numbers.Integral)
    if must_be_exact and stored != value:
        raise ValueError(f"it would be stored as {stored}")


def validate_result(schema: pa.Schema, result: object) -> dict[str, Any]:
    """Return a copy of a stage's result with its arrays in their declared types.

    Raise ValueError if the result does not fit the schema. The message completes the sentence "The stage gave ...".
    """
    if not isinstance(result, Mapping):
        raise ValueError(f"{short_repr(result)}, which is not a dict of its columns")

    validated = dict(result)
    for field in schema:
        if field.name not in result:
            raise ValueError(f"no {field.name}, which its schema has")
        value = result[field.name]
        try:
            if is_array(field):
                validated[field.name] = _validate_array(field, value)
            else:
                _check_scalar(field, value)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{short_repr(value)} as {field.name}, which cannot be stored: {error}") from error
    return validated
