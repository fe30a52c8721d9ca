"""`Depthwise` in one pass over memory. To spare a pass, the first Snake is worked out again for each tap."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from audiotok.models.networks.depthwise import Depthwise

TILE_ROWS, TILE_CHANNELS = 64, 16


@triton.jit
def _snake(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    sine = tl.sin(alpha[None, :] * x)
    return x + tl.div_rn(1.0, alpha + 1e-9)[None, :] * (sine * sine)


@triton.jit(do_not_specialize=["rows", "dilation"])
def _depthwise(
    x: tl.tensor,
    live: tl.tensor,
    before: tl.tensor,  # or None
    weight: tl.tensor,  # or None
    bias: tl.tensor,  # or None
    after: tl.tensor,  # or None
    y: tl.tensor,
    rows: int,
    dilation: int,
    channels: tl.constexpr,
    taps: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    across: tl.constexpr = (channels + tile_channels - 1) // tile_channels
    row = (tl.program_id(0) // across).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    channel = tl.program_id(0) % across * tile_channels + tl.arange(0, tile_channels)
    there = channel < channels
    total = tl.zeros((tile_rows, tile_channels), tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, there, 0.0)[None, :]
    for tap in tl.static_range(taps):
        source = row + (tap - taps // 2) * dilation
        is_live = tl.load(live + source, (source >= 0) & (source < rows), 0) != 0
        seen = tl.load(x + source[:, None] * channels + channel[None, :], is_live[:, None] & there[None, :], 0.0)
        if before is not None:
            seen = _snake(seen, tl.load(before + channel, there, 1.0))
        if weight is not None:
            seen *= tl.load(weight + tap * channels + channel, there, 0.0)[None, :]
        total += seen
    if after is not None:
        total = _snake(total, tl.load(after + channel, there, 1.0))
    tl.store(y + row[:, None] * channels + channel[None, :], total, (row < rows)[:, None] & there[None, :])


class FusedDepthwise(Depthwise):
    def __call__(self, x: Tensor, live: Tensor | None = None) -> Tensor:
        (rows, channels), y = x.shape, x.new_empty(x.shape)
        marks = (x.new_ones(rows, dtype=torch.bool) if live is None else live).view(torch.uint8)
        form = channels, 1 if self.weight is None else len(self.weight), TILE_ROWS, TILE_CHANNELS
        tensors = x.contiguous(), marks, self.before, self.weight, self.bias, self.after, y
        with torch.cuda.device_of(x):
            _depthwise[triton.cdiv(rows, TILE_ROWS) * triton.cdiv(channels, TILE_CHANNELS),](
                *tensors, rows, self.dilation, *form
            )
        return y
