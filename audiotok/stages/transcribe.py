"""The `transcribe` stages, which transcribe each clip with Whisper and compare the transcript with its captions.

The two stages store their results separately, so editing a caption does not transcribe the clip again.

A *stage* computes a dict of column values for each clip. These are stored under the stage's *fingerprint*, a hash that
includes its `identity()`. A *recipe* is the user's YAML file, and a *worker* is a process that runs stages.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa

from audiotok.audio.references import AudioRef
from audiotok.errors import AudiotokError, BadInput
from audiotok.io.digests import digest_file
from audiotok.models.checkpoints import Checkpoint, ModelConfig, ModelPins, find_checkpoint
from audiotok.models.speech.error_rates import ErrorRates
from audiotok.models.speech.vad import RATE_HZ, vad_file
from audiotok.recipe import Name
from audiotok.recipe.hub_names import PathOrName
from audiotok.stages.base import AudioStage, Result, Stage, StageOutput, StageSettings, hidden_field, score_field
from audiotok.stages.registry import register_stage

RUNTIME_BYTES = 700 << 20  # the memory that a worker needs in addition to the model
_SPELLINGS_FILE = "normalizer.json"  # Whisper's table of English spelling variants
_DETAIL_BY_REJECT_REASON = {
    "no_speech": "it has no caption, and no speech was found in it",
    "transcript_loops": "it has no caption, and Whisper repeats itself on it without end",
}

# The transcript, its language, the reason why there is no transcript (if any), and the clip's captions.
_ComparisonInput = tuple[str, str | None, str | None, list[str]]


def _check_is_whisper(model: str, config: ModelConfig) -> None:
    """Raise AudiotokError unless `config`, which is the model's config.json, describes a Whisper model."""
    if config.get("model_type") != "whisper":
        raise AudiotokError(
            f"{model} is not Whisper in transformers' format (its model_type is {config.get('model_type')}). "
            "Name one such as openai/whisper-large-v3-turbo."
        )


def _estimate_memory_bytes(config: ModelConfig) -> int:
    """Estimate the memory that one worker needs to run a Whisper model in float32."""
    width: int = config.get("d_model", 0)
    encoder_layers: int = config.get("encoder_layers", 0)
    decoder_layers: int = config.get("decoder_layers", 0)

    # Each of these is a count of floats, which take 4 bytes each. An encoder layer has 4 * width² weights for attention
    # and 8 * width² for its feed-forward block. A decoder layer has 4 * width² more, for cross-attention.
    layer_weights = width**2 * (12 * encoder_layers + 16 * decoder_layers)
    token_embeddings = width * 104_000  # two copies of the vocabulary
    kv_caches = width * 31_000 * decoder_layers  # keys and values for the eight clips that are decoded together
    return 4 * (layer_weights + token_embeddings + kv_caches) + RUNTIME_BYTES


