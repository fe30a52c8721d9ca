"""A HiFi-GAN generator run backwards, then finite scalar quantization. Activations are [1, channels, time]."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.audio.decode import Samples
from audiotok.codecs.base import Tokens
from audiotok.codecs.layers import Weights
from audiotok.codecs.nano.config import NanoConfig
from audiotok.errors import AudiotokError

Layer = Callable[[Tensor], Tensor]


def _snake(x: Tensor, alpha: Tensor) -> Tensor:
    """Snake on as many channels as `alpha` has, and leaky ReLU on any others."""
    first, rest = x[:, : alpha.shape[1]], x[:, alpha.shape[1] :]
    first = first + (alpha + 1e-9).reciprocal() * torch.sin(alpha * first).square()
    return torch.cat([first, functional.leaky_relu(rest)], dim=1)


def _residual(*layers: Layer) -> Layer:
    return lambda x: x + _chain(*layers)(x)


def _chain(*layers: Layer) -> Layer:
    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x

    return run


def _mean(*branches: Layer) -> Layer:
    return lambda x: sum((branch(x) for branch in branches[1:]), branches[0](x)) / len(branches)


class Encoder:
    def __init__(self, weights: Weights, config: NanoConfig) -> None:
        self._device = weights.device
        self._hop = config.samples_per_frame
        self._config = it = config.audio_encoder
        self._quantizer = config.vector_quantizer
        conv, activation = partial(self._conv, weights), partial(self._activation, weights)

        def unit(name: str, width: int, taps: int, dilation: int) -> Layer:
            return _residual(
                activation(f"{name}.input_activation"),
                conv(f"{name}.input_conv", (width, width, taps), dilation=dilation),
                activation(f"{name}.skip_activation"),
                conv(f"{name}.skip_conv", (width, width, taps)),
            )

        def branch(name: str, width: int, taps: int) -> Layer:
            dilations = enumerate(it.resblock_dilation_sizes)
            return _chain(*(unit(f"{name}.res_blocks.{at}", width, taps, dilation) for at, dilation in dilations))

        width = it.base_channels
        layers = [conv("pre_conv", (width, 1, it.in_kernel_size))]
        for stage, stride in enumerate(it.down_sample_rates):
            kernels = enumerate(it.resblock_kernel_sizes)
            layers += [
                _mean(*(branch(f"res_layers.{stage}.res_blocks.{at}", width, taps) for at, taps in kernels)),
                activation(f"activations.{stage}"),
                conv(f"down_sample_conv_layers.{stage}", (2 * width, width, 2 * stride), stride=stride),
            ]
            width *= 2
        layers += [activation("post_activation"), conv("post_conv", (it.encoded_dim, width, it.out_kernel_size))]
        self._layers = _chain(*layers)

    def _conv(
        self, weights: Weights, name: str, shape: tuple[int, int, int], stride: int = 1, dilation: int = 1
    ) -> Layer:
        prefix = f"audio_encoder.{name}.conv"
        gain, direction = (weights[f"{prefix}.parametrizations.weight.original{at}"] for at in (0, 1))
        if direction.shape != shape:
            raise AudiotokError(f"{prefix} has the shape {list(direction.shape)}, where the config says {list(shape)}.")
        weight, bias = torch._weight_norm(direction, gain), weights[f"{prefix}.bias"]
        padding = (stride + 1) // 2 if stride > 1 else shape[2] // 2 * dilation
        mode = "constant" if self._config.pad_mode == "zeros" else self._config.pad_mode

        def run(x: Tensor) -> Tensor:
            # NeMo raises on a clip of a few frames, which is too short to mirror.
            padded = functional.pad(
                x, (padding, padding), "replicate" if mode == "reflect" and x.shape[2] <= padding else mode
            )
            return functional.conv1d(padded, weight, bias, stride, dilation=dilation)

        return run

    def _activation(self, weights: Weights, name: str) -> Layer:
        if self._config.activation in ("lrelu", "elu"):
            return functional.leaky_relu if self._config.activation == "lrelu" else functional.elu
        alpha = "alpha" if self._config.activation == "snake" else "snake_act.alpha"
        return partial(_snake, alpha=weights[f"audio_encoder.{name}.activation.{alpha}"])

    def __call__(self, samples: Samples) -> Tokens:
        padded = torch.from_numpy(np.pad(samples, (0, -len(samples) % self._hop))).to(self._device)
        levels = torch.tensor(self._quantizer.levels, device=self._device)
        latents = self._layers(padded[None, None])[0].T.unflatten(1, (-1, len(levels)))  # [frames, groups, levels]
        scale = (levels - 1) / 2 * (1 - self._quantizer.eps)
        offset = torch.where(levels % 2 == 0, 0.5, 0)
        digits = (scale * (latents + (offset / scale).tan()).tanh() - offset).round().long() + levels // 2
        places = levels.cumprod(0) // levels  # mixed radix, the first digit lowest
        return np.asarray((digits * places).sum(dim=2).cpu(), np.int32)
