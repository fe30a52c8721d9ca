"""NVIDIA's NanoCodec and its siblings, from a `.nemo` archive, with no NeMo."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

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

if TYPE_CHECKING:
    from audiotok.models.networks.packs import ChunkedEncoder
    from audiotok.models.networks.weights import Weights


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("a kernel's size should be odd")
    return size


KernelSize = Annotated[int, Field(ge=1), AfterValidator(_odd)]
_Activation = Annotated[Literal["lrelu", "elu", "snake", "half_snake"], BeforeValidator(str.lower)]
_CLASS_NAME = BeforeValidator(lambda target: str(target).rpartition(".")[2])


class NanoEncoderConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a setting that we do not know may change the tokens

    target: Annotated[Literal["HiFiGANEncoder"], _CLASS_NAME] = Field(alias="_target_")
    encoded_dim: int
    down_sample_rates: list[Annotated[int, Field(ge=2)]] = [2, 2, 8, 8]
    base_channels: int = 32
    in_kernel_size: KernelSize = 7
    out_kernel_size: KernelSize = 7
    resblock_kernel_sizes: list[KernelSize] = [3, 7, 11]
    resblock_dilation_sizes: list[int] = [1, 3, 5]
    activation: _Activation = "lrelu"
    pad_mode: Literal["reflect", "replicate", "zeros"] = "reflect"


class NanoQuantizerConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: Annotated[Literal["GroupFiniteScalarQuantizer", "FiniteScalarQuantizer"], _CLASS_NAME] = Field(
        alias="_target_"
    )
    num_groups: CodebookCount = 1
    levels: list[int] = Field(validation_alias=AliasChoices("num_levels_per_group", "num_levels"))
    eps: float = 1e-3


class NanoConfig(BaseModel):
    sample_rate: int
    samples_per_frame: int
    audio_encoder: NanoEncoderConfig
    vector_quantizer: NanoQuantizerConfig
    semantic_codec: None = None
    semantic_codec_path: None = None

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.samples_per_frame != math.prod(self.audio_encoder.down_sample_rates):
            raise ValueError("samples_per_frame should be the product of down_sample_rates")
        if self.audio_encoder.encoded_dim != self.vector_quantizer.num_groups * len(self.vector_quantizer.levels):
            raise ValueError("encoded_dim should be the quantizer's groups times its levels")
        return self


class NanoDecoderConfig(BaseModel):
    """The sizes of its layers are those of their weights."""

    target: Annotated[Literal["CausalHiFiGANDecoder"], _CLASS_NAME] = Field(alias="_target_")
    input_dim: int
    up_sample_rates: list[int] = [8, 8, 2, 2]
    resblock_kernel_sizes: list[int] = [3, 7, 11]
    resblock_dilation_sizes: list[int] = [1, 3, 5]
    activation: _Activation = "lrelu"
    output_activation: Literal["tanh", "clamp"] = "tanh"


class _WithDecoder(BaseModel):
    audio_decoder: NanoDecoderConfig


class NanoCodec(FastEncoderCodec):
    """N samples give ceil(N / samples_per_frame) frames."""

    kind = "nanocodec"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        self._config = config = parse_codec_config(NanoConfig, checkpoint)
        sizes = (math.prod(config.vector_quantizer.levels),) * config.vector_quantizer.num_groups
        self.geometry = Geometry(config.sample_rate, config.samples_per_frame, sizes).first(settings.codebooks)
        self._decoder: Callable[[Tokens], Samples] | None = None

    def _build(self, weights: "Weights") -> "ChunkedEncoder":
        from audiotok.models.networks import nano_encoder

        return nano_encoder.NanoEncoder(
            weights, self._config.audio_encoder, self._config.vector_quantizer, self.geometry.codebooks
        )

    def _decode(self, tokens: Tokens) -> Samples:
        from audiotok.models.networks.nano_decoder import NanoDecoder
        from audiotok.models.networks.weights import Weights

        if self._decoder is None:
            config = parse_codec_config(_WithDecoder, self.checkpoint).audio_decoder
            weights = Weights(self.checkpoint.model, self._readers(), "cpu")
            self._decoder = NanoDecoder(weights, config, self._config.vector_quantizer.levels)
        return self._decoder(tokens)
