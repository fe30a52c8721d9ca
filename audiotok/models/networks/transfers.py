"""Copies to a GPU and back that run beside its work."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def allocate_host_buffer(samples: int, device: torch.device) -> Tensor:
    """Room on the host, not cleared, from which `sent` needs no further copy."""
    if device.type != "cuda":
        return torch.empty(samples)
    with torch.cuda.device(device):  # pinning opens a context on the current card
        return torch.empty(samples, pin_memory=True)


def copy_to_device(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU on a stream of its own, so that neither the host nor the GPU's present work waits for the copy."""
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.stream(_copy_stream(device)):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(_copy_stream(device))
    tensor.record_stream(computing)
    return tensor


def start_copy_to_host(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Start the copy back to the host. The function waits for that copy alone, and not for work queued after it."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> NDArray[Any]:
        done.synchronize()
        return copy.numpy()

    return wait
