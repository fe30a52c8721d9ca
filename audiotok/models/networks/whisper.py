"""Whisper's encoder and decoder (Radford et al., 2022), built from a checkpoint in transformers' format.

Whisper takes audio in *windows* of 30 s, so for a single sentence most of its work is spent on padding. Leaving the
padding out makes Whisper repeat itself endlessly. But neighbouring padded positions hold nearly the same state. So this
encoder keeps only one padded position in every `PADDING_STRIDE`, and attention counts that one `PADDING_STRIDE` times.

This file has the plain path, which takes one window at a time through the encoder. `whisper_fused.py` has the fast
path for a GPU.

A *frame* is one row of the log-mel features, and a *position* is one row of the encoder's sequence, which covers two
frames. A linear layer called with `add=[x]` adds `x` to its output, and with `after=f` it applies `f` to its output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.transfers import copy_to_device
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.whisper_pack import FRAMES_PER_POSITION, LogMel, WindowPack, pack_windows

PADDING_STRIDE = 10
# How many windows are decoded together. Every matmul of the decoder has exactly this many rows, so that a window's
# result does not depend on the other windows.
DECODER_BATCH_SIZE = 8


def _build_linear(weights: Weights, *names: str) -> Conv:
    """Build one linear layer whose output is that of the named layers, side by side. A missing bias counts as zero."""
    matrices = [weights[f"{name}.weight"] for name in names]
    biases = []
    for name, matrix in zip(names, matrices, strict=True):
        if f"{name}.bias" in weights:
            biases.append(weights[f"{name}.bias"])
        else:
            biases.append(matrix.new_zeros(len(matrix)))
    return weights.conv(torch.cat(matrices), torch.cat(biases))


def _build_layer_norm(weights: Weights, name: str) -> partial[Tensor]:
    weight = weights[f"{name}.weight"]
    return partial(functional.layer_norm, normalized_shape=weight.shape, weight=weight, bias=weights[f"{name}.bias"])


def _split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """Reshape [time, parts * width] to [parts, 1, heads, time, head width]. The parts are queries, keys or values."""
    return x.view(1, len(x), parts, heads, -1).permute(2, 0, 3, 1, 4)


def _attend(queries: Tensor, keys_and_values: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return the attention output [queries, width] for one window.

    `queries` is [1, heads, queries, head width], and `keys_and_values` is [2, 1, heads, keys, head width]. `bias` [1,
    keys] is added to the attention scores.
    """
    attended = functional.scaled_dot_product_attention(queries, keys_and_values[0], keys_and_values[1], bias)
    return attended[0].transpose(0, 1).flatten(1)


def _pad_to_batch_size(rows: Tensor) -> Tensor:
    """Pad [windows, width] with rows of zeros to [DECODER_BATCH_SIZE, width]."""
    return functional.pad(rows, (0, 0, 0, DECODER_BATCH_SIZE - len(rows)))


