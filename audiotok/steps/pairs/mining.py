"""Mine preference pairs from several takes (generated or recorded clips) of one prompt, ranked by their scores.

A `Criterion` is one score to rank by, with its direction and its limits. The best take is paired with the worst take,
or with each other take. A take's `content` is the digest of its audio, and its `position` identifies its record.

A criterion's `sign` is 1 if a higher score is better, and -1 if a lower score is better. A margin is by how much the
best take beats another take in one score. A `Pair` whose `verdict` is set is not kept: it only records why the takes at
its `positions` are left out. A rejection is `broken` if the input is faulty, and not if a rule refused valid input.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from audiotok.recipe.pair_settings import Criterion, MiningSettings
from audiotok.steps.pairs.pair_types import Pair, PairRejection, PairSide

_MARGIN_DECIMALS = 9  # margins are rounded, so that 0.45 - 0.40 meets a minimum margin of 0.05


def mine_pairs(takes: Iterable[PairSide], settings: MiningSettings) -> Iterator[Pair]:
    """Group the takes by prompt and split, and yield the pairs of each group, including the rejected pairs.

    Every take's position appears in at least one yielded `Pair`. The best take of a prompt may appear in several, and
    it counts as accepted if any of them is kept.
    """
    takes_by_prompt = defaultdict(list)
    for take in takes:
        if rejection := _check_take(take, settings):
            yield Pair([take.position], verdict=rejection)
        else:
            takes_by_prompt[take.prompt.strip(), take.split].append(take)
    criteria = settings.criteria
    for prompt_takes in takes_by_prompt.values():
        yield from _pair_with_best(prompt_takes, criteria, worst_only=settings.against == "worst")


def _check_take(take: PairSide, settings: MiningSettings) -> PairRejection | None:
    """Return the reason why a take cannot be ranked, or None if it can."""
    if take.rejection:
        return take.rejection
    if not take.prompt.strip():
        return PairRejection("no_caption", "a take needs a prompt", broken=True)
    if None in take.scores:
        score_name = settings.score_names[take.scores.index(None)]
        return PairRejection("no_score", f"{score_name} is not a number", broken=True)
    return None


def _pair_with_best(takes: list[PairSide], criteria: Sequence[Criterion], worst_only: bool) -> Iterator[Pair]:
    """Pair the best take of one prompt with the other takes, from the worst upwards.

    With `worst_only`, only one pair is made, and the remaining takes are yielded as rejected. A take is also rejected
    if it is the only take, if its audio was already paired, or if it beats the best take in some score. A pair that
    breaks a rule of `_reject_reason` is yielded with that rejection.
    """
    best, *others = _rank_takes(takes, criteria)
    if not others:
        yield _reject_take(best, "unpaired", "the only take of its prompt")
    paired_contents: set[str] = set()  # the audio digests of the takes that are already paired with `best`
    for other in reversed(others):
        if worst_only and paired_contents:
            yield _reject_take(other, "unpaired", "neither the best take nor the worst")
            continue
        if other.content in paired_contents:
            yield _reject_take(other, "identical_audio", "a copy of another take")
            continue
        positions = [best.position, other.position]
        margins = _score_margins(best, other, criteria)
        if min(margins) < 0:  # the other take is better in some score, so try the next take
            yield Pair(positions, verdict=PairRejection("mixed_scores", _describe_scores(best, other)))
            continue
        reason = _reject_reason(best, other, criteria, margins)
        rejection = PairRejection(reason, _describe_scores(best, other)) if reason else None
        yield Pair(positions, chosen=best, rejected=other, verdict=rejection, margin=margins[0])
        paired_contents.add(other.content)


def _reject_take(take: PairSide, reason: str, detail: str) -> Pair:
    """Return a `Pair` without sides, which records why this take is left out."""
    return Pair([take.position], verdict=PairRejection(reason, detail))


def _signed_scores(take: PairSide, criteria: Sequence[Criterion]) -> list[float]:
    """Return the take's scores, negated where lower is better, so that a higher value is always better."""
    return [criterion.sign * (score or 0) for criterion, score in zip(criteria, take.scores, strict=True)]


