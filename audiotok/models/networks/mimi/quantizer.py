"""A chain of residual codebooks. It is always in float32."""

import torch
from torch import Tensor

from audiotok.models.networks.conv import PlainConv
from audiotok.models.networks.weights import Weights, choose_conv_class


class ResidualQuantizer:
    def __init__(self, weights: Weights, name: str, codebooks: int) -> None:
        prefix = f"quantizer.{name}_residual_vector_quantizer"

        def codes(codebook: str) -> Tensor:
            return weights[f"{codebook}.embed_sum"] / weights[f"{codebook}.cluster_usage"].clamp(min=1e-5)[:, None]

        self._project = choose_conv_class(weights.fused)(weights[f"{prefix}.input_proj.weight"], tiled=weights.packed)
        self._codes = torch.stack([codes(f"{prefix}.layers.{index}.codebook") for index in range(codebooks)])
        self._norms = self._codes.square().sum(dim=2, keepdim=True)
        self._fused = weights.fused
        terms = torch.cat([-2 * self._codes, torch.ones_like(self._norms), self._norms], dim=2)
        self._squared_distances = [] if self._fused else [PlainConv(it, tiled=weights.packed) for it in terms]
        self._sum = PlainConv(torch.ones_like(self._codes[0, :1]), tiled=True) if weights.packed else None

    def __call__(self, latents: Tensor) -> Tensor:
        """From [frames, width] to [frames, codebooks]."""
        residual = self._project(latents)
        if self._fused:
            from audiotok.models.networks.kernels.quantizer import quantize

            return quantize(residual, self._codes, self._norms)
        tokens = []
        for codes, squared_distances in zip(self._codes, self._squared_distances, strict=True):
            # The |x|² and the root change no ranking in exact arithmetic. They are here because the reference has them,
            # and near ties must round as they do there. A GPU's own sum picks its order by the number of rows.
            norms = self._sum(residual.square()) if self._sum else residual.square().sum(dim=1, keepdim=True)
            terms = torch.cat([residual, norms, torch.ones_like(norms)], dim=1)
            tokens.append(squared_distances(terms).clamp_(min=0).sqrt_().argmin(dim=1))
            residual -= codes[tokens[-1]]
        return torch.stack(tokens, dim=1)
