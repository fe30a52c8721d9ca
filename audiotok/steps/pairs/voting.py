"""Join sides into votes, and votes on the same two clips into one pair. A pair is kept or rejected whole."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from audiotok.io.user_values import normalize_name
from audiotok.steps.pairs.pair_types import Pair, PairRejection, PairSide


def _verdict(sides: list[PairSide]) -> PairRejection | None:
    if faulty := next((side for side in sides if side.verdict), None):
        assert faulty.verdict
        blamed = all(side.verdict == faulty.verdict for side in sides) or not faulty.audio
        return faulty.verdict if blamed else faulty.verdict._replace(detail=f"{faulty.audio}: {faulty.verdict.detail}")
    if len(sides) != 2:
        return PairRejection("incomplete_pair", f"{sides[0].vote} has {len(sides)} clips, not 2", broken=True)
    if sides[0].won == sides[1].won:
        return PairRejection("tie", f"both clips of {sides[0].vote} are marked {sides[0].won}")
    if sides[0].content == sides[1].content:
        return PairRejection("identical_audio", f"{sides[0].audio} and {sides[1].audio} have the same content")
    if sides[0].split != sides[1].split:
        return PairRejection("links_splits", f"its clips are in {sides[0].split} and {sides[1].split}")
    return None


def count_votes(sides: Iterable[PairSide]) -> Iterator[Pair]:
    ballots = defaultdict(list)
    for side in sides:
        ballots[side.source, side.vote].append(side)
    contests = defaultdict(list)
    ties: dict[frozenset[str], Counter[bool]] = defaultdict(Counter)  # by whether they say that both are bad
    for ballot in ballots.values():
        vote = Pair([side.position for side in ballot], verdict=_verdict(ballot))
        if vote.verdict:
            if vote.verdict.reason == "tie":
                ties[frozenset(side.content for side in ballot)]["both_bad" in normalize_name(vote.verdict.detail)] += 1
            yield vote
        else:
            vote.rejected, vote.chosen = sorted(ballot, key=lambda side: bool(side.won))
            contests[vote.contents].append(vote)
    yield from (_majority(votes, ties.get(contents, Counter())) for contents, votes in contests.items())


def _majority(votes: list[Pair], ties: Counter[bool]) -> Pair:
    """The winner must have more votes than any other answer, and no fewer than TIE and BOTH_BAD together."""
    camps = defaultdict(list)
    for vote in votes:
        camps[vote.sides[0].content].append(vote)
    majority = max(camps.values(), key=len)
    pair = majority[0]
    pair.positions = [position for vote in votes for position in vote.positions]
    pair.votes_for, pair.votes_against = len(majority), len(votes) - len(majority)
    if pair.votes_for == pair.votes_against:
        names = " and ".join(side.audio for side in pair.sides)
        pair.verdict = PairRejection("contradiction", f"{names} have {pair.votes_for} of {len(votes)} votes each")
    elif pair.votes_for <= max(ties.values(), default=0) or pair.votes_for < ties.total():
        counts = f"{pair.votes_for} of {len(votes) + ties.total()} votes, and {ties.total()} say that neither wins"
        pair.verdict = PairRejection("contradiction", f"{pair.sides[0].audio} has {counts}")
    return pair