def _score_margins(best: PairSide, other: PairSide, criteria: Sequence[Criterion]) -> list[float]:
    """Return by how much `best` beats `other` in each score. A negative margin means that `other` is better."""
    scores = zip(_signed_scores(best, criteria), _signed_scores(other, criteria), strict=True)
    return [round(best_score - other_score, _MARGIN_DECIMALS) for best_score, other_score in scores]


def _rank_takes(takes: list[PairSide], criteria: Sequence[Criterion]) -> list[PairSide]:
    """Sort the takes of one prompt, best first. Digests break ties, so the order of the input rows never matters.

    With several scores, takes are ranked as in Koel-TTS: by Pareto front, and within a front by the scores in order.
    Then the first take that meets every `chosen_no_worse_than` limit, if there is one, is moved to the top.
    """

    def sort_key(take: PairSide) -> tuple[list[float], str, str]:
        descending_scores = [-score for score in _signed_scores(take, criteria)]
        return descending_scores, take.content, take.audio

    ranked = sorted(takes, key=sort_key)
    if len(criteria) == 1:
        return ranked
    ranked = _sort_by_pareto_front(ranked, criteria)
    limits = [criterion.chosen_no_worse_than for criterion in criteria]
    takes_within_limits = (take for take in ranked if not _is_worse_than(take, criteria, limits))
    best = next(takes_within_limits, ranked[0])
    return [best, *(take for take in ranked if take is not best)]


def _sort_by_pareto_front(takes: list[PairSide], criteria: Sequence[Criterion]) -> list[PairSide]:
    """Stably sort takes by Pareto front. They must already be sorted by their scores, best first.

    A take dominates another if it is better in some score and worse in none. Front 0 has the takes that no take
    dominates, front 1 has the takes that only front 0 dominates, and so on.
    """
    scores = np.array([_signed_scores(take, criteria) for take in takes])  # [takes, criteria]
    fronts = np.zeros(len(takes), np.int64)
    for index, take_scores in enumerate(scores):
        earlier_scores = scores[:index]  # because of the input's order, only an earlier take can dominate this take
        dominates = (earlier_scores >= take_scores).all(axis=1) & (earlier_scores > take_scores).any(axis=1)
        # A take's front is one after the last front that dominates it, or 0 if no take dominates it.
        last_dominating_front = fronts[:index][dominates].max(initial=-1)
        fronts[index] = last_dominating_front + 1
    return [takes[index] for index in fronts.argsort(kind="stable")]


def _is_worse_than(take: PairSide, criteria: Sequence[Criterion], limits: list[float | None]) -> bool:
    """Return True if any of the take's scores is worse than its limit. `limits` has a value or None per criterion."""
    for criterion, signed_score, limit in zip(criteria, _signed_scores(take, criteria), limits, strict=True):
        if limit is not None and signed_score < criterion.sign * limit:
            return True
    return False


def _reject_reason(best: PairSide, other: PairSide, criteria: Sequence[Criterion], margins: list[float]) -> str | None:
    """Return the code of the first rule that the pair of `best` over `other` breaks, or None if the pair is valid."""
    if best.content == other.content:
        return "identical_audio"
    if not any(margins):
        return "tie"
    if _is_worse_than(best, criteria, [criterion.chosen_no_worse_than for criterion in criteria]):
        return "poor_chosen"
    if _is_worse_than(other, criteria, [criterion.rejected_no_worse_than for criterion in criteria]):
        return "poor_rejected"
    for criterion, margin in zip(criteria, margins, strict=True):
        if margin < (criterion.min_margin or 0):
            return "small_margin"
    for criterion, margin in zip(criteria, margins, strict=True):
        if criterion.max_margin is not None and margin > criterion.max_margin:
            return "large_margin"
    return None


def _describe_scores(best: PairSide, other: PairSide) -> str:
    """Return text such as "a.wav scores 0.5/3 and b.wav 0.2/4"."""
    best_scores = "/".join(f"{score:g}" for score in best.scores)
    other_scores = "/".join(f"{score:g}" for score in other.scores)
    return f"{best.audio} scores {best_scores} and {other.audio} {other_scores}"
