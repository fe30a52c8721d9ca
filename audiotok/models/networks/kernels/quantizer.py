"""A Triton kernel for residual vector quantization. It runs all the codebooks, and writes no distance to memory.

A *code* is one vector of a codebook, and a *token* is a code's index. A *row* is one latent vector, and a *tile* is the
block of rows that one Triton program quantizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 16
TILE_CODES = 64
MIN_TILE_WIDTH = 16  # the smallest size that tl.dot accepts


@triton.jit(do_not_specialize=["rows", "codebooks"])
def _quantize(
    latents: tl.tensor,  # [rows, width]
    codes: tl.tensor,  # [codebooks, codebook_size, width]
    squared_norms: tl.tensor,  # [codebooks, codebook_size]
    tokens: tl.tensor,  # the output, [rows, codebooks]
    rows: int,
    codebooks: int,
    codebook_size: tl.constexpr,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_codes: tl.constexpr,
) -> None:
    """Quantize one tile of rows. In each codebook, find the code nearest to the residual and subtract that code."""
    row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    column = tl.arange(0, tile_width)[None, :]
    residual = tl.load(latents + row[:, None] * width + column, (row < rows)[:, None] & (column < width), 0.0)
    for codebook in range(codebooks):
        residual_squared_norm = tl.sum(residual * residual, axis=1)[:, None]
        best_distance = tl.full((tile_rows,), float("inf"), tl.float32)
        token = tl.zeros((tile_rows,), tl.int32)
        for start in range(0, codebook_size, tile_codes):
            code_index = start + tl.arange(0, tile_codes)
            code_row = codebook * codebook_size + code_index
            code_ptrs = codes + code_row[:, None] * width + column
            vectors = tl.load(code_ptrs, (code_index < codebook_size)[:, None] & (column < width), 0.0)
            # The squared distance from x to a code c is |x|² - 2 x·c + |c|².
            squared_distance = residual_squared_norm - 2 * tl.dot(residual, tl.trans(vectors), input_precision="tf32x3")
            squared_distance += tl.load(squared_norms + code_row, code_index < codebook_size, float("inf"))[None, :]
            distance, nearest = tl.min(tl.sqrt_rn(tl.maximum(squared_distance, 0.0)), axis=1, return_indices=True)
            token = tl.where(distance < best_distance, start + nearest, token)  # In a tie, the first code wins.
            best_distance = tl.minimum(distance, best_distance)
        tl.store(tokens + row * codebooks + codebook, token, row < rows)
        residual -= tl.load(codes + (codebook * codebook_size + token)[:, None] * width + column, column < width, 0.0)


def quantize(latents: Tensor, codes: Tensor, squared_norms: Tensor) -> Tensor:
    """Turn latents [frames, width] into tokens [frames, codebooks] by residual vector quantization.

    `codes` is [codebooks, codebook size, width], and `squared_norms` holds the squared length of each code.
    """
    frames = len(latents)
    codebooks, codebook_size, width = codes.shape
    tokens = latents.new_empty(frames, codebooks, dtype=torch.int32)
    tile_width = max(triton.next_power_of_2(width), MIN_TILE_WIDTH)
    grid = (triton.cdiv(frames, TILE_ROWS),)
    with torch.cuda.device_of(latents):
        _quantize[grid](
            latents,
            codes,
            squared_norms,
            tokens,
            frames,
            codebooks,
            codebook_size,
            width,
            tile_width,
            TILE_ROWS,
            TILE_CODES,
            num_warps=8,
            num_stages=1,
        )
    return tokens
