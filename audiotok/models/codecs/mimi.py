"""Kyutai's Mimi (Défossez et al., "Moshi"), from a checkpoint in transformers' format."""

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
    rope_parameters: RopeConfig = RopeConfig()
    codebook_size: int = 2048
    num_quantizers: CodebookCount = 32
    num_semantic_quantizers: int = 1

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
    def _older_rope_key(cls, config: dict[str, Any]) -> dict[str, Any]:
        if "rope_theta" in config and not config.get("rope_parameters"):
            return {**config, "rope_parameters": {"rope_theta": config["rope_theta"]}}
        return config

    @model_validator(mode="after")
    def _one_key_a_head(self) -> Self:
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("num_key_value_heads should equal num_attention_heads")
        return self


class Mimi(FastEncoderCodec):
    """N samples give ceil(N / 1920) frames. The encoder is ours; the decoder is transformers'."""

    kind = "mimi"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        self._config = config = parse_codec_config(MimiConfig, checkpoint)
        frame_samples = 2 * math.prod(config.upsampling_ratios)
        sizes = (config.codebook_size,) * config.num_quantizers
        self.geometry = Geometry(config.sampling_rate, frame_samples, sizes).first(settings.codebooks)
        self._reference = None

    def _build(self, weights: "Weights") -> "ChunkedEncoder":
        from audiotok.models.networks.mimi import encoder

        return encoder.MimiEncoder(weights, self._config, self.geometry.codebooks)

    def _decode(self, tokens: Tokens) -> Samples:
        import torch

        self._reference = model = self._reference or load_pretrained(self.checkpoint, "MimiModel", self.device)
        samples: Samples = model.decode(torch.tensor(tokens.T[None], device=self.device).long())[0][0, 0].cpu().numpy()
        return samples
