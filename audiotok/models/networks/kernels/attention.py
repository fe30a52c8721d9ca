"""Causal attention to a sliding window, with its rotary positions, read from a pack where it lies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_KEYS = 32


@triton.jit
def _rotated(
    heads: tl.tensor, cos: tl.tensor, sin: tl.tensor, real: tl.tensor, width: tl.constexpr, tile_width: tl.constexpr
) -> tl.tensor:
    """Each pointer is to a row. The first half of `sin` is negated."""
    at = tl.arange(0, tile_width)[None, :]
    real = real[:, None] & (at < width)
    own, other = tl.load(heads[:, None] + at, real, 0.0), tl.load(heads[:, None] + (at + width // 2) % width, real, 0.0)
    return own * tl.load(cos[:, None] + at, real, 0.0) + other * tl.load(sin[:, None] + at, real, 0.0)


@triton.jit(do_not_specialize=["carried"])
def _attend(
    qkv: tl.tensor,
    earlier: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    spans: tl.tensor,
    y: tl.tensor,
    carried: int,
    scale: float,
    window: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    span, head = spans + 3 * tl.program_id(0), tl.program_id(1) * width
    first, length, place = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    reach = tl.minimum(place, window - 1)  # back from the piece's first step
    ahead, at = tl.arange(0, tile_queries), tl.arange(0, tile_width)[None, :]
    part: tl.constexpr = heads * width
    turn = (carried + first + ahead) * width
    queries = _rotated(
        qkv + (first + ahead) * 3 * part + head, cos + turn, sin + turn, ahead < length, width, tile_width
    )

    most = tl.full((tile_queries,), -1e30, tl.float32)  # finite, for a query that sees none of the first keys
    weight = tl.zeros((tile_queries,), tl.float32)
    total = tl.zeros((tile_queries, tile_width), tl.float32)
    for step in range(tl.cdiv(reach + length, tile_keys)):
        around = step * tile_keys + tl.arange(0, tile_keys) - reach
        row, real = first + around, around < length  # the rest is not read, so no other clip's NaN gets in
        own = tl.where(row < 0, earlier + (carried + row) * 3 * part, qkv + row * 3 * part) + head
        angles = (carried + row) * width
        keys = _rotated(own + part, cos + angles, sin + angles, real, width, tile_width)
        values = tl.load(own[:, None] + 2 * part + at, real[:, None] & (at < width), 0.0)
        seen = (around[None, :] <= ahead[:, None]) & (around[None, :] > ahead[:, None] - window)
        scores = tl.where(seen, tl.dot(queries, tl.trans(keys), input_precision="tf32x3") * scale, -float("inf"))
        before, most = most, tl.maximum(most, tl.max(scores, axis=1))
        shares, fading = tl.exp(scores - most[:, None]), tl.exp(before - most)
        weight = weight * fading + tl.sum(shares, axis=1)
        total = total * fading[:, None] + tl.dot(shares, values, input_precision="tf32x3")
    stored = (ahead < length)[:, None] & (at < width)
    tl.store(y + (first + ahead)[:, None] * part + head + at, total / weight[:, None], stored)


def attend(qkv: Tensor, earlier: Tensor, cos: Tensor, sin: Tensor, spans: Tensor, window: int, longest: int) -> Tensor:
    """From [steps, 3, heads, width] to [steps, heads * width], in float32's precision.

    `earlier` holds the steps before the pack, and `cos` and `sin` a row for each of those and of the pack's.
    """
    steps, _, heads, width = qkv.shape
    y = qkv.new_zeros(steps, heads * width)
    tiles = max(triton.next_power_of_2(width), 16), triton.next_power_of_2(longest), TILE_KEYS
    with torch.cuda.device_of(qkv):
        _attend[len(spans), heads](
            qkv, earlier, cos, sin, spans, y, len(earlier), width**-0.5, window, heads, width, *tiles, num_stages=1
        )
    return y
