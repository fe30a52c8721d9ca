"""Whisper on our Triton kernels, which encodes and decodes many windows with few launches.

A *window* is up to 30 s of audio. A GPU is fastest with a few large kernel launches. So the encoder takes a *pack*:
several windows, laid end to end. The decoder takes up to 128 windows at each step, and each attention layer is one
launch for all of them. No kernel lets a row depend on another window's rows, so a window's result is the same in any
batch.

Each window that is being decoded has a *slot*, which is its place in the tables of keys and values.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from audiotok.models.networks import whisper
from audiotok.models.networks.kernels.matmul import TILE_ROWS
from audiotok.models.networks.kernels.span_attention import (
    ENCODER_TILE_QUERIES,
    MIN_TILE,
    attend_spans,
    decoder_spans,
    encoder_spans,
)
from audiotok.models.networks.transfers import copy_to_device
from audiotok.models.networks.weights import Weights
from audiotok.models.networks.whisper import KVCache, Whisper
from audiotok.models.networks.whisper_pack import FRAMES_PER_POSITION, LogMel

MAX_SLOTS = TILE_ROWS  # A matmul of fewer rows takes just as long.
MEMORY_SHARE = 0.5  # the largest fraction of the GPU's free memory that the slots may take
WINDOWS_PER_PACK = 16


class FusedWhisper(Whisper):
    """The network for a GPU. A `KVCache` holds only its window's slot and lengths, and the tables are here."""

    def __init__(self, weights: Weights, config: Any) -> None:
        super().__init__(weights, config)
        layers, width = config.decoder_layers, config.d_model
        self._audio_rows = len(self._audio_position_embeddings)  # of each slot
        self._text_rows = self.max_tokens
        self.batch_size = MAX_SLOTS
        if self.device.type == "cuda":
            # A slot holds float32 keys and values for its audio, and keys, values and queries for its text.
            slot_bytes = 4 * layers * width * (2 * self._audio_rows + 3 * self._text_rows)
            torch.cuda.empty_cache()
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            self.batch_size = int(np.clip(MEMORY_SHARE * free_bytes // slot_bytes, 1, MAX_SLOTS))

        # A row holds one position's key and then its value. A slot's rows are consecutive.
        self._audio_kv = torch.empty(layers, self.batch_size * self._audio_rows, 2 * width, device=self.device)
        self._text_kv = torch.empty(layers, self.batch_size * self._text_rows, 2 * width, device=self.device)
        self._cross_queries = torch.empty(self.batch_size * self._text_rows, layers, width, device=self.device)
        # For each slot, these hold its window's `kept_counts` and `dense_counts`, as `WindowPack` defines them.
        self._kept_counts = np.zeros(self.batch_size, np.int64)
        self._dense_counts = np.zeros(self.batch_size, np.int64)

    def encode_many(self, windows: Sequence[LogMel], slots: Sequence[int], exact: bool = False) -> list[KVCache]:
        for start in range(0, len(windows), WINDOWS_PER_PACK):
            part = slice(start, start + WINDOWS_PER_PACK)
            self._encode_pack(windows[part], np.array(slots[part]), exact)
        return [KVCache([], torch.empty(0), [], slot=slot) for slot in slots]

    def _encode_pack(self, windows: Sequence[LogMel], slots: NDArray[np.int64], exact: bool) -> None:
        """Run the encoder, and write each window's keys and values for cross-attention to its slot."""
        x, pack = self._embed_audio(windows, exact)
        width = x.shape[1]
        spans = copy_to_device(encoder_spans(pack.kept_counts, pack.dense_counts), self.device)
        heads = self._config.encoder_attention_heads
        for layer in self._encoder_layers:
            qkv = layer.self_qkv(layer.self_attention_norm(x))
            attended = _attend(qkv[:, :width], qkv[:, width:], spans, heads, ENCODER_TILE_QUERIES)
            x = layer.mlp_with_residual(layer.self_attention_out(attended, add=[x]))
        x = self._encoder_norm(x)

        self._kept_counts[slots] = pack.kept_counts
        self._dense_counts[slots] = pack.dense_counts
        first_pack_rows = np.cumsum(pack.kept_counts) - pack.kept_counts
        table_rows = np.arange(len(x)) + np.repeat(slots * self._audio_rows - first_pack_rows, pack.kept_counts)
        device_rows = copy_to_device(table_rows, self.device)
        for table, decoder_layer in zip(self._audio_kv, self._decoder_layers, strict=True):
            table.index_copy_(0, device_rows, decoder_layer.cross_kv(x))

    def step(self, caches: Sequence[KVCache], tokens: Sequence[int] | Tensor) -> Tensor:
        slots, lengths = np.array([(cache.slot, cache.length) for cache in caches]).T
        text_spans = decoder_spans(slots * self._text_rows, lengths + 1, lengths + 1)
        audio_spans = decoder_spans(slots * self._audio_rows, self._kept_counts[slots], self._dense_counts[slots])
        self_spans, cross_spans = copy_to_device(np.stack([text_spans, audio_spans]), self.device)
        new_rows = copy_to_device(slots * self._text_rows + lengths, self.device)

        x = self._embed_text(caches, tokens)
        width = x.shape[1]
        heads = self._config.decoder_attention_heads
        queries_by_layer = []
        for layer, text_kv, audio_kv in zip(self._decoder_layers, self._text_kv, self._audio_kv, strict=True):
            qkv = layer.self_qkv(layer.self_attention_norm(x))
            text_kv.index_copy_(0, new_rows, qkv[:, width:])
            x = layer.self_attention_out(_attend(qkv[:, :width], text_kv, self_spans, heads, MIN_TILE), add=[x])
            queries_by_layer.append(layer.cross_query(layer.cross_attention_norm(x)))
            attended = _attend(queries_by_layer[-1], audio_kv, cross_spans, heads, MIN_TILE)
            x = layer.cross_attention_out(attended, add=[x])
            x = layer.mlp_with_residual(x)
        self._cross_queries.index_copy_(0, new_rows, torch.stack(queries_by_layer, dim=1))
        for cache in caches:
            cache.length += 1
        return self._logits(self._decoder_norm(x))

    def attention_scores(
        self, cache: KVCache, heads: Sequence[tuple[int, int]], frames: int, tokens: slice = slice(None)
    ) -> Tensor:
        head_count = self._config.decoder_attention_heads
        layer_indices, head_indices = copy_to_device(np.array(heads).T.copy(), self.device)
        queries = self._cross_queries[cache.slot * self._text_rows :][: cache.length][tokens]
        queries = queries.unflatten(2, (head_count, -1))[:, layer_indices, head_indices]  # [tokens, heads, head width]
        rows = self._audio_kv[:, cache.slot * self._audio_rows :][:, : math.ceil(frames / FRAMES_PER_POSITION)]
        keys = rows.unflatten(2, (2 * head_count, -1))[layer_indices, :, head_indices]  # [heads, positions, head width]
        scores: Tensor = queries.transpose(0, 1) @ keys.mT
        return scores / math.sqrt(queries.shape[-1])


def _attend(queries: Tensor, keys_and_values: Tensor, spans: Tensor, heads: int, tile_queries: int) -> Tensor:
    return attend_spans(queries, keys_and_values, spans, heads, math.log(whisper.PADDING_STRIDE), tile_queries)
