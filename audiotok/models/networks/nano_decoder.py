"""NanoCodec's decoder, a causal HiFi-GAN generator. It is for listening, so it is plain torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.audio.chunking import Samples
from audiotok.models.codecs.base import Tokens
from audiotok.models.networks.nano_encoder import build_activation
from audiotok.models.networks.weights import Weights


class NanoDecoder:
    def __init__(self, weights: Weights, config: Any, levels: Sequence[int]) -> None:
        """`config` has the arguments of NeMo's CausalHiFiGANDecoder."""
        self._weights, self._config, self._levels = weights, config, np.array(levels)

    @torch.inference_mode()
    def __call__(self, tokens: Tokens) -> Samples:
        levels, config = self._levels, self._config
        digits = tokens[:, :, None] // (levels.cumprod() // levels) % levels
        latents = (digits / (levels // 2) - 1).reshape(len(tokens), -1)
        latents = np.pad(
            latents, ((0, 0), (0, config.input_dim - latents.shape[1]))
        )  # for codebooks that were not kept
        x = self._conv(torch.tensor(latents.T, dtype=torch.float32), "pre_conv")
        for nth, rate in enumerate(config.up_sample_rates):
            weight, bias = self._tensors(f"up_sample_conv_layers.{nth}")
            x = self._activated(x, f"activations.{nth}")
            x = functional.conv_transpose1d(x, weight, bias, rate, groups=len(bias) // weight.shape[1])[:, :-rate]
            branches = (f"res_layers.{nth}.res_blocks.{at}" for at in range(len(config.resblock_kernel_sizes)))
            x = torch.stack([self._branch(x, name) for name in branches]).mean(dim=0)
        x = self._conv(self._activated(x, "post_activation"), "post_conv")[0]
        return (x.tanh() if config.output_activation == "tanh" else x.clamp(-1, 1)).numpy()

    def _branch(self, x: Tensor, name: str) -> Tensor:
        for at, dilation in enumerate(self._config.resblock_dilation_sizes):
            unit = f"{name}.res_blocks.{at}"
            hidden = self._conv(self._activated(x, f"{unit}.input_activation"), f"{unit}.input_conv", dilation)
            x = x + self._conv(self._activated(hidden, f"{unit}.skip_activation"), f"{unit}.skip_conv")
        return x

    def _tensors(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights.normed(f"audio_decoder.{name}.conv"), self._weights[f"audio_decoder.{name}.conv.bias"]

    def _conv(self, x: Tensor, name: str, dilation: int = 1) -> Tensor:
        weight, bias = self._tensors(name)
        return functional.conv1d(functional.pad(x, ((weight.shape[2] - 1) * dilation, 0)), weight, bias, 1, 0, dilation)

    def _activated(self, x: Tensor, name: str) -> Tensor:
        return build_activation(self._weights, self._config.activation, name, "audio_decoder")(x.T).T
