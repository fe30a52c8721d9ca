"""Mimi's residual vector quantizer. It always runs in float32, whatever precision the rest of the encoder uses.

A *code* is one vector of a codebook, and a *token* is a code's index. `weights.fused` selects our Triton kernel.
`weights.packed` means that several clips share a batch, called a *pack*. Matmuls are then *tiled*: they run in blocks
of one fixed shape, so that a clip's tokens do not depend on the other clips.
"""

import torch
from torch import Tensor

from audiotok.models.networks.conv import PlainConv
from audiotok.models.networks.weights import Weights, choose_conv_class


def _read_codebook(weights: Weights, name: str) -> Tensor:
    """Return a codebook's vectors [codebook size, width]. The checkpoint stores each as a sum and a usage count."""
    return weights[f"{name}.embed_sum"] / weights[f"{name}.cluster_usage"].clamp(min=1e-5)[:, None]


class ResidualQuantizer:
    """A chain of codebooks, in which each codebook quantizes the residual that the earlier ones leave.

    `name` is "semantic" or "acoustic", for Mimi's two quantizers.
    """

    def __init__(self, weights: Weights, name: str, codebooks: int) -> None:
        """Read the first `codebooks` codebooks, and build the layers that compute the distances to their codes."""
        prefix = f"quantizer.{name}_residual_vector_quantizer"
        self._fused = weights.fused
        conv_class = choose_conv_class(weights.fused)
        self._input_projection = conv_class(weights[f"{prefix}.input_proj.weight"], tiled=weights.packed)
        codebook_names = [f"{prefix}.layers.{index}.codebook" for index in range(codebooks)]
        # The codes are [codebooks, codebook size, width].
        self._codes = torch.stack([_read_codebook(weights, codebook_name) for codebook_name in codebook_names])
        self._squared_norms = self._codes.square().sum(dim=2, keepdim=True)

        # The squared distance from x to a code c is the dot product of [x, |x|², 1] and [-2c, 1, |c|²].
        # So one linear layer for each codebook gives the squared distances to all its codes.
        code_terms = torch.cat([-2 * self._codes, torch.ones_like(self._squared_norms), self._squared_norms], dim=2)
        self._distance_layers = []
        if not self._fused:
            self._distance_layers = [PlainConv(terms, tiled=weights.packed) for terms in code_terms]

        # A GPU's own sum chooses its order by the number of rows. In a pack, a tiled matmul with ones is used instead.
        self._tiled_row_sum = None
        if weights.packed:
            self._tiled_row_sum = PlainConv(torch.ones_like(self._codes[0, :1]), tiled=True)

    def __call__(self, latents: Tensor) -> Tensor:
        """Turn latents [frames, width] into tokens [frames, codebooks].

        For each codebook in turn, choose the code nearest to the residual, and subtract that code from the residual.
        """
        residual = self._input_projection(latents)
        if self._fused:
            from audiotok.models.networks.kernels.quantizer import quantize  # imported late, because it needs Triton

            return quantize(residual, self._codes, self._squared_norms)

        tokens = []
        for codes, distance_layer in zip(self._codes, self._distance_layers, strict=True):
            # In exact arithmetic, neither |x|² nor the square root would change which code is nearest. Both are here
            # because transformers' Mimi has them, and near ties must round as they do there.
            squared_norms = self._squared_row_norms(residual)
            residual_terms = torch.cat([residual, squared_norms, torch.ones_like(squared_norms)], dim=1)
            nearest = distance_layer(residual_terms).clamp_(min=0).sqrt_().argmin(dim=1)
            tokens.append(nearest)
            residual -= codes[nearest]
        return torch.stack(tokens, dim=1)

    def _squared_row_norms(self, x: Tensor) -> Tensor:
        """Return |x|² for each row, as [rows, 1]."""
        if self._tiled_row_sum:
            return self._tiled_row_sum(x.square())
        return x.square().sum(dim=1, keepdim=True)
