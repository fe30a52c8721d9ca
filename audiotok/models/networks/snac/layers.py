"""Blocks of depthwise residual units, and attention within fixed windows."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.depthwise import Depthwise
from audiotok.models.networks.weights import Weights

DILATIONS, CONV_CONTEXT_ROWS = (1, 3, 9), 3  # each way
UNITS_CONTEXT_ROWS = CONV_CONTEXT_ROWS * sum(DILATIONS)
TILE_CELLS = 1 << 16  # on CPU a block runs on overlapping tiles of about this size, which stay in the cache
HEAD_WIDTH = 64


def build_conv(weights: Weights, name: str, stride: int = 1) -> Conv:
    return weights.conv(weights.normed(name), weights[f"{name}.bias"], stride)


def build_depthwise(
    weights: Weights, before: str = "", name: str = "", dilation: int = 1, after: str = ""
) -> Depthwise:
    first, last = (weights[f"{it}.alpha"].flatten() if it else None for it in (before, after))
    weight, bias = (weights.normed(name)[:, 0].T.contiguous(), weights[f"{name}.bias"]) if name else (None, None)
    plain = Depthwise(first, weight, bias, dilation, last)
    if weights.fused:
        from audiotok.models.networks.kernels.depthwise import FusedDepthwise  # which needs Triton

        return FusedDepthwise(**vars(plain))
    if weights.packed:
        return plain
    from audiotok.models.networks.depthwise_cpu import CompiledDepthwise  # which needs Numba

    return CompiledDepthwise(plain)


class SnacBlock:
    """Three residual units, then a strided convolution that doubles the width. The first starts from the samples."""

    def __init__(self, weights: Weights, nth: int, stride: int) -> None:
        name, self.stride = f"encoder.block.{nth + 1}.block", stride
        self._first = None if nth else build_conv(weights, "encoder.block.0")
        self._units = [
            (
                build_depthwise(weights, f"{unit}.0", f"{unit}.1", dilation, f"{unit}.2"),
                build_conv(weights, f"{unit}.3"),
            )
            for unit, dilation in ((f"{name}.{at}.block", dilation) for at, dilation in enumerate(DILATIONS))
        ]
        self._snake, self._down = build_depthwise(weights, f"{name}.3"), build_conv(weights, f"{name}.4", stride)
        self._halo = math.ceil(
            (UNITS_CONTEXT_ROWS + CONV_CONTEXT_ROWS) / stride + 1
        )  # in rows of the output, as is the tile
        self._tile = max(TILE_CELLS // self._down.inputs // stride, 32 * self._halo)

    def __call__(self, x: Tensor, live: Tensor | None = None) -> Tensor:
        x = self._first(x, padding=(CONV_CONTEXT_ROWS, CONV_CONTEXT_ROWS)) if self._first else x
        for mix, project in self._units:
            x = project(mix(x, live), add=[x])
        padding = math.ceil(self.stride / 2)
        return self._down(self._snake(x, live), padding=(padding, padding))

    def in_tiles(self, x: Tensor) -> Tensor:
        y = x.new_empty(len(x) // self.stride, self._down.outputs)
        for start in range(0, len(y), self._tile):
            before = min(start, self._halo)
            tile = self(x[(start - before) * self.stride : (start + self._tile + self._halo) * self.stride])
            y[start : start + self._tile] = tile[before : before + self._tile]
        return y


class WindowedAttention:
    def __init__(self, weights: Weights, name: str, window: int) -> None:
        self._norm = weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"]
        self._qkv, self._out = (weights.conv(weights[f"{name}.{part}.weight"]) for part in ("to_qkv", "to_out"))
        angles = torch.outer(torch.arange(window, device=weights.device), weights[f"{name}.rel_pos.inv_freq"])
        self._cos, self._sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self._qkv(functional.layer_norm(x, x.shape[1:], *self._norm))
        heads = qkv.view(-1, len(self._cos), 3, x.shape[1] // HEAD_WIDTH, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
        turned = heads[:2] * self._cos + heads[:2].roll(HEAD_WIDTH // 2, dims=-1) * self._sin
        seen = functional.scaled_dot_product_attention(turned[0], turned[1], heads[2])
        return self._out(seen.transpose(1, 2).reshape(x.shape), add=[x])
