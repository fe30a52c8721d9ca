"""The layout of a speech language model's sequences, and the conversion between codec tokens and ids.

A sequence holds text, audio and markers. A marker is a special id that tells the model where the text or the audio
starts or ends. The audio is a series of frames. Each frame has one code from each of the codec's codebooks, and a
code's position in its frame is called its slot. Each code is mapped to an id in the model's vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# This says what to do with a frame that repeats the frame before, in its first code or in all of its codes.
Repeats = Literal["keep", "drop_by_first_code", "drop_by_all_codes"]

# Each preset holds default options of the `lm` export for one family of models.
PRESETS: dict[str, dict[str, Any]] = {
    "generic": {},
    "kani": {
        "before_text": [64403],
        "before_audio": [2, 64404, 64405, 64401],
        "after_audio": [64402, 64406],
        "base": 64410,
        "repeats": "drop_by_all_codes",
        "with_speaker": "{speaker_lower}: {text}",
        "needs": {"kind": "nanocodec", "sample_rate": 22_050, "codebooks": 4, "codebook_size": 4032},
    },
    "orpheus": {
        "before_text": [128259],
        "before_audio": [128009, 128260, 128261, 128257],
        "after_audio": [128258, 128262],
        "base": 128266,
        "repeats": "drop_by_first_code",
        "with_speaker": "{speaker}: {text}",
        "needs": {"kind": "snac", "sample_rate": 24_000, "codebooks": 7, "codebook_size": 4096},
    },
}


@dataclass(frozen=True)
class Template:
    """The layout of a sequence: `before_text`, the text, `before_audio`, the audio and `after_audio`, in this order.

    A code's id is `base + stride * slot + code`. The export records these fields in its layout.json.
    """

    before_text: list[int]
    before_audio: list[int]
    after_audio: list[int]
    base: int
    stride: int  # With 0, all slots share the same ids.
    codebook_sizes: list[int]  # one for each slot
    repeats: Repeats

    @property
    def markers(self) -> list[int]:
        return [*self.before_text, *self.before_audio, *self.after_audio]

    @property
    def first_ids(self) -> NDArray[np.int64]:
        """Return the id of code 0 in each slot."""
        return self.base + self.stride * np.arange(len(self.codebook_sizes))

    @property
    def codes(self) -> range:
        """Return the range of ids that stand for audio codes."""
        end_of_each_slot = self.first_ids + self.codebook_sizes  # one past the slot's last id
        return range(self.base, int(end_of_each_slot.max()))

    def prompt(self, text: Sequence[int]) -> list[int]:
        """Return the ids that come before the audio, given the ids of the text."""
        return [*self.before_text, *text, *self.before_audio]

    def completion(self, tokens: NDArray[Any]) -> list[int]:
        """Return the ids of codec tokens [frames, codebooks], frame by frame, followed by the end markers.

        If `repeats` says so, each frame that repeats the frame before it is dropped first.
        """
        if self.repeats != "keep":
            compared = tokens[:, :1] if self.repeats == "drop_by_first_code" else tokens
            differs_from_previous = (compared[1:] != compared[:-1]).any(axis=1)
            tokens = tokens[np.append(True, differs_from_previous)]  # The first frame is always kept.
        audio_ids = (tokens + self.first_ids).ravel().tolist()
        return [*audio_ids, *self.after_audio]

    def tokens_in(self, ids: Sequence[int]) -> tuple[NDArray[np.int32], str | None]:
        """Extract the codec tokens of the last audio in a generated sequence, which needs no prompt or end marker.

        Return the tokens [frames, codebooks] and an error message, which is None if the audio is well formed. If there
        is an error, the tokens are the complete frames before it.
        """
        start, end = self._find_last_audio(ids)
        error = None
        invalid_position = self._find_invalid_id(ids, start, end)
        if invalid_position is not None:
            error = self._describe_invalid_id(ids[invalid_position], invalid_position, start)
            end = invalid_position

        slot_count = len(self.codebook_sizes)
        frame_count, leftover_codes = divmod(end - start, slot_count)
        # `end` can be 0 only if there is no start marker, because the audio would begin after that marker.
        if end == 0 and ids and ids[0] not in self.codes:
            error = f"it has no marker {self.before_audio[-1]} to start the audio, and does not start with a code"
        elif leftover_codes and not error:
            error = f"the last frame has {leftover_codes} of its {slot_count} codes"
            if end == len(ids):
                error += f", and no marker {self.after_audio[0]} follows, so generation may have been cut off"
        elif not frame_count and not error:
            error = "it has no audio"

        audio_ids = np.array(ids[start : start + frame_count * slot_count], np.int64)
        tokens = audio_ids.reshape(frame_count, slot_count) - self.first_ids
        return tokens.astype(np.int32), error

    def _find_last_audio(self, ids: Sequence[int]) -> tuple[int, int]:
        """Return the start and end of the ids between the last start-of-audio marker and the next end marker.

        Where either marker is missing, the audio extends to that end of the sequence.
        """
        start_marker = self.before_audio[-1]
        end_marker = self.after_audio[0]
        start = 0
        for position, token_id in enumerate(ids):
            if token_id == start_marker:
                start = position + 1
        for position in range(start, len(ids)):
            if ids[position] == end_marker:
                return start, position
        return start, len(ids)

    def _find_invalid_id(self, ids: Sequence[int], start: int, end: int) -> int | None:
        """Return the position of the first id in ids[start:end] that is not a code of its slot, or None."""
        first_ids = self.first_ids.tolist()
        for position in range(start, end):
            slot = (position - start) % len(first_ids)
            code = ids[position] - first_ids[slot]
            if not 0 <= code < self.codebook_sizes[slot]:
                return position
        return None

    def _describe_invalid_id(self, token_id: int, position: int, audio_start: int) -> str:
        """Return an error message that says what the id is, and which ids were expected at its position."""
        if token_id in self.codes and self.stride:
            meaning_of_id = f"a code of slot {(token_id - self.base) // self.stride}"
        elif token_id in self.markers:
            meaning_of_id = "a marker"
        else:
            meaning_of_id = "no code"

        frame, slot = divmod(position - audio_start, len(self.codebook_sizes))
        first_id = int(self.first_ids[slot])
        last_id = first_id + self.codebook_sizes[slot] - 1
        return (
            f"the id at position {position} is {token_id}, {meaning_of_id}, "
            f"where frame {frame} needs a code of slot {slot}: {first_id} to {last_id}"
        )

    firsts = first_ids  # Plug-ins may use this name.
