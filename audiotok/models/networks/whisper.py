"""Whisper's two networks (Radford et al., 2022), from a checkpoint in transformers' format.

Whisper hears every clip padded to 30 s, so for a sentence most of its work goes on the padding. Neighbouring padded
positions hold nearly the same state. So one is kept for each `PADDING_STEP`, and attention counts it that many times.
Leaving the padding out altogether makes Whisper loop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.weights import Weights

PADDING_STRIDE = 10
DENSE_PADDING_POSITIONS = 50  # positions after the sound that are all kept: one second
DECODER_BATCH_SIZE = (
    8  # clips that are decoded side by side. Every product has this many rows, so none depends on its neighbours.
)


def _linear(weights: Weights, *names: str) -> Conv:
    parts = [weights[f"{name}.weight"] for name in names]
    biases = [
        weights[f"{name}.bias"] if f"{name}.bias" in weights else part.new_zeros(len(part))
        for name, part in zip(names, parts, strict=True)
    ]
    return weights.conv(torch.cat(parts), torch.cat(biases))


def _norm(weights: Weights, name: str) -> partial[Tensor]:
    gain = weights[f"{name}.weight"]
    return partial(functional.layer_norm, normalized_shape=gain.shape, weight=gain, bias=weights[f"{name}.bias"])


def _heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """From [time, parts * width] to [parts, 1, heads, time, head width]."""
    return x.view(1, len(x), parts, heads, -1).permute(2, 0, 3, 1, 4)


def _attend(query: Tensor, keys_and_values: Tensor, bias: Tensor | None = None) -> Tensor:
    seen = functional.scaled_dot_product_attention(query, keys_and_values[0], keys_and_values[1], bias)
    return seen[0].transpose(0, 1).flatten(1)


class _Layer:
    def __init__(self, weights: Weights, name: str) -> None:
        self.self_norm = _norm(weights, f"{name}.self_attn_layer_norm")
        self.qkv = _linear(weights, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.self_out = _linear(weights, f"{name}.self_attn.out_proj")
        self._mlp_norm = _norm(weights, f"{name}.final_layer_norm")
        self._up, self._down = _linear(weights, f"{name}.fc1"), _linear(weights, f"{name}.fc2")

    def mlp(self, x: Tensor) -> Tensor:
        return self._down(self._up(self._mlp_norm(x), after=functional.gelu), add=[x])


class _DecoderLayer(_Layer):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__(weights, name)
        self.cross_norm = _norm(weights, f"{name}.encoder_attn_layer_norm")
        self.query = _linear(weights, f"{name}.encoder_attn.q_proj")
        self.keys_and_values = _linear(weights, *(f"{name}.encoder_attn.{part}_proj" for part in "kv"))
        self.cross_out = _linear(weights, f"{name}.encoder_attn.out_proj")


@dataclass
class KVCache:
    """One window's state in the decoder. Each list has the keys and values of every layer."""

    audio: list[Tensor]
    bias: Tensor  # the log of how many positions each of the audio's stands for
    text: list[Tensor]
    length: int = 0  # of the text so far


class Whisper:
    def __init__(self, weights: Weights, config: Any) -> None:
        self._config, self.device = config, weights.device
        self._convs = [
            weights.conv(weights[f"model.encoder.conv{n}.weight"], weights[f"model.encoder.conv{n}.bias"], stride=n)
            for n in (1, 2)
        ]
        self._audio_places = weights["model.encoder.embed_positions.weight"]
        self._encoder = [_Layer(weights, f"model.encoder.layers.{at}") for at in range(config.encoder_layers)]
        self._audio_norm = _norm(weights, "model.encoder.layer_norm")
        self._words = weights["model.decoder.embed_tokens.weight"]
        self._text_places = weights["model.decoder.embed_positions.weight"]
        self._decoder = [_DecoderLayer(weights, f"model.decoder.layers.{at}") for at in range(config.decoder_layers)]
        self._text_norm = _norm(weights, "model.decoder.layer_norm")
        self._logits = _linear(weights, "proj_out") if "proj_out.weight" in weights else weights.conv(self._words)

    def encode(self, features: Tensor, frames: int) -> KVCache:
        """`features` is a padded window, [3000, bands], whose first `frames` are the sound."""
        x = features.to(self.device)
        for conv in self._convs:
            x = conv(x, padding=(1, 1), after=functional.gelu)
        thinned = max(len(x) - math.ceil(frames / 2) - DENSE_PADDING_POSITIONS, 0) // PADDING_STRIDE
        whole = len(x) - thinned * PADDING_STRIDE
        kept = [*range(whole), *range(whole + PADDING_STRIDE // 2, len(x), PADDING_STRIDE)]
        bias = x.new_zeros(1, len(kept))
        bias[:, whole:] = math.log(PADDING_STRIDE)
        x = (x + self._audio_places)[kept]
        for layer in self._encoder:
            qkv = _heads(layer.qkv(layer.self_norm(x)), 3, self._config.encoder_attention_heads)
            x = layer.mlp(layer.self_out(_attend(qkv[0], qkv[1:], bias), add=[x]))
        x, heads = self._audio_norm(x), self._config.decoder_attention_heads
        audio = [_heads(layer.keys_and_values(x), 2, heads).contiguous() for layer in self._decoder]
        return KVCache(
            audio, bias, [x.new_empty(2, 1, heads, len(self._text_places), x.shape[1] // heads) for _ in audio]
        )

    def step(self, windows: Sequence[KVCache], tokens: Sequence[int]) -> Tensor:
        """Give each of up to `SLOTS` windows its next token. Returns the logits of what follows, [windows, words]."""

        def tile(rows: Tensor) -> Tensor:
            return functional.pad(rows, (0, 0, 0, DECODER_BATCH_SIZE - len(rows)))

        heads = self._config.decoder_attention_heads
        x = tile(self._words[list(tokens)] + self._text_places[[it.length for it in windows]])
        for nth, layer in enumerate(self._decoder):
            seen = []
            for it, qkv in zip(windows, _heads(layer.qkv(layer.self_norm(x)), 3, heads).split(1, dim=3), strict=False):
                it.text[nth][:, :, :, it.length : it.length + 1] = qkv[1:]
                seen.append(_attend(qkv[0], it.text[nth][:, :, :, : it.length + 1]))
            x = layer.self_out(tile(torch.cat(seen)), add=[x])
            queries = _heads(layer.query(layer.cross_norm(x)), 1, heads)[0].split(1, dim=2)
            seen = [_attend(query, it.audio[nth], it.bias) for it, query in zip(windows, queries, strict=False)]
            x = layer.mlp(layer.cross_out(tile(torch.cat(seen)), add=[x]))
        for it in windows:
            it.length += 1
        return self._logits(self._text_norm(x))[: len(windows)]

    def trial_logits(self) -> Tensor:
        """Return its answer to a fixed noise, by which the kernels are checked against the plain path."""
        shape = 2 * len(self._audio_places), self._convs[0].inputs
        features = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return self.step([self.encode(features, 100)], [0])
