"""RoBERTa, which is also CLAP's text encoder, without the work of computing every padded position.

All the padded positions of a caption have the same token and the same position id, and attend to the same tokens. So
they have the same hidden state. Only a caption's real tokens and its first padded position are computed, each as one
*row* of a matrix [rows, width] that all captions share. The other padded positions are copies of the first.

A *tile* is a fixed number of rows that go through one matmul. `tensors` is always the model's state dict. A linear
layer called with `add=[x]` adds `x` to its output, and one called with `after=f` applies `f` to its output.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.kernel_selection import check_close
from audiotok.models.networks.weights import choose_conv_class

# Matmuls run on tiles with a fixed number of rows, so that a caption's result never depends on the rest of its batch.
CPU_TILE_ROWS = 256
GPU_TILE_ROWS = 4096
CPU_ATTENTION_BATCH = 4  # On a CPU, attention runs on this many captions at a time, so that they stay in the cache.


class _AttentionBatch(NamedTuple):
    """Some consecutive captions whose attention is computed together, at their padded length."""

    position_rows: Tensor  # [captions * tokens], the row that holds each position's hidden state
    computed_positions: Tensor  # the indices of the positions that have a row of their own
    mask: Tensor  # [captions, tokens], True for real tokens
    rows: slice  # the rows of these captions


def build_linear(tensors: dict[str, Tensor], *names: str, tiled: bool = False, fused: bool = False) -> Conv:
    """Build one linear layer whose output is that of the named layers of a state dict, side by side.

    `tiled` makes each row's result independent of the batch size, and `fused` selects our Triton kernel.
    """
    weight = torch.cat([tensors[f"{name}.weight"] for name in names])
    bias = torch.cat([tensors[f"{name}.bias"] for name in names])
    return choose_conv_class(fused)(weight, bias, tiled=tiled)


def _build_layer_norm(tensors: dict[str, Tensor], name: str, eps: float) -> partial[Tensor]:
    """Return a function that applies the layer norm `{name}.LayerNorm` of the state dict."""
    weight = tensors[f"{name}.LayerNorm.weight"].clone()
    bias = tensors[f"{name}.LayerNorm.bias"].clone()
    return partial(functional.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=eps)


def _tile_rows(x: Tensor) -> int:
    return CPU_TILE_ROWS if x.is_cpu else GPU_TILE_ROWS


class _RobertaLayer:
    """One post-norm transformer layer."""

    def __init__(self, tensors: dict[str, Tensor], name: str, config: Any, fused: bool) -> None:
        linear = partial(build_linear, tensors, fused=fused)
        attention = f"{name}.attention"
        self._num_heads = config.num_attention_heads
        self._qkv = linear(f"{attention}.self.query", f"{attention}.self.key", f"{attention}.self.value")
        self._attention_out = linear(f"{attention}.output.dense")
        self._attention_norm = _build_layer_norm(tensors, f"{attention}.output", config.layer_norm_eps)
        self._up = linear(f"{name}.intermediate.dense")  # the MLP's first layer
        self._down = linear(f"{name}.output.dense")  # the MLP's second layer
        self._mlp_norm = _build_layer_norm(tensors, f"{name}.output", config.layer_norm_eps)

    def __call__(self, x: Tensor, batches: list[_AttentionBatch], workspace: Tensor) -> None:
        """Apply the layer to `x` [rows, width] in place.

        `workspace` [rows, 4 * width] is overwritten with the queries, keys, values and attention output.
        """
        width = x.shape[1]
        qkv, attended = workspace.split([3 * width, width], dim=1)
        tile_rows = _tile_rows(x)
        # Project each row to its query, key and value.
        for tile, qkv_tile in zip(x.split(tile_rows), qkv.split(tile_rows), strict=True):
            qkv_tile.copy_(self._qkv(tile))

        for batch in batches:
            # Expand the rows to every padded position: [3, captions, heads, tokens, head width].
            padded_qkv = qkv.index_select(0, batch.position_rows)
            padded_qkv = padded_qkv.view(*batch.mask.shape, 3, self._num_heads, -1).permute(2, 0, 3, 1, 4)
            key_mask = batch.mask[:, None, None]  # [captions, 1, 1, tokens]
            output = functional.scaled_dot_product_attention(padded_qkv[0], padded_qkv[1], padded_qkv[2], key_mask)
            output = output.transpose(1, 2).reshape(len(batch.position_rows), -1)  # [captions * tokens, width]
            # Go back from padded positions to rows, by keeping only the positions that have a row of their own.
            attended[batch.rows] = output.index_select(0, batch.computed_positions)
        del output  # Free it before the MLP runs.

        # Apply the attention's output projection and then the MLP, each with its residual sum and its layer norm.
        for tile, attended_tile in zip(x.split(tile_rows), attended.split(tile_rows), strict=True):
            mlp_input = self._attention_norm(self._attention_out(attended_tile, add=[tile]))
            tile.copy_(self._mlp_norm(self._mlp_with_residual(mlp_input)))

    def _mlp_with_residual(self, x: Tensor) -> Tensor:
        hidden = self._up(x, after=functional.gelu)
        return self._down(hidden, add=[x])


def _attention_batches(position_rows: Tensor, is_computed: Tensor, mask: Tensor) -> list[_AttentionBatch]:
    """Split the captions into batches for attention. On a GPU, all the captions form one batch.

    Args:
        position_rows: [captions, tokens], the row that holds each position's hidden state.
        is_computed: [captions, tokens], True for the positions that have a row of their own.
        mask: [captions, tokens], True for real tokens.
    """
    captions_per_batch = CPU_ATTENTION_BATCH if mask.is_cpu else len(mask)
    batches = []
    for batch_rows, batch_is_computed, batch_mask in zip(
        position_rows.split(captions_per_batch),
        is_computed.split(captions_per_batch),
        mask.split(captions_per_batch),
        strict=True,
    ):
        batch = _AttentionBatch(
            position_rows=batch_rows.flatten(),
            computed_positions=batch_is_computed.flatten().nonzero()[:, 0],
            mask=batch_mask,
            rows=slice(int(batch_rows[0, 0]), int(batch_rows[-1, -1]) + 1),
        )
        batches.append(batch)
    return batches


class Roberta:
    """RoBERTa's embeddings and layers, built from a transformers model's state dict and config.

    With `fused`, the linear layers run on our Triton kernel.
    """

    def __init__(self, tensors: dict[str, Tensor], config: Any, fused: bool = False) -> None:
        self._pad_token_id = config.pad_token_id
        self._word_embeddings = tensors["embeddings.word_embeddings.weight"]
        self._position_embeddings = tensors["embeddings.position_embeddings.weight"]
        self._token_type_embeddings = tensors["embeddings.token_type_embeddings.weight"]
        self._embedding_norm = _build_layer_norm(tensors, "embeddings", config.layer_norm_eps)
        self._layers = [
            _RobertaLayer(tensors, f"encoder.layer.{index}", config, fused) for index in range(config.num_hidden_layers)
        ]

    @staticmethod
    def can_run(config: Any) -> bool:
        """Return True if this class implements the model that a transformers config describes."""
        return (
            config.model_type in ("clap_text_model", "roberta", "xlm-roberta")
            and config.hidden_act == "gelu"
            and getattr(config, "position_embedding_type", "absolute") == "absolute"
            and not getattr(config, "is_decoder", False)
        )

    def check_against(self, plain: "Roberta") -> None:
        """Raise KernelMismatchError unless this model matches `plain` on three random captions of 1 to 3 tokens."""
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(len(self._word_embeddings), (3, 3), generator=generator)
        ids = ids.to(self._word_embeddings.device)
        mask = torch.ones_like(ids).tril()  # Caption i has i + 1 real tokens.
        check_close(self(ids, mask), plain(ids, mask))

    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the last hidden states [captions, tokens, width].

        The token `ids` and the attention `mask` are [captions, tokens], and must be padded on the right.
        """
        mask = mask.bool()
        # This is True for each caption's real tokens and for its first padded position.
        is_computed = torch.arange(ids.shape[1], device=ids.device) <= mask.sum(dim=1, keepdim=True)
        # Each position maps to the row of the last computed position at or before it. For example, a first caption
        # with 2 real tokens in 5 positions has the rows [0, 1, 2, 2, 2], and the next caption starts at row 3.
        position_rows = is_computed.flatten().cumsum(0).view_as(ids) - 1
        batches = _attention_batches(position_rows, is_computed, mask)

        x = self._embed(ids, is_computed)
        x = functional.pad(x, (0, 0, 0, -len(x) % _tile_rows(x)))  # to whole tiles
        workspace = x.new_zeros(len(x), 4 * x.shape[1])
        for layer in self._layers:
            layer(x, batches, workspace)
        return x[position_rows]

    def _embed(self, ids: Tensor, is_computed: Tensor) -> Tensor:
        """Return the embeddings [rows, width] of the positions where `is_computed` is True."""
        # RoBERTa gives padding the position id `pad_token_id`, and numbers the real tokens upward from there.
        is_real = ids != self._pad_token_id
        position_ids = is_real.cumsum(dim=1) * is_real + self._pad_token_id
        return self._embedding_norm(
            self._word_embeddings[ids[is_computed]]
            + self._token_type_embeddings[0]
            + self._position_embeddings[position_ids[is_computed]]
        )
