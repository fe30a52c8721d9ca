"""The base class of the stages that run Whisper: one transcribes clips, and one times words for `cut`.

A *stage* computes a result for each input. A language's *code* is Whisper's own, such as "en".
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from audiotok.audio.chunking import Samples
from audiotok.errors import BadInput
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.speech.audio_windows import AudioWindow, find_windows
from audiotok.models.speech.vad import RATE_HZ
from audiotok.models.speech.whisper_model import WhisperTraits, estimate_memory_bytes, read_traits
from audiotok.stages.base import InputKind
from audiotok.stages.preprocessing import Inputs, PreprocessingStage

if TYPE_CHECKING:
    from audiotok.models.speech.transcriber import DetailedTranscript


class WhisperStage(PreprocessingStage):
    """A stage whose inputs start with a clip and the language that its row names."""

    has_model = True
    rate_hz = RATE_HZ
    reads: tuple[InputKind, ...] = ("audio", "row_language")
    # A window holds its samples, and up to 128 mel values for every 160 samples. That is 1.8 times the samples alone.
    preprocessed_size = 2

    def __init__(
        self,
        checkpoint: Checkpoint,
        vad_digest: str,
        language: str | None,
        traits: WhisperTraits | None = None,
        exact: bool = False,
    ) -> None:
        """`language` is for the rows that name none. Raise AudiotokError if the model does not know it."""
        self.checkpoint = checkpoint
        self.vad_digest = vad_digest
        self.language = language
        self.traits = traits or read_traits(checkpoint)
        self.exact = exact
        self.default_code = self.traits.default_language(checkpoint.model, language)
        self.mel_bands: int = checkpoint.config.get("num_mel_bins", 80)
        self.memory_bytes = estimate_memory_bytes(checkpoint.config)

    def identity(self) -> dict[str, Any]:
        """Return all that affects a transcript: the hashes of Whisper and the speech detector, and the settings."""
        return {
            "weights": self.checkpoint.digest,
            "vad": self.vad_digest,
            "language": self.default_code,
            "precision": "float32",
            "exact": self.exact,
        }

    def description(self) -> dict[str, Any]:
        """Return the model's name, commit and settings, which are saved with the published dataset."""
        return {"model": self.checkpoint.model, "commit": self.checkpoint.commit, **self.identity()}

    def load(self, device: str) -> None:
        from audiotok.models.speech.transcriber import Transcriber

        super().load(device)
        self._transcriber = Transcriber(self.checkpoint, self.default_code, device, self.exact, self.traits)
        self.warnings = self._transcriber.warnings

    def lacks_language(self, row_language: str | None) -> bool:
        """Return True if a row names a language that the model does not know."""
        return row_language is not None and self.traits.code_of(row_language) is None

    def code_for(self, row_language: str | None) -> str | None:
        """Return the code in which a row is transcribed, or None if its language is detected or unknown."""
        return self.traits.code_of(row_language) if row_language else self.default_code

    def preprocess(self, inputs: Inputs, blocks: Iterator[Samples]) -> Iterator[AudioWindow]:
        return find_windows(blocks, self.mel_bands)

    def transcribe(self, batch: Sequence[Inputs]) -> Iterator["DetailedTranscript | BadInput | None"]:
        """Yield each clip's transcript, or the error in its audio, or None if the model lacks its row's language."""
        known = [inputs for inputs in batch if not self.lacks_language(inputs[1])]
        codes = [self.code_for(language) for _, language, *_ in known]
        outcomes = self._transcriber.transcribe_windows(self.preprocessed(known), codes)
        for _, language, *_ in batch:
            yield None if self.lacks_language(language) else next(outcomes)
