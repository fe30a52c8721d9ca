"""The layers of SNAC's encoder: blocks of depthwise residual units, and attention within fixed windows.

Activations are [time, channels], and a *row* is one position in time.

Snake is the activation x + sin²(alpha x) / alpha. A *tile* is a short stretch of rows that is computed at one time.
`weights` gives the checkpoint's tensors by name. Its flag `fused` selects our Triton kernels, and its flag `packed`
means that several clips run in one batch. A convolution called with `add=[x]` adds `x` to its output.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.depthwise import Depthwise
from audiotok.models.networks.weights import Weights

DILATIONS = (1, 3, 9)  # of the three residual units in a block
CONV_CONTEXT_ROWS = 3  # how many rows a convolution with 7 taps sees on either side, without dilation
UNITS_CONTEXT_ROWS = CONV_CONTEXT_ROWS * sum(DILATIONS)  # the same for a block's three residual units together
TILE_CELLS = 1 << 16  # On a CPU, a block runs on tiles of about this many values, which stay in the cache.
MIN_TILE_TO_OVERLAP_RATIO = 32  # limits the share of the work that is repeated where tiles overlap
HEAD_WIDTH = 64


def build_conv(weights: Weights, name: str, stride: int = 1) -> Conv:
    """Build the checkpoint's convolution `name`, which was saved with weight normalization."""
    return weights.conv(weights.read_weight_norm(name), weights[f"{name}.bias"], stride)


def build_depthwise(
    weights: Weights, snake_before: str = "", conv: str = "", dilation: int = 1, snake_after: str = ""
) -> Depthwise:
    """Build a layer of Snake, a depthwise convolution and Snake, in the fastest implementation for `weights`.

    The three strings are the names of those steps in the checkpoint. A step without a name is left out.
    """
    plain = Depthwise(dilation=dilation)
    if snake_before:
        plain.alpha_before = weights[f"{snake_before}.alpha"].flatten()
    if snake_after:
        plain.alpha_after = weights[f"{snake_after}.alpha"].flatten()
    if conv:
        plain.weight = weights.read_weight_norm(conv)[:, 0].T.contiguous()  # [taps, channels]
        plain.bias = weights[f"{conv}.bias"]

    # The fast implementations are imported late, because one needs Triton and the other needs Numba.
    if weights.fused:
        from audiotok.models.networks.kernels.depthwise import FusedDepthwise

        return FusedDepthwise(**vars(plain))
    if weights.packed:
        return plain
    from audiotok.models.networks.depthwise_cpu import CompiledDepthwise

    return CompiledDepthwise(plain)


class SnacBlock:
    """Three residual units, followed by a strided convolution that doubles the number of channels.

    The block with index 0 takes audio [samples, 1], and also applies the encoder's first convolution.
    """

    def __init__(self, weights: Weights, index: int, stride: int) -> None:
        """Build the layers of block number `index`, and choose the tile size for `run_in_tiles`."""
        name = f"encoder.block.{index + 1}.block"
        self.stride = stride
        self._first_conv = build_conv(weights, "encoder.block.0") if index == 0 else None
        self._units: list[tuple[Depthwise, Conv]] = []
        for unit_index, dilation in enumerate(DILATIONS):
            unit = f"{name}.{unit_index}.block"
            depthwise = build_depthwise(weights, f"{unit}.0", f"{unit}.1", dilation, f"{unit}.2")
            pointwise = build_conv(weights, f"{unit}.3")
            self._units.append((depthwise, pointwise))
        self._snake = build_depthwise(weights, snake_before=f"{name}.3")
        self._downsample = build_conv(weights, f"{name}.4", stride)

        # These two sizes for `run_in_tiles` count rows of the block's output.
        self._overlap_rows = math.ceil((UNITS_CONTEXT_ROWS + CONV_CONTEXT_ROWS) / stride + 1)
        rows_that_fit = TILE_CELLS // self._downsample.inputs // stride
        self._tile_rows = max(rows_that_fit, MIN_TILE_TO_OVERLAP_RATIO * self._overlap_rows)

    def __call__(self, x: Tensor, in_clip: Tensor | None = None) -> Tensor:
        """Apply the block to `x`. When `x` holds several clips, `in_clip` [time] is False in the gaps between them."""
        if self._first_conv:
            x = self._first_conv(x, padding=(CONV_CONTEXT_ROWS, CONV_CONTEXT_ROWS))
        for depthwise, pointwise in self._units:
            x = pointwise(depthwise(x, in_clip), add=[x])
        padding = math.ceil(self.stride / 2)
        return self._downsample(self._snake(x, in_clip), padding=(padding, padding))

    def run_in_tiles(self, x: Tensor) -> Tensor:
        """Apply the block to a single clip in overlapping tiles, so that the activations stay in the CPU's cache."""
        y = x.new_empty(len(x) // self.stride, self._downsample.outputs)
        # `start`, `end` and the overlaps count output rows. A tile's overlap is computed and then discarded.
        for start in range(0, len(y), self._tile_rows):
            end = start + self._tile_rows
            left_overlap = min(start, self._overlap_rows)
            input_start = (start - left_overlap) * self.stride
            input_end = (end + self._overlap_rows) * self.stride
            tile = self(x[input_start:input_end])
            y[start:end] = tile[left_overlap : left_overlap + self._tile_rows]
        return y


class WindowedAttention:
    """A residual self-attention layer that works within windows of `window` rows, which do not overlap.

    It uses rotary position embeddings (RoPE), with positions that count from the start of each window.
    """

    def __init__(self, weights: Weights, name: str, window: int) -> None:
        self._window = window
        self._norm_weight = weights[f"{name}.norm.weight"]
        self._norm_bias = weights[f"{name}.norm.bias"]
        self._qkv = weights.conv(weights[f"{name}.to_qkv.weight"])
        self._output_projection = weights.conv(weights[f"{name}.to_out.weight"])
        angles = torch.outer(torch.arange(window, device=weights.device), weights[f"{name}.rel_pos.inv_freq"])
        self._cos = angles.cos().repeat(1, 2)  # [window, head width]
        self._sin = torch.cat([-angles.sin(), angles.sin()], dim=1)

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the layer to `x` [time, channels], whose length must be a whole number of windows."""
        qkv = self._qkv(functional.layer_norm(x, x.shape[1:], self._norm_weight, self._norm_bias))
        num_heads = x.shape[1] // HEAD_WIDTH
        qkv = qkv.view(-1, self._window, 3, num_heads, HEAD_WIDTH)
        qkv = qkv.permute(2, 0, 3, 1, 4)  # [3, windows, heads, window, head width]
        # Apply RoPE to the queries and keys. `roll` swaps the halves of a head, and `_sin` has the minus sign.
        rotated_qk = qkv[:2] * self._cos + qkv[:2].roll(HEAD_WIDTH // 2, dims=-1) * self._sin
        attended = functional.scaled_dot_product_attention(rotated_qk[0], rotated_qk[1], qkv[2])
        return self._output_projection(attended.transpose(1, 2).reshape(x.shape), add=[x])
