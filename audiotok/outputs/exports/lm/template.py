"""Where a model expects its markers, its text and its audio, and the way from codes to ids and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Repeats = Literal["keep", "drop_by_first_code", "drop_by_all_codes"]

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
    """A row is `before_text`, the text, `before_audio`, the audio and `after_audio`. layout.json records it."""

    before_text: list[int]
    before_audio: list[int]
    after_audio: list[int]
    base: int  # a code's id is base + stride * slot + code
    stride: int
    codebook_sizes: list[int]
    repeats: Repeats

    @property
    def markers(self) -> list[int]:
        return [*self.before_text, *self.before_audio, *self.after_audio]

    @property
    def firsts(self) -> NDArray[np.int64]:
        """Each slot's first id."""
        return self.base + self.stride * np.arange(len(self.codebook_sizes))

    @property
    def codes(self) -> range:
        return range(self.base, int((self.firsts + self.codebook_sizes).max()))

    def prompt(self, text: Sequence[int]) -> list[int]:
        return [*self.before_text, *text, *self.before_audio]

    def completion(self, tokens: NDArray[Any]) -> list[int]:
        if self.repeats != "keep":
            compared = tokens[:, :1] if self.repeats == "drop_by_first_code" else tokens
            tokens = tokens[np.append(True, (compared[1:] != compared[:-1]).any(axis=1))]
        return [*(tokens + self.firsts).ravel().tolist(), *self.after_audio]

    def tokens_in(self, ids: Sequence[int]) -> tuple[NDArray[np.int32], str | None]:
        """The whole frames of the last audio, up to any fault; and what that is. It needs no prompt and no end."""
        opening, closing, slots = self.before_audio[-1], self.after_audio[0], len(self.codebook_sizes)
        start = max((at + 1 for at, it in enumerate(ids) if it == opening), default=0)
        end = next((at for at in range(start, len(ids)) if ids[at] == closing), len(ids))
        firsts, fault = self.firsts.tolist(), None
        for at in range(start, end):
            slot = (at - start) % slots
            if not 0 <= ids[at] - firsts[slot] < self.codebook_sizes[slot]:
                end, fault = at, f"the id at position {at} is {ids[at]}, {self._what(ids[at])}, where frame "
                fault += f"{(at - start) // slots} needs a code of slot {slot}: {firsts[slot]} to "
                fault += str(firsts[slot] + self.codebook_sizes[slot] - 1)
                break
        frames, left = divmod(end - start, slots)
        if end == 0 and ids and ids[0] not in self.codes:
            fault = f"it has no marker {opening} to start the audio, and does not start with a code"
        elif left and not fault:
            cause = "" if end < len(ids) else f", and no marker {closing} follows, so generation may have been cut off"
            fault = f"the last frame has {left} of its {slots} codes{cause}"
        elif not (frames or fault):
            fault = "it has no audio"
        codes = np.array(ids[start : start + frames * slots], np.int64).reshape(frames, slots) - self.firsts
        return codes.astype(np.int32), fault

    def _what(self, id: int) -> str:
        if id in self.codes and self.stride:
            return f"a code of slot {(id - self.base) // self.stride}"
        return "a marker" if id in self.markers else "no code"
