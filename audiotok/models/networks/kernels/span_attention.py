"""A Triton kernel for Whisper's attention, which serves all the windows of a batch in one launch.

The queries and the keys of all windows lie in two tables of rows. A *span* says which queries attend to which keys. The
kernel reads no other row, so a window's result depends on nothing else in the tables.

A *dense* key stands for one position. Each later key of its span stands for several positions of padding.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

TILE_KEYS = 32
MIN_TILE = 16  # the smallest size that tl.dot accepts
ENCODER_TILE_QUERIES = 64


@triton.jit
def _attend_spans(
    queries: tl.tensor,  # [rows, heads * head_width]
    keys_and_values: tl.tensor,  # [rows, 2 * heads * head_width]
    spans: tl.tensor,  # [spans, 5]
    y: tl.tensor,  # the output, with the shape of `queries`
    query_stride: int,
    key_stride: int,
    scale: float,
    padding_bias: float,
    heads: tl.constexpr,
    head_width: tl.constexpr,
    tile_width: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Compute one head's attention for one span, with an online softmax over tiles of keys, as in FlashAttention."""
    span = spans + 5 * tl.program_id(0)
    query_rows = tl.load(span).to(tl.int64) + tl.arange(0, tile_queries)
    query_count = tl.load(span + 1)
    first_key_row = tl.load(span + 2).to(tl.int64)
    key_count = tl.load(span + 3)
    dense_count = tl.load(span + 4)

    width: tl.constexpr = heads * head_width
    is_in_head = tl.arange(0, tile_width)[None, :] < head_width
    column = tl.program_id(1) * head_width + tl.arange(0, tile_width)[None, :]
    query_mask = (tl.arange(0, tile_queries) < query_count)[:, None] & is_in_head
    query_tile = tl.load(queries + query_rows[:, None] * query_stride + column, query_mask, 0.0)

    max_score = tl.full((tile_queries,), -1e30, tl.float32)
    sum_of_probs = tl.zeros((tile_queries,), tl.float32)
    sum_of_values = tl.zeros((tile_queries, tile_width), tl.float32)
    for key_tile in range(tl.cdiv(key_count, tile_keys)):
        key_pos = key_tile * tile_keys + tl.arange(0, tile_keys)
        key_ptrs = keys_and_values + (first_key_row + key_pos)[:, None] * key_stride + column
        key_mask = (key_pos < key_count)[:, None] & is_in_head
        keys = tl.load(key_ptrs, key_mask, 0.0)
        values = tl.load(key_ptrs + width, key_mask, 0.0)

        scores = tl.dot(query_tile, tl.trans(keys), input_precision="tf32x3") * scale
        scores += tl.where(key_pos < dense_count, 0.0, padding_bias)[None, :]
        scores = tl.where((key_pos < key_count)[None, :], scores, -float("inf"))
        # The sums are relative to the largest score so far, so they are rescaled whenever that maximum grows.
        new_max = tl.maximum(max_score, tl.max(scores, axis=1))
        probs = tl.exp(scores - new_max[:, None])  # not yet normalized
        rescale = tl.exp(max_score - new_max)
        max_score = new_max
        sum_of_probs = sum_of_probs * rescale + tl.sum(probs, axis=1)
        sum_of_values = sum_of_values * rescale[:, None] + tl.dot(probs, values, input_precision="tf32x3")

    tl.store(y + query_rows[:, None] * width + column, sum_of_values / sum_of_probs[:, None], query_mask)


def encoder_spans(kept_counts: NDArray[np.int64], dense_counts: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return the spans for windows that lie end to end, in which every position attends to all of its own window."""
    spans = []
    first_row = 0
    for kept_count, dense_count in zip(kept_counts.tolist(), dense_counts.tolist(), strict=True):
        for start in range(0, kept_count, ENCODER_TILE_QUERIES):
            query_count = min(kept_count - start, ENCODER_TILE_QUERIES)
            spans.append((first_row + start, query_count, first_row, kept_count, dense_count))
        first_row += kept_count
    return np.array(spans, np.int32)


def decoder_spans(
    first_key_rows: NDArray[np.int64], key_counts: NDArray[np.int64], dense_counts: NDArray[np.int64]
) -> NDArray[np.int32]:
    """Return the spans for one step of decoding, in which row i of the queries is the one query of window i."""
    query_rows = np.arange(len(key_counts))
    columns = [query_rows, np.ones_like(query_rows), first_key_rows, key_counts, dense_counts]
    return np.stack(columns, axis=1).astype(np.int32)


def attend_spans(
    queries: Tensor, keys_and_values: Tensor, spans: Tensor, heads: int, padding_bias: float, tile_queries: int
) -> Tensor:
    """Return the attention output [rows, width], with float32's precision.

    Args:
        queries: [rows, width]. It may be some columns of a wider tensor.
        keys_and_values: [key rows, 2 * width], likewise.
        spans: [spans, 5]. A row has the first query's row, the number of queries, the first key's row, the number of
            keys, and the number of dense keys.
        heads: The number of attention heads.
        padding_bias: What to add to the score of each key that is not dense.
        tile_queries: The most queries that a span has, rounded up to a power of two and to MIN_TILE.
    """
    head_width = queries.shape[1] // heads
    y = queries.new_empty(queries.shape)
    with torch.cuda.device_of(queries):
        _attend_spans[len(spans), heads](
            queries,
            keys_and_values,
            spans,
            y,
            queries.stride(0),
            keys_and_values.stride(0),
            head_width**-0.5,
            padding_bias,
            heads,
            head_width,
            max(triton.next_power_of_2(head_width), MIN_TILE),
            tile_queries,
            TILE_KEYS,
            num_stages=1,
        )
    return y
