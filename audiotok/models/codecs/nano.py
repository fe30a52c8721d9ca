"""NVIDIA's NanoCodec and related codecs, read from a `.nemo` archive without the NeMo library.

The config classes mirror the sections of the archive's YAML config. In each section, `_target_` names the NeMo class
that the other keys are the arguments of.
"""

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


def _require_odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("a kernel's size should be odd")
    return size


def _class_name(dotted_path: object) -> str:
    """Return the last part of a path such as `nemo.collections.tts.modules.HiFiGANEncoder`."""
    return str(dotted_path).rpartition(".")[2]


KernelSize = Annotated[int, Field(ge=1), AfterValidator(_require_odd)]
_ActivationName = Annotated[Literal["lrelu", "elu", "snake", "half_snake"], BeforeValidator(str.lower)]
_EncoderClass = Annotated[Literal["HiFiGANEncoder"], BeforeValidator(_class_name)]
_QuantizerClass = Annotated[
    Literal["GroupFiniteScalarQuantizer", "FiniteScalarQuantizer"], BeforeValidator(_class_name)
]
_DecoderClass = Annotated[Literal["CausalHiFiGANDecoder"], BeforeValidator(_class_name)]


class NanoEncoderConfig(BaseModel):
    """The settings of the encoder, under the names of the arguments of NeMo's HiFiGANEncoder."""

    model_config = ConfigDict(extra="forbid")  # A setting that we do not know might change the tokens.

    target: _EncoderClass = Field(alias="_target_")
    encoded_dim: int
    down_sample_rates: list[Annotated[int, Field(ge=2)]] = [2, 2, 8, 8]
    base_channels: int = 32
    in_kernel_size: KernelSize = 7
    out_kernel_size: KernelSize = 7
    resblock_kernel_sizes: list[KernelSize] = [3, 7, 11]
    resblock_dilation_sizes: list[int] = [1, 3, 5]
    activation: _ActivationName = "lrelu"
    pad_mode: Literal["reflect", "replicate", "zeros"] = "reflect"


class NanoQuantizerConfig(BaseModel):
    """The settings of finite scalar quantization. Each group is one codebook, whose size is the product of `levels`."""

    model_config = ConfigDict(extra="forbid")

    target: _QuantizerClass = Field(alias="_target_")
    num_groups: CodebookCount = 1
    levels: list[int] = Field(validation_alias=AliasChoices("num_levels_per_group", "num_levels"))
    eps: float = 1e-3


class NanoConfig(BaseModel):
    """The parts of the config that encoding depends on."""

    sample_rate: int
    samples_per_frame: int
    audio_encoder: NanoEncoderConfig
    vector_quantizer: NanoQuantizerConfig
    # A model that includes a semantic codec is refused.
    semantic_codec: None = None
    semantic_codec_path: None = None

    @model_validator(mode="after")
    def _check_sizes_agree(self) -> Self:
        if self.samples_per_frame != math.prod(self.audio_encoder.down_sample_rates):
            raise ValueError("samples_per_frame should be the product of down_sample_rates")
        if self.audio_encoder.encoded_dim != self.vector_quantizer.num_groups * len(self.vector_quantizer.levels):
            raise ValueError("encoded_dim should be the quantizer's groups times its levels")
        return self


class NanoDecoderConfig(BaseModel):
    """The decoder's settings. The sizes of its layers are not listed, because they are taken from the weights."""

    target: _DecoderClass = Field(alias="_target_")
    input_dim: int
    up_sample_rates: list[int] = [8, 8, 2, 2]
    resblock_kernel_sizes: list[int] = [3, 7, 11]
    resblock_dilation_sizes: list[int] = [1, 3, 5]
    activation: _ActivationName = "lrelu"
    output_activation: Literal["tanh", "clamp"] = "tanh"


class _ConfigForDecoding(BaseModel):
    """The decoder's section, which is parsed apart so that a model with an unsupported decoder can still encode."""

    audio_decoder: NanoDecoderConfig


class NanoCodec(FastEncoderCodec):
    """The NanoCodec codec, with our own encoder and decoder. N samples give ceil(N / samples_per_frame) frames."""

    kind = "nanocodec"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        config = parse_codec_config(NanoConfig, checkpoint)
        self.checkpoint = checkpoint
        self._config = config
        quantizer = config.vector_quantizer
        codebook_sizes = (math.prod(quantizer.levels),) * quantizer.num_groups
        self.geometry = Geometry(config.sample_rate, config.samples_per_frame, codebook_sizes).first(settings.codebooks)
        self._decoder: Callable[[Tokens], Samples] | None = None  # built by the first call of `_decode`

    def _build(self, weights: "Weights") -> "ChunkedEncoder":
        from audiotok.models.networks.nano_encoder import NanoEncoder

        return NanoEncoder(weights, self._config.audio_encoder, self._config.vector_quantizer, self.geometry.codebooks)

    def _decode(self, tokens: Tokens) -> Samples:
        """Turn tokens [frames, codebooks] into mono samples on the CPU. The decoder is built on first use."""
        from audiotok.models.networks.nano_decoder import NanoDecoder
        from audiotok.models.networks.weights import Weights

        if self._decoder is None:
            config = parse_codec_config(_ConfigForDecoding, self.checkpoint).audio_decoder
            weights = Weights(self.checkpoint.model, self._readers(), "cpu")
            self._decoder = NanoDecoder(weights, config, self._config.vector_quantizer.levels)
        return self._decoder(tokens)
