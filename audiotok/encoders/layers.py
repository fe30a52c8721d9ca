"""What the encoders share. Activations are float32, laid out [time, channels]."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from audiotok.errors import AudiotokError

T = TypeVar("T")
R = TypeVar("R")

USUAL_ROWS = 128  # a hint from which oneDNN picks the packed layout
CPU_TILE_CELLS, GPU_TILE_CELLS = 1 << 19, 1 << 24  # the most that one product's input and output hold


def has_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Conv:
    """An unpadded convolution as a matrix product. With one tap it is a linear layer.

    On CPU the product is oneDNN's, with weights packed once: on some processors that is twice as fast as torch's own.
    On a GPU, a product keeps clear of cuDNN, whose convolutions use TF32 unless told not to.

    A library picks its order of summing by a product's shape. So where clips share a batch, the product is `tiled`:
    always taken in tiles of one shape, so that a row's result does not depend on how many others there are.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, stride: int = 1, dilation: int = 1, *, tiled: bool = False
    ) -> None:
        weight = weight if weight.ndim == 3 else weight[:, :, None]  # [out, in, taps]
        self.taps, self.stride, self._dilation = weight.shape[2], stride, dilation
        self._bias = bias
        self._weight = weight.permute(0, 2, 1).flatten(1).contiguous()  # [out, taps * in]
        fit = (CPU_TILE_CELLS if weight.is_cpu else GPU_TILE_CELLS) // sum(self._weight.shape)
        self._tile_rows = max(1 << fit.bit_length() >> 1, USUAL_ROWS) if tiled else None
        if has_onednn(weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, USUAL_ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        windows = x.unfold(0, (self.taps - 1) * self._dilation + 1, self.stride)[:, :, :: self._dilation].mT
        if not (rows := self._tile_rows):
            return self._product(windows.flatten(1).contiguous())
        y = x.new_empty(len(windows), len(self._weight))
        for start in range(0, len(y), rows):
            part = windows[start : start + rows].flatten(1)
            tile = part.contiguous() if len(part) == rows else functional.pad(part, (0, 0, 0, rows - len(part)))
            y[start : start + rows] = self._product(tile)[: len(part)]
        return y

    def with_gelu(self, x: Tensor) -> Tensor:
        """Of a linear layer. oneDNN applies it while the sums are still in registers."""
        if self._tile_rows or not self._weight.is_mkldnn:
            return functional.gelu(self(x))
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "gelu", [], "none")
        return y

    def _product(self, x: Tensor) -> Tensor:
        if not self._weight.is_mkldnn:
            return functional.linear(x.to(self._weight.dtype), self._weight, self._bias).float()
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        return y


class Weights:
    """A checkpoint's tensors by name, and how they are to run. A missing one is an error."""

    def __init__(
        self,
        model: str,
        readers: Mapping[str, Callable[[], Any]],
        device: str,
        precision: str = "float32",
        *,
        packed: bool | None = None,
    ) -> None:
        self.device = torch.device(device)
        # Whether clips go through together. On CPU one clip fills the core, and has its own fast path.
        self.packed = packed or self.device.type != "cpu" or precision != "float32"
        self._model, self._readers, self._dtype = model, readers, getattr(torch, precision)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._readers:
            raise AudiotokError(f"The weights of {self._model} have no tensor {name}.")
        return torch.asarray(self._readers[name](), dtype=torch.float32, device=self.device, copy=True)

    def conv(self, weight: Tensor, bias: Tensor | None = None, stride: int = 1, dilation: int = 1) -> Conv:
        bias = None if bias is None else bias.to(self._dtype)
        return Conv(weight.to(self._dtype), bias, stride, dilation, tiled=self.packed)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def sent(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy to a GPU on a stream of its own, so that neither the host nor the GPU's present work waits for the copy."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.stream(_copy_stream(device)):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(_copy_stream(device))
    tensor.record_stream(computing)
    return tensor


def fetched(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Start the copy back to the host. The function waits for that copy alone, and not for work queued after it."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> NDArray[Any]:
        done.synchronize()
        return copy.numpy()

    return wait


def exact_convolutions() -> AbstractContextManager[object]:
    """cuDNN rounds to TF32, and picks its method by timing, unless told not to."""
    exact = torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False)
    return exact if torch.cuda.is_initialized() else nullcontext()


def one_thread_each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Give each item one of torch's threads: sums that threads share round differently for each count."""
    threads = torch.get_num_threads()
    if threads == 1:
        return list(map(work, items))
    try:
        with ThreadPoolExecutor(threads, initializer=_use_one_thread) as pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(threads)


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call resets its count to the process's, so make that call now
    torch.set_num_threads(1)
