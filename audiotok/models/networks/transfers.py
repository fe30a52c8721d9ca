"""Copy data to a GPU and back, while the GPU goes on computing. Every function here also works on a CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one CUDA stream that is used for copies to this device."""
    return torch.cuda.Stream(device)


def allocate_host_buffer(samples: int, device: torch.device) -> Tensor:
    """Return an uninitialized host tensor [samples], to be filled and passed to `copy_to_device`.

    For a GPU the memory is pinned, which saves `copy_to_device` an extra copy.
    """
    if device.type != "cuda":
        return torch.empty(samples)
    with torch.cuda.device(device):  # Pinning opens a CUDA context on the current GPU, so select the right one.
        return torch.empty(samples, pin_memory=True)


def copy_to_device(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Return the array as a tensor on the device.

    A copy to a GPU runs on a separate stream. Neither the host nor the work that is already queued waits for it.
    """
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.stream(_copy_stream(device)):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(_copy_stream(device))
    tensor.record_stream(compute_stream)  # stops torch from reusing the memory while that stream still needs it
    return tensor


def start_copy_to_host(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Start copying a tensor to the host, and return a function that waits for the copy and returns the array.

    That function does not wait for any GPU work that was queued after the copy.
    """
    if not tensor.is_cuda:
        return tensor.cpu().numpy  # the method itself, which the caller calls later
    host_tensor = tensor.to("cpu", non_blocking=True)
    copy_done = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_array() -> NDArray[Any]:
        copy_done.synchronize()
        return host_tensor.numpy()

    return wait_for_array
