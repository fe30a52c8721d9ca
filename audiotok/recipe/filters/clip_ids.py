"""Handle a recipe's conditions on the `id` column.

A clip that is cut from a longer recording has the id `RECORDING_ID@START-END`. A condition may name either that id or
the recording's id.

A condition's `one_of` lists the values to keep, or is None to keep any. Its `none_of` lists the values to exclude.
"""

import re

from audiotok.recipe.conditions import Condition

SPAN_SUFFIX = re.compile(r"(@[\d.e+-]+)+$")  # One or more `@START-END` at the end of an id.


def recording_id(clip_id: str) -> str:
    """Return the id of the recording that a clip was cut from. For a clip that was not cut, this is its own id."""
    return SPAN_SUFFIX.sub("", clip_id)


def ids_in_condition(condition: Condition) -> list[str]:
    """Return every id that the condition names, whether to keep or to exclude it."""
    values = [*(condition.one_of or ()), *condition.none_of]
    return [value for value in values if isinstance(value, str)]


def widen_to_recordings(condition: Condition) -> Condition:
    """Return a copy of an `id` condition that also accepts the recordings of the clips that it accepts.

    Use this before the recordings are cut. Otherwise a recording would be rejected before its wanted clips exist.
    """
    if condition.one_of is None:
        return condition
    recording_ids = [recording_id(value) for value in condition.one_of if isinstance(value, str)]
    return condition.model_copy(update={"one_of": [*condition.one_of, *recording_ids]})
