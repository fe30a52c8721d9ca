"""Mimi's transformer, which has causal sliding-window attention and rotary position embeddings (RoPE).

It runs on a *pack*: chunks of one or more clips, laid end to end. A *step* is one position in that sequence. Each chunk
attends only to its own steps and to the earlier steps of its clip. Those may lie in the previous pack, so each layer
keeps its last window of queries, keys and values in `state`, as a KV cache.

`spans` is always an array [chunks, 3] that holds each chunk's first row in the pack, its length, and its position in
its clip. `past_steps` is the number of cached steps. A linear layer called with `add=[x]` adds `x` to its output.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.packs import CausalState
from audiotok.models.networks.transfers import copy_to_device
from audiotok.models.networks.weights import Weights

# Takes the pack's queries, keys and values [steps, 3, heads, head width], and the same for the cached steps before the
# pack. Returns the attention output [steps, width].
AttentionFunction = Callable[[Tensor, Tensor], Tensor]


class _MimiLayer:
    """One pre-norm transformer layer, with a learned scale on the output of its attention and of its MLP."""

    def __init__(self, weights: Weights, index: int, config: Any) -> None:
        def read(name: str) -> Tensor:
            return weights[f"encoder_transformer.layers.{index}.{name}"]

        def linear(*names: str, gain: Tensor | None = None) -> Conv:
            """Build one linear layer whose output is that of the named layers, side by side."""
            return weights.conv(torch.cat([read(f"{name}.weight") for name in names]), gain=gain)

        self._config = config
        self._attention_norm = read("input_layernorm.weight"), read("input_layernorm.bias")
        self._qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._attention_out = linear("self_attn.o_proj", gain=read("self_attn_layer_scale.scale"))
        self._mlp_norm = read("post_attention_layernorm.weight"), read("post_attention_layernorm.bias")
        self._mlp_up = linear("mlp.fc1")
        self._mlp_down = linear("mlp.fc2", gain=read("mlp_layer_scale.scale"))
        self.head_width = self._attention_out.inputs // config.num_attention_heads

    def __call__(self, x: Tensor, attend: AttentionFunction, state: CausalState) -> Tensor:
        """Apply the layer to `x` [steps, width], and update this layer's KV cache in `state`."""
        qkv = self._qkv(self._layer_norm(x, self._attention_norm))
        qkv = qkv.view(len(x), 3, -1, self.head_width)
        past_qkv = state.get(self, qkv[:0])  # empty if nothing is cached
        x = self._attention_out(attend(qkv, past_qkv), add=[x])

        # Cache the last `window` steps. If this pack is shorter than that, some of them come from the old cache.
        window = self._config.sliding_window
        if len(past_qkv) and len(qkv) < window:
            state[self] = torch.cat([past_qkv, qkv])[-window:]
        else:
            state[self] = qkv[-window:]

        hidden = self._mlp_up(self._layer_norm(x, self._mlp_norm), after=functional.gelu)
        return self._mlp_down(hidden, add=[x])

    def _layer_norm(self, x: Tensor, weight_and_bias: tuple[Tensor, Tensor]) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *weight_and_bias, eps=self._config.norm_eps)


