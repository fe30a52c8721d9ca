"""Join sides into votes, and votes on the same two clips into one pair. A pair is kept or rejected whole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from audiotok.pairs.model import Pair, Side, Verdict


def _verdict(sides: list[Side]) -> Verdict | None:
    if faulty := next((side for side in sides if side.verdict), None):
        assert faulty.verdict
        blamed = all(side.verdict == faulty.verdict for side in sides) or not faulty.audio
        return faulty.verdict if blamed else faulty.verdict._replace(detail=f"{faulty.audio}: {faulty.verdict.detail}")
    if len(sides) != 2:
        return Verdict("incomplete_pair", f"{sides[0].vote} has {len(sides)} clips, not 2", broken=True)
    if sides[0].won == sides[1].won:
        return Verdict("tie", f"both clips of {sides[0].vote} are marked {sides[0].won}")
    if sides[0].content == sides[1].content:
        return Verdict("identical_audio", f"{sides[0].audio} and {sides[1].audio} have the same content")
    if sides[0].split != sides[1].split:
        return Verdict("links_splits", f"its clips are in {sides[0].split} and {sides[1].split}")
    return None


def count_votes(sides: Iterable[Side]) -> Iterator[Pair]:
    ballots = defaultdict(list)
    for side in sides:
        ballots[side.source, side.vote].append(side)
    contests = defaultdict(list)
    for ballot in ballots.values():
        vote = Pair([side.position for side in ballot], verdict=_verdict(ballot))
        if vote.verdict:
            yield vote
        else:
            vote.rejected, vote.chosen = sorted(ballot, key=lambda side: bool(side.won))
            contests[vote.contents].append(vote)
    yield from map(_majority, contests.values())


def _majority(votes: list[Pair]) -> Pair:
    camps = defaultdict(list)
    for vote in votes:
        camps[vote.sides[0].content].append(vote)
    majority = max(camps.values(), key=len)
    pair = majority[0]
    pair.positions = [position for vote in votes for position in vote.positions]
    pair.votes_for, pair.votes_against = len(majority), len(votes) - len(majority)
    if pair.votes_for == pair.votes_against:
        names = " and ".join(side.audio for side in pair.sides)
        pair.verdict = Verdict("contradiction", f"{names} have {pair.votes_for} of {len(votes)} votes each")
    return pair
