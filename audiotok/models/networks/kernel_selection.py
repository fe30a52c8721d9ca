"""Choose between the two implementations of a network: *fused*, on our Triton kernels, and *plain*, on torch alone.

The fused one is used on a CUDA GPU, but only after it has matched the plain one in a check on that same GPU. If the
kernels cannot be built or fail the check, the plain one is used and the user gets a warning.
"""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from audiotok.models.networks.precision import exact_float32

Network = TypeVar("Network")

MIN_COMPUTE_CAPABILITY = 8, 0  # On an older GPU, such as a T4, Triton does not use the tensor cores.
MAX_RELATIVE_ERROR = 1e-4  # Rounding in float32 gives under a tenth of this, and float16 gives ten times as much.
_MAX_ERROR_CHARS = 200  # how much of the end of a build error is quoted in the warning


class KernelMismatchError(Exception):
    """The Triton kernels gave a wrong result in their check."""


def check_close(fused: Tensor, plain: Tensor) -> None:
    """Raise KernelMismatchError if the kernels' result is too far from the plain result, or holds NaN."""
    relative_error = float((fused - plain).norm() / plain.norm().clamp(min=1e-30))
    is_close = relative_error <= MAX_RELATIVE_ERROR  # False for NaN
    if not is_close:
        raise KernelMismatchError(f"their result is off by {relative_error:.1e}")


def should_use_kernels(device: str) -> bool:
    """Return True if the device is a recent enough CUDA GPU, and AUDIOTOK_KERNELS=0 has not turned the kernels off."""
    if torch.device(device).type != "cuda" or os.environ.get("AUDIOTOK_KERNELS") == "0":
        return False
    return torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY


def _try_fused(model: str, build_and_check: Callable[[], Network]) -> tuple[Network | None, list[str]]:
    """Return the fused network and no warnings. If building or checking it fails, return None and a warning."""
    try:
        with torch.inference_mode():
            return build_and_check(), []
    except torch.OutOfMemoryError:
        raise
    except ModuleNotFoundError as error:
        cause = f"{error.name} is not installed"
    except KernelMismatchError as error:
        cause = f"our kernels failed their check: {error}"
    except Exception as error:  # noqa: BLE001  Triton passes on whatever its compilers and the driver raise
        message_end = str(error).strip()[-_MAX_ERROR_CHARS:]
        cause = f"our kernels did not build: {type(error).__name__}: {message_end}"
    return None, [f"{model} runs on the slower, plain path, since {cause}."]


@exact_float32()
def build_fastest(
    model: str, device: str, build: Callable[[bool], Network], check: Callable[[Network, Network], None]
) -> tuple[Network, list[str]]:
    """Return the fastest correct implementation of a network for the device, and any warnings for the user.

    Args:
        model: The model's name, for the warning.
        device: The device that `build` builds the network on.
        build: Builds the fused network when called with True, and the plain one when called with False.
        check: Takes the fused and the plain network, and raises KernelMismatchError if they disagree.
    """
    plain = build(False)
    if not should_use_kernels(device):
        return plain, []

    def build_and_check() -> Network:
        candidate = build(True)
        check(candidate, plain)
        return candidate

    fused, warnings = _try_fused(model, build_and_check)
    if fused is None:
        return plain, warnings
    return fused, warnings


@exact_float32()
def build_fastest_with_one_copy(
    model: str, device: str, build: Callable[[bool], Network], trial: Callable[[Network], Tensor]
) -> tuple[Network, list[str]]:
    """Do the same as `build_fastest` for a large network, with only one copy of its weights in memory at a time.

    `trial` runs a network on a fixed input. The plain network is built, run and freed. Then the fused network is built,
    and its result of `trial` must be close to the plain result.
    """
    if not should_use_kernels(device):
        return build(False), []
    with torch.inference_mode():
        expected = trial(build(False))

    def build_and_check() -> Network:
        candidate = build(True)
        check_close(trial(candidate), expected)
        return candidate

    fused, warnings = _try_fused(model, build_and_check)
    if fused is None:
        return build(False), warnings
    return fused, warnings