def _gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return `x[index]`, computed with `index_select`."""
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])


class MimiTransformer:
    """The stack of transformer layers. `config` has the attributes of transformers' MimiConfig.

    When clips share a pack, `max_chunk_steps` must be given. Every chunk is then padded to that many queries and a
    whole window of keys, so that attention has the same shape in any pack. With None, a pack must be a single chunk.
    """

    def __init__(self, weights: Weights, config: Any, max_chunk_steps: int | None) -> None:
        self._layers = [_MimiLayer(weights, index, config) for index in range(config.num_hidden_layers)]
        self._window = config.sliding_window
        self._max_chunk_steps = max_chunk_steps
        self._device = weights.device
        self._prepare_attention = self._prepare_fused_attention if weights.fused else self._prepare_plain_attention

        head_width = self._layers[0].head_width
        exponents = torch.arange(0, head_width, 2, dtype=torch.float32) / head_width
        rope_theta = dict(config.rope_parameters)["rope_theta"]
        self._radians_per_step = (1.0 / rope_theta**exponents).to(weights.device)

    def __call__(self, x: Tensor, spans: NDArray[np.int64], state: CausalState) -> Tensor:
        """Apply all the layers to a pack `x` [steps, width].

        `spans` is [chunks, 3]. For each chunk it holds its first row in `x`, its length, and its position in its clip.
        """
        # Every layer caches the same number of steps, under itself as the key.
        past_steps = len(state.get(self._layers[0], ()))
        cos, sin = self._rope_tables(spans, past_steps, len(x))
        attend = self._prepare_attention(spans, past_steps, cos, sin)
        for layer in self._layers:
            x = layer(x, attend, state)
        return x

    def _rope_tables(self, spans: NDArray[np.int64], past_steps: int, pack_steps: int) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines, each [past_steps + pack_steps, head width].

        A step is rotated by its position in its own clip. The first half of each row of sines is negated.
        """
        first_chunk_position = spans[0, 2]  # The cached steps come just before the first chunk.
        positions = np.arange(past_steps + pack_steps) - past_steps + first_chunk_position
        for first_row, length, clip_position in spans:
            start = past_steps + first_row
            positions[start : start + length] = np.arange(clip_position, clip_position + length)
        angles = copy_to_device(positions.astype(np.float32), self._device)[:, None] * self._radians_per_step
        cos = angles.cos().repeat(1, 2)
        sin = torch.cat([-angles.sin(), angles.sin()], dim=1)
        return cos, sin

    def _prepare_fused_attention(
        self, spans: NDArray[np.int64], past_steps: int, cos: Tensor, sin: Tensor
    ) -> AttentionFunction:
        """Return the attention function that all layers use for this pack, on the Triton kernel."""
        from audiotok.models.networks.kernels.attention import attend  # imported late, because it needs Triton

        device_spans = copy_to_device(spans.astype(np.int32), self._device)
        max_chunk_steps = self._max_chunk_steps
        assert max_chunk_steps

        def attend_with_kernel(qkv: Tensor, past_qkv: Tensor) -> Tensor:
            return attend(qkv, past_qkv, cos, sin, device_spans, self._window, max_chunk_steps)

        return attend_with_kernel

    def _prepare_plain_attention(
        self, spans: NDArray[np.int64], past_steps: int, cos: Tensor, sin: Tensor
    ) -> AttentionFunction:
        """Return the attention function that all layers use for this pack, in plain torch."""
        mask, query_rows, key_rows, output_rows = self._index_chunks(spans, past_steps, len(cos) - past_steps)

        def attend(qkv: Tensor, past_qkv: Tensor) -> Tensor:
            """Return the attention output [steps, width]. Each argument is [steps, 3, heads, head width]."""
            # Apply RoPE to the queries and keys in place, so that the layer caches keys that are already rotated.
            sin_term = qkv[:, :2].roll(qkv.shape[3] // 2, -1).mul_(sin[past_steps:, None, None])
            qkv[:, :2].mul_(cos[past_steps:, None, None]).add_(sin_term)

            # Gather the chunks into a padded batch, run attention on it, and put the outputs back in the pack's order.
            keys_and_values = torch.cat([past_qkv[:, 1:], qkv[:, 1:]]) if past_steps else qkv[:, 1:]
            queries = _gather_rows(qkv[:, 0], query_rows).transpose(1, 2)  # [chunks, heads, queries, head width]
            keys, values = _gather_rows(keys_and_values, key_rows).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
            return _gather_rows(attended.transpose(1, 2).flatten(0, 1), output_rows).flatten(1)

        return attend

    def _index_chunks(
        self, spans: NDArray[np.int64], past_steps: int, pack_steps: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the mask and the indices that turn a pack into a padded batch for attention, one entry per chunk.

        Returns:
            mask: [chunks, 1, queries, keys], to add to the attention scores.
            query_rows: [chunks, queries], the row of the pack that each query is read from.
            key_rows: [chunks, keys], the row that each key is read from. The cached steps count as the first rows.
            output_rows: [pack_steps], the index of each row of the pack among the batch's flattened queries.
        """
        device = self._device
        first_row, length, clip_position = spans.T[:, :, None]  # each [chunks, 1]
        # The positions of queries and keys count from the chunk's first step.
        if self._max_chunk_steps:
            query_pos = np.arange(self._max_chunk_steps)
            key_pos = np.arange(-self._window, self._max_chunk_steps)
        else:
            query_pos = np.arange(pack_steps)
            key_pos = np.arange(-past_steps, pack_steps)

        # A padded position reads a row of its own clip. Masking alone would not keep out another clip's NaN.
        query_rows = first_row + np.minimum(query_pos, length - 1)
        key_rows = past_steps + first_row + key_pos.clip(-clip_position, length - 1)

        in_window = (key_pos <= query_pos[:, None]) & (key_pos > query_pos[:, None] - self._window)  # [queries, keys]
        in_clip = key_pos >= -clip_position  # [chunks, keys]
        is_visible = copy_to_device(in_window, device) & copy_to_device(in_clip, device)[:, None, None]
        mask = torch.where(is_visible, 0.0, -torch.inf)

        is_real_query = query_pos < length
        output_rows = np.zeros(pack_steps, np.int64)
        output_rows[query_rows[is_real_query]] = np.flatnonzero(is_real_query)
        return (
            mask,
            copy_to_device(query_rows, device),
            copy_to_device(key_rows, device),
            copy_to_device(output_rows, device),
        )
