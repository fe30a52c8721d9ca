"""The description of a recipe's `speaker` stage, with what its step needs beyond an ordinary stage group.

A *stage group* is one key of the recipe's `stages`, with the stages that it stands for. A *source* is one of the
recipe's inputs, such as a table. A *reference* is an audio file with which clips are compared.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.base import Stage
from audiotok.stages.speaker_stages import CompareVoices, EmbedSpeaker, GroupVoices


@dataclass(frozen=True, kw_only=True)
class SpeakerGroup(StageGroup):
    """A stage group of the kind `speaker`. Its `amends` is "speaker" if it names clips."""

    embed: EmbedSpeaker
    compare: CompareVoices | None  # None if the recipe has no voices, and no table has references
    embed_references: EmbedSpeaker  # `embed` under another name, so that a summary counts clips alone as its inputs
    group_voices: GroupVoices
    min_similarity: float  # between a clip and a voice, for the clip to get that voice's name
    split_by_speaker: Collection[str]  # the sources whose `group` is the speaker

    @property
    def inner_stages(self) -> list[Stage[Any]]:
        """Return the stages that the step runs, but whose results are not published."""
        return [self.embed_references, self.group_voices]

    @property
    def voice_names(self) -> list[str]:
        return list(dict.fromkeys(example.name for example in self.compare.examples)) if self.compare else []
