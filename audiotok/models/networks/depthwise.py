"""A depthwise convolution between two Snake activations, in plain torch.

`depthwise_cpu.py` and `kernels/depthwise.py` hold faster implementations of the same layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    """Apply the Snake activation, x + sin²(alpha x) / alpha. `x` is [time, channels], and `alpha` is [channels]."""
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).square()


@dataclass
class Depthwise:
    """A layer that applies Snake, a depthwise convolution and Snake again.

    A step whose tensors are None is skipped. The convolution pads with zeros, and keeps the length of its input.
    """

    alpha_before: Tensor | None = None  # [channels], for the Snake before the convolution
    weight: Tensor | None = None  # [taps, channels]
    bias: Tensor | None = None  # [channels]
    dilation: int = 1
    alpha_after: Tensor | None = None  # [channels], for the Snake after the convolution

    def __call__(self, x: Tensor, in_clip: Tensor | None = None) -> Tensor:
        """Apply the layer to `x` [time, channels].

        When `x` holds several clips, the mask `in_clip` [time] is False for the rows in the gaps between them.
        Those rows count as zero padding.
        """
        if in_clip is not None:
            x = x.where(in_clip[:, None], 0)
        if self.alpha_before is not None:
            x = snake(x, self.alpha_before)
        if self.weight is not None and self.bias is not None:
            # The convolution is the bias plus one shifted, weighted copy of the input for each filter tap.
            num_rows = len(x)
            padding = len(self.weight) // 2 * self.dilation
            padded = functional.pad(x, (0, 0, padding, padding))
            x = self.bias
            for tap, tap_weight in enumerate(self.weight):
                first_row = tap * self.dilation
                x = x + tap_weight * padded[first_row : first_row + num_rows]
        if self.alpha_after is not None:
            x = snake(x, self.alpha_after)
        return x
