"""A 1-D convolution computed as a matmul, together with the activations and residual sums around it.

Activations are float32 tensors [time, channels]. A *row* is one position in time, and *taps* is the kernel size.
This file has the interface, `Conv`, and its plain torch implementation. `kernels/matmul.py` has the Triton one.

A *window* is the input rows that give one output row. A *tile* is a fixed number of rows that go through one matmul,
and a *cell* is one value in it. oneDNN is the CPU library that torch calls mkldnn.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]  # It must work element by element, and map 0 to 0.

TYPICAL_ROWS = 128  # a hint from which oneDNN chooses its layout for the weights; also the smallest tile
# With AVX2, a matmul that also applies the GELU takes a quarter longer than the two steps, which give the same bits.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# The most values that the input and the output of one tile may hold together.
CPU_TILE_CELLS = 1 << 19
GPU_TILE_CELLS = 1 << 24


def has_onednn(tensor: Tensor) -> bool:
    """Return True if oneDNN, the CPU library that torch calls mkldnn, can compute with this tensor."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Conv(ABC):
    """A 1-D convolution that is computed as a matmul. A convolution with one tap is a linear layer.

    Args:
        weight: [out, in, taps], or [out, in] for a linear layer.
        bias: [out].
        gain: [out]. It multiplies each output channel, after the bias has been added.
        tiled: Always compute the matmul in tiles of one fixed shape. A matmul library chooses its order of summation
            by the shape, so without tiles a row's result depends on the number of rows. Set this wherever clips share
            a batch.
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
        if weight.ndim != 3:
            weight = weight[:, :, None]
        self.outputs, self.inputs, self.taps = weight.shape  # `outputs` and `inputs` are numbers of channels
        self.stride = stride
        self.dilation = dilation
        matrix = weight.permute(0, 2, 1).flatten(1).contiguous()  # [out, taps * in]
        self._prepare(matrix, bias, gain, tiled)

    @abstractmethod
    def _prepare(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None, tiled: bool) -> None:
        """Store the parameters in the layout that the implementation needs. Here `weight` is [out, taps * in]."""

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
        """Return `after((conv(pad(before(x))) + sum(add)) / divisor)`, without changing any argument.

        Args:
            x: The input, [time, in].
            before: The activation to apply to the input.
            padding: How many rows of zeros to put before and after the input.
            add: Up to two residuals, each with the shape of the output.
            divisor: The number to divide the sum by.
            after: The activation to apply last.
        """


def apply_epilogue(y: Tensor, add: Sequence[Tensor], divisor: int, after: Activation | None) -> Tensor:
    """Return `after((y + sum(add)) / divisor)`, the steps that follow a convolution. This overwrites `y`."""
    for residual in add:
        y += residual
    if divisor != 1:
        y.div_(divisor)
    return after(y) if after else y


def _rows_per_tile(weight: Tensor) -> int:
    """Return the largest power of two of rows that fits in one tile, but at least TYPICAL_ROWS."""
    max_cells = CPU_TILE_CELLS if weight.is_cpu else GPU_TILE_CELLS
    cells_per_row = sum(weight.shape)  # one row of output and one row of input
    max_rows = max_cells // cells_per_row
    power_of_two = (1 << max_rows.bit_length()) // 2  # rounds down, for example 300 to 256
    return max(power_of_two, TYPICAL_ROWS)


class PlainConv(Conv):
    """A convolution that uses only operations that come with torch.

    On a CPU it calls oneDNN's matmul, with weights that are reordered once. On some processors that is twice as fast as
    torch's own matmul. On a GPU, using a matmul avoids cuDNN, whose convolutions use TF32 by default.
    """

    def _prepare(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None, tiled: bool) -> None:
        """Store the parameters and the tile size. Reorder `weight` [out, taps * in] if oneDNN can use it."""
        self._weight = weight
        self._bias = bias
        self._gain = gain
        self._tile_rows = _rows_per_tile(weight) if tiled else None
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
        """Return `after((conv(pad(before(x))) + sum(add)) / divisor)`, for `x` [time, in].

        The convolution is a matmul of the input's windows by the weight, followed by the bias and the gain.
        """
        if before:
            x = before(x)
        if any(padding):
            x = functional.pad(x, (0, 0, *padding))
        window_rows = (self.taps - 1) * self.dilation + 1
        windows = x.unfold(0, window_rows, self.stride)[:, :, :: self.dilation].mT  # a view, [output rows, taps, in]

        gelu_comes_next = after is functional.gelu and not add and divisor == 1 and self._gain is None
        if self._tile_rows:
            y = self._matmul_in_tiles(windows, self._tile_rows)
        elif gelu_comes_next and self._weight.is_mkldnn and _HAS_AVX512:
            return self._matmul_with_gelu(windows.flatten(1).contiguous())
        else:
            y = self.matmul(windows.flatten(1).contiguous())

        if self._gain is not None:
            if add:
                y = add[0].addcmul(y, self._gain)  # applies the gain and adds the first residual in one pass
                add = add[1:]
            else:
                y = y * self._gain
        return apply_epilogue(y, add, divisor, after)

    def matmul(self, x: Tensor) -> Tensor:
        """Multiply flattened windows [rows, taps * in] by the weight and add the bias. Return [rows, out]."""
        if not self._weight.is_mkldnn:
            return functional.linear(x.to(self._weight.dtype), self._weight, self._bias).float()
        # The last three arguments name an activation for oneDNN to apply, with its parameters and its algorithm.
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        return y

    def _matmul_with_gelu(self, x: Tensor) -> Tensor:
        """Return `gelu(self.matmul(x))`. oneDNN applies the GELU while the sums are still in registers."""
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "gelu", [], "none")
        return y

    def _matmul_in_tiles(self, windows: Tensor, tile_rows: int) -> Tensor:
        """Run `matmul` on `windows` [rows, taps, in], always with exactly `tile_rows` rows. Pad the last tile."""
        y = windows.new_empty(len(windows), self.outputs)
        for start in range(0, len(y), tile_rows):
            rows = windows[start : start + tile_rows].flatten(1)
            missing_rows = tile_rows - len(rows)
            tile = functional.pad(rows, (0, 0, 0, missing_rows)) if missing_rows else rows.contiguous()
            y[start : start + tile_rows] = self.matmul(tile)[: len(rows)]
        return y
