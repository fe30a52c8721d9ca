"""RoBERTa, which is also CLAP's text tower, on a caption's real tokens and one padded position.

All of a caption's padded positions have the same token and position number, and see the same tokens. So they have the
same hidden state, and one stands for all.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.models.networks.conv import Conv
from audiotok.models.networks.kernel_selection import check_close
from audiotok.models.networks.weights import choose_conv_class

# Products are taken in tiles of one shape, so that a caption's sums never depend on the captions beside it.
CPU_TILE_ROWS, GPU_TILE_ROWS = 256, 4096
CPU_ATTENTION_BATCH = 4  # captions that attend at once, which stay in the cache

_Group = tuple[Tensor, Tensor, Tensor, slice]  # each position's row, the positions that are kept, the mask, their rows


def build_linear(tensors: dict[str, Tensor], *names: str, tiled: bool = False, fused: bool = False) -> Conv:
    weight, bias = (torch.cat([tensors[f"{name}.{part}"] for name in names]) for part in ("weight", "bias"))
    return choose_conv_class(fused)(weight, bias, tiled=tiled)


def _norm(tensors: dict[str, Tensor], name: str, eps: float) -> partial[Tensor]:
    gain, bias = (tensors[f"{name}.LayerNorm.{part}"].clone() for part in ("weight", "bias"))
    return partial(functional.layer_norm, normalized_shape=gain.shape, weight=gain, bias=bias, eps=eps)


class _Layer:
    def __init__(self, tensors: dict[str, Tensor], name: str, config: Any, fused: bool) -> None:
        self._heads, dense = config.num_attention_heads, partial(build_linear, tensors, fused=fused)
        self._qkv = dense(*(f"{name}.attention.self.{part}" for part in ("query", "key", "value")))
        self._out = dense(f"{name}.attention.output.dense")
        self._attention_norm = _norm(tensors, f"{name}.attention.output", config.layer_norm_eps)
        self._up, self._down = dense(f"{name}.intermediate.dense"), dense(f"{name}.output.dense")
        self._mlp_norm = _norm(tensors, f"{name}.output", config.layer_norm_eps)

    def __call__(self, x: Tensor, groups: list[_Group], room: Tensor) -> None:
        """In place. `room` is [rows, 4 * width], for the queries, keys and values and what they attend to."""
        qkv, attended = room.split([3 * x.shape[1], x.shape[1]], dim=1)
        size = CPU_TILE_ROWS if x.is_cpu else GPU_TILE_ROWS
        for tile, out in zip(x.split(size), qkv.split(size), strict=True):
            out.copy_(self._qkv(tile))
        for rows, kept, mask, span in groups:
            heads = qkv.index_select(0, rows).view(*mask.shape, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            seen = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask[:, None, None])
            attended[span] = seen.transpose(1, 2).reshape(len(rows), -1).index_select(0, kept)
        for tile, seen in zip(x.split(size), attended.split(size), strict=True):
            y = self._attention_norm(self._out(seen, add=[tile]))
            tile.copy_(self._mlp_norm(self._down(self._up(y, after=functional.gelu), add=[y])))


class Roberta:
    def __init__(self, tensors: dict[str, Tensor], config: Any, fused: bool = False) -> None:
        self._padding = config.pad_token_id
        self._words, self._places, self._kinds = (
            tensors[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        self._norm = _norm(tensors, "embeddings", config.layer_norm_eps)
        self._layers = [_Layer(tensors, f"encoder.layer.{at}", config, fused) for at in range(config.num_hidden_layers)]

    @staticmethod
    def can_run(config: Any) -> bool:
        return (
            config.model_type in ("clap_text_model", "roberta", "xlm-roberta")
            and (config.hidden_act, getattr(config, "position_embedding_type", "absolute")) == ("gelu", "absolute")
            and not getattr(config, "is_decoder", False)
        )

    def check_against(self, plain: "Roberta") -> None:
        ids = torch.randint(len(self._words), (3, 3), generator=torch.Generator().manual_seed(0)).to(self._words.device)
        mask = torch.ones_like(ids).tril()
        check_close(self(ids, mask), plain(ids, mask))

    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor:
        """From ids and a mask, [captions, tokens] and padded on the right, to the last hidden states."""
        mask = mask.bool()
        is_kept = torch.arange(ids.shape[1], device=ids.device) <= mask.sum(dim=1, keepdim=True)
        rows = is_kept.flatten().cumsum(0).view_as(ids) - 1  # of each position, among those that are kept
        tile, together = (CPU_TILE_ROWS, CPU_ATTENTION_BATCH) if ids.is_cpu else (GPU_TILE_ROWS, len(ids))
        groups = [
            (at.flatten(), kept.flatten().nonzero()[:, 0], real, slice(int(at[0, 0]), int(at[-1, -1]) + 1))
            for at, kept, real in zip(*(it.split(together) for it in (rows, is_kept, mask)), strict=True)
        ]
        places = (ids != self._padding).cumsum(dim=1) * (ids != self._padding) + self._padding
        x = self._norm(self._words[ids[is_kept]] + self._kinds[0] + self._places[places[is_kept]])
        x = functional.pad(x, (0, 0, 0, -len(x) % tile))
        room = x.new_zeros(len(x), 4 * x.shape[1])
        for layer in self._layers:
            layer(x, groups, room)
        return x[rows]
