"""SNAC, whose levels have codes at different rates. A frame is a code of the first level and all under it."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from audiotok.audio.chunking import Samples
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.codecs.base import CodecSettings, FastEncoderCodec, Geometry, Tokens, parse_codec_config
from audiotok.models.transformers_loading import quiet_loading

if TYPE_CHECKING:
    from audiotok.models.networks.packs import ChunkedEncoder
    from audiotok.models.networks.weights import Weights

_Strides = Annotated[list[Annotated[int, Field(ge=1, le=64)]], Field(min_length=1, max_length=8)]


class SnacConfig(BaseModel):
    sampling_rate: int = 44_100
    encoder_rates: _Strides = [3, 3, 7, 7]
    attn_window_size: PositiveInt | None = 32
    codebook_size: int = 4096
    vq_strides: _Strides = [8, 4, 2, 1]
    depthwise: Literal[True] = True

    @model_validator(mode="after")
    def _levels_nest(self) -> Self:
        if any(coarse % fine for coarse, fine in pairwise(self.vq_strides)):
            raise ValueError("each of vq_strides should divide the one before it")
        return self


class Snac(FastEncoderCodec):
    """The encoder is ours, and the decoder is the makers'."""

    kind = "snac"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        self._config = config = parse_codec_config(SnacConfig, checkpoint)
        strides = config.vq_strides
        # Each code comes before those under it, which is Orpheus's order.
        slots = sorted((step, level) for level, stride in enumerate(strides) for step in range(0, strides[0], stride))
        frame_samples, sizes = math.prod(config.encoder_rates) * strides[0], (config.codebook_size,) * len(slots)
        self.geometry = Geometry(config.sampling_rate, frame_samples, sizes).first(settings.codebooks)
        self._slots = [(level, step // strides[level]) for step, level in slots[: self.geometry.codebooks]]
        self._reference: Any = None

    def _build(self, weights: "Weights") -> "ChunkedEncoder":
        from audiotok.models.networks.snac.encoder import SnacEncoder

        return SnacEncoder(weights, self._config, self._slots)

    def _load_reference(self) -> Any:
        import snac
        import torch

        with quiet_loading(self.checkpoint.model):
            model = snac.SNAC(**{key: it for key, it in self.checkpoint.config.items() if key != "model_type"})
            model.load_state_dict({name: torch.tensor(read()) for name, read in self._readers().items()})
        return model.eval().requires_grad_(False)

    def _decode(self, tokens: Tokens) -> Samples:
        """On CPU, where the noise that the decoder adds can be seeded."""
        import torch

        self._reference = model = self._reference or self._load_reference()
        strides = self._config.vq_strides
        unit = math.lcm(strides[0], self._config.attn_window_size or 1) // strides[0]
        codes = torch.tensor(tokens).long()[
            torch.arange(math.ceil(len(tokens) / unit) * unit).clamp(max=len(tokens) - 1)
        ]
        latents = torch.zeros(model.latent_dim, len(codes), strides[0])
        for slot, (level, place) in enumerate(self._slots):
            quantizer, stride = model.quantizer.quantizers[level], strides[level]
            embedded = quantizer.out_proj(quantizer.decode_code(codes[None, :, slot]))[0]
            latents[:, :, place * stride : (place + 1) * stride] += embedded[:, :, None]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            samples: Samples = model.decoder(latents.flatten(1)[None])[0, 0].numpy()
        return samples[: len(tokens) * self.geometry.frame_samples]
