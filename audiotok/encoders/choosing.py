"""On CUDA an encoder runs on our own kernels, once they have matched the plain path on that very card."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

MOST_ERROR = 1e-4  # relative. Float32's rounding gives under a tenth of it, and float16's ten times as much.


class Mismatch(Exception):
    pass


def check_close(ours: Tensor, plain: Tensor) -> None:
    if not (error := float((ours - plain).norm() / plain.norm().clamp(min=1e-30))) <= MOST_ERROR:
        raise Mismatch(f"their result is off by {error:.1e}")


def wants_kernels(device: str) -> bool:
    return torch.device(device).type == "cuda" and os.environ.get("AUDIOTOK_KERNELS") != "0"


def fastest(model: str, device: str, build: Callable[[bool], T], check: Callable[[T, T], None]) -> tuple[T, list[str]]:
    """Give an encoder and any warning. `build` is told whether to fuse. `check` gets the fused and the plain one."""
    plain = build(False)
    if not wants_kernels(device):
        return plain, []
    try:
        with torch.inference_mode():
            check(fused := build(True), plain)
    except torch.OutOfMemoryError:
        raise
    except ModuleNotFoundError as error:
        why = f"{error.name} is not installed"
    except Mismatch as error:
        why = f"our kernels failed their check: {error}"
    except Exception as error:  # noqa: BLE001  Triton passes on whatever its compilers and the driver raise
        why = f"our kernels did not build: {type(error).__name__}: {str(error).strip()[-200:]}"
    else:
        return fused, []
    return plain, [f"{model} runs on the slower, plain path, since {why}."]
