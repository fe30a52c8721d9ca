"""Kyutai's Mimi (Défossez et al., "Moshi"), from a checkpoint in transformers' format."""

import math
from collections.abc import Iterable

from audiotok.audio.decode import Samples
from audiotok.codecs.base import CodecSettings, Geometry, Tokens, TorchCodec, supported
from audiotok.codecs.mimi.config import MimiConfig
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.pretrained import load_pretrained


class Mimi(TorchCodec):
    """N samples give ceil(N / 1920) frames. The encoder is ours; the decoder is transformers'."""

    kind = "mimi"
    revision = 1

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        self._config = config = supported(MimiConfig, checkpoint)
        frame_samples = 2 * math.prod(config.upsampling_ratios)
        sizes = (config.codebook_size,) * config.num_quantizers
        self.geometry = Geometry(config.sampling_rate, frame_samples, sizes).first(settings.codebooks)
        self._reference = None

    def load(self, device: str) -> None:
        from audiotok.codecs.layers import Weights
        from audiotok.codecs.mimi.encoder import Encoder

        super().load(device)
        self._encoder = Encoder(Weights(self.checkpoint, device), self._config, self.geometry)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        return self._encoder(blocks)

    def _decode(self, tokens: Tokens) -> Samples:
        import torch

        self._reference = model = self._reference or load_pretrained(self.checkpoint, "MimiModel", self.device)
        samples: Samples = model.decode(torch.tensor(tokens.T[None], device=self.device).long())[0][0, 0].cpu().numpy()
        return samples
