"""Mimi's transformer, which attends to a sliding window of the past."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from audiotok.codecs.layers import Conv, Weights
from audiotok.codecs.mimi.config import MimiConfig


@dataclass
class Past:
    """One clip's state: how far it has come, and each layer's keys and values that are still in the window."""

    steps: int = 0
    keys_values: dict["_Layer", Tensor] = field(default_factory=dict)  # [2, heads, steps, head width]


class _Layer:
    def __init__(self, weights: Weights, index: int, config: MimiConfig) -> None:
        def tensor(name: str) -> Tensor:
            return weights[f"encoder_transformer.layers.{index}.{name}"]

        def linear(*names: str) -> Conv:
            return Conv(torch.cat([tensor(f"{name}.weight") for name in names]))

        self._config = config
        self._attention_norm = tensor("input_layernorm.weight"), tensor("input_layernorm.bias")
        self._qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._out = linear("self_attn.o_proj")
        self._attention_scale = tensor("self_attn_layer_scale.scale")
        self._mlp_norm = tensor("post_attention_layernorm.weight"), tensor("post_attention_layernorm.bias")
        self._up, self._down = linear("mlp.fc1"), linear("mlp.fc2")
        self._mlp_scale = tensor("mlp_layer_scale.scale")
        self.head_width = len(tensor("self_attn.q_proj.weight")) // config.num_attention_heads

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, past: Past) -> Tensor:
        qkv = self._qkv(self._norm(x, self._attention_norm))
        qkv = qkv.view(len(x), 3, -1, self.head_width).permute(1, 2, 0, 3)  # [3, heads, steps, head width]
        qkv[:2] = qkv[:2] * cos + qkv[:2].roll(self.head_width // 2, -1) * sin
        keys_values = torch.cat([past.keys_values[self], qkv[1:]], dim=2) if past.steps else qkv[1:]
        past.keys_values[self] = keys_values[:, :, -self._config.sliding_window :]
        attended = functional.scaled_dot_product_attention(qkv[:1], keys_values[:1], keys_values[1:], mask)
        x = x.addcmul_(self._out(attended[0].transpose(0, 1).flatten(1)), self._attention_scale)
        return x.addcmul_(self._down(functional.gelu(self._up(self._norm(x, self._mlp_norm)))), self._mlp_scale)

    def _norm(self, x: Tensor, gain_bias: tuple[Tensor, Tensor]) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], *gain_bias, eps=self._config.norm_eps)


class Transformer:
    def __init__(self, weights: Weights, config: MimiConfig) -> None:
        self._layers = [_Layer(weights, index, config) for index in range(config.num_hidden_layers)]
        self._window = config.sliding_window
        width = self._layers[0].head_width
        exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
        self._radians_per_step = (1.0 / config.rope_parameters.rope_theta**exponents).to(weights.device)

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        """Run a clip's next steps, [steps, width], in place."""
        seen = torch.arange(max(past.steps - self._window, 0), past.steps + len(x), device=x.device)
        steps = seen[-len(x) :, None]
        mask = torch.where((seen <= steps) & (seen > steps - self._window), 0.0, -torch.inf)
        angles = steps.float() * self._radians_per_step
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)
        for layer in self._layers:
            x = layer(x, cos, sin, mask, past)
        past.steps += len(x)
        return x
