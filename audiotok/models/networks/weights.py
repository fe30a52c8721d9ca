"""Read a checkpoint's tensors, and build layers from them for a given device and precision."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from audiotok.errors import AudiotokError
from audiotok.models.networks.conv import Conv, PlainConv


def choose_conv_class(fused: bool) -> type[Conv]:
    """Return the convolution that runs on our Triton kernel if `fused` is set, and the plain torch one if not."""
    if not fused:
        return PlainConv
    from audiotok.models.networks.kernels.matmul import SplitConv  # imported late, because it needs Triton

    return SplitConv


class Weights:
    """A checkpoint's tensors by name, together with the options for running the network that is built from them.

    Args:
        model: The model's name, for error messages.
        readers: A function for each tensor's name, which reads that tensor.
        device: The device that the tensors are loaded to.
        precision: The name of the dtype for matmuls. Activations stay in float32.
        packed: Run several clips together in one batch, which is called a pack. This is always on, except in float32
            on a CPU. There one clip already fills a core, and single clips have a fast path of their own.
        fused: Run on our Triton kernels in place of torch's operations.
        tiled: In a pack, compute each matmul in tiles of one shape, so that no clip's result depends on the other
            clips. Turn this off for a network whose matmul shapes never depend on the other clips.
    """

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
        self.fused = fused
        self.packed = packed or fused or self.device.type != "cpu" or precision != "float32"
        self._tiled = tiled and self.packed
        self._model_name = model
        self._readers = readers
        self._matmul_dtype = getattr(torch, precision)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Tensor:
        """Return a float32 copy of a tensor on the device. Raise AudiotokError if the checkpoint does not have it."""
        if name not in self._readers:
            raise AudiotokError(f"The weights of {self._model_name} have no tensor {name}.")
        return torch.asarray(self._readers[name](), dtype=torch.float32, device=self.device, copy=True)

    def read_weight_norm(self, name: str) -> Tensor:
        """Return the effective weight of a layer that was saved with weight normalization.

        Older and newer versions of torch save the magnitude and the direction under different names.
        """
        if f"{name}.weight_g" in self:
            magnitude = self[f"{name}.weight_g"]
            direction = self[f"{name}.weight_v"]
        else:
            magnitude = self[f"{name}.parametrizations.weight.original0"]
            direction = self[f"{name}.parametrizations.weight.original1"]
        return torch._weight_norm(direction, magnitude)

    def conv(
        self, weight: Tensor, bias: Tensor | None = None, stride: int = 1, dilation: int = 1, gain: Tensor | None = None
    ) -> Conv:
        """Build a convolution from `weight` [out, in, taps], or a linear layer from `weight` [out, in].

        The layer uses this object's precision, kernels and tiling. `gain` [out] multiplies the layer's output.
        """
        if bias is not None:
            bias = bias.to(self._matmul_dtype)
        conv_class = choose_conv_class(self.fused)
        return conv_class(weight.to(self._matmul_dtype), bias, stride, dilation, gain, tiled=self._tiled)

    normed = read_weight_norm  # the name in audiotok 0.1
