"""The keys of config.json that the encoder reads."""

from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator


class Rope(BaseModel):
    rope_type: Literal["default"] = "default"
    rope_theta: float = 10_000.0


class MimiConfig(BaseModel):
    sampling_rate: int = 24_000
    upsampling_ratios: list[int] = [8, 6, 5, 4]
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    num_key_value_heads: int = 8
    sliding_window: int = 250
    norm_eps: float = 1e-5
    rope_parameters: Rope = Rope()
    codebook_size: int = 2048
    num_quantizers: int = 32
    num_semantic_quantizers: int = 1

    attention_bias: Literal[False] = False
    audio_channels: Literal[1] = 1
    hidden_act: Literal["gelu"] = "gelu"
    num_residual_layers: Literal[1] = 1
    pad_mode: Literal["constant"] = "constant"
    rope_scaling: None = None
    use_causal_conv: Literal[True] = True
    use_conv_shortcut: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _older_rope_key(cls, config: dict[str, Any]) -> dict[str, Any]:
        if "rope_theta" in config and not config.get("rope_parameters"):
            return {**config, "rope_parameters": {"rope_theta": config["rope_theta"]}}
        return config

    @model_validator(mode="after")
    def _one_key_a_head(self) -> Self:
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("num_key_value_heads should equal num_attention_heads")
        return self
