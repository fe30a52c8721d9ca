"""Codec tokens."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from audiotok.audio.blocks import AudioBlock
from audiotok.audio.chunking import Samples
from audiotok.audio.decoded_cache import AudioSpec
from audiotok.audio.references import AudioRef
from audiotok.errors import BadInput
from audiotok.io.array_cells import tokens_field
from audiotok.models.checkpoints import ModelPins
from audiotok.models.codecs import find_codec
from audiotok.models.codecs.base import Codec, CodecSettings, Geometry, Tokens
from audiotok.stages.base import AudioStage, Result, Stage, StageOutput, StageSettings, hidden_field
from audiotok.stages.registry import register_stage

MAX_TOKENS_PER_CLIP = 1 << 24  # of one clip, since whatever reads them holds them whole


@register_stage("codec")
class CodecStageSettings(CodecSettings, StageSettings):
    order = 2

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        widest = find_codec(self.model_copy(update={"codebooks": None}), pins).geometry
        return [CodecStage(self.model, find_codec(self, pins), widest)]


class CodecStage(AudioStage):
    kind = "codec"
    revision = 1

    def __init__(self, model: str, codec: Codec, widest: Geometry) -> None:
        self._model, self._codec, self._widest = model, codec, widest
        self.longest_seconds = MAX_TOKENS_PER_CLIP // codec.geometry.codebooks / codec.geometry.frame_rate_hz
        self.has_model = codec.checkpoint is not None
        self.schema = pa.schema([hidden_field("frames", pa.int64()), tokens_field(codec.geometry.codebook_sizes)])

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

    def shortcuts(self) -> list[Stage[Any]]:
        shortcuts: list[Stage[Any]] = []
        codebooks = self._codec.geometry.codebooks
        for more in range(codebooks + 1, self._widest.codebooks + 1):
            wider = copy.copy(self._codec)
            wider.geometry = self._widest.first(more)
            shortcuts.append(FirstCodebooksStage(self, codebooks, CodecStage(self._model, wider, self._widest)))
        return shortcuts

    def load(self, device: str) -> None:
        super().load(device)
        self._codec.load(device)
        self.warnings = self._codec.warnings

    @property
    def want(self) -> AudioSpec | None:
        return AudioSpec(self.name, self._codec.geometry.sample_rate_hz) if self._codec.resamples_plainly else None

    def resample(self, blocks: Iterator[AudioBlock]) -> Iterator[Samples]:
        return self._codec.resample(blocks)

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        for tokens in self._codec.encode_each(self.clips(batch)):
            yield tokens if isinstance(tokens, BadInput) else {"frames": len(tokens), "tokens": tokens}


class FirstCodebooksStage(Stage[Tokens]):
    """No codebook depends on a later one, so fewer can be cut from tokens that are stored with more."""

    kind = CodecStage.kind

    def __init__(self, stage: CodecStage, codebooks: int, wider: CodecStage) -> None:
        self.name, self.fingerprint, self.schema = stage.name, stage.fingerprint, stage.schema
        self.reads = (StageOutput(wider, "tokens"),)
        self._codebooks = codebooks

    def process(self, batch: Sequence[Tokens]) -> Iterator[Result]:
        return ({"frames": len(tokens), "tokens": tokens[:, : self._codebooks]} for tokens in batch)
