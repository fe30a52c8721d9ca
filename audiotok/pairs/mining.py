"""Make pairs from several takes of one prompt, ranked by a score."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from audiotok.pairs.model import Pair, Side, Verdict
from audiotok.settings.pairs import Mine


def mine_pairs(takes: Iterable[Side], mine: Mine) -> Iterator[Pair]:
    """Every take's position ends up in a pair, kept or rejected. A best take is in several, and one kept is enough."""
    by_prompt = defaultdict(list)
    for take in takes:
        if take.verdict:
            yield Pair([take.position], verdict=take.verdict)
        elif not take.prompt.strip():
            yield Pair([take.position], verdict=Verdict("no_caption", "a take needs a prompt", broken=True))
        elif take.score is None:
            yield Pair([take.position], verdict=Verdict("no_score", f"{mine.by} is not a number", broken=True))
        else:
            by_prompt[take.prompt.strip(), take.split].append(take)
    sign = 1 if mine.better == "higher" else -1
    for rivals in by_prompt.values():
        # Content breaks ties, so the order of the rows never matters.
        best, *others = sorted(rivals, key=lambda take: (-sign * (take.score or 0), take.content, take.audio))
        if not others:
            yield Pair([best.position], verdict=Verdict("unpaired", "the only take of its prompt"))
        seen: set[str] = set()
        for other in reversed(others):
            if seen and mine.against == "worst":
                yield Pair([other.position], verdict=Verdict("unpaired", "neither the best take nor the worst"))
            elif other.content in seen:
                yield Pair([other.position], verdict=Verdict("identical_audio", "a copy of another take"))
            else:
                yield _pair_of(best, other, mine, sign)
            seen.add(other.content)


def _pair_of(best: Side, other: Side, mine: Mine, sign: int) -> Pair:
    winning, losing = best.score or 0, other.score or 0
    margin = round(abs(winning - losing), 9)  # so that 0.45 - 0.40 meets a least margin of 0.05
    reason = None
    if best.content == other.content:
        reason = "identical_audio"
    elif not margin:
        reason = "tie"
    elif mine.chosen_no_worse_than is not None and sign * winning < sign * mine.chosen_no_worse_than:
        reason = "poor_chosen"
    elif mine.rejected_no_worse_than is not None and sign * losing < sign * mine.rejected_no_worse_than:
        reason = "poor_rejected"
    elif margin < mine.min_margin:
        reason = "small_margin"
    elif mine.max_margin is not None and margin > mine.max_margin:
        reason = "large_margin"
    verdict = Verdict(reason, f"{best.audio} scores {winning:g} and {other.audio} {losing:g}") if reason else None
    return Pair([best.position, other.position], best, other, verdict, margin=margin)
