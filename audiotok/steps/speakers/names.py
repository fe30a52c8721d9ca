"""Choose the name of each clip's speaker: that of a known voice, or one made from its group in its recording.

A *voice* is a name in the recipe's `voices`. A *group* is those clips of one cut recording that sound alike.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# This is subtracted from `min_similarity`, for two purposes:
# - A short or noisy clip is less similar to its voice. So the lower limit applies if most of its group has that voice.
# - A clip whose `voice_consistency` is under the lower limit has two voices, and gets the name of neither.
ALLOWANCE = 0.15
RECORDING_DIGITS = 10  # how much of a recording's hash is in the names of its groups


class ClipVoice(NamedTuple):
    """What is known about the voice of a clip that the user gave no speaker."""

    nearest_voice: str | None
    similarity: float | None  # to that voice
    consistency: float | None  # the clip's `voice_consistency`
    group_name: str | None  # None unless the clip was cut from a recording
    seconds: float

    def matching_voice(self, min_similarity: float, allowance: float = 0) -> str | None:
        """Return the nearest voice if it is near enough, and if the clip has no second voice."""
        has_two_voices = self.consistency is not None and self.consistency < min_similarity - ALLOWANCE
        is_near = self.similarity is not None and self.similarity >= min_similarity - allowance
        return self.nearest_voice if is_near and not has_two_voices else None


def name_of_group(recording_content: str, group: int) -> str:
    """Return a name such as "voice-3fa2c1d09b-1". It has the hash of the recording's audio, and not its file's name."""
    return f"voice-{recording_content[:RECORDING_DIGITS]}-{group + 1}"


def choose_names(clips: Sequence[ClipVoice], min_similarity: float) -> list[str | None]:
    """Return each clip's speaker: its nearest voice if that is near enough, or else its group's name, or else None."""
    seconds_by_group: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))  # and then by voice
    for clip in clips:
        if clip.group_name:
            seconds_by_group[clip.group_name][clip.matching_voice(min_similarity)] += clip.seconds

    names = []
    for clip in clips:
        allowance = 0.0
        if clip.group_name:
            seconds_by_voice = seconds_by_group[clip.group_name]
            if 2 * seconds_by_voice[clip.nearest_voice] > sum(seconds_by_voice.values()):
                allowance = ALLOWANCE
        names.append(clip.matching_voice(min_similarity, allowance) or clip.group_name)
    return names
