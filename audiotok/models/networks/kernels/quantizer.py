"""A whole chain of residual codebooks in one kernel, which never writes a distance to memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS, TILE_CODES = 16, 64


@triton.jit(do_not_specialize=["rows", "codebooks"])
def _quantize(
    latents: tl.tensor,
    codes: tl.tensor,
    norms: tl.tensor,
    tokens: tl.tensor,
    rows: int,
    codebooks: int,
    size: tl.constexpr,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_codes: tl.constexpr,
) -> None:
    row, at = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), tl.arange(0, tile_width)[None, :]
    residual = tl.load(latents + row[:, None] * width + at, (row < rows)[:, None] & (at < width), 0.0)
    for codebook in range(codebooks):
        own = tl.sum(residual * residual, axis=1)[:, None]
        least, token = tl.full((tile_rows,), float("inf"), tl.float32), tl.zeros((tile_rows,), tl.int32)
        for start in range(0, size, tile_codes):
            code = start + tl.arange(0, tile_codes)
            place = codebook * size + code
            some = tl.load(codes + place[:, None] * width + at, (code < size)[:, None] & (at < width), 0.0)
            squared = own - 2 * tl.dot(residual, tl.trans(some), input_precision="tf32x3")
            squared += tl.load(norms + place, code < size, float("inf"))[None, :]
            distance, nearest = tl.min(tl.sqrt_rn(tl.maximum(squared, 0.0)), axis=1, return_indices=True)
            token = tl.where(distance < least, start + nearest, token)  # of equals, the first
            least = tl.minimum(distance, least)
        tl.store(tokens + row * codebooks + codebook, token, row < rows)
        residual -= tl.load(codes + (codebook * size + token)[:, None] * width + at, at < width, 0.0)


def quantize(latents: Tensor, codes: Tensor, norms: Tensor) -> Tensor:
    """From [frames, width] to [frames, codebooks]. `codes` are [codebooks, size, width], with their squared `norms`."""
    tokens = latents.new_empty(len(latents), len(codes), dtype=torch.int32)
    tiles = max(triton.next_power_of_2(codes.shape[2]), 16), TILE_ROWS, TILE_CODES
    with torch.cuda.device_of(latents):
        _quantize[triton.cdiv(len(latents), TILE_ROWS),](
            latents, codes, norms, tokens, len(latents), *codes.shape, *tiles, num_warps=8, num_stages=1
        )
    return tokens
