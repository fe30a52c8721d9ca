"""Conditions on `id`. A span's id is its recording's id followed by `@START-END`, and a condition may name either."""

import re

from audiotok.recipe.conditions import Condition

SPAN_SUFFIX = re.compile(r"(@[\d.e+-]+)+$")


def recording_id(clip_id: str) -> str:
    return SPAN_SUFFIX.sub("", clip_id)


def ids_in_condition(condition: Condition) -> list[str]:
    return [value for value in (*(condition.one_of or ()), *condition.none_of) if isinstance(value, str)]


def widen_to_recordings(condition: Condition) -> Condition:
    """Return a condition that lets a recording through if one of its clips could meet the given one."""
    if condition.one_of is None:
        return condition
    recordings = [recording_id(value) for value in condition.one_of if isinstance(value, str)]
    return condition.model_copy(update={"one_of": [*condition.one_of, *recordings]})
