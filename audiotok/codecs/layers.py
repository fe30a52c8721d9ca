"""Layers on activations laid out [time, channels], in float32."""

import math

import torch
from torch import Tensor
from torch.nn import functional

USUAL_ROWS = 128  # a hint from which oneDNN picks the packed layout


class Conv:
    """An unpadded convolution over time, as one matrix product over its windows. With one tap it is a linear layer.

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