class _WhisperLayer:
    """The self-attention weights and the MLP of one transformer layer, which is all that an encoder layer has."""

    def __init__(self, weights: Weights, name: str) -> None:
        attention = f"{name}.self_attn"
        self.self_attention_norm = _build_layer_norm(weights, f"{attention}_layer_norm")
        self.self_qkv = _build_linear(weights, f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj")
        self.self_attention_out = _build_linear(weights, f"{attention}.out_proj")
        self._mlp_norm = _build_layer_norm(weights, f"{name}.final_layer_norm")
        self._mlp_up = _build_linear(weights, f"{name}.fc1")
        self._mlp_down = _build_linear(weights, f"{name}.fc2")

    def project_qkv(self, x: Tensor, heads: int) -> Tensor:
        """Return the queries, keys and values for self-attention, [3, 1, heads, rows, head width]."""
        return _split_heads(self.self_qkv(self.self_attention_norm(x)), 3, heads)

    def mlp_with_residual(self, x: Tensor) -> Tensor:
        hidden = self._mlp_up(self._mlp_norm(x), after=functional.gelu)
        return self._mlp_down(hidden, add=[x])


class _WhisperDecoderLayer(_WhisperLayer):
    """A decoder layer, which also has the weights for cross-attention to the audio."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__(weights, name)
        attention = f"{name}.encoder_attn"
        self.cross_attention_norm = _build_layer_norm(weights, f"{attention}_layer_norm")
        self.cross_query = _build_linear(weights, f"{attention}.q_proj")
        self.cross_kv = _build_linear(weights, f"{attention}.k_proj", f"{attention}.v_proj")
        self.cross_attention_out = _build_linear(weights, f"{attention}.out_proj")


@dataclass
class KVCache:
    """The decoder's keys and values for one window.

    Each of the two lists has one tensor [2, 1, heads, time, head width] for each layer.
    """

    audio: list[Tensor]  # for cross-attention
    audio_bias: Tensor  # [1, kept positions], the log of how many positions each kept one stands for
    text: list[Tensor]  # for self-attention; allocated for the longest text, and filled up to `length`
    length: int = 0  # how many tokens the decoder has been given
    # For each token that the decoder was given: its cross-attention queries [layers, width], for `attention_scores`.
    queries: list[Tensor] = field(default_factory=list)
    slot: int = 0  # the window's place in the batch


class Whisper:
    """The network. Call `encode` once for each window of audio, and then `step` once for each token.

    `config` is transformers' WhisperConfig.
    """

    def __init__(self, weights: Weights, config: Any) -> None:
        self._config = config
        self.device = weights.device
        self.batch_size = DECODER_BATCH_SIZE
        self.max_tokens: int = config.max_target_positions
        self.vocabulary_size: int = config.vocab_size

        self._convs = [
            weights.conv(weights["model.encoder.conv1.weight"], weights["model.encoder.conv1.bias"], stride=1),
            weights.conv(weights["model.encoder.conv2.weight"], weights["model.encoder.conv2.bias"], stride=2),
        ]
        self._audio_position_embeddings = weights["model.encoder.embed_positions.weight"]
        self._encoder_layers = [
            _WhisperLayer(weights, f"model.encoder.layers.{index}") for index in range(config.encoder_layers)
        ]
        self._encoder_norm = _build_layer_norm(weights, "model.encoder.layer_norm")

        self._token_embeddings = weights["model.decoder.embed_tokens.weight"]
        self._text_position_embeddings = weights["model.decoder.embed_positions.weight"]
        self._decoder_layers = [
            _WhisperDecoderLayer(weights, f"model.decoder.layers.{index}") for index in range(config.decoder_layers)
        ]
        self._decoder_norm = _build_layer_norm(weights, "model.decoder.layer_norm")
        if "proj_out.weight" in weights:
            self._logits = _build_linear(weights, "proj_out")
        else:  # The output layer is tied to the token embeddings.
            self._logits = weights.conv(self._token_embeddings)

    def encode(self, features: Tensor, frames: int, exact: bool = False) -> KVCache:
        """Run the encoder on one window, and return the cache from which the decoder starts.

        `features` holds the log-mel frames [frames, bands]. The first `frames` of them are audio, and the rest padding.
        With `exact`, every position of the padding is kept.
        """
        return self.encode_many([LogMel(features.cpu(), frames)], [0], exact)[0]

    def encode_many(self, windows: Sequence[LogMel], slots: Sequence[int], exact: bool = False) -> list[KVCache]:
        """Encode several windows, as in `encode`. Each needs a slot below `batch_size` that no other window uses."""
        return [self._encode_alone(window, slot, exact) for window, slot in zip(windows, slots, strict=True)]

    def _embed_audio(self, windows: Sequence[LogMel], exact: bool) -> tuple[Tensor, WindowPack]:
        """Return the transformer's input [kept positions, width] for windows that lie end to end, and their pack."""
        stride = 1 if exact else PADDING_STRIDE
        pack = pack_windows(windows, len(self._audio_position_embeddings), stride, self.device)
        first_conv, second_conv = self._convs
        x = first_conv(copy_to_device(pack.features, self.device), padding=(1, 1), after=functional.gelu)
        x.index_fill_(0, copy_to_device(pack.gap_frames, self.device), 0)
        x = second_conv(x, padding=(1, 1), after=functional.gelu)
        rows, positions = copy_to_device(pack.kept_rows, self.device)
        return x[rows] + self._audio_position_embeddings[positions], pack

    def _embed_text(self, caches: Sequence[KVCache], tokens: Sequence[int] | Tensor) -> Tensor:
        """Return the decoder's input [windows, width] for each window's next token."""
        positions = copy_to_device(np.array([cache.length for cache in caches]), self.device)
        token_ids = torch.as_tensor(tokens, device=self.device)
        return self._token_embeddings[token_ids] + self._text_position_embeddings[positions]

    def _encode_alone(self, window: LogMel, slot: int, exact: bool) -> KVCache:
        x, pack = self._embed_audio([window], exact)
        # Adding log(n) to a key's attention score makes that key count n times in the softmax.
        bias = x.new_zeros(1, len(x))
        bias[:, pack.dense_counts[0] :] = math.log(PADDING_STRIDE)
        for layer in self._encoder_layers:
            qkv = layer.project_qkv(x, self._config.encoder_attention_heads)
            x = layer.self_attention_out(_attend(qkv[0], qkv[1:], bias), add=[x])
            x = layer.mlp_with_residual(x)
        x = self._encoder_norm(x)
        return self._new_cache(x, bias, slot)

    def _new_cache(self, encoded: Tensor, bias: Tensor, slot: int) -> KVCache:
        """Return a cache with the keys and values of the encoder's output [positions, width], and with no text yet."""
        heads = self._config.decoder_attention_heads
        audio_kv = [_split_heads(layer.cross_kv(encoded), 2, heads).contiguous() for layer in self._decoder_layers]
        head_width = encoded.shape[1] // heads
        text_kv = [encoded.new_empty(2, 1, heads, self.max_tokens, head_width) for _ in self._decoder_layers]
        return KVCache(audio_kv, bias, text_kv, slot=slot)

    def step(self, caches: Sequence[KVCache], tokens: Sequence[int] | Tensor) -> Tensor:
        """Feed the decoder one token for each window, and return the logits [windows, vocabulary] of the next token.

        There may be up to `batch_size` windows. Each window's cache is updated in place.
        """
        x = _pad_to_batch_size(self._embed_text(caches, tokens))
        queries_by_layer = []
        for layer_index, layer in enumerate(self._decoder_layers):
            x = self._self_attention(layer_index, x, caches)
            queries_by_layer.append(layer.cross_query(layer.cross_attention_norm(x)))
            x = self._cross_attention(layer_index, x, queries_by_layer[-1], caches)
            x = layer.mlp_with_residual(x)
        queries_by_row = torch.stack(queries_by_layer, dim=1)
        for cache, queries in zip(caches, queries_by_row, strict=False):
            cache.queries.append(queries.clone())  # A view would keep the other windows' rows in memory too.
            cache.length += 1
        return self._logits(self._decoder_norm(x))[: len(caches)]

    def _self_attention(self, layer_index: int, x: Tensor, caches: Sequence[KVCache]) -> Tensor:
        """Add one decoder layer's self-attention to `x`, which has a row for each window and then rows of padding.

        Each window's new key and value are written to its cache.
        """
        layer = self._decoder_layers[layer_index]
        qkv_by_row = layer.project_qkv(x, self._config.decoder_attention_heads).split(1, dim=3)
        attended = []
        # `zip` stops at the last window, so the rows of padding are skipped.
        for cache, qkv in zip(caches, qkv_by_row, strict=False):
            text_kv = cache.text[layer_index]
            text_kv[:, :, :, cache.length : cache.length + 1] = qkv[1:]
            attended.append(_attend(qkv[0], text_kv[:, :, :, : cache.length + 1]))
        return layer.self_attention_out(_pad_to_batch_size(torch.cat(attended)), add=[x])

    def _cross_attention(self, layer_index: int, x: Tensor, queries: Tensor, caches: Sequence[KVCache]) -> Tensor:
        """Add one decoder layer's cross-attention to `x`. Each window's row attends to that window's own audio."""
        layer = self._decoder_layers[layer_index]
        query_by_row = _split_heads(queries, 1, self._config.decoder_attention_heads)[0].split(1, dim=2)
        attended = [
            _attend(query, cache.audio[layer_index], cache.audio_bias)
            for cache, query in zip(caches, query_by_row, strict=False)
        ]
        return layer.cross_attention_out(_pad_to_batch_size(torch.cat(attended)), add=[x])

    def attention_scores(
        self, cache: KVCache, heads: Sequence[tuple[int, int]], frames: int, tokens: slice = slice(None)
    ) -> Tensor:
        """Return the scores [heads, tokens, positions] with which some tokens attended to a window's audio.

        `heads` lists (layer, head) pairs. `frames` is how many log-mel frames were audio; the padding is left out. The
        scores are those before the softmax.
        """
        positions = math.ceil(frames / FRAMES_PER_POSITION)
        # This has the shape [tokens, layers, heads, head width].
        queries = torch.stack(cache.queries[tokens]).unflatten(2, (self._config.decoder_attention_heads, -1))
        scores = []
        for layer, head in heads:
            keys = cache.audio[layer][0, 0, head, :positions]
            scores.append(queries[:, layer, head] @ keys.T)
        return torch.stack(scores) / math.sqrt(queries.shape[-1])

    def trial_logits(self) -> Tensor:
        """Return some logits for fixed random features, to compare the Triton kernels with plain torch."""
        features = torch.rand((128, self._convs[0].inputs), generator=torch.Generator().manual_seed(0))
        windows = [LogMel(features, 120), LogMel(features[:32], 24)][: self.batch_size]
        caches = self.encode_many(windows, range(len(windows)))[::-1]
        # Return only the first window's logits, since a batch of size 1 has no other. It is the last row here.
        return torch.stack([self.step(caches, [token] * len(caches))[-1] for token in (0, 1)])
