"""Build the stages that the cut step runs for each source.

A *stage* is a computation whose results are stored. A *source* is one of the recipe's inputs, such as a table or a
folder. *VAD* is voice activity detection. *Model pins* record the exact revision of each model.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from audiotok.models.checkpoints import ModelPins
from audiotok.models.speech.fixed_spans import Span
from audiotok.models.speech.whisper_model import find_whisper
from audiotok.recipe.source_settings import CutSettings, Source, sources_split_by_speaker
from audiotok.stages.base import Stage
from audiotok.steps.cut.cut_stages import CutAtPauses, CutBySubtitles, FindSpeech
from audiotok.steps.cut.model_work import ModelWork
from audiotok.steps.cut.turn_stages import (
    DEFAULT_SEGMENTATION_MODEL,
    FindTurns,
    ReadTurns,
    SegmentSpeakers,
    find_segmentation_model,
)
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


class TurnStages(NamedTuple):
    """The stages for a source whose clips are to have one voice each."""

    segmentation: SegmentSpeakers
    from_model: FindTurns
    from_rttm: ReadTurns


class SourceCutStages(NamedTuple):
    """One source's `cut` settings, and the stages that are built from them."""

    settings: CutSettings
    at_pauses: CutAtPauses
    by_subtitles: CutBySubtitles
    by_words: WordStages | None = None  # None unless the settings need word times
    turns: TurnStages | None = None  # None unless the settings have `speakers`


@dataclass(frozen=True)
class CutConfig:
    """The part of a recipe that the cut step needs."""

    speech: FindSpeech  # The VAD stage, which all sources share.
    sources: Mapping[str, SourceCutStages]  # By name. Only the sources that ask for cutting are here.
    recompute: bool  # Compute the cuts again even if they are stored.
    may_run_slow_models: bool = True  # Whisper and the segmentation model. False for a plan and for `--only cpu`.
    split_by_speaker: Collection[str] = ()  # The sources whose `group` is the speaker.
    # The spans of the clips that the user's edits name, by recording id. Those clips keep their start and end.
    edited_spans: Mapping[str, Sequence[Span]] = field(default_factory=dict)
    waits_for_gpu: bool = False  # A recording that lacks a slow model's results is set aside, and is not cut.

    @classmethod
    def from_sources(
        cls,
        sources: Mapping[str, Source],
        recompute: bool,
        pins: ModelPins | None = None,
        whisper: WhisperChoice | None = None,
    ) -> "CutConfig | None":
        """Build the configuration from a recipe's sources. Return None if none of them asks for cutting.

        `pins` is needed if a source needs a model besides the VAD. `whisper` is the choice of the recipe's
        `transcribe` stage, if it has one. A source that needs word times uses it, unless its `cut` names a model.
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
            turns = None
            if source.cut.speakers:
                assert pins
                model = source.cut.segmentation_model or DEFAULT_SEGMENTATION_MODEL
                segmentation = SegmentSpeakers(pins.find("segmentation", model, None, find_segmentation_model))
                from_rttm = ReadTurns(find_speech, source.encoding)
                turns = TurnStages(segmentation, FindTurns(find_speech, segmentation), from_rttm)
            at_pauses = CutAtPauses(source.cut, find_speech)
            by_subtitles = CutBySubtitles(source.cut, source.encoding)
            stages_by_source[name] = SourceCutStages(source.cut, at_pauses, by_subtitles, by_words, turns)
        return cls(find_speech, stages_by_source, recompute, split_by_speaker=sources_split_by_speaker(sources))

    @property
    def stages(self) -> list[Stage[Any]]:
        """Return all the stages that the cut step may run."""
        stages: list[Stage[Any]] = [self.speech]
        for source in self.sources.values():
            stages += [source.at_pauses, source.by_subtitles, *(source.by_words or ()), *(source.turns or ())]
        return stages

    def by_slow_stage(self, windows: ModelWork | None, segmentations: ModelWork | None) -> dict[Stage[Any], ModelWork]:
        """Return Whisper's work and the segmentation model's, each under the first stage that runs that model."""
        work: dict[Stage[Any], ModelWork] = {}
        if segmentations:
            work[next(source.turns.segmentation for source in self.sources.values() if source.turns)] = segmentations
        if windows:
            work[next(source.by_words.words for source in self.sources.values() if source.by_words)] = windows
        return work


def _build_find_words(
    settings: CutSettings, find_speech: FindSpeech, pins: ModelPins, default: WhisperChoice
) -> FindWords:
    if settings.model:
        checkpoint, traits = find_whisper(pins, settings.model, settings.revision)
    else:
        checkpoint, traits = find_whisper(pins, default.model, default.revision)
    return FindWords(checkpoint, find_speech.weights_digest, settings.language or default.language, traits)
