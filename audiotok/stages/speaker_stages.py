"""The stages that embed each clip's voice, compare it with known voices, and group a recording's clips by voice.

A *stage* is a computation whose results are stored. Only the first of these runs a model, so changing the known voices
embeds no clip again. A *voice* is a name in the recipe's `voices`, with one or more *examples*, which are audio files.
A row's *reference* is the audio file that its `reference` column names.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from audiotok.audio.chunking import Samples
from audiotok.errors import BadInput
from audiotok.io.array_cells import array_field
from audiotok.io.files import FileStat
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.onnx_models import cpu_fallback_warnings, onnxruntime_has_cuda
from audiotok.models.speech.speakers.embedder import Embedding, SpeakerEmbedder
from audiotok.models.speech.speakers.grouping import group_by_voice
from audiotok.models.speech.speakers.voice_profile import profile_voice
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput, hidden_field, score_field

EMBEDDING_FIELD = "speaker_embedding"
SCORE_DIGITS = 4


class VoiceExample(NamedTuple):
    """One audio file of a voice."""

    name: str  # of the voice
    uri: str
    stat: FileStat
    digest: str
    is_short: bool  # too short to stand for its voice well


class EmbedSpeaker(ClipStage):
    """A stage that gives each clip a speaker embedding, and a score that is low if the voice changes inside it."""

    kind = "speaker"
    revision = 1
    has_model = True
    longest_seconds = 3600

    def __init__(self, checkpoint: Checkpoint) -> None:
        """The checkpoint's config must have the graph's `sample_rate` and `output_dim`."""
        self._checkpoint = checkpoint
        self.may_use_gpu = onnxruntime_has_cuda()
        self.rate_hz = checkpoint.config["sample_rate"]
        self.schema = pa.schema(
            [
                array_field(EMBEDDING_FIELD, "<f4", (checkpoint.config["output_dim"],)),
                score_field("voice_consistency", "higher", "Voice consistency", optional=True),
            ]
        )

    def identity(self) -> dict[str, Any]:
        return {"weights": self._checkpoint.digest}

    def description(self) -> dict[str, Any]:
        checkpoint = self._checkpoint
        return {
            "model": f"{checkpoint.model}/{checkpoint.file_names[0]}",
            "commit": checkpoint.commit,
            **self.identity(),
        }

    def load(self, device: str) -> None:
        super().load(device)
        self._embedder = SpeakerEmbedder(self._checkpoint.paths()[0], device)
        self.warnings = cpu_fallback_warnings(self._embedder.session, device, self._checkpoint.file_names[0])

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        embedding, consistency = profile_voice(self._embedder, blocks)
        if not np.isfinite(embedding).all() or not embedding.any():
            raise BadInput("no_voice", "the speaker-embedding model gives no usable numbers for it")
        rounded_consistency = None if consistency is None else round(consistency, SCORE_DIGITS)
        return {EMBEDDING_FIELD: embedding, "voice_consistency": rounded_consistency}


class CompareVoices(Stage[tuple[Embedding, bytes | None]]):
    """A stage that compares a clip's embedding with its row's reference, and with the recipe's voices.

    The second item of each input is the bytes of the reference's embedding, or None if the row has no reference.
    """

    kind = "speaker_match"
    revision = 1
    schema = pa.schema(
        [
            score_field("speaker_similarity", "higher", "Speaker similarity", optional=True),
            hidden_field("voice", pa.string()),  # the nearest of the voices, however far it is
            hidden_field("voice_similarity", pa.float64()),
        ]
    )

    def __init__(self, embed: EmbedSpeaker, examples: Sequence[VoiceExample]) -> None:
        self.reads = (StageOutput(embed, EMBEDDING_FIELD), "reference")
        self.examples = examples
        # The step that runs this stage sets these on a copy, once it has embedded the examples.
        self.embedding_by_voice: Mapping[str, Embedding] = {}
        self._embed = embed

    def identity(self) -> dict[str, Any]:
        voices = sorted((example.name, example.digest) for example in self.examples)
        return {"embeddings": self._embed.fingerprint, "voices": voices}

    def process(self, batch: Sequence[tuple[Embedding, bytes | None]]) -> Iterator[Result]:
        assert len(self.embedding_by_voice) == len({example.name for example in self.examples})
        voices = sorted(self.embedding_by_voice.items())
        for embedding, reference in batch:
            similarity_by_voice = {name: _cosine(embedding, voice) for name, voice in voices}
            nearest = max(similarity_by_voice, key=similarity_by_voice.__getitem__, default=None)
            voice_similarity = similarity_by_voice[nearest] if nearest else None
            similarity = _cosine(embedding, np.frombuffer(reference, np.float32)) if reference else voice_similarity
            yield {"speaker_similarity": similarity, "voice": nearest, "voice_similarity": voice_similarity}


def _cosine(first: Embedding, second: Embedding) -> float:
    return round(float(first.astype(np.float64) @ second), SCORE_DIGITS)


class GroupVoices(Stage[list[bytes]]):
    """A stage that groups clips by voice. Each input is one recording, as the bytes of its clips' embeddings."""

    kind = "speaker_groups"
    revision = 1
    reads = ("clip_embeddings",)
    schema = pa.schema({"groups": pa.string()})  # a JSON list with each clip's group

    def __init__(self, embed: EmbedSpeaker, min_similarity: float) -> None:
        self._identity = {"embeddings": embed.fingerprint, "min_similarity": min_similarity}
        self._min_similarity = min_similarity

    def identity(self) -> dict[str, Any]:
        return self._identity

    def process(self, batch: Sequence[list[bytes]]) -> Iterator[Result]:
        for recording in batch:
            embeddings = np.array([np.frombuffer(clip, np.float32) for clip in recording])
            yield {"groups": json.dumps(group_by_voice(embeddings, self._min_similarity))}
