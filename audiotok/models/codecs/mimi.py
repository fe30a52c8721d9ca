"""Kyutai's Mimi codec (Défossez et al., "Moshi"), from a checkpoint in transformers' format."""

import math
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, model_validator

from audiotok.audio.chunking import Samples
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.codecs.base import (
    CodebookCount,
    CodecSettings,
    FastEncoderCodec,
    Geometry,
    Tokens,
    parse_codec_config,
)
from audiotok.models.transformers_loading import load_pretrained

if TYPE_CHECKING:
    from audiotok.models.networks.packs import ChunkedEncoder
    from audiotok.models.networks.weights import Weights


class RopeConfig(BaseModel):
    """The settings of the transformer's rotary position embedding (RoPE)."""

    rope_type: Literal["default"] = "default"
    rope_theta: float = 10_000.0


class MimiConfig(BaseModel):
    """The keys of Mimi's config.json that our encoder depends on, with transformers' defaults."""

    sampling_rate: int = 24_000
    upsampling_ratios: list[int] = [8, 6, 5, 4]
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    num_key_value_heads: int = 8
    sliding_window: int = 250
    norm_eps: float = 1e-5
    rope_parameters: RopeConfig = RopeConfig()
    codebook_size: int = 2048
    num_quantizers: CodebookCount = 32
    num_semantic_quantizers: int = 1

    # Our encoder implements only these values, so a model with any other value is refused.
    attention_bias: Literal[False] = False
    audio_channels: Literal[1] = 1
    hidden_act: Literal["gelu"] = "gelu"
    num_residual_layers: Literal[1] = 1
    pad_mode: Literal["constant"] = "constant"
    residual_kernel_size: Literal[3] = 3
    rope_scaling: None = None
    use_causal_conv: Literal[True] = True
    use_conv_shortcut: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _accept_top_level_rope_theta(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Copy `rope_theta` into `rope_parameters`. Older versions of transformers save it at the top level."""
        if "rope_theta" in config and not config.get("rope_parameters"):
            return {**config, "rope_parameters": {"rope_theta": config["rope_theta"]}}
        return config

    @model_validator(mode="after")
    def _refuse_grouped_query_attention(self) -> Self:
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("num_key_value_heads should equal num_attention_heads")
        return self


class Mimi(FastEncoderCodec):
    """The Mimi codec, with our own encoder and transformers' decoder. N samples give ceil(N / 1920) frames."""

    kind = "mimi"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        config = parse_codec_config(MimiConfig, checkpoint)
        self.checkpoint = checkpoint
        self._config = config
        frame_samples = 2 * math.prod(config.upsampling_ratios)  # A last layer halves the rate once more.
        codebook_sizes = (config.codebook_size,) * config.num_quantizers
        self.geometry = Geometry(config.sampling_rate, frame_samples, codebook_sizes).first(settings.codebooks)
        self._transformers_model: Any = None  # loaded by the first call of `_decode`

    def _build(self, weights: "Weights") -> "ChunkedEncoder":
        from audiotok.models.networks.mimi.encoder import MimiEncoder

        return MimiEncoder(weights, self._config, self.geometry.codebooks)

    def _decode(self, tokens: Tokens) -> Samples:
        """Turn tokens [frames, codebooks] into mono samples with transformers' Mimi, which is loaded on first use."""
        import torch

        if self._transformers_model is None:
            self._transformers_model = load_pretrained(self.checkpoint, "MimiModel", self.device)
        codes = torch.tensor(tokens.T[None], device=self.device).long()  # [1, codebooks, frames]
        audio = self._transformers_model.decode(codes)[0]  # [1, 1, samples]
        samples: Samples = audio[0, 0].cpu().numpy()
        return samples
