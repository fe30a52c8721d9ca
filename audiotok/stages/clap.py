"""The `clap` stages, which embed captions, embed audio, and score each caption against its clip.

The three stages store their results separately. A new caption therefore embeds no audio, and turning on `audio` embeds
no text again.

A *stage* computes one *result*, a dict of column values, for each caption or clip. Results are stored under the stage's
*fingerprint*, a hash that includes its `identity()`. A *recipe* is the user's YAML file.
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
from audiotok.models.embedders import GPU_ROBERTA_BATCH, MAX_TOKENS, Embedder, find_embedder_files, load_text_tokenizer
from audiotok.recipe.filters import Clip, register_filter
from audiotok.recipe.hub_names import PathOrName
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput, StageSettings, hidden_field
from audiotok.stages.registry import register_stage

# The embedder that this process has loaded, by (checkpoint digest, max_tokens, device). It holds at most one.
_loaded_embedders: dict[tuple[str, int, str], Embedder] = {}


@register_stage("clap")
class ClapSettings(StageSettings):
    """The keys of `stages.clap` in a recipe."""

    order = 3
    hints: ClassVar[dict[str, str]] = {"clap_score": "stages: {clap: {audio: true}}"}

    model: PathOrName = "laion/clap-htsat-unfused"  # CLAP, or a plain text encoder such as RoBERTa
    revision: str | None = None  # a branch, tag or commit on the Hugging Face hub
    max_tokens: int = Field(MAX_TOKENS, ge=3, le=512)  # captions are truncated or padded to this length
    audio: bool = False  # also embed the audio and score each caption

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Return the text stage, and with `audio: true` also the audio stage and the score stage.

        `pins` finds the model's files, and remembers between runs which commit was used.
        """
        checkpoint = pins.find("clap", self.model, self.revision, find_embedder_files)
        model = _SharedEmbedder(checkpoint, self.max_tokens)
        text_stage = ClapTextStage(model)
        if not self.audio:
            return [text_stage]
        if checkpoint.config["model_type"] != "clap":
            raise AudiotokError(f"{self.model} is a text encoder, so it cannot embed audio. Remove `audio: true`.")
        audio_stage = ClapAudioStage(model)
        return [text_stage, audio_stage, ClapScoreStage(text_stage, audio_stage)]


@dataclass
class _SharedEmbedder:
    """A picklable reference to a model, through which the text and audio stages share one copy in each worker."""

    checkpoint: Checkpoint
    max_tokens: int

    def load(self, device: str) -> Embedder:
        """Return this process's copy of the model. If it is not loaded, drop any other model and load it."""
        key = (self.checkpoint.digest, self.max_tokens, device)
        if key not in _loaded_embedders:
            _loaded_embedders.clear()
            _loaded_embedders[key] = Embedder(self.checkpoint, device, self.max_tokens)
        return _loaded_embedders[key]

    def identity(self) -> dict[str, Any]:
        """Return the facts about the model that go into both stages' fingerprints."""
        return {"weights": self.checkpoint.digest, "precision": "float32"}


def _reject_if_not_finite(result: Result) -> Result | BadInput:
    """Return the result, or a rejection if it holds NaN or infinity, as it does after a float16 overflow."""
    if all(np.isfinite(array).all() for array in result.values()):
        return result
    return BadInput("not_finite", "the embedding does not fit in float16")


class ClapTextStage(Stage[str]):
    """A stage that embeds each caption as a sequence of hidden states and as one pooled vector."""

    kind = "clap"
    revision = 1
    reads = ("caption",)
    has_model = True

    def __init__(self, model: _SharedEmbedder) -> None:
        self._model = model
        self.max_tokens = model.max_tokens
        self.length_stage = CaptionLengthStage(model.checkpoint)
        self.schema = pa.schema(
            [
                ("text_tokens", pa.int32()),  # the number of positions that are not padding
                array_field("text_seq", "<f2", (model.max_tokens, -1), lengths="text_tokens"),
                array_field("text_pool", "<f2", (-1,)),
            ]
        )

    def identity(self) -> dict[str, Any]:
        """Return all that affects an embedding: the hash of the weights, the precision and `max_tokens`."""
        return {**self._model.identity(), "max_tokens": self._model.max_tokens}

    def description(self) -> dict[str, Any]:
        """Return the model's name, commit and settings, which are saved with the published dataset."""
        checkpoint = self._model.checkpoint
        return {"model": checkpoint.model, "commit": checkpoint.commit, **self.identity()}

    def load(self, device: str) -> None:
        self._embedder = self._model.load(device)
        self.warnings = self._embedder.warnings

    def process(self, batch: Sequence[str]) -> Iterator[Result | BadInput]:
        """Yield each caption's token count, hidden states [max_tokens, width] and pooled vector.

        A caption whose embedding is not finite gives a `BadInput` instead.
        """
        for start in range(0, len(batch), GPU_ROBERTA_BATCH):
            captions = batch[start : start + GPU_ROBERTA_BATCH]
            sequences, pooled_vectors = self._embedder.encode_text(captions)
            for caption, sequence, pooled in zip(captions, sequences, pooled_vectors, strict=True):
                token_count = self._embedder.count_tokens(caption)
                yield _reject_if_not_finite({"text_tokens": token_count, "text_seq": sequence, "text_pool": pooled})


