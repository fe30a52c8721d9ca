"""The options with which Numba compiles the CPU loops of our networks and of the text aligner."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
FloatArray = NDArray[np.float32]
f32 = np.float32  # In a compiled loop, wrap each constant in this. A bare Python float would make the result float64.


def numba_compiled(function: F) -> F:
    """Compile a function with Numba at its first call, and cache the machine code on disk if possible."""
    options: dict[str, Any] = {
        "nogil": True,
        # Allow fused multiply-adds, and ignore NaN and the sign of zero. The compiler may not reorder sums.
        "fastmath": {"contract", "nnan", "nsz"},
        "error_model": "numpy",  # no check for division by zero
    }
    try:
        return numba.njit(cache=True, **options)(function)  # type: ignore[no-any-return]
    except RuntimeError:  # Numba found no writable folder for its cache.
        return numba.njit(**options)(function)  # type: ignore[no-any-return]
