"""A Triton kernel for Mimi's causal sliding-window attention, including its rotary position embedding (RoPE).

The input is a *pack*: chunks of several clips, laid end to end. The kernel reads each chunk in place, with no copy.
A *step* is one position in the transformer's sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_KEYS = 32
MIN_TILE_WIDTH = 16  # the smallest size that tl.dot accepts


@triton.jit
def _load_with_rope(
    head_ptrs: tl.tensor,
    cos_ptrs: tl.tensor,
    sin_ptrs: tl.tensor,
    row_mask: tl.tensor,
    head_width: tl.constexpr,
    tile_width: tl.constexpr,
) -> tl.tensor:
    """Load one head's queries or keys [rows, tile_width], and apply RoPE to them.

    Each pointer argument holds one pointer for each row. The first half of each row of sines is already negated.
    """
    column = tl.arange(0, tile_width)[None, :]
    mask = row_mask[:, None] & (column < head_width)
    x = tl.load(head_ptrs[:, None] + column, mask, 0.0)
    halves_swapped = tl.load(head_ptrs[:, None] + (column + head_width // 2) % head_width, mask, 0.0)
    cos_term = x * tl.load(cos_ptrs[:, None] + column, mask, 0.0)
    sin_term = halves_swapped * tl.load(sin_ptrs[:, None] + column, mask, 0.0)
    return cos_term + sin_term


@triton.jit(do_not_specialize=["past_steps"])
def _attend(
    qkv: tl.tensor,  # [steps, 3, heads, head_width]
    past_qkv: tl.tensor,  # [past_steps, 3, heads, head_width]
    cos: tl.tensor,  # [past_steps + steps, head_width]
    sin: tl.tensor,  # [past_steps + steps, head_width]
    spans: tl.tensor,  # [chunks, 3]
    y: tl.tensor,  # the output, [steps, heads * head_width]
    past_steps: int,
    scale: float,
    window: tl.constexpr,
    heads: tl.constexpr,
    head_width: tl.constexpr,
    tile_width: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Compute one head's attention for one chunk, with an online softmax over tiles of keys, as in FlashAttention."""
    # The grid is [chunks, heads]. A row of `spans` is a chunk's first row, its length and its position in its clip.
    span = spans + 3 * tl.program_id(0)
    head_offset = tl.program_id(1) * head_width
    first_row = tl.load(span)
    length = tl.load(span + 1)
    clip_position = tl.load(span + 2)
    history_steps = tl.minimum(clip_position, window - 1)  # how many steps before the chunk its first query can see

    # The positions of queries and keys count from the chunk's first step.
    query_pos = tl.arange(0, tile_queries)
    column = tl.arange(0, tile_width)[None, :]
    width: tl.constexpr = heads * head_width
    query_rope_offset = (past_steps + first_row + query_pos) * head_width
    queries = _load_with_rope(
        qkv + (first_row + query_pos) * 3 * width + head_offset,
        cos + query_rope_offset,
        sin + query_rope_offset,
        query_pos < length,
        head_width,
        tile_width,
    )

    # The maximum starts finite, because a query may see none of the keys in the first tile.
    max_score = tl.full((tile_queries,), -1e30, tl.float32)
    sum_of_probs = tl.zeros((tile_queries,), tl.float32)
    sum_of_values = tl.zeros((tile_queries, tile_width), tl.float32)
    for key_tile in range(tl.cdiv(history_steps + length, tile_keys)):
        key_pos = key_tile * tile_keys + tl.arange(0, tile_keys) - history_steps
        row = first_row + key_pos  # A negative row lies before the pack, in `past_qkv`.
        key_mask = key_pos < length  # Rows after the chunk are never read, so another clip's NaN cannot get in.
        # A row holds the query, the key and the value, in that order. Each is `width` values long.
        row_ptrs = tl.where(row < 0, past_qkv + (past_steps + row) * 3 * width, qkv + row * 3 * width) + head_offset
        rope_offset = (past_steps + row) * head_width
        keys = _load_with_rope(row_ptrs + width, cos + rope_offset, sin + rope_offset, key_mask, head_width, tile_width)
        values = tl.load(row_ptrs[:, None] + 2 * width + column, key_mask[:, None] & (column < head_width), 0.0)

        in_window = (key_pos[None, :] <= query_pos[:, None]) & (key_pos[None, :] > query_pos[:, None] - window)
        scores = tl.where(in_window, tl.dot(queries, tl.trans(keys), input_precision="tf32x3") * scale, -float("inf"))
        # The sums are relative to the largest score so far, so they are rescaled whenever that maximum grows.
        previous_max = max_score
        max_score = tl.maximum(max_score, tl.max(scores, axis=1))
        probs = tl.exp(scores - max_score[:, None])  # not yet normalized
        rescale = tl.exp(previous_max - max_score)
        sum_of_probs = sum_of_probs * rescale + tl.sum(probs, axis=1)
        sum_of_values = sum_of_values * rescale[:, None] + tl.dot(probs, values, input_precision="tf32x3")

    output_mask = (query_pos < length)[:, None] & (column < head_width)
    output_ptrs = y + (first_row + query_pos)[:, None] * width + head_offset + column
    tl.store(output_ptrs, sum_of_values / sum_of_probs[:, None], output_mask)


def attend(
    qkv: Tensor, past_qkv: Tensor, cos: Tensor, sin: Tensor, spans: Tensor, window: int, max_chunk_steps: int
) -> Tensor:
    """Return the attention output [steps, heads * head width] for a pack, with float32's precision.

    Args:
        qkv: The pack's queries, keys and values before RoPE, [steps, 3, heads, head width].
        past_qkv: The same for the steps just before the pack.
        cos: RoPE's cosines, with a row for each step of `past_qkv` and then of `qkv`.
        sin: RoPE's sines, likewise. The first half of each row is negated.
        spans: [chunks, 3]. For each chunk: its first row in `qkv`, its length, and its position in its clip.
        window: How many steps a query attends to, including its own.
        max_chunk_steps: The greatest length that a chunk can have.
    """
    steps, _, heads, head_width = qkv.shape
    y = qkv.new_zeros(steps, heads * head_width)
    tile_width = max(triton.next_power_of_2(head_width), MIN_TILE_WIDTH)
    tile_queries = triton.next_power_of_2(max_chunk_steps)
    grid = (len(spans), heads)
    with torch.cuda.device_of(qkv):
        _attend[grid](
            qkv,
            past_qkv,
            cos,
            sin,
            spans,
            y,
            len(past_qkv),
            head_width**-0.5,
            window,
            heads,
            head_width,
            tile_width,
            tile_queries,
            TILE_KEYS,
            num_stages=1,
        )
    return y