class CaptionLengthStage(Stage[str]):
    """A stage that counts a caption's tokens with no limit. It needs only the tokenizer, and is not published."""

    kind = "caption_length"
    revision = 1
    reads = ("caption",)
    schema = pa.schema([hidden_field("whole_tokens", pa.int32())])

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def identity(self) -> dict[str, Any]:
        return {"weights": self._checkpoint.digest}

    def load(self, device: str) -> None:
        self._tokenizer = load_text_tokenizer(self._checkpoint)

    def process(self, batch: Sequence[str]) -> Iterator[Result]:
        # Without `verbose=False`, transformers warns about every caption that is longer than the model takes.
        for ids in self._tokenizer(list(batch), verbose=False).input_ids:
            yield {"whole_tokens": len(ids)}


class ClapAudioStage(ClipStage):
    """A stage that embeds each clip's audio as one unit vector."""

    kind = "clap_audio"
    revision = 1
    has_model = True
    rate_hz = 48_000  # `load` replaces this with the model's own rate
    schema = pa.schema([array_field("audio_embedding", "<f2", (-1,))])

    def __init__(self, model: _SharedEmbedder) -> None:
        self._model = model

    def identity(self) -> dict[str, Any]:
        return self._model.identity()

    def load(self, device: str) -> None:
        super().load(device)
        self._embedder = self._model.load(device)
        self.rate_hz = self._embedder.sample_rate_hz

    def process_clip(self, blocks: Iterator[Samples]) -> Result | BadInput:
        embedding = self._embedder.encode_audio_stream(blocks)
        return _reject_if_not_finite({"audio_embedding": embedding})


class ClapScoreStage(Stage[tuple[Any, Any]]):
    """A stage that computes the cosine similarity of a caption's pooled vector and its clip's audio embedding.

    The score is stored, so that filtering on it does not have to read the vectors.
    """

    kind = "clap_score"
    revision = 1
    schema = pa.schema([pa.field("clap_score", pa.float64(), metadata={"title": "CLAP score"})])

    def __init__(self, text: ClapTextStage, audio: ClapAudioStage) -> None:
        self.reads = (StageOutput(text, "text_pool"), StageOutput(audio, "audio_embedding"))
        self._input_fingerprints = {"text": text.fingerprint, "audio": audio.fingerprint}

    def identity(self) -> dict[str, Any]:
        """Return the fingerprints of the two embedding stages, so that scores are recomputed when either changes."""
        return dict(self._input_fingerprints)

    def process(self, batch: Sequence[tuple[Any, Any]]) -> Iterator[Result]:
        """Yield the cosine similarity of each (caption's pooled vector, clip's audio embedding) pair."""
        for text_vector, audio_vector in batch:
            text = np.asarray(text_vector, np.float64)
            audio = np.asarray(audio_vector, np.float64)
            cosine = text @ audio / (np.linalg.norm(text) * np.linalg.norm(audio))
            yield {"clap_score": round(float(cosine), 6)}


@register_filter("min_clap_score", float, "low_clap_score", reads=["clap_score"])
def _min_clap_score(clip: Clip, min_score: float) -> str | None:
    """Return why the clip is rejected if its best caption scores under `min_score`. A clip with no caption passes."""
    best_score = max(clip["clap_score"], default=min_score)  # the clip has one score for each of its captions
    if best_score < min_score:
        return f"its best caption scores {best_score:.3f}, under {min_score:g}"
    return None
