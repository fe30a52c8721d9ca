"""The registry of the filters that a recipe can name, both built-in ones and users' own.

A filter is a function that keeps or rejects one row. It runs after a step of the run: "ingest" reads the user's tables,
"probe" measures the audio, and a stage computes more columns, such as a quality score.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from audiotok.recipe.plugins import is_audiotok_code
from audiotok.recipe.user_code import UserCode

Clip = Mapping[str, Any]  # One row, as {column name: value}.
Check = Callable[[Clip, Any], str | None]  # A filter's function. See `register_filter`.
After = str  # What a filter runs after: "ingest", "probe" or the name of a stage.
C = TypeVar("C", bound=Check)


@dataclass(frozen=True)
class Filter:
    """A registered filter. `check` is its function, and the other fields are the arguments of `register_filter`."""

    check: Check
    setting: Any
    reason: str
    after: After
    reads: tuple[str, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return is_audiotok_code(self.check)

    def names_used(self, setting: object) -> set[str]:
        """Return every string in a user's filter: in its code, in its constants, and in `setting`, its recipe value.

        The names of the columns that the filter reads are among them. For a built-in filter the set is empty.
        """
        if self.is_built_in:
            return set()
        return UserCode(self.check).strings() | UserCode(setting).strings()


FILTERS: dict[str, Filter] = {}


def register_filter(
    name: str, setting: Any = Any, reason: str | None = None, after: str = "probe", reads: Sequence[str] = ()
) -> Callable[[C], C]:
    """Return a decorator that registers a function `check(clip, value)` as a filter.

    A recipe turns the filter on with `filters: {NAME: value}`. The function gets one row as `clip`, a mapping from
    column names to values. It returns None to keep the row, or a string that says why the row is rejected.

    Args:
        name: The filter's key in the recipe.
        setting: The type that the value in the recipe must have.
        reason: The reject reason under which the rejected rows are counted. By default this is `name`.
        after: When the filter runs, which decides the columns that `clip` has.
            After "ingest": the table's columns, `id`, `source`, `audio`, `captions`, `speaker`, `group` and `split`.
            After "probe": also `content`, `seconds`, `sample_rate`, `channels`, `peak`, `rms` and `clipped`.
            After a stage, given by its name: also that stage's number and text columns.
        reads: The stages' columns that the filter needs.

    The filter also waits for every stage that has a column in `reads`, or a column whose name appears in the filter's
    code, its constants or its value in the recipe. Reading a column of any other stage fails the run.
    """

    def register(check: C) -> C:
        FILTERS[name] = Filter(check, setting, reason or name, after, tuple(reads))
        return check

    return register
