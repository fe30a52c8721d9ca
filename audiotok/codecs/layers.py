"""What the codecs that run on torch share."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.errors import AudiotokError
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.tensors import open_tensors

T = TypeVar("T")
R = TypeVar("R")

USUAL_ROWS = 128  # a hint from which oneDNN picks the packed layout


class Weights:
    """A checkpoint's tensors by name, in float32. A missing one is an error."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.device = torch.device(device)
        self._model = checkpoint.model
        self._tensors = open_tensors(checkpoint.paths())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise AudiotokError(f"The weights of {self._model} have no tensor {name}.")
        return torch.tensor(self._tensors[name].read(), dtype=torch.float32, device=self.device)


def exact_convolutions() -> AbstractContextManager[object]:
    """cuDNN rounds to TF32, and picks its method by timing, unless told not to."""
    exact = torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False)
    return exact if torch.cuda.is_initialized() else nullcontext()


def one_thread_each(encode: Callable[[T], R], clips: Sequence[T], device: str) -> list[R]:
    """On CPU, give each clip one of torch's threads: sums that threads share round differently for each count."""
    threads = torch.get_num_threads()
    encode = torch.inference_mode()(encode)
    if threads == 1 or device != "cpu":
        with exact_convolutions():
            return list(map(encode, clips))
    try:
        with ThreadPoolExecutor(threads, initializer=_use_one_thread) as pool:
            return list(pool.map(encode, clips))
    finally:
        torch.set_num_threads(threads)


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call resets its count to the process's, so make that call now
    torch.set_num_threads(1)


class Conv:
    """An unpadded convolution on [time, channels], as one matrix product. With one tap it is a linear layer.

    On CPU the product is oneDNN's, with weights packed once: on some processors that is twice as fast as torch's own.
    On a GPU, a product keeps clear of cuDNN, whose convolutions use TF32 unless told not to.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> None:
        weight = weight if weight.ndim == 3 else weight[:, :, None]  # [out, in, taps]
        self.taps = weight.shape[2]
        self.stride = stride
        self._bias = bias
        self._weight = weight.permute(0, 2, 1).flatten(1).contiguous()  # [out, taps * in]
        if weight.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, USUAL_ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        windows = x.flatten().unfold(0, self.taps * x.shape[1], self.stride * x.shape[1]).contiguous()
        if not self._weight.is_mkldnn:
            return functional.linear(windows, self._weight, self._bias)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(windows, self._weight, self._bias, "none", [], "")
        return y


def elu(x: Tensor, out: Tensor) -> Tensor:
    """ELU as max(x, exp(min(x, 0)) - 1). On CPU these five passes take half the time of torch's one."""
    if not x.is_cpu:
        return out.copy_(functional.elu(x))
    torch.clamp(x, max=0, out=out).mul_(math.log2(math.e)).exp2_().sub_(1)
    return torch.maximum(x, out, out=out)
