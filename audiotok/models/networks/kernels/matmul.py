"""A Triton kernel for a convolution or linear layer that runs on the tensor cores, yet keeps float32's precision.

Tensor cores take float16. So each value is split in two: its *high* part is the nearest float16, and its *low* part is
the float16 nearest to the remainder. Together they hold 22 of float32's 24 bits. Three matmuls of these parts give the
result. The fourth, low by low, is smaller than the rounding error and is left out.

The kernel also does the padding, activations and residual sums. It reads the convolution's windows directly from the
input, with no copy. The *depth* of the matmul is its inner dimension, taps * input channels.

A *tap* is one position of the convolution's filter, and a *row* is one position in time. A *tile* is the block of the
output that one Triton program computes. The *gain* is a factor for each output channel.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Activation, Conv

TILE_ROWS = 128
MAX_TILE_OUTPUTS = 128
MIN_TILE_OUTPUTS = 32  # Triton 3.3 crashes on a narrower tile.
MAX_TILE_DEPTH = 32
MIN_TILE_DEPTH = 16  # the smallest size that tl.dot accepts
WEIGHT_BITS = 14  # The weights of each output channel are scaled so that the largest is just under 2**14.

# Inputs are scaled up, so that the low part of a small value does not underflow. If a row then overflows float16, it is
# computed again with a smaller scale, until it fits. The scales are powers of two, so they cause no rounding.
FIRST_SCALE = tl.constexpr(2.0**6)
SCALE_STEP = tl.constexpr(2.0**-12)
LAST_SCALE = tl.constexpr(2.0**-114)
MAX_SCALE_ATTEMPTS = tl.constexpr(11)  # the number of scales from FIRST_SCALE to LAST_SCALE

# The activations that the kernel can apply, with the name that it knows each by. Any other activation runs in torch.
_KERNEL_ACTIVATIONS: dict[Activation | None, str] = {
    None: "none",
    functional.elu: "elu",
    functional.leaky_relu: "leaky_relu",
    functional.gelu: "gelu",
}


@triton.jit
def _apply_activation(x: tl.tensor, name: tl.constexpr) -> tl.tensor:
    """Return the activation `name` of `x`: "elu", "leaky_relu" or "gelu". Any other name returns `x` unchanged."""
    if name == "elu":
        # Near 0, exp(x) - 1 loses precision by cancellation, so its Taylor series is used there.
        series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
        x = tl.where(x > 0, x, tl.where(x > -0.25, series, tl.exp(x) - 1))
    elif name == "leaky_relu":
        x = tl.where(x > 0, x, x * 0.01)
    elif name == "gelu":
        x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))  # the constant is 1 / sqrt(2)
    return x


@triton.jit(do_not_specialize=["rows_in", "rows_out", "taps", "dilation", "left_padding"])
def _convolve(
    x: tl.tensor,  # [rows_in, in_channels]
    weight_high: tl.tensor,  # float16 [out_channels, depth], with both axes padded to whole tiles
    weight_low: tl.tensor,  # the same shape
    gain: tl.tensor,  # [out_channels], padded likewise
    bias: tl.tensor,  # [out_channels], padded likewise
    first_residual: tl.tensor,  # [rows_out, out_channels], or None
    second_residual: tl.tensor,  # [rows_out, out_channels], or None
    y: tl.tensor,  # the output, [rows_out, out_channels]
    rows_in: int,
    rows_out: int,
    taps: int,
    dilation: int,
    left_padding: int,
    inverse_divisor: float,
    activation_before: tl.constexpr,
    activation_after: tl.constexpr,
    in_channels: tl.constexpr,
    out_channels: tl.constexpr,
    stride: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    """Compute one tile [tile_rows, tile_outputs] of the convolution's output.

    The output is `after((gain * conv(before(x)) + bias + residuals) * inverse_divisor)`, where `before` and `after` are
    the two activations. Rows outside `x` count as zero padding.
    """
    channel_tiles: tl.constexpr = (out_channels + tile_outputs - 1) // tile_outputs
    first_row_out = tl.program_id(0) // channel_tiles * tile_rows
    # Rows count from the start of the tile. Such offsets fit in 32 bits, though offsets in a whole tensor may not.
    row = tl.arange(0, tile_rows)
    channel = tl.program_id(0) % channel_tiles * tile_outputs + tl.arange(0, tile_outputs)
    depth = tl.cdiv(taps * in_channels, tile_depth) * tile_depth
    first_row_in = first_row_out * stride - left_padding
    x += first_row_in.to(tl.int64) * in_channels

    # Compute the matmul, and repeat it with a smaller scale for as long as any row overflows.
    scale = tl.full((tile_rows, 1), FIRST_SCALE, tl.float32)
    total = tl.zeros((tile_rows, tile_outputs), tl.float32)
    needs_attempt = first_row_out < rows_out
    for _ in range(MAX_SCALE_ATTEMPTS):  # Triton 3.2 and 3.3 cannot compile a `while` loop around tl.dot.
        if needs_attempt:
            total = tl.zeros((tile_rows, tile_outputs), tl.float32)
            for depth_tile in range(depth // tile_depth):
                # A depth index i stands for tap i // in_channels and input channel i % in_channels.
                depth_index = depth_tile * tile_depth + tl.arange(0, tile_depth)
                input_row = row[:, None] * stride + (depth_index // in_channels * dilation)[None, :]
                row_mask = (input_row >= -first_row_in) & (input_row < rows_in - first_row_in)
                input_mask = row_mask & (depth_index // in_channels < taps)[None, :]
                loaded = tl.load(x + input_row * in_channels + (depth_index % in_channels)[None, :], input_mask, 0.0)
                scaled = _apply_activation(loaded, activation_before) * scale
                x_high = scaled.to(tl.float16)
                x_low = (scaled - x_high.to(tl.float32)).to(tl.float16)
                weight_offset = channel[None, :] * depth + depth_index[:, None]
                w_high = tl.load(weight_high + weight_offset)
                w_low = tl.load(weight_low + weight_offset)
                # Tensor cores truncate their sums. So they only get short sums, with the small terms first, and the
                # long sum is kept outside them. The third argument of tl.dot is added to its result.
                total += tl.dot(x_high, w_high, tl.dot(x_high, w_low, tl.dot(x_low, w_high)))
            not_finite = tl.max(tl.where(tl.abs(total) < float("inf"), 0, 1), axis=1, keep_dims=True)
            overflowed = (not_finite > 0) & (scale > LAST_SCALE)
            scale = tl.where(overflowed, scale * SCALE_STEP, scale)
            needs_attempt = tl.max(overflowed.to(tl.int32)) > 0

    # Undo the scaling, and apply the steps that follow the convolution.
    total = total * tl.load(gain + channel)[None, :] * tl.div_rn(1.0, scale) + tl.load(bias + channel)[None, :]
    tile_start = first_row_out.to(tl.int64) * out_channels
    offset = row[:, None] * out_channels + channel[None, :]
    output_mask = (first_row_out + row < rows_out)[:, None] & (channel < out_channels)[None, :]
    if first_residual is not None:
        total += tl.load(first_residual + tile_start + offset, output_mask, 0.0)
    if second_residual is not None:
        total += tl.load(second_residual + tile_start + offset, output_mask, 0.0)
    tl.store(y + tile_start + offset, _apply_activation(total * inverse_divisor, activation_after), output_mask)


def _tile_size(size: int, minimum: int, maximum: int) -> int:
    """Round `size` up to a power of two, and clamp that between `minimum` and `maximum`."""
    power_of_two = 1 << (size - 1).bit_length()
    return min(max(power_of_two, minimum), maximum)


class SplitConv(Conv):
    """A `Conv` that runs on the Triton kernel, with each value split into two float16 parts."""

    def _prepare(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None, tiled: bool) -> None:
        """Scale `weight` [out, depth], pad it to whole tiles, and split it. The kernel is always tiled."""
        self._tile_depth = _tile_size(weight.shape[1], MIN_TILE_DEPTH, MAX_TILE_DEPTH)
        # With one input channel, values are loaded one at a time, and a wide tile would spill registers.
        max_tile_outputs = MAX_TILE_OUTPUTS if self.inputs > 1 else MIN_TILE_OUTPUTS
        self._tile_outputs = _tile_size(self.outputs, MIN_TILE_OUTPUTS, max_tile_outputs)
        depth_padding = (0, -weight.shape[1] % self._tile_depth)
        output_padding = (0, -self.outputs % self._tile_outputs)

        largest_weight = weight.abs().amax(dim=1).clamp(min=2.0**-100)
        # frexp writes a value as mantissa * 2**exponent, so mantissa / value is exactly 2**-exponent.
        scale = torch.frexp(largest_weight).mantissa / largest_weight * 2.0**WEIGHT_BITS  # [out], each a power of two
        if gain is None:
            gain = torch.ones_like(scale)
        scaled_weight = functional.pad(weight * scale[:, None], (*depth_padding, *output_padding))
        self._weight_high = scaled_weight.half()
        bias = torch.zeros_like(scale) if bias is None else bias * gain
        self._weight_low = (scaled_weight - self._weight_high).half()
        self._gain = functional.pad(gain / scale, output_padding)  # This also undoes the weights' scale.
        self._bias = functional.pad(bias, output_padding)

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
        """Return `after((conv(pad(before(x))) + sum(add)) / divisor)`, for `x` [time, input channels]."""
        if before and before not in _KERNEL_ACTIVATIONS:
            x = before(x)
            before = None
        window_rows = (self.taps - 1) * self.dilation + 1
        rows_out = (len(x) + sum(padding) - window_rows) // self.stride + 1
        y = x.new_empty(rows_out, self.outputs)
        residuals: list[Tensor | None] = [None, None]  # The kernel always takes two, and skips any that is None.
        for index, residual in enumerate(add):
            residuals[index] = residual.contiguous()

        grid = (triton.cdiv(rows_out, TILE_ROWS) * triton.cdiv(self.outputs, self._tile_outputs),)
        # A narrow layer is limited by memory. Capping its registers lets two tiles fit in each GPU multiprocessor.
        max_registers = 128 if self._tile_outputs <= 64 else None
        with torch.cuda.device_of(x):
            _convolve[grid](
                x.contiguous(),
                self._weight_high,
                self._weight_low,
                self._gain,
                self._bias,
                *residuals,
                y,
                len(x),
                rows_out,
                self.taps,
                self.dilation,
                padding[0],
                1 / divisor,
                _KERNEL_ACTIVATIONS[before],
                _KERNEL_ACTIVATIONS.get(after, "none"),
                self.inputs,
                self.outputs,
                self.stride,
                TILE_ROWS,
                self._tile_outputs,
                self._tile_depth,
                num_warps=8,
                num_stages=3,
                maxnreg=max_registers,
            )
        if after and after not in _KERNEL_ACTIVATIONS:
            return after(y)
        return y
