"""Make pairs from several takes of one prompt, ranked by one score or by several."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from audiotok.recipe.pair_settings import Criterion, MiningSettings
from audiotok.steps.pairs.pair_types import Pair, PairRejection, PairSide


def mine_pairs(takes: Iterable[PairSide], mine: MiningSettings) -> Iterator[Pair]:
    """Every take's position ends up in a pair, kept or rejected. A best take is in several, and one kept is enough."""
    by_prompt = defaultdict(list)
    for take in takes:
        if take.verdict:
            yield Pair([take.position], verdict=take.verdict)
        elif not take.prompt.strip():
            yield Pair([take.position], verdict=PairRejection("no_caption", "a take needs a prompt", broken=True))
        elif None in take.scores:
            name = mine.score_names[take.scores.index(None)]
            yield Pair([take.position], verdict=PairRejection("no_score", f"{name} is not a number", broken=True))
        else:
            by_prompt[take.prompt.strip(), take.split].append(take)
    criteria = mine.criteria
    for rivals in by_prompt.values():
        best, *others = _ranked(rivals, criteria)
        if not others:
            yield Pair([best.position], verdict=PairRejection("unpaired", "the only take of its prompt"))
        seen: set[str] = set()
        for other in reversed(others):
            if seen and mine.against == "worst":
                yield Pair([other.position], verdict=PairRejection("unpaired", "neither the best take nor the worst"))
            elif other.content in seen:
                yield Pair([other.position], verdict=PairRejection("identical_audio", "a copy of another take"))
            elif min(leads := _leads(best, other, criteria)) < 0:
                yield Pair([best.position, other.position], verdict=PairRejection("mixed_scores", _scores(best, other)))
                continue
            else:
                yield _pair_of(best, other, criteria, leads)
            seen.add(other.content)


def _merits(take: PairSide, criteria: Sequence[Criterion]) -> list[float]:
    return [it.sign * (score or 0) for it, score in zip(criteria, take.scores, strict=True)]


def _leads(best: PairSide, other: PairSide, criteria: Sequence[Criterion]) -> list[float]:
    # Rounded, so that 0.45 - 0.40 meets a least margin of 0.05.
    return [round(a - b, 9) for a, b in zip(_merits(best, criteria), _merits(other, criteria), strict=True)]


def _ranked(rivals: list[PairSide], criteria: Sequence[Criterion]) -> list[PairSide]:
    """Best first. Content breaks ties, so the order of the rows never matters.

    Of several scores, as in Koel-TTS: by Pareto fronts, and within a front by the scores in their order. The best is
    the first that is good enough to be chosen, if any is.
    """
    rivals = sorted(rivals, key=lambda take: ([-it for it in _merits(take, criteria)], take.content, take.audio))
    if len(criteria) == 1:
        return rivals
    merits, fronts = np.array([_merits(take, criteria) for take in rivals]), np.zeros(len(rivals), np.int64)
    for at, own in enumerate(merits):  # any that beats a take lies before it
        beats = (merits[:at] >= own).all(axis=1) & (merits[:at] > own).any(axis=1)
        fronts[at] = fronts[:at][beats].max(initial=-1) + 1
    rivals = [rivals[at] for at in fronts.argsort(kind="stable")]
    best = next((take for take in rivals if not _is_poor(take, criteria, "chosen")), rivals[0])
    return [best, *(take for take in rivals if take is not best)]


def _is_poor(take: PairSide, criteria: Sequence[Criterion], side: str) -> bool:
    bounds = [getattr(it, f"{side}_no_worse_than") for it in criteria]
    each = zip(criteria, _merits(take, criteria), bounds, strict=True)
    return any(bound is not None and merit < it.sign * bound for it, merit, bound in each)


def _scores(best: PairSide, other: PairSide) -> str:
    winning, losing = ("/".join(f"{score:g}" for score in take.scores) for take in (best, other))
    return f"{best.audio} scores {winning} and {other.audio} {losing}"


def _pair_of(best: PairSide, other: PairSide, criteria: Sequence[Criterion], margins: list[float]) -> Pair:
    reason = None
    if best.content == other.content:
        reason = "identical_audio"
    elif not any(margins):
        reason = "tie"
    elif _is_poor(best, criteria, "chosen"):
        reason = "poor_chosen"
    elif _is_poor(other, criteria, "rejected"):
        reason = "poor_rejected"
    elif any(margin < (it.min_margin or 0) for it, margin in zip(criteria, margins, strict=True)):
        reason = "small_margin"
    elif any(
        it.max_margin is not None and margin > it.max_margin for it, margin in zip(criteria, margins, strict=True)
    ):
        reason = "large_margin"
    verdict = PairRejection(reason, _scores(best, other)) if reason else None
    return Pair([best.position, other.position], best, other, verdict, margin=margins[0])
