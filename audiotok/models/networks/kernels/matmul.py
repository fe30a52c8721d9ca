"""A float32 convolution on the tensor cores, with its activations and residual sums, and no copy of its windows.

A value is the sum of a float16 and the float16 nearest to what that leaves: 22 of float32's 24 bits. Three products of
such halves give the whole, since the product of the two low ones is below rounding.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Activation, Conv

TILE_ROWS, MAX_TILE_OUTPUTS, MAX_TILE_DEPTH = 128, 128, 32
MIN_TILE_OUTPUTS = 32  # Triton 3.3 crashes on a narrower tile
WEIGHT_BITS = 14  # each channel's weights are scaled to just under this power of two
# Inputs are scaled up, so that small ones keep their low half. A row that then overflows float16 is taken again, scaled
# down, until it fits. Powers of two round nothing.
FIRST_SCALE, SCALE_STEP, LAST_SCALE = tl.constexpr(2.0**6), tl.constexpr(2.0**-12), tl.constexpr(2.0**-114)
MAX_SCALE_ATTEMPTS = tl.constexpr(11)  # from the first to the last

_FUSED: dict[Activation | None, str] = {
    None: "none",
    functional.elu: "elu",
    functional.leaky_relu: "leaky_relu",
    functional.gelu: "gelu",
}


@triton.jit
def _activated(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "elu":  # near 0, exp(x) - 1 would cancel
        near = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
        x = tl.where(x > 0, x, tl.where(x > -0.25, near, tl.exp(x) - 1))
    elif kind == "leaky_relu":
        x = tl.where(x > 0, x, x * 0.01)
    elif kind == "gelu":
        x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    return x


@triton.jit(do_not_specialize=["rows_in", "rows_out", "taps", "dilation", "lead"])
def _convolve(
    x: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    first_added: tl.tensor,  # or None
    second_added: tl.tensor,  # or None
    y: tl.tensor,
    rows_in: int,
    rows_out: int,
    taps: int,
    dilation: int,
    lead: int,
    share: float,
    before: tl.constexpr,
    after: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    stride: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    across: tl.constexpr = (outputs + tile_outputs - 1) // tile_outputs
    top = tl.program_id(0) // across * tile_rows
    row = tl.arange(0, tile_rows)  # a tile's own offsets fit in 32 bits, though a tensor's may not
    channel = tl.program_id(0) % across * tile_outputs + tl.arange(0, tile_outputs)
    depth = tl.cdiv(taps * inputs, tile_depth) * tile_depth
    first_in = top * stride - lead
    x += first_in.to(tl.int64) * inputs

    scale = tl.full((tile_rows, 1), FIRST_SCALE, tl.float32)
    total = tl.zeros((tile_rows, tile_outputs), tl.float32)
    goes_on = top < rows_out
    for _ in range(MAX_SCALE_ATTEMPTS):  # Triton 3.2 and 3.3 cannot build a `while` around a product
        if goes_on:
            total = tl.zeros((tile_rows, tile_outputs), tl.float32)
            for step in range(depth // tile_depth):
                k = step * tile_depth + tl.arange(0, tile_depth)
                source = row[:, None] * stride + (k // inputs * dilation)[None, :]
                inside = (source >= -first_in) & (source < rows_in - first_in) & (k // inputs < taps)[None, :]
                a = _activated(tl.load(x + source * inputs + (k % inputs)[None, :], inside, 0.0), before) * scale
                a_high = a.to(tl.float16)
                a_low = (a - a_high.to(tl.float32)).to(tl.float16)
                at = channel[None, :] * depth + k[:, None]
                b_high, b_low = tl.load(high + at), tl.load(low + at)
                # The tensor cores truncate their sums. So they take short sums, small terms first.
                total += tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
            not_finite = tl.max(tl.where(tl.abs(total) < float("inf"), 0, 1), axis=1, keep_dims=True)
            overflowed = (not_finite > 0) & (scale > LAST_SCALE)
            scale = tl.where(overflowed, scale * SCALE_STEP, scale)
            goes_on = tl.max(overflowed.to(tl.int32)) > 0

    total = total * tl.load(gain + channel)[None, :] * tl.div_rn(1.0, scale) + tl.load(bias + channel)[None, :]
    corner, place = top.to(tl.int64) * outputs, row[:, None] * outputs + channel[None, :]
    stored = (top + row < rows_out)[:, None] & (channel < outputs)[None, :]
    if first_added is not None:
        total += tl.load(first_added + corner + place, stored, 0.0)
    if second_added is not None:
        total += tl.load(second_added + corner + place, stored, 0.0)
    tl.store(y + corner + place, _activated(total * share, after), stored)


def _tile(size: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)


class SplitConv(Conv):
    def _prepare(self, weight: Tensor, bias: Tensor | None, gain: Tensor | None, tiled: bool) -> None:
        depth = _tile(weight.shape[1], MAX_TILE_DEPTH)
        outputs = _tile(self.outputs, MAX_TILE_OUTPUTS if self.inputs > 1 else 32)  # or single loads spill registers
        outputs = max(outputs, MIN_TILE_OUTPUTS)
        self._tile = outputs, depth
        largest = weight.abs().amax(dim=1).clamp(min=2.0**-100)
        scale = torch.frexp(largest).mantissa / largest * 2.0**WEIGHT_BITS
        gain = torch.ones_like(scale) if gain is None else gain
        spare = 0, -self.outputs % outputs
        whole = functional.pad(weight * scale[:, None], (0, -weight.shape[1] % depth, *spare))
        high = whole.half()
        bias = torch.zeros_like(scale) if bias is None else bias * gain
        self._tensors = high, (whole - high).half(), functional.pad(gain / scale, spare), functional.pad(bias, spare)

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
        if before and before not in _FUSED:
            x, before = before(x), None
        rows = (len(x) + sum(padding) - (self.taps - 1) * self.dilation - 1) // self.stride + 1
        y = x.new_empty(rows, self.outputs)
        added = [it.contiguous() for it in add] + [None] * (2 - len(add))
        sizes = len(x), rows, self.taps, self.dilation, padding[0], 1 / divisor
        form = _FUSED[before], _FUSED.get(after, "none"), self.inputs, self.outputs, self.stride, TILE_ROWS, *self._tile
        tiles = triton.cdiv(rows, TILE_ROWS) * triton.cdiv(self.outputs, self._tile[0])
        # Narrow layers wait on memory, so two tiles should fit in each of the card's processors.
        options = {"num_warps": 8, "num_stages": 3, "maxnreg": 128 if self._tile[0] <= 64 else None}
        with torch.cuda.device_of(x):
            _convolve[tiles,](x.contiguous(), *self._tensors, *added, y, *sizes, *form, **options)
        return after(y) if after and after not in _FUSED else y
