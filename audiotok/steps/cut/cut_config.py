"""Build the stages that the cut step runs for each source.

A *stage* is a computation whose results are stored. A *source* is one of the recipe's inputs, such as a table or a
folder. *VAD* is voice activity detection. *Model pins* record the exact revision of each model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from audiotok.models.checkpoints import ModelPins
from audiotok.models.speech.whisper_model import find_whisper
from audiotok.recipe.source_settings import CutSettings, Source
from audiotok.stages.base import Stage
from audiotok.steps.cut.cut_stages import CutAtPauses, CutBySubtitles, FindSpeech
from audiotok.steps.cut.word_stages import CutAtSentences, CutByText, FindWindows, FindWords

DEFAULT_WHISPER = "openai/whisper-base"  # Cutting needs only rough words, so a small model will do.


class WhisperChoice(NamedTuple):
    """Which Whisper model times the words of a recording, and in which language."""

    model: str = DEFAULT_WHISPER
    revision: str | None = None
    language: str | None = None


class WordStages(NamedTuple):
    """The stages for a source that is cut at sentences or by a text."""

    windows: FindWindows
    words: FindWords
    at_sentences: CutAtSentences
    by_text: CutByText


class SourceCutStages(NamedTuple):
    """One source's `cut` settings, and the stages that are built from them."""

    settings: CutSettings
    at_pauses: CutAtPauses
    by_subtitles: CutBySubtitles
    by_words: WordStages | None = None  # None unless the settings need word times


@dataclass(frozen=True)
class CutConfig:
    """The part of a recipe that the cut step needs."""

    speech: FindSpeech  # The VAD stage, which all sources share.
    sources: Mapping[str, SourceCutStages]  # By name. Only the sources that ask for cutting are here.
    recompute: bool  # Compute the cuts again even if they are stored.
    may_run_whisper: bool = True  # This is False for a plan, which is to be quick.

    @classmethod
    def from_sources(
        cls,
        sources: Mapping[str, Source],
        recompute: bool,
        pins: ModelPins | None = None,
        whisper: WhisperChoice | None = None,
    ) -> "CutConfig | None":
        """Build the configuration from a recipe's sources. Return None if none of them asks for cutting.

        `pins` is needed if a source is cut at sentences or by a text. `whisper` is the choice of the recipe's
        `transcribe` stage, which such a source uses unless it makes its own.
        """
        if not any(source.cut for source in sources.values()):
            return None
        find_speech = FindSpeech()
        stages_by_source = {}
        for name, source in sources.items():
            if not source.cut:
                continue
            by_words = None
            if source.cut.needs_word_times:
                assert pins
                find_words = _build_find_words(source.cut, find_speech, pins, whisper or WhisperChoice())
                by_words = WordStages(
                    FindWindows(find_speech),
                    find_words,
                    CutAtSentences(source.cut, find_speech, find_words),
                    CutByText(source.cut, find_speech, find_words, source.encoding),
                )
            at_pauses = CutAtPauses(source.cut, find_speech)
            by_subtitles = CutBySubtitles(source.cut, source.encoding)
            stages_by_source[name] = SourceCutStages(source.cut, at_pauses, by_subtitles, by_words)
        return cls(find_speech, stages_by_source, recompute)

    @property
    def stages(self) -> list[Stage[Any]]:
        """Return all the stages that the cut step may run."""
        stages: list[Stage[Any]] = [self.speech]
        for source in self.sources.values():
            stages += [source.at_pauses, source.by_subtitles, *(source.by_words or ())]
        return stages

    @property
    def whisper_stage(self) -> FindWords | None:
        """Return the stage that runs Whisper for the first source that needs it, if any does."""
        return next((source.by_words.words for source in self.sources.values() if source.by_words), None)


def _build_find_words(
    settings: CutSettings, find_speech: FindSpeech, pins: ModelPins, default: WhisperChoice
) -> FindWords:
    if settings.model:
        checkpoint, traits = find_whisper(pins, settings.model, settings.revision)
    else:
        checkpoint, traits = find_whisper(pins, default.model, default.revision)
    return FindWords(checkpoint, find_speech.weights_digest, settings.language or default.language, traits)
