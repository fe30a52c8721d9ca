"""How Numba compiles the encoders' loops."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
FloatArray = NDArray[np.float32]
f32 = np.float32


def numba_compiled(function: F) -> F:
    options: dict[str, Any] = {"nogil": True, "fastmath": {"contract", "nnan", "nsz"}, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)  # type: ignore[no-any-return]
    except RuntimeError:  # no folder to cache in
        return numba.njit(**options)(function)  # type: ignore[no-any-return]
