"""The values that voting and mining pass along."""

from dataclasses import dataclass
from typing import NamedTuple


class PairRejection(NamedTuple):
    reason: str
    detail: str
    broken: bool = False  # the input is at fault, rather than turned down by a rule


@dataclass(slots=True)
class PairSide:
    """A record that may go into a pair."""

    position: int
    source: str
    vote: str | None
    won: bool | None
    audio: str
    content: str
    prompt: str
    split: str | None
    scores: list[float | None]  # of a take, in the order of `mine.by`
    verdict: PairRejection | None


@dataclass(slots=True)
class Pair:
    positions: list[int]  # the records that share this pair's verdict
    chosen: PairSide | None = None
    rejected: PairSide | None = None
    verdict: PairRejection | None = None
    votes_for: int = 0
    votes_against: int = 0
    margin: float | None = None

    @property
    def sides(self) -> tuple[PairSide, PairSide]:
        assert self.chosen
        assert self.rejected
        return self.chosen, self.rejected

    @property
    def contents(self) -> frozenset[str]:
        return frozenset(side.content for side in self.sides)
