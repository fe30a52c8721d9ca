"""Qwen3-TTS's 12 Hz tokenizer, whose encoder is a Mimi with weights of its own."""

from dataclasses import replace

from audiotok.audio.chunking import Samples
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.codecs.base import Codec, CodecSettings, Tokens
from audiotok.models.codecs.mimi import Mimi


class Qwen3Tokenizer(Mimi):
    kind = "qwen3"
    revision = 1
    tensor_prefix = "encoder."

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        super().__init__(replace(checkpoint, config=checkpoint.config.get("encoder_config") or {}), CodecSettings())
        self.checkpoint = checkpoint
        used = self.geometry.first(checkpoint.config.get("encoder_valid_num_quantizers", 16))
        self.geometry = used.first(settings.codebooks)

    def _decode(self, tokens: Tokens) -> Samples:
        return Codec._decode(self, tokens)  # its decoder is not Mimi's
