"""The transformer, which attends to a sliding window of the past."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from audiotok.encoders.layers import Conv, Weights, sent
from audiotok.encoders.packs import State


@dataclass(frozen=True)
class _View:
    """How every layer sees a pack. Each piece attends by itself, to its own steps and its clip's last window."""

    cos: Tensor  # [steps, 1, 1, head width]
    sin: Tensor
    queries: Tensor  # [pieces, queries]: rows of the pack
    keys: Tensor  # [pieces, keys]: rows of the carried window and the pack, end to end
    mask: Tensor  # [pieces, 1, queries, keys]
    back: Tensor  # [steps]: each row's place among all the queries


class _Layer:
    def __init__(self, weights: Weights, index: int, config: Any) -> None:
        def tensor(name: str) -> Tensor:
            return weights[f"encoder_transformer.layers.{index}.{name}"]

        def linear(*names: str) -> Conv:
            return weights.conv(torch.cat([tensor(f"{name}.weight") for name in names]))

        self._config = config
        self._attention_norm = tensor("input_layernorm.weight"), tensor("input_layernorm.bias")
        self._qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._out = linear("self_attn.o_proj")
        self._attention_scale = tensor("self_attn_layer_scale.scale")
        self._mlp_norm = tensor("post_attention_layernorm.weight"), tensor("post_attention_layernorm.bias")
        self._up, self._down = linear("mlp.fc1"), linear("mlp.fc2")
        self._mlp_scale = tensor("mlp_layer_scale.scale")
        self.head_width = len(tensor("self_attn.q_proj.weight")) // config.num_attention_heads

    def __call__(self, x: Tensor, view: _View, state: State) -> Tensor:
        qkv = self._qkv(self._norm(x, self._attention_norm)).view(len(x), 3, -1, self.head_width)
        turned = qkv[:, :2].roll(self.head_width // 2, -1).mul_(view.sin)
        qkv[:, :2].mul_(view.cos).add_(turned)
        keys_values = torch.cat([state[self], qkv[:, 1:]]) if self in state else qkv[:, 1:]
        state[self] = keys_values[-self._config.sliding_window :]
        queries = _rows(qkv[:, 0], view.queries).transpose(1, 2)  # [pieces, heads, queries, head width]
        keys, values = _rows(keys_values, view.keys).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, view.mask)
        attended = _rows(attended.transpose(1, 2).flatten(0, 1), view.back).flatten(1)
        x = x.addcmul_(self._out(attended), self._attention_scale)
        return x.addcmul_(self._down(self._up.with_gelu(self._norm(x, self._mlp_norm))), self._mlp_scale)

    def _norm(self, x: Tensor, gain_bias: tuple[Tensor, Tensor]) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *gain_bias, eps=self._config.norm_eps)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])


class Transformer:
    def __init__(self, weights: Weights, config: Any, piece_steps: int | None) -> None:
        """With `piece_steps`, every piece is padded to that many queries and a whole window, and so to one shape."""
        self._layers = [_Layer(weights, index, config) for index in range(config.num_hidden_layers)]
        self._window, self._piece_steps = config.sliding_window, piece_steps
        width = self._layers[0].head_width
        exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
        self._radians_per_step = (1.0 / dict(config.rope_parameters)["rope_theta"] ** exponents).to(weights.device)

    def __call__(self, x: Tensor, spans: NDArray[np.int64], state: State) -> Tensor:
        """Run a pack, [steps, width], in place. A piece's span is its first row, length and place in its clip."""
        view = self._view(len(x), spans, len(state.get(self._layers[0], ())), x.device)
        for layer in self._layers:
            x = layer(x, view, state)
        return x

    def _view(self, steps: int, spans: NDArray[np.int64], carried: int, device: torch.device) -> _View:
        first, length, place = spans.T[:, :, None]
        ahead = np.arange(self._piece_steps or steps)
        around = np.arange(-self._window if self._piece_steps else -carried, len(ahead))
        # What lies outside the clip is masked, and reads the clip's own rows, so that no other clip's NaN can reach it.
        queries, keys = first + np.minimum(ahead, length - 1), carried + first + around.clip(-place, length - 1)
        in_window = (around <= ahead[:, None]) & (around > ahead[:, None] - self._window)
        mask = sent(in_window, device) & sent(around >= -place, device)[:, None, None]
        real = ahead < length
        places, back = np.zeros(steps, np.float32), np.zeros(steps, np.int64)
        places[queries[real]], back[queries[real]] = (place + ahead)[real], np.flatnonzero(real)
        angles = sent(places, device)[:, None, None, None] * self._radians_per_step
        cos, sin = angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=3)
        indexes = sent(queries, device), sent(keys, device)
        return _View(cos, sin, *indexes, torch.where(mask, 0.0, -torch.inf), sent(back, device))
