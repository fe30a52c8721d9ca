"""The types that vote counting and pair mining share.

A pair has a `chosen` side and a `rejected` side, as in DPO. A `PairRejection` is a different thing: the reason why a
whole pair, or a clip that could have been in one, is left out of the dataset.

A record is one use of a clip in the user's tables. A take is one of several clips for the same prompt, and to mine is
to pair takes by their scores. A digest is a hash of a clip's audio.
"""

from dataclasses import dataclass
from typing import NamedTuple


class PairRejection(NamedTuple):
    """The reason why a pair or a clip is left out of the dataset."""

    reason: str  # a fixed code, such as "tie"
    detail: str  # an explanation for the user
    broken: bool = False  # True if the input is faulty, and False if a rule turned down valid input


@dataclass(slots=True)
class PairSide:
    """A clip that may become one side of a pair: one side of a vote, or one of several takes of a prompt."""

    position: int  # the place of the clip's record in the corpus
    source: str
    vote: str | None  # an id that the two sides of one vote share
    won: bool | None  # True if this side won its vote
    audio: str  # the file's name, as the user's table spells it
    content: str  # the digest of the audio
    prompt: str
    split: str | None  # the split that the user or the recipe named, if any
    scores: list[float | None]  # a take's scores, in the order of the recipe's `mine.by`
    rejection: PairRejection | None  # set if an earlier step rejected this clip


@dataclass(slots=True)
class Pair:
    """A preference pair, or if `verdict` is set, some records that are left out. The latter may have no sides."""

    positions: list[int]  # the records that are kept or left out together with this pair
    chosen: PairSide | None = None
    rejected: PairSide | None = None
    verdict: PairRejection | None = None
    votes_for: int = 0
    votes_against: int = 0
    margin: float | None = None  # for a mined pair, the chosen side's lead in the first score

    @property
    def sides(self) -> tuple[PairSide, PairSide]:
        """Return (chosen, rejected), for a pair that has both."""
        assert self.chosen
        assert self.rejected
        return self.chosen, self.rejected

    @property
    def contents(self) -> frozenset[str]:
        """Return the audio digests of the two sides, which identify the pair whichever side won."""
        return frozenset(side.content for side in self.sides)