@register_stage("transcribe")
class TranscribeSettings(StageSettings):
    """The keys of `stages.transcribe` in a recipe."""

    order = 4
    hints: ClassVar[dict[str, str]] = dict.fromkeys(("cer", "wer", "model_labelled"), "stages: {transcribe: {}}")

    model: PathOrName = "openai/whisper-large-v3-turbo"
    revision: str | None = None  # a branch, tag or commit on the Hugging Face hub
    language: Name | None = None  # None lets Whisper detect the language

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Return the stage that transcribes and the stage that compares transcripts with captions.

        `pins` finds the model's files, and remembers between runs which commit was used.
        """
        # Find the voice activity detector first, so that a missing package is reported before a long download.
        vad_digest = digest_file(str(vad_file()))
        extra_files = ("generation_config.json", _SPELLINGS_FILE)
        find_whisper = partial(find_checkpoint, check=_check_is_whisper, more=extra_files)
        checkpoint = pins.find("transcribe", self.model, self.revision, find_whisper)

        language = self.language.lower() if self.language else None
        transcribe_stage = TranscribeStage(checkpoint, vad_digest, language)
        return [transcribe_stage, CompareCaptionsStage(transcribe_stage)]


class TranscribeStage(AudioStage):
    """A stage that transcribes each clip with Whisper, skipping the windows in which no speech is detected."""

    kind = "transcribe"
    revision = 1
    has_model = True
    rate_hz = RATE_HZ
    schema = pa.schema(
        [
            ("transcript", pa.string()),
            ("language", pa.string()),
            hidden_field("doubt", pa.string()),  # why there is no transcript: "no_speech", "transcript_loops" or None
        ]
    )

    def __init__(self, checkpoint: Checkpoint, vad_digest: str, language: str | None) -> None:
        self.checkpoint = checkpoint
        self._vad_digest = vad_digest
        self._language = language
        self.memory_bytes = _estimate_memory_bytes(checkpoint.config)

    def identity(self) -> dict[str, Any]:
        """Return all that affects a transcript: the hashes of Whisper and the speech detector, and the settings."""
        return {
            "weights": self.checkpoint.digest,
            "vad": self._vad_digest,
            "language": self._language,
            "precision": "float32",
        }

    def description(self) -> dict[str, Any]:
        """Return the model's name, commit and settings, which are saved with the published dataset."""
        return {"model": self.checkpoint.model, "commit": self.checkpoint.commit, **self.identity()}

    def load(self, device: str) -> None:
        from audiotok.models.speech.transcriber import Transcriber

        super().load(device)
        self._transcriber = Transcriber(self.checkpoint, self._language, device)
        self.warnings = self._transcriber.warnings

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Yield each clip's transcript and language, or a `BadInput`. `doubt` says why a clip has no transcript."""
        for outcome in self._transcriber.transcribe(self.clips(batch)):
            if isinstance(outcome, BadInput):
                yield outcome
            else:
                text, language, reject_reason = outcome
                yield {"transcript": text, "language": language, "doubt": reject_reason}


class CompareCaptionsStage(Stage[_ComparisonInput]):
    """A stage that computes the character and word error rates between a clip's transcript and its closest caption.

    A clip with no caption gets the transcript as its caption and is marked `model_labelled`. If it has no usable
    transcript either, it is rejected.
    """

    kind = "transcribe_errors"
    revision = 1
    amends = "captions"
    schema = pa.schema(
        [
            score_field("cer", "lower", "Character error rate", optional=True),
            score_field("wer", "lower", "Word error rate", optional=True),
            ("model_labelled", pa.bool_()),
            hidden_field("captions", pa.string()),  # the new caption, for a clip that had none
        ]
    )

    def __init__(self, transcribe_stage: TranscribeStage) -> None:
        self.reads = (
            StageOutput(transcribe_stage, "transcript"),
            StageOutput(transcribe_stage, "language"),
            StageOutput(transcribe_stage, "doubt"),
            "captions",
        )
        self._transcribe_stage = transcribe_stage

    def identity(self) -> dict[str, Any]:
        """Return the transcribe stage's fingerprint, so that the rates are recomputed when that stage changes."""
        return {"transcripts": self._transcribe_stage.fingerprint}

    def load(self, device: str) -> None:
        """Load Whisper's table of English spelling variants, so that a variant does not count as an error."""
        spellings = self._transcribe_stage.checkpoint.read_json(_SPELLINGS_FILE)
        self._error_rates = ErrorRates(spellings)

    def process(self, batch: Sequence[_ComparisonInput]) -> Iterator[Result | BadInput]:
        """Yield each clip's error rates for the caption that has the lowest character error rate.

        For a clip with no caption, yield its transcript as its new caption, or a rejection if it has no transcript.
        """
        for transcript, language, reject_reason, captions in batch:
            if captions:
                cer, wer = min(self._error_rates.cer_and_wer(caption, transcript, language) for caption in captions)
                yield {"cer": cer, "wer": wer, "model_labelled": False, "captions": None}
            elif reject_reason:
                yield BadInput(reject_reason, _DETAIL_BY_REJECT_REASON[reject_reason])
            else:
                yield {"cer": None, "wer": None, "model_labelled": True, "captions": transcript}
