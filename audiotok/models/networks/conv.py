"""A convolution with the steps around it, and the plain way to take it. Activations are float32, [time, channels]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]  # of each value by itself, and 0 at 0

TYPICAL_ROWS = 128  # a hint from which oneDNN picks the packed layout
CPU_TILE_CELLS, GPU_TILE_CELLS = 1 << 19, 1 << 24  # the most that one product's input and output hold


def has_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Conv(ABC):
    """A convolution as a matrix product. With one tap it is a linear layer.

    A library picks its order of summing by a product's shape. So where clips share a batch, the product is `tiled`:
    always taken in tiles of one shape, so that a row's result does not depend on how many others there are.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int = 1,
        dilation: int = 1,
        gain: Tensor | None = None,
        *,
        tiled: bool = False,
    ) -> None:
        """`weight` is [out, in, taps] or [out, in]. `gain` multiplies each channel of the output, bias and all."""
        weight = weight if weight.ndim == 3 else weight[:, :, None]
        self.outputs, self.inputs, self.taps = weight.shape
        self.stride, self.dilation = stride, dilation
        self._prepare(weight.permute(0, 2, 1).flatten(1).contiguous(), bias, gain, tiled)

    @abstractmethod
    def _prepare(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None, tiled: bool) -> None:
        """`weight` is now [out, taps * in]."""

    @abstractmethod
    def __call__(
        self,
        x: Tensor,
        *,
        before: Activation | None = None,
        padding: tuple[int, int] = (0, 0),
        add: Sequence[Tensor] = (),
        divisor: int = 1,
        after: Activation | None = None,
    ) -> Tensor:
        """The steps go in the order of the keywords, with the convolution after the padding of zeros.

        `add` holds up to two tensors. No argument is changed.
        """


def apply_epilogue(y: Tensor, add: Sequence[Tensor], divisor: int, after: Activation | None) -> Tensor:
    for other in add:
        y += other
    y = y if divisor == 1 else y.div_(divisor)
    return after(y) if after else y


class PlainConv(Conv):
    """On CPU the product is oneDNN's, with weights packed once: on some processors that is twice as fast as torch's.

    On a GPU, a product keeps clear of cuDNN, whose convolutions use TF32 unless told not to.
    """

    def _prepare(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None, tiled: bool) -> None:
        self._weight, self._bias, self._gain = weight, bias, gain
        fit = (CPU_TILE_CELLS if weight.is_cpu else GPU_TILE_CELLS) // sum(weight.shape)
        self._tile_rows = max(1 << fit.bit_length() >> 1, TYPICAL_ROWS) if tiled else None
        if has_onednn(weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)

    def __call__(
        self,
        x: Tensor,
        *,
        before: Activation | None = None,
        padding: tuple[int, int] = (0, 0),
        add: Sequence[Tensor] = (),
        divisor: int = 1,
        after: Activation | None = None,
    ) -> Tensor:
        x = before(x) if before else x
        x = functional.pad(x, (0, 0, *padding)) if any(padding) else x
        windows = x.unfold(0, (self.taps - 1) * self.dilation + 1, self.stride)[:, :, :: self.dilation].mT
        if self._tile_rows:
            y = self._in_tiles(windows, self._tile_rows)
        elif after is functional.gelu and self._weight.is_mkldnn and not add and divisor == 1 and self._gain is None:
            rows = windows.flatten(1).contiguous()  # oneDNN applies it while the sums are still in registers
            y, after = (
                torch.ops.mkldnn._linear_pointwise.default(rows, self._weight, self._bias, "gelu", [], "none"),
                None,
            )
        else:
            y = self.matmul(windows.flatten(1).contiguous())
        if self._gain is not None:
            y, add = add[0].addcmul(y, self._gain) if add else y * self._gain, add[1:]
        return apply_epilogue(y, add, divisor, after)

    def matmul(self, x: Tensor) -> Tensor:
        """Of rows that each hold a whole window."""
        if not self._weight.is_mkldnn:
            return functional.linear(x.to(self._weight.dtype), self._weight, self._bias).float()
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        return y

    def _in_tiles(self, windows: Tensor, rows: int) -> Tensor:
        y = windows.new_empty(len(windows), self.outputs)
        for start in range(0, len(y), rows):
            part = windows[start : start + rows].flatten(1)
            tile = part.contiguous() if len(part) == rows else functional.pad(part, (0, 0, 0, rows - len(part)))
            y[start : start + rows] = self.matmul(tile)[: len(part)]
        return y
