"""Kyutai's Mimi (Défossez et al., "Moshi"), from a checkpoint in transformers' format."""

import math
from collections.abc import Iterable

from numpy.typing import ArrayLike
from pydantic import ValidationError

from audiotok.audio.decode import Samples
from audiotok.checkpoints import Checkpoint
from audiotok.codecs.base import Codec, Geometry, Tokens, checked
from audiotok.codecs.mimi.config import MimiConfig
from audiotok.errors import AudiotokError


class Mimi(Codec):
    """N samples give ceil(N / 1920) frames."""

    kind = "mimi"
    revision = 1
    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, codebooks: int | None = None) -> None:
        try:
            self._config = config = MimiConfig.model_validate(checkpoint.config)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise AudiotokError(f"{checkpoint.model} is a kind of Mimi that audiotok cannot run. {faults}") from error
        self.checkpoint = checkpoint
        frame_samples = 2 * math.prod(config.upsampling_ratios)
        sizes = (config.codebook_size,) * config.num_quantizers
        self.geometry = Geometry(config.sampling_rate, frame_samples, sizes).first(codebooks)

    def load(self, device: str) -> None:
        from audiotok.codecs.mimi.encoder import Encoder
        from audiotok.codecs.weights import Weights

        self._encoder = Encoder(Weights(self.checkpoint, device), self._config, self.geometry)

    def encode_stream(self, blocks: Iterable[Samples]) -> Tokens:
        return self._encoder.encode_each([blocks])[0]

    def encode(self, clips: Iterable[ArrayLike]) -> list[Tokens]:
        return self._encoder.encode_each([[checked(clip)] for clip in clips])
