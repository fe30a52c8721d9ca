"""The SNAC codec, whose quantizer has several *levels* that give codes at different rates.

The encoder's output is a sequence of *steps*, and level i gives one code for every `vq_strides[i]` steps. A *frame* is
one code of the first, coarsest level together with all the finer codes for the same steps. Each of a frame's codes is
one column of the tokens, called a *slot*, and counts as a codebook.
"""

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from audiotok.audio.chunking import Samples
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.codecs.base import CodecSettings, FastEncoderCodec, Geometry, Tokens, parse_codec_config
from audiotok.models.transformers_loading import quiet_loading

if TYPE_CHECKING:
    from torch import Tensor

    from audiotok.models.networks.packs import ChunkedEncoder
    from audiotok.models.networks.weights import Weights

_Stride = Annotated[int, Field(ge=1, le=64)]
_Strides = Annotated[list[_Stride], Field(min_length=1, max_length=8)]


class SnacConfig(BaseModel):
    """The keys of SNAC's config.json that our encoder depends on."""

    sampling_rate: int = 44_100
    encoder_rates: _Strides = [3, 3, 7, 7]
    attn_window_size: PositiveInt | None = 32
    codebook_size: int = 4096
    vq_strides: _Strides = [8, 4, 2, 1]
    depthwise: Literal[True] = True  # Our encoder implements only the depthwise variant.

    @model_validator(mode="after")
    def _check_strides_divide(self) -> Self:
        if any(coarse % fine != 0 for coarse, fine in pairwise(self.vq_strides)):
            raise ValueError("each of vq_strides should divide the one before it")
        return self


def _frame_slots(vq_strides: list[int]) -> list[tuple[int, int]]:
    """List a frame's codes in the order of the token columns, each as (level, index among that level's codes).

    Codes are sorted by their first step, with coarser levels first. This is the order that Orpheus TTS uses.

    For example, the strides [4, 2, 1] give [(0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (2, 2), (2, 3)].
    """
    steps_per_frame = vq_strides[0]
    first_steps_and_levels = []
    for level, stride in enumerate(vq_strides):
        for first_step in range(0, steps_per_frame, stride):
            first_steps_and_levels.append((first_step, level))
    return [(level, first_step // vq_strides[level]) for first_step, level in sorted(first_steps_and_levels)]


class Snac(FastEncoderCodec):
    """The SNAC codec, with our own encoder and the decoder of the `snac` package."""

    kind = "snac"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        config = parse_codec_config(SnacConfig, checkpoint)
        self.checkpoint = checkpoint
        self._config = config
        slots = _frame_slots(config.vq_strides)
        frame_samples = math.prod(config.encoder_rates) * config.vq_strides[0]
        codebook_sizes = (config.codebook_size,) * len(slots)
        self.geometry = Geometry(config.sampling_rate, frame_samples, codebook_sizes).first(settings.codebooks)
        self._slots = slots[: self.geometry.codebooks]
        self._snac_model: Any = None  # loaded by the first call of `_decode`

    def _build(self, weights: "Weights") -> "ChunkedEncoder":
        from audiotok.models.networks.snac.encoder import SnacEncoder

        return SnacEncoder(weights, self._config, self._slots)

    def _load_snac_model(self) -> Any:
        """Load the checkpoint into the `snac` package's own model class, on the CPU."""
        import snac
        import torch

        arguments = {key: value for key, value in self.checkpoint.config.items() if key != "model_type"}
        with quiet_loading(self.checkpoint.model):
            model = snac.SNAC(**arguments)
            # `_readers` maps each tensor's name to a function that reads that tensor from the checkpoint.
            model.load_state_dict({name: torch.tensor(read()) for name, read in self._readers().items()})
        return model.eval().requires_grad_(False)

    def _decode(self, tokens: Tokens) -> Samples:
        """Decode on the CPU. The decoder adds random noise, and there the noise can be seeded to be repeatable."""
        import torch

        if self._snac_model is None:
            self._snac_model = self._load_snac_model()
        latents = self._dequantize(self._pad_to_attention_windows(tokens))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            samples: Samples = self._snac_model.decoder(latents[None])[0, 0].numpy()
        return samples[: len(tokens) * self.geometry.frame_samples]

    def _pad_to_attention_windows(self, tokens: Tokens) -> "Tensor":
        """Return the tokens as a tensor, with the last frame repeated until the steps fill whole attention windows."""
        import torch

        steps_per_frame = self._config.vq_strides[0]
        # This is the smallest number of frames whose steps fill whole attention windows.
        frame_multiple = math.lcm(steps_per_frame, self._config.attn_window_size or 1) // steps_per_frame
        padded_frames = math.ceil(len(tokens) / frame_multiple) * frame_multiple
        source_frames = torch.arange(padded_frames).clamp(max=len(tokens) - 1)  # such as [0, 1, 2, 2]
        return torch.tensor(tokens).long()[source_frames]

    def _dequantize(self, codes: "Tensor") -> "Tensor":
        """Turn codes [frames, slots] into latents [width, steps], by adding each code's vector to its own steps."""
        import torch

        strides = self._config.vq_strides
        latents = torch.zeros(self._snac_model.latent_dim, len(codes), strides[0])  # [width, frames, steps per frame]
        for slot, (level, index) in enumerate(self._slots):
            quantizer = self._snac_model.quantizer.quantizers[level]
            vectors = quantizer.out_proj(quantizer.decode_code(codes[None, :, slot]))[0]  # [width, frames]
            first_step = index * strides[level]
            latents[:, :, first_step : first_step + strides[level]] += vectors[:, :, None]
        return latents.flatten(1)
