"""CLAP's three stages: one on captions, one on audio, and the score of a caption against its clip.

They are keyed apart, so a new caption embeds no audio and turning `audio` on embeds no text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import Field

from audiotok.audio.chunking import Samples
from audiotok.errors import AudiotokError, BadInput
from audiotok.io.array_cells import array_field
from audiotok.models.checkpoints import Checkpoint, ModelPins
from audiotok.models.embedders import GPU_ROBERTA_BATCH, MAX_TOKENS, Embedder, find_embedder_files
from audiotok.recipe.filters import Clip, register_filter
from audiotok.recipe.hub_names import PathOrName
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput, StageSettings
from audiotok.stages.registry import register_stage


@register_stage("clap")
class ClapSettings(StageSettings):
    order = 3
    hints: ClassVar[dict[str, str]] = {"clap_score": "stages: {clap: {audio: true}}"}

    model: PathOrName = "laion/clap-htsat-unfused"
    revision: str | None = None
    max_tokens: int = Field(MAX_TOKENS, ge=3, le=512)
    audio: bool = False

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        model = _Model(pins.find("clap", self.model, self.revision, find_embedder_files), self.max_tokens)
        text = ClapTextStage(model)
        if not self.audio:
            return [text]
        if model.checkpoint.config["model_type"] != "clap":
            raise AudiotokError(f"{self.model} is a text encoder, so it cannot embed audio. Remove `audio: true`.")
        audio = ClapAudioStage(model)
        return [text, audio, ClapScoreStage(text, audio)]


@dataclass
class _Model:
    """The two towers' stages share one copy of the model in a worker."""

    checkpoint: Checkpoint
    max_tokens: int

    def load(self, device: str) -> Embedder:
        key = (self.checkpoint.digest, self.max_tokens, device)
        if key not in _resident:
            _resident.clear()
            _resident[key] = Embedder(self.checkpoint, device, self.max_tokens)
        return _resident[key]

    def identity(self) -> dict[str, Any]:
        return {"weights": self.checkpoint.digest, "precision": "float32"}


_resident: dict[tuple[str, int, str], Embedder] = {}


def _finite(result: Result) -> Result | BadInput:
    finite = all(np.isfinite(array).all() for array in result.values())
    return result if finite else BadInput("not_finite", "the embedding does not fit in float16")


class ClapTextStage(Stage[str]):
    kind = "clap"
    revision = 1
    reads = ("caption",)
    has_model = True

    def __init__(self, model: _Model) -> None:
        self._model = model
        sequence = array_field("text_seq", "<f2", (model.max_tokens, -1), lengths="text_tokens")
        self.schema = pa.schema([("text_tokens", pa.int32()), sequence, array_field("text_pool", "<f2", (-1,))])

    def identity(self) -> dict[str, Any]:
        return {**self._model.identity(), "max_tokens": self._model.max_tokens}

    def description(self) -> dict[str, Any]:
        return {"model": self._model.checkpoint.model, "commit": self._model.checkpoint.commit, **self.identity()}

    def load(self, device: str) -> None:
        self._embedder = self._model.load(device)
        self.warnings = self._embedder.warnings

    def process(self, batch: Sequence[str]) -> Iterator[Result | BadInput]:
        for start in range(0, len(batch), GPU_ROBERTA_BATCH):
            captions = batch[start : start + GPU_ROBERTA_BATCH]
            for caption, sequence, pooled in zip(captions, *self._embedder.encode_text(captions), strict=True):
                tokens = self._embedder.count_tokens(caption)
                yield _finite({"text_tokens": tokens, "text_seq": sequence, "text_pool": pooled})


class ClapAudioStage(ClipStage):
    kind = "clap_audio"
    revision = 1
    has_model = True
    rate_hz = 48_000  # until the model says
    schema = pa.schema([array_field("audio_embedding", "<f2", (-1,))])

    def __init__(self, model: _Model) -> None:
        self._model = model

    def identity(self) -> dict[str, Any]:
        return self._model.identity()

    def load(self, device: str) -> None:
        super().load(device)
        self._embedder = self._model.load(device)
        self.rate_hz = self._embedder.sample_rate_hz

    def process_clip(self, blocks: Iterator[Samples]) -> Result | BadInput:
        return _finite({"audio_embedding": self._embedder.encode_audio_stream(blocks)})


class ClapScoreStage(Stage[tuple[Any, Any]]):
    """The cosine of a caption's pooled vector and its clip's. Stored, so that filtering on it reads no vectors."""

    kind = "clap_score"
    revision = 1
    schema = pa.schema([pa.field("clap_score", pa.float64(), metadata={"title": "CLAP score"})])

    def __init__(self, text: ClapTextStage, audio: ClapAudioStage) -> None:
        self.reads = StageOutput(text, "text_pool"), StageOutput(audio, "audio_embedding")
        self._towers = {"text": text.fingerprint, "audio": audio.fingerprint}

    def identity(self) -> dict[str, Any]:
        return dict(self._towers)

    def process(self, batch: Sequence[tuple[Any, Any]]) -> Iterator[Result]:
        for vectors in batch:
            text, audio = (np.asarray(vector, np.float64) for vector in vectors)
            yield {"clap_score": round(float(text @ audio / (np.linalg.norm(text) * np.linalg.norm(audio))), 6)}


@register_filter("min_clap_score", float, "low_clap_score", reads=["clap_score"])
def _min_clap_score(clip: Clip, least: float) -> str | None:
    best = max(clip["clap_score"], default=least)
    return f"its best caption scores {best:.3f}, under {least:g}" if best < least else None
