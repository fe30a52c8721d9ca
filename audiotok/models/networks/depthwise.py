"""A convolution of each channel by itself, between two Snakes, and the plain way to take it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).square()


@dataclass
class Depthwise:
    """Any of its three steps may be left out. It keeps the length, and pads with zeros."""

    before: Tensor | None = None  # Snake's alpha
    weight: Tensor | None = None  # [taps, channels]
    bias: Tensor | None = None
    dilation: int = 1
    after: Tensor | None = None

    def __call__(self, x: Tensor, live: Tensor | None = None) -> Tensor:
        """`x` is [time, channels]. Its rows that are not `live` lie between two clips, and count as padding."""
        x = x if live is None else x.where(live[:, None], 0)
        x = x if self.before is None else snake(x, self.before)
        if self.weight is not None and self.bias is not None:
            reach, rows = len(self.weight) // 2 * self.dilation, len(x)
            padded, x = functional.pad(x, (0, 0, reach, reach)), self.bias
            for tap, weight in enumerate(self.weight):
                x = x + weight * padded[tap * self.dilation :][:rows]
        return x if self.after is None else snake(x, self.after)
