"""A Triton kernel for `Depthwise`: Snake, a depthwise convolution and Snake again, in one pass over memory.

The first Snake is computed again for each tap, which saves a separate pass.

Snake is the activation x + sin²(alpha x) / alpha. A *tap* is one position of the convolution's filter, and a *row* is
one position in time. A *tile* is the block of the output that one Triton program computes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from audiotok.models.networks.depthwise import Depthwise

TILE_ROWS = 64
TILE_CHANNELS = 16


@triton.jit
def _snake(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """Return x + sin²(alpha x) / alpha, for `x` [rows, channels] and `alpha` [channels]."""
    sine = tl.sin(alpha[None, :] * x)
    return x + tl.div_rn(1.0, alpha + 1e-9)[None, :] * (sine * sine)


@triton.jit(do_not_specialize=["rows", "dilation"])
def _depthwise(
    x: tl.tensor,  # [rows, channels]
    in_clip: tl.tensor,  # [rows]; 0 for a row between two clips, which counts as zero padding
    alpha_before: tl.tensor,  # [channels], or None to skip the first Snake
    weight: tl.tensor,  # [taps, channels], or None to skip the convolution
    bias: tl.tensor,  # [channels], or None
    alpha_after: tl.tensor,  # [channels], or None to skip the second Snake
    y: tl.tensor,  # the output, [rows, channels]
    rows: int,
    dilation: int,
    channels: tl.constexpr,
    taps: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    """Compute one tile [tile_rows, tile_channels] of the output."""
    # Programs are numbered row by row over the grid of tiles. Find the rows and channels of this program's tile.
    channel_tiles: tl.constexpr = (channels + tile_channels - 1) // tile_channels
    row = (tl.program_id(0) // channel_tiles).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    channel = tl.program_id(0) % channel_tiles * tile_channels + tl.arange(0, tile_channels)
    channel_mask = channel < channels

    total = tl.zeros((tile_rows, tile_channels), tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel_mask, 0.0)[None, :]
    for tap in tl.static_range(taps):
        input_row = row + (tap - taps // 2) * dilation
        row_mask = tl.load(in_clip + input_row, (input_row >= 0) & (input_row < rows), 0) != 0
        input_ptrs = x + input_row[:, None] * channels + channel[None, :]
        term = tl.load(input_ptrs, row_mask[:, None] & channel_mask[None, :], 0.0)
        if alpha_before is not None:
            term = _snake(term, tl.load(alpha_before + channel, channel_mask, 1.0))
        if weight is not None:
            term *= tl.load(weight + tap * channels + channel, channel_mask, 0.0)[None, :]
        total += term
    if alpha_after is not None:
        total = _snake(total, tl.load(alpha_after + channel, channel_mask, 1.0))
    tl.store(y + row[:, None] * channels + channel[None, :], total, (row < rows)[:, None] & channel_mask[None, :])


class FusedDepthwise(Depthwise):
    """A `Depthwise` layer that runs on the Triton kernel."""

    def __call__(self, x: Tensor, in_clip: Tensor | None = None) -> Tensor:
        """Apply the layer to `x` [time, channels]. Rows where `in_clip` [time] is False count as zero padding."""
        rows, channels = x.shape
        y = x.new_empty(x.shape)
        if in_clip is None:
            in_clip = x.new_ones(rows, dtype=torch.bool)
        taps = 1 if self.weight is None else len(self.weight)
        grid = (triton.cdiv(rows, TILE_ROWS) * triton.cdiv(channels, TILE_CHANNELS),)
        with torch.cuda.device_of(x):
            _depthwise[grid](
                x.contiguous(),
                in_clip.view(torch.uint8),
                self.alpha_before,
                self.weight,
                self.bias,
                self.alpha_after,
                y,
                rows,
                self.dilation,
                channels,
                taps,
                TILE_ROWS,
                TILE_CHANNELS,
            )
        return y
