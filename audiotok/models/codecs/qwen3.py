"""The 12 Hz speech tokenizer of Qwen3-TTS, whose encoder is Mimi's architecture with different weights."""

from dataclasses import replace

from audiotok.audio.chunking import Samples
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.codecs.base import Codec, CodecSettings, Tokens
from audiotok.models.codecs.mimi import Mimi

_DEFAULT_USED_CODEBOOKS = 16


class Qwen3Tokenizer(Mimi):
    """A Mimi encoder that is stored inside Qwen3's checkpoint. Qwen3 uses only its first codebooks, usually 16."""

    kind = "qwen3"
    revision = 1
    tensor_prefix = "encoder."

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        # Mimi's constructor expects Mimi's own config, which Qwen3 nests under `encoder_config`. So it gets a copy of
        # the checkpoint with that config, and default settings, which keep all the codebooks.
        mimi_config = checkpoint.config.get("encoder_config") or {}
        super().__init__(replace(checkpoint, config=mimi_config), CodecSettings())
        self.checkpoint = checkpoint
        used_codebooks = checkpoint.config.get("encoder_valid_num_quantizers", _DEFAULT_USED_CODEBOOKS)
        self.geometry = self.geometry.first(used_codebooks).first(settings.codebooks)

    def _decode(self, tokens: Tokens) -> Samples:
        """Raise the base class's error that there is no decoder. Qwen3's decoder differs from Mimi's."""
        return Codec._decode(self, tokens)
