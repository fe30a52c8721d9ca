"""The `transcribe` stages, which transcribe each clip with Whisper and compare the transcript with its captions.

The two stages store their results separately, so editing a caption does not transcribe the clip again.

A *stage* computes a dict of column values for each clip. These are stored under the stage's *fingerprint*, a hash that
includes its `identity()`. A *recipe* is the user's YAML file, and a *worker* is a process that runs stages. A
*shortcut* is a cheap stage that derives a stage's results from results that are already stored.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from audiotok.audio.references import AudioRef
from audiotok.errors import BadInput
from audiotok.io.digests import digest_file
from audiotok.models.checkpoints import Checkpoint, ModelPins
from audiotok.models.speech.error_rates import ErrorRates
from audiotok.models.speech.vad import vad_file
from audiotok.models.speech.whisper_model import SPELLINGS_FILE, WhisperTraits, find_whisper
from audiotok.recipe import Name
from audiotok.recipe.hub_names import PathOrName
from audiotok.stages.base import Result, Stage, StageOutput, StageSettings, hidden_field, mark_hidden, score_field
from audiotok.stages.registry import register_stage
from audiotok.stages.stored_transcripts import FirstRevisionShortcut, OtherConfidenceShortcut
from audiotok.stages.whisper_stage import WhisperStage

# A *doubt* says why a transcript is missing or incomplete. It rejects a clip that has no caption.
_DETAIL_BY_DOUBT = {
    "no_speech": "it has no caption, and no speech was found in it",
    "transcript_loops": "it has no caption, and Whisper repeats itself on it without end",
    "words_left_out": "it has no caption, and Whisper's transcript leaves out some of its speech",
    "unknown_language": "it has no caption, and Whisper does not know the language that its row names",
}
_WARNING_BY_DOUBT = {
    "words_left_out": "Clips whose cer may be too high, because Whisper's transcript leaves out some of their speech",
    "unknown_language": "Clips that have no cer, because Whisper does not know the language that their row names",
}
_UNSPELLED_NUMBERS_WARNING = "Clips whose cer may be too high, because numbers cannot be spelled out in their language"

# The transcript, its language, its doubt (if any), and the clip's captions.
_ComparisonInput = tuple[str, str | None, str | None, list[str]]


@register_stage("transcribe")
class TranscribeSettings(StageSettings):
    """The keys of `stages.transcribe` in a recipe."""

    order = 4
    hints: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("cer", "wer", "model_labelled"), "stages: {transcribe: {}}"),
        "confidence": "stages: {transcribe: {confidence: true}}",
    }

    model: PathOrName = "openai/whisper-large-v3-turbo"
    revision: str | None = None  # a branch, tag or commit on the Hugging Face hub
    language: Name | None = None  # for the rows that name no language
    confidence: bool = False  # add the column `confidence`
    exact: bool = False  # Keep all of Whisper's padding. That is slower, and gives the same words as transformers.

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Return the stage that transcribes and the stage that compares transcripts with captions.

        `pins` finds the model's files, and remembers between runs which commit was used.
        """
        # Find the voice activity detector first, so that a missing package is reported before a long download.
        vad_digest = digest_file(str(vad_file()))
        checkpoint, traits = find_whisper(pins, self.model, self.revision)
        language = self.language.lower() if self.language else None
        transcribe_stage = TranscribeStage(checkpoint, vad_digest, language, traits, self.confidence, self.exact)
        return [transcribe_stage, CompareCaptionsStage(transcribe_stage)]


