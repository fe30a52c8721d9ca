"""Turn votes into preference pairs. All votes on the same two clips become one pair, which the majority decides.

A vote has two sides, one per clip. A side's `content` is the digest of its audio, and its `position` identifies its
record. If one side is rejected, the whole vote is rejected.

A side's `vote` is the id of its vote within its `source` table, `won` says whether it won, and `audio` is its file's
name. A `Pair` whose `verdict` is set is left out of the dataset, for that reason. A draw is a vote with no winner,
whose answer is "tie" or "both_bad". A rejection is `broken` if the input is faulty.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from audiotok.io.user_values import normalize_name
from audiotok.steps.pairs.pair_types import Pair, PairRejection, PairSide


def count_votes(sides: Iterable[PairSide]) -> Iterator[Pair]:
    """Yield each rejected vote with its reason, and then one pair for each two clips that have valid votes."""
    sides_by_vote = defaultdict(list)
    for side in sides:
        sides_by_vote[side.source, side.vote].append(side)

    # The key of both dicts is the set of the two clips' digests.
    valid_votes_by_clips = defaultdict(list)
    draws_by_clips: dict[frozenset[str], Counter[str]] = defaultdict(Counter)  # counts of "tie" and "both_bad" answers
    for vote_sides in sides_by_vote.values():
        rejection = _check_vote(vote_sides)
        vote = Pair([side.position for side in vote_sides], verdict=rejection)
        if rejection is None:
            # False sorts before True.
            loser, winner = sorted(vote_sides, key=lambda side: bool(side.won))
            vote.chosen = winner
            vote.rejected = loser
            valid_votes_by_clips[vote.contents].append(vote)
            continue
        if rejection.reason == "tie":
            # Both kinds of draw have the reason "tie". The rejection's detail quotes the voter's answer.
            answer = "both_bad" if "both_bad" in normalize_name(rejection.detail) else "tie"
            draws_by_clips[frozenset(side.content for side in vote_sides)][answer] += 1
        yield vote

    for contents, votes in valid_votes_by_clips.items():
        yield _decide_by_majority(votes, draws_by_clips.get(contents, Counter()))


def _check_vote(sides: list[PairSide]) -> PairRejection | None:
    """Return the reason why the sides of one vote cannot make a pair, or None if they can."""
    if rejection := _inherited_rejection(sides):
        return rejection
    if len(sides) != 2:
        return PairRejection("incomplete_pair", f"{sides[0].vote} has {len(sides)} clips, not 2", broken=True)
    first, second = sides
    if first.won == second.won:
        return PairRejection("tie", f"both clips of {first.vote} are marked {first.won}")
    if first.content == second.content:
        return PairRejection("identical_audio", f"{first.audio} and {second.audio} have the same content")
    if first.split != second.split:
        return PairRejection("links_splits", f"its clips are in {first.split} and {second.split}")
    return None


def _inherited_rejection(sides: list[PairSide]) -> PairRejection | None:
    """Return the rejection of the first side that an earlier step rejected, or None if no side was rejected.

    If that rejection does not apply to every side, the name of the side's audio file is added to its detail.
    """
    for side in sides:
        if rejection := side.rejection:
            applies_to_all = all(other.rejection == rejection for other in sides)
            if applies_to_all or not side.audio:
                return rejection
            return rejection._replace(detail=f"{side.audio}: {rejection.detail}")
    return None


def _decide_by_majority(votes: list[Pair], draws: Counter[str]) -> Pair:
    """Combine the valid votes on two clips into one pair, which is rejected if no clip clearly won.

    `draws` counts the "tie" and "both_bad" answers on the same two clips. The winner needs more votes than the other
    clip and than each of those two answers, and at least as many votes as those two answers together.
    """
    votes_by_winner = defaultdict(list)
    for vote in votes:
        winner, _ = vote.sides
        votes_by_winner[winner.content].append(vote)
    majority_votes = max(votes_by_winner.values(), key=len)

    # The winner's first vote already has the right sides, so it is changed in place into the combined pair.
    pair = majority_votes[0]
    pair.positions = [position for vote in votes for position in vote.positions]
    pair.votes_for = len(majority_votes)
    pair.votes_against = len(votes) - len(majority_votes)
    chosen, rejected = pair.sides
    draw_count = draws.total()
    if pair.votes_for == pair.votes_against:
        detail = f"{chosen.audio} and {rejected.audio} have {pair.votes_for} of {len(votes)} votes each"
        pair.verdict = PairRejection("contradiction", detail)
    elif pair.votes_for <= max(draws.values(), default=0) or pair.votes_for < draw_count:
        total = len(votes) + draw_count
        detail = f"{chosen.audio} has {pair.votes_for} of {total} votes, and {draw_count} say that neither wins"
        pair.verdict = PairRejection("contradiction", detail)
    return pair
