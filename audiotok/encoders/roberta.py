"""RoBERTa, which is also CLAP's text tower, on a caption's real tokens and one padded position.

All of a caption's padded positions have the same token and position number, and see the same tokens. So they have the
same hidden state, and one stands for all.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.encoders.layers import Conv


def linear(tensors: dict[str, Tensor], *names: str) -> Conv:
    weight, bias = (torch.cat([tensors[f"{name}.{part}"] for name in names]) for part in ("weight", "bias"))
    return Conv(weight, bias, tiled=True)


def _norm(tensors: dict[str, Tensor], name: str, eps: float) -> partial[Tensor]:
    gain, bias = (tensors[f"{name}.LayerNorm.{part}"].clone() for part in ("weight", "bias"))
    return partial(functional.layer_norm, normalized_shape=gain.shape, weight=gain, bias=bias, eps=eps)


class _Layer:
    def __init__(self, tensors: dict[str, Tensor], name: str, config: Any) -> None:
        self._heads = config.num_attention_heads
        self._qkv = linear(tensors, *(f"{name}.attention.self.{part}" for part in ("query", "key", "value")))
        self._out = linear(tensors, f"{name}.attention.output.dense")
        self._attention_norm = _norm(tensors, f"{name}.attention.output", config.layer_norm_eps)
        self._up, self._down = linear(tensors, f"{name}.intermediate.dense"), linear(tensors, f"{name}.output.dense")
        self._mlp_norm = _norm(tensors, f"{name}.output", config.layer_norm_eps)

    def __call__(self, x: Tensor, kept: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        qkv = self._qkv(x).index_select(0, rows).view(*mask.shape, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask[:, None, None])
        attended = attended.transpose(1, 2).reshape(len(rows), -1).index_select(0, kept)
        x = self._attention_norm(self._out(attended).add_(x))
        return self._mlp_norm(self._down(functional.gelu(self._up(x))).add_(x))


class Roberta:
    def __init__(self, tensors: dict[str, Tensor], config: Any) -> None:
        self._padding = config.pad_token_id
        self._words, self._places, self._kinds = (
            tensors[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        self._norm = _norm(tensors, "embeddings", config.layer_norm_eps)
        self._layers = [_Layer(tensors, f"encoder.layer.{at}", config) for at in range(config.num_hidden_layers)]

    @staticmethod
    def can_run(config: Any) -> bool:
        return (
            config.model_type in ("clap_text_model", "roberta", "xlm-roberta")
            and (config.hidden_act, getattr(config, "position_embedding_type", "absolute")) == ("gelu", "absolute")
            and not getattr(config, "is_decoder", False)
        )

    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor:
        """From ids and a mask, [captions, tokens] and padded on the right, to the last hidden states."""
        mask = mask.bool()
        is_kept = torch.arange(ids.shape[1], device=ids.device) <= mask.sum(dim=1, keepdim=True)
        kept, rows = is_kept.flatten().nonzero()[:, 0], is_kept.flatten().cumsum(0) - 1
        places = (ids != self._padding).cumsum(dim=1) * (ids != self._padding) + self._padding
        x: Tensor = self._norm(self._words[ids[is_kept]] + self._kinds[0] + self._places[places[is_kept]])
        for layer in self._layers:
            x = layer(x, kept, rows, mask)
        return x[rows].view(*ids.shape, -1)
