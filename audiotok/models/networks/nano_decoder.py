"""NanoCodec's decoder, a causal HiFi-GAN generator.

It is only used to listen to tokens, so it is written in plain torch and not tuned for speed. Unlike in our encoders,
activations here are [channels, time].

A *stage* is one upsampling layer with the residual branches that follow it. A layer's `name` is its name in the
checkpoint, without the prefix `audio_decoder`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.audio.chunking import Samples
from audiotok.models.networks.nano_layers import build_activation
from audiotok.models.networks.packs import Tokens
from audiotok.models.networks.weights import Weights


class NanoDecoder:
    """A decoder from tokens to audio.

    `config` has the arguments of NeMo's CausalHiFiGANDecoder, and `levels` are those of the finite scalar quantizer.
    """

    def __init__(self, weights: Weights, config: Any, levels: Sequence[int]) -> None:
        self._weights = weights
        self._config = config
        self._levels = np.array(levels)

    @torch.inference_mode()
    def __call__(self, tokens: Tokens) -> Samples:
        """Turn one clip's tokens [frames, codebooks] into mono samples."""
        x = self._causal_conv(self._dequantize(tokens), "pre_conv")
        for stage, stride in enumerate(self._config.up_sample_rates):
            x = self._upsample(x, stage, stride)
            x = self._mean_of_branches(x, stage)
        x = self._activate(x, "post_activation")
        samples = self._causal_conv(x, "post_conv")[0]
        if self._config.output_activation == "tanh":
            return samples.tanh().numpy()
        return samples.clamp(-1, 1).numpy()

    def _dequantize(self, tokens: Tokens) -> Tensor:
        """Turn tokens [frames, codebooks] into latents [channels, frames].

        A token is a mixed-radix number, in which digit i has `levels[i]` values. Each digit gives one latent value.

        For example, with the levels [8, 5], the token 19 = 3 + 2 * 8 has the digits [3, 2] and the latents [-0.25, 0].
        """
        levels = self._levels
        place_values = levels.cumprod() // levels
        digits = tokens[:, :, None] // place_values % levels
        latents = (digits / (levels // 2) - 1).reshape(len(tokens), -1)
        missing_channels = self._config.input_dim - latents.shape[1]  # for the codebooks that were not kept
        latents = np.pad(latents, ((0, 0), (0, missing_channels)))
        return torch.tensor(latents.T, dtype=torch.float32)

    def _upsample(self, x: Tensor, stage: int, stride: int) -> Tensor:
        """Apply a stage's activation and its transposed convolution, whose last outputs are cut to keep it causal."""
        weight, bias = self._read_conv(f"up_sample_conv_layers.{stage}")
        x = self._activate(x, f"activations.{stage}")
        groups = len(bias) // weight.shape[1]
        return functional.conv_transpose1d(x, weight, bias, stride, groups=groups)[:, :-stride]

    def _mean_of_branches(self, x: Tensor, stage: int) -> Tensor:
        """Return the mean of a stage's parallel residual branches. There is one branch for each kernel size."""
        num_branches = len(self._config.resblock_kernel_sizes)
        outputs = [self._residual_branch(x, f"res_layers.{stage}.res_blocks.{index}") for index in range(num_branches)]
        return torch.stack(outputs).mean(dim=0)

    def _residual_branch(self, x: Tensor, name: str) -> Tensor:
        """Apply the branch `name`, which has one residual unit for each dilation."""
        for index, dilation in enumerate(self._config.resblock_dilation_sizes):
            unit = f"{name}.res_blocks.{index}"
            hidden = self._causal_conv(self._activate(x, f"{unit}.input_activation"), f"{unit}.input_conv", dilation)
            x = x + self._causal_conv(self._activate(hidden, f"{unit}.skip_activation"), f"{unit}.skip_conv")
        return x

    def _read_conv(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the decoder's convolution `name`."""
        prefix = f"audio_decoder.{name}.conv"
        return self._weights.read_weight_norm(prefix), self._weights[f"{prefix}.bias"]

    def _causal_conv(self, x: Tensor, name: str, dilation: int = 1) -> Tensor:
        """Apply the convolution `name` to `x` [channels, time], with all the zero padding on the left."""
        weight, bias = self._read_conv(name)
        left_padding = (weight.shape[2] - 1) * dilation
        return functional.conv1d(functional.pad(x, (left_padding, 0)), weight, bias, dilation=dilation)

    def _activate(self, x: Tensor, name: str) -> Tensor:
        """Apply the activation layer `name` to `x` [channels, time]."""
        activation = build_activation(self._weights, self._config.activation, name, "audio_decoder")
        return activation(x.T).T  # The activation takes [time, channels].
