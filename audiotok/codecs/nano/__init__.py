"""NVIDIA's NanoCodec and its siblings, from a `.nemo` archive, with no NeMo."""

import math
from collections.abc import Iterable

import numpy as np

from audiotok.audio.decode import Samples
from audiotok.codecs.base import CodecSettings, Geometry, Tokens, TorchCodec, supported
from audiotok.codecs.nano.config import NanoConfig
from audiotok.codecs.pieces import overlapping
from audiotok.models.checkpoints import Checkpoint

PIECE_FRAMES = 256


class NanoCodec(TorchCodec):
    """N samples give ceil(N / samples_per_frame) frames."""

    kind = "nanocodec"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        self._config = config = supported(NanoConfig, checkpoint)
        sizes = (math.prod(config.vector_quantizer.levels),) * config.vector_quantizer.num_groups
        self.geometry = Geometry(config.sample_rate, config.samples_per_frame, sizes).first(settings.codebooks)

    def load(self, device: str) -> None:
        from audiotok.codecs.layers import Weights
        from audiotok.codecs.nano.encoder import Encoder

        super().load(device)
        self._encoder = Encoder(Weights(self.checkpoint, device), self._config)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        reach = self._config.audio_encoder.reach_frames
        pieces = overlapping(blocks, self._encoder, self.geometry.frame_samples, PIECE_FRAMES, reach)
        return np.concatenate([tokens[:, : self.geometry.codebooks] for tokens in pieces])