class TranscribeStage(WhisperStage):
    """A stage that transcribes each clip with Whisper, skipping the windows in which no speech is detected."""

    kind = "transcribe"
    revision = 2

    def __init__(
        self,
        checkpoint: Checkpoint,
        vad_digest: str,
        language: str | None,
        traits: WhisperTraits | None = None,
        shows_confidence: bool = False,
        exact: bool = False,
    ) -> None:
        """The confidence is stored even without `shows_confidence`, so asking for it later transcribes nothing."""
        super().__init__(checkpoint, vad_digest, language, traits, exact)
        self.shows_confidence = shows_confidence
        confidence = score_field("confidence", "higher", "Whisper's confidence", optional=True)
        self.schema = pa.schema(
            [
                ("transcript", pa.string()),
                ("language", pa.string()),
                hidden_field("doubt", pa.string()),  # a key of `_DETAIL_BY_DOUBT`, or None
                confidence if shows_confidence else mark_hidden(confidence),
            ]
        )

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "confidence": self.shows_confidence}

    def shortcuts(self) -> list[Stage[Any]]:
        with_other_confidence = TranscribeStage(
            self.checkpoint, self.vad_digest, self.language, self.traits, not self.shows_confidence, self.exact
        )
        shortcuts: list[Stage[Any]] = [OtherConfidenceShortcut(self, with_other_confidence)]
        if not self.shows_confidence and not self.exact:
            shortcuts.append(FirstRevisionShortcut(self))
        return shortcuts

    def process(self, batch: Sequence[tuple[AudioRef, str | None]]) -> Iterator[Result | BadInput]:
        """Yield a result or a `BadInput` for each pair of a clip and its row's language."""
        for outcome in self.transcribe(batch):
            if outcome is None:
                yield {"transcript": "", "language": None, "doubt": "unknown_language", "confidence": None}
            elif isinstance(outcome, BadInput):
                yield outcome
            else:
                text, language, doubt = outcome.transcript
                if outcome.has_uncovered_speech and not doubt:
                    doubt = "words_left_out"
                yield {"transcript": text, "language": language, "doubt": doubt, "confidence": outcome.confidence}


class CompareCaptionsStage(Stage[_ComparisonInput]):
    """A stage that computes the character and word error rates between a clip's transcript and its closest caption.

    A clip with no caption gets the transcript as its caption and is marked `model_labelled`. If it has no usable
    transcript either, it is rejected.
    """

    kind = "transcribe_errors"
    revision = 2
    amends = "captions"
    warns = True
    schema = pa.schema(
        [
            score_field("cer", "lower", "Character error rate", optional=True),
            score_field("wer", "lower", "Word error rate", optional=True),
            ("model_labelled", pa.bool_()),
            hidden_field("captions", pa.string()),  # the new caption, for a clip that had none
            hidden_field("warning", pa.string()),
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
        spellings = self._transcribe_stage.checkpoint.read_json(SPELLINGS_FILE)
        self._error_rates = ErrorRates(spellings)

    def process(self, batch: Sequence[_ComparisonInput]) -> Iterator[Result | BadInput]:
        """Yield each clip's error rates or, for a clip with no caption, its new caption or a rejection."""
        for transcript, language, doubt, captions in batch:
            if captions:
                scores = self._score(transcript, language, doubt, captions)
                yield {**scores, "model_labelled": False, "captions": None}
            elif doubt:
                yield BadInput(doubt, _DETAIL_BY_DOUBT[doubt])
            else:
                yield {"cer": None, "wer": None, "warning": None, "model_labelled": True, "captions": transcript}

    def _score(self, transcript: str, language: str | None, doubt: str | None, captions: list[str]) -> Result:
        """Return `cer`, `wer` and `warning` for the caption that has the lowest character error rate."""
        warning = _WARNING_BY_DOUBT.get(doubt or "")
        if doubt == "unknown_language":
            return {"cer": None, "wer": None, "warning": warning}
        rates_by_caption = {text: self._error_rates.cer_and_wer(text, transcript, language) for text in captions}
        closest_caption = min(rates_by_caption, key=lambda text: rates_by_caption[text])
        cer, wer = rates_by_caption[closest_caption]
        if not doubt and self._error_rates.has_unspelled_numbers(closest_caption, transcript, language):
            warning = _UNSPELLED_NUMBERS_WARNING
        return {"cer": cer, "wer": wer, "warning": warning if cer else None}
