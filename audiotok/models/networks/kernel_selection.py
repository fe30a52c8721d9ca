"""On CUDA an encoder runs on our own kernels, once they have matched the plain path on that very card."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from audiotok.models.networks.precision import exact_float32

T = TypeVar("T")

MIN_COMPUTE_CAPABILITY = 8, 0  # on an older card, such as a T4, Triton does not use the tensor cores
MAX_RELATIVE_ERROR = 1e-4  # relative. Float32's rounding gives under a tenth of it, and float16's ten times as much.


class KernelMismatchError(Exception):
    pass


def check_close(ours: Tensor, plain: Tensor) -> None:
    if not (error := float((ours - plain).norm() / plain.norm().clamp(min=1e-30))) <= MAX_RELATIVE_ERROR:
        raise KernelMismatchError(f"their result is off by {error:.1e}")


def should_use_kernels(device: str) -> bool:
    if torch.device(device).type != "cuda" or os.environ.get("AUDIOTOK_KERNELS") == "0":
        return False
    return torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY


def _checked_or_warning(model: str, build_and_check: Callable[[], T]) -> tuple[T | None, list[str]]:
    try:
        with torch.inference_mode():
            return build_and_check(), []
    except torch.OutOfMemoryError:
        raise
    except ModuleNotFoundError as error:
        why = f"{error.name} is not installed"
    except KernelMismatchError as error:
        why = f"our kernels failed their check: {error}"
    except Exception as error:  # noqa: BLE001  Triton passes on whatever its compilers and the driver raise
        why = f"our kernels did not build: {type(error).__name__}: {str(error).strip()[-200:]}"
    return None, [f"{model} runs on the slower, plain path, since {why}."]


@exact_float32()
def build_fastest(
    model: str, device: str, build: Callable[[bool], T], check: Callable[[T, T], None]
) -> tuple[T, list[str]]:
    """Give an encoder and any warning. `build` is told whether to fuse. `check` gets the fused and the plain one."""
    plain = build(False)
    if not should_use_kernels(device):
        return plain, []

    def build_and_check() -> T:
        check(fused := build(True), plain)
        return fused

    fused, warnings = _checked_or_warning(model, build_and_check)
    return plain if fused is None else fused, warnings


@exact_float32()
def build_fastest_with_one_copy(
    model: str, device: str, build: Callable[[bool], T], trial: Callable[[T], Tensor]
) -> tuple[T, list[str]]:
    """As `fastest`, but with one copy of the weights at a time. The two paths must give the same result of `trial`."""
    if not should_use_kernels(device):
        return build(False), []
    with torch.inference_mode():
        expected = trial(build(False))

    def build_and_check() -> T:
        check_close(trial(fused := build(True)), expected)
        return fused

    fused, warnings = _checked_or_warning(model, build_and_check)
    return build(False) if fused is None else fused, warnings
