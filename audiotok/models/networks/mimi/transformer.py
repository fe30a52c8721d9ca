"""The transformer, which attends to a sliding window of the past."""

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

# From a pack's queries, keys and values, [steps, 3, heads, head width], and those of the steps that were carried over,
# to [steps, width]. Each piece attends by itself, to its own steps and its clip's last window.
AttentionFunction = Callable[[Tensor, Tensor], Tensor]


class _Layer:
    def __init__(self, weights: Weights, index: int, config: Any) -> None:
        def tensor(name: str) -> Tensor:
            return weights[f"encoder_transformer.layers.{index}.{name}"]

        def linear(*names: str, gain: Tensor | None = None) -> Conv:
            return weights.conv(torch.cat([tensor(f"{name}.weight") for name in names]), gain=gain)

        self._config = config
        self._attention_norm = tensor("input_layernorm.weight"), tensor("input_layernorm.bias")
        self._qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._out = linear("self_attn.o_proj", gain=tensor("self_attn_layer_scale.scale"))
        self._mlp_norm = tensor("post_attention_layernorm.weight"), tensor("post_attention_layernorm.bias")
        self._up, self._down = linear("mlp.fc1"), linear("mlp.fc2", gain=tensor("mlp_layer_scale.scale"))
        self.head_width = self._out.inputs // config.num_attention_heads

    def __call__(self, x: Tensor, attend: AttentionFunction, state: CausalState) -> Tensor:
        qkv = self._qkv(self._norm(x, self._attention_norm)).view(len(x), 3, -1, self.head_width)
        earlier, window = state.get(self, qkv[:0]), self._config.sliding_window
        x = self._out(attend(qkv, earlier), add=[x])
        state[self] = torch.cat([earlier, qkv])[-window:] if len(earlier) and len(qkv) < window else qkv[-window:]
        return self._down(self._up(self._norm(x, self._mlp_norm), after=functional.gelu), add=[x])

    def _norm(self, x: Tensor, gain_bias: tuple[Tensor, Tensor]) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *gain_bias, eps=self._config.norm_eps)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])


class MimiTransformer:
    def __init__(self, weights: Weights, config: Any, piece_steps: int | None) -> None:
        """With `piece_steps`, every piece is padded to that many queries and a whole window, and so to one shape."""
        self._layers = [_Layer(weights, index, config) for index in range(config.num_hidden_layers)]
        self._window, self._piece_steps = config.sliding_window, piece_steps
        self._device, self._attention = weights.device, self._fused if weights.fused else self._plain
        width = self._layers[0].head_width
        exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
        self._radians_per_step = (1.0 / dict(config.rope_parameters)["rope_theta"] ** exponents).to(weights.device)

    def __call__(self, x: Tensor, spans: NDArray[np.int64], state: CausalState) -> Tensor:
        """Run a pack, [steps, width]. A piece's span is its first row, length and place in its clip."""
        carried = len(state.get(self._layers[0], ()))
        places = np.arange(carried + len(x)) - carried + spans[0, 2]  # of each step in its clip
        for first, length, place in spans:
            places[carried + first :][:length] = np.arange(place, place + length)
        angles = copy_to_device(places.astype(np.float32), self._device)[:, None] * self._radians_per_step
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)
        attend = self._attention(spans, carried, cos, sin)
        for layer in self._layers:
            x = layer(x, attend, state)
        return x

    def _fused(self, spans: NDArray[np.int64], carried: int, cos: Tensor, sin: Tensor) -> AttentionFunction:
        from audiotok.models.networks.kernels.attention import attend

        where, longest = copy_to_device(spans.astype(np.int32), self._device), self._piece_steps
        assert longest
        return lambda qkv, earlier: attend(qkv, earlier, cos, sin, where, self._window, longest)

    def _plain(self, spans: NDArray[np.int64], carried: int, cos: Tensor, sin: Tensor) -> AttentionFunction:
        device, steps = self._device, len(cos) - carried
        first, length, place = spans.T[:, :, None]
        ahead = np.arange(self._piece_steps or steps)
        around = np.arange(-self._window if self._piece_steps else -carried, len(ahead))
        # What lies outside the clip is masked, and reads the clip's own rows, so that no other clip's NaN can reach it.
        queries, keys = first + np.minimum(ahead, length - 1), carried + first + around.clip(-place, length - 1)
        in_window = (around <= ahead[:, None]) & (around > ahead[:, None] - self._window)
        mask = torch.where(
            copy_to_device(in_window, device) & copy_to_device(around >= -place, device)[:, None, None], 0.0, -torch.inf
        )
        back = np.zeros(steps, np.int64)  # each row's place among all the queries
        back[queries[ahead < length]] = np.flatnonzero(ahead < length)
        query_rows, key_rows, back_rows = (copy_to_device(it, device) for it in (queries, keys, back))

        def attend(qkv: Tensor, earlier: Tensor) -> Tensor:
            """It rotates in place, so the keys that are carried over are rotated too."""
            turned = qkv[:, :2].roll(qkv.shape[3] // 2, -1).mul_(sin[carried:, None, None])
            qkv[:, :2].mul_(cos[carried:, None, None]).add_(turned)
            keys_values = torch.cat([earlier[:, 1:], qkv[:, 1:]]) if carried else qkv[:, 1:]
            queries = _rows(qkv[:, 0], query_rows).transpose(1, 2)  # [pieces, heads, queries, head width]
            keys, values = _rows(keys_values, key_rows).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
            return _rows(attended.transpose(1, 2).flatten(0, 1), back_rows).flatten(1)

        return attend
