"""Codec tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from audiotok.audio.decode import Block
from audiotok.audio.pieces import Samples
from audiotok.audio.references import AudioRef
from audiotok.codecs import find_codec
from audiotok.codecs.base import CodecSettings
from audiotok.errors import BadInput
from audiotok.io.arrays import tokens_field
from audiotok.models.checkpoints import Pins
from audiotok.stages.base import AudioStage, Result


class CodecStage(AudioStage):
    name = "codec"
    revision = 1
    reads = "audio"

    def __init__(self, settings: CodecSettings, pins: Pins) -> None:
        self._model = settings.model
        self._codec = codec = find_codec(settings, pins)
        self.has_model = codec.checkpoint is not None
        self.schema = pa.schema([("frames", pa.int64()), tokens_field(codec.geometry.codebook_sizes)])

    def identity(self) -> dict[str, Any]:
        codec = self._codec
        return {
            "codec": [codec.kind, codec.revision],
            "weights": codec.checkpoint and codec.checkpoint.digest,
            "precision": codec.precision,
            **asdict(codec.geometry),
            **codec.options(),
        }

    def description(self) -> dict[str, Any]:
        commit = self._codec.checkpoint and self._codec.checkpoint.commit
        frame_rate_hz = self._codec.geometry.frame_rate_hz
        return {"model": self._model, "commit": commit, "frame_rate_hz": frame_rate_hz, **self.identity()}

    def load(self, device: str) -> None:
        super().load(device)
        self._codec.load(device)

    def resample(self, blocks: Iterator[Block]) -> Iterator[Samples]:
        return self._codec.resample(blocks)

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        for tokens in self._codec.encode_each(self.clips(batch)):
            yield tokens if isinstance(tokens, BadInput) else {"frames": len(tokens), "tokens": tokens}
