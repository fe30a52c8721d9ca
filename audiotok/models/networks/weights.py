"""What the encoders share: their weights, and how torch is to run them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from audiotok.errors import AudiotokError
from audiotok.models.networks.conv import Conv, PlainConv
from audiotok.models.networks.precision import exact_float32
from audiotok.models.networks.transfers import copy_to_device as copy_to_device  # it was released under this module
from audiotok.models.networks.transfers import (
    start_copy_to_host as start_copy_to_host,  # it was released under this module
)

T = TypeVar("T")
R = TypeVar("R")


def choose_conv_class(fused: bool) -> type[Conv]:
    if not fused:
        return PlainConv
    from audiotok.models.networks.kernels.matmul import SplitConv  # which needs Triton

    return SplitConv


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
        fused: bool = False,
        tiled: bool = True,
    ) -> None:
        self.device = torch.device(device)
        self.fused = fused  # on our own kernels, in place of torch's
        # Whether clips go through together. On CPU one clip fills the core, and has its own fast path.
        self.packed = packed or fused or self.device.type != "cpu" or precision != "float32"
        self._tiled = tiled and self.packed  # not for a model whose products' shapes depend on no other clip
        self._model, self._readers, self._dtype = model, readers, getattr(torch, precision)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._readers:
            raise AudiotokError(f"The weights of {self._model} have no tensor {name}.")
        return torch.asarray(self._readers[name](), dtype=torch.float32, device=self.device, copy=True)

    def normed(self, name: str) -> Tensor:
        """The weight of a layer under weight norm, in either of torch's spellings."""
        is_older = f"{name}.weight_g" in self
        parts = ("weight_g", "weight_v") if is_older else (f"parametrizations.weight.original{at}" for at in (0, 1))
        gain, direction = (self[f"{name}.{part}"] for part in parts)
        return torch._weight_norm(direction, gain)

    def conv(
        self, weight: Tensor, bias: Tensor | None = None, stride: int = 1, dilation: int = 1, gain: Tensor | None = None
    ) -> Conv:
        bias = None if bias is None else bias.to(self._dtype)
        return choose_conv_class(self.fused)(weight.to(self._dtype), bias, stride, dilation, gain, tiled=self._tiled)


exact_convolutions = exact_float32  # the name that it was released under


def map_with_one_thread_each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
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
