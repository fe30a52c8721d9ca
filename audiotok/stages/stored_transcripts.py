"""The shortcuts by which the transcribe stage reuses transcripts that are stored under another fingerprint.

A stage's *fingerprint* is the hash of its revision and settings, under which its results are stored. A *shortcut* is a
cheap stage that derives those results from others. Whisper runs only on the clips that no shortcut accepts. A
transcript's *doubt* says why it is missing or incomplete.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.models.speech.alignment.letters import weighted_letters
from audiotok.models.speech.invented_text import is_stock_phrase
from audiotok.models.speech.vad import gain_for_quiet_audio
from audiotok.stages.base import Result, Stage
from audiotok.stages.copying_shortcut import CopyingShortcut
from audiotok.stages.whisper_stage import WhisperStage

# A transcript may have left out speech if it is much shorter than its caption or, with no caption, than its clip.
MIN_FRACTION_OF_CAPTION = 0.8
MIN_LETTERS_PER_SECOND = 9
UNSPOKEN_SECONDS = 2  # This much of a clip may be pauses, in which no letters are expected.


class OtherConfidenceShortcut(CopyingShortcut):
    """A shortcut that copies the transcripts that were stored with the opposite `confidence` setting."""

    def accepts(self, inputs: pa.Table) -> pa.ChunkedArray:
        """Return a mask of all the clips or, if the confidence is to be shown, of those that have one."""
        if b"hidden" in self.schema.field("confidence").metadata:
            return inputs["wanted"]
        return pc.is_valid(self._stored_values(inputs, "confidence"))


class _FirstRevision(Stage[Any]):
    """The first revision of the transcribe stage, which did not check its transcripts.

    It is never run, and exists only so that its stored results can be found.
    """

    kind = "transcribe"
    revision = 1
    schema = pa.schema(dict.fromkeys(("transcript", "language", "doubt"), pa.string()))

    def __init__(self, stage: WhisperStage) -> None:
        self._identity = {
            "weights": stage.checkpoint.digest,
            "vad": stage.vad_digest,
            "language": stage.language,
            "precision": "float32",
        }

    def identity(self) -> dict[str, Any]:
        return self._identity

    def process(self, batch: Sequence[Any]) -> Iterator[Result]:
        raise NotImplementedError("This stage is never run.")


class FirstRevisionShortcut(CopyingShortcut):
    """A shortcut that keeps the first revision's transcripts, except those that show a sign of being wrong."""

    def __init__(self, stage: WhisperStage) -> None:
        super().__init__(stage, _FirstRevision(stage))
        self._stage = stage

    def accepts(self, inputs: pa.Table) -> pa.ChunkedArray:
        if not pc.any(inputs["wanted"]).as_py():
            return inputs["wanted"]
        clips = inputs.select(["wanted", "seconds", "rms", "captions", "row_language"]).to_pylist()
        stored = pa.table({field: self._stored_values(inputs, field) for field in self._copied_fields}).to_pylist()
        mask = [clip["wanted"] and self._can_keep(clip, result) for clip, result in zip(clips, stored, strict=True)]
        return pa.chunked_array([mask], pa.bool_())

    def _can_keep(self, clip: dict[str, Any], stored: Result) -> bool:
        if self._stage.lacks_language(clip["row_language"]):
            return False
        if stored["doubt"] == "no_speech":  # The first revision missed speech in very quiet clips.
            return gain_for_quiet_audio(clip["rms"]) is None
        if stored["doubt"]:  # The first revision also reported a loop when it only ran out of tokens.
            return False
        if self._stage.code_for(clip["row_language"]) not in (None, stored["language"]):
            return False
        if is_stock_phrase(stored["transcript"]):
            return False
        return not (self._stage.traits.has_alignment_heads and _seems_incomplete(clip, stored))


def _seems_incomplete(clip: dict[str, Any], stored: Result) -> bool:
    """Return True if a stored transcript is too short for its clip."""
    letter_count = len(weighted_letters(stored["transcript"], stored["language"]))
    if clip["captions"]:
        caption_letters = min(len(weighted_letters(caption, stored["language"])) for caption in clip["captions"])
        return letter_count < MIN_FRACTION_OF_CAPTION * caption_letters
    return bool(letter_count < MIN_LETTERS_PER_SECOND * (clip["seconds"] - UNSPOKEN_SECONDS))
