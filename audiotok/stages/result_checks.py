"""Check that a stage's result can be stored as its schema says, with nothing lost."""

import json
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from audiotok.io.array_cells import is_array
from audiotok.io.user_values import short_repr


def cast_without_loss(value: Any, dtype: str) -> NDArray[Any]:
    """Return an array in another type, or raise ValueError if a value would change. A float may be rounded."""
    given = np.asarray(value)
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biuf":
        raise ValueError("it is not an array of numbers")

    with np.errstate(all="ignore"):
        stored = given.astype(dtype)
        if given.dtype.kind == stored.dtype.kind == "f":
            changed = np.isfinite(given) & ~np.isfinite(stored)
        else:
            changed = (stored != given) | (stored.astype(given.dtype) != given)
    if changed.any():
        raise ValueError(f"{given[changed][0]} does not fit {stored.dtype.name}")
    return stored


def _checked_array(field: pa.Field, value: Any) -> NDArray[Any]:
    array = cast_without_loss(value, field.metadata[b"dtype"].decode())
    shape = json.loads(field.metadata[b"shape"])
    is_flat = array.ndim <= 1 and shape.count(-1) <= 1  # the reader gives it the declared shape
    if is_flat and array.size:
        return array.reshape(shape)
    fits = array.ndim == len(shape) and all(want in (-1, got) for want, got in zip(shape, array.shape, strict=True))
    if not (fits or is_flat):
        raise ValueError(f"its shape is {array.shape}, not {tuple(shape)}")
    return array


def _check_scalar(field: pa.Field, value: Any) -> None:
    stored = pa.scalar(value, field.type).as_py()
    must_be_exact = pa.types.is_integer(field.type) or isinstance(value, numbers.Integral)
    if must_be_exact and stored != value:
        raise ValueError(f"it would be stored as {stored}")


def validate_result(schema: pa.Schema, result: object) -> dict[str, Any]:
    """Return the result with its arrays in their declared types. Otherwise raise ValueError, to say what was given."""
    if not isinstance(result, Mapping):
        raise ValueError(f"{short_repr(result)}, which is not a dict of its columns")

    checked = dict(result)
    for field in schema:
        if field.name not in result:
            raise ValueError(f"no {field.name}, which its schema has")
        value = result[field.name]
        try:
            if is_array(field):
                checked[field.name] = _checked_array(field, value)
            else:
                _check_scalar(field, value)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{short_repr(value)} as {field.name}, which cannot be stored: {error}") from error
    return checked
