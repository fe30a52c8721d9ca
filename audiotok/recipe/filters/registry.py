"""The filters that a recipe can name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from audiotok.recipe.plugins import is_audiotok_code
from audiotok.recipe.user_code import UserCode

Clip = Mapping[str, Any]
Check = Callable[[Clip, Any], str | None]
After = str  # "ingest", "probe" or a stage's name
C = TypeVar("C", bound=Check)


@dataclass(frozen=True)
class Filter:
    check: Check
    setting: Any  # the type of its value in a recipe
    reason: str
    after: After
    reads: tuple[str, ...] = ()  # stages' columns that it cannot do without

    @property
    def is_built_in(self) -> bool:
        return is_audiotok_code(self.check)

    def names_used(self, setting: object) -> set[str]:
        """Return every string that a user's filter can reach, among which are the columns that it reads."""
        if self.is_built_in:
            return set()
        return UserCode(self.check).strings() | UserCode(setting).strings()


FILTERS: dict[str, Filter] = {}


def register_filter(
    name: str, setting: Any = Any, reason: str | None = None, after: str = "probe", reads: Sequence[str] = ()
) -> Callable[[C], C]:
    """Make `check(clip, setting)` the recipe's `filters.NAME`. It returns None to keep the row, or says why not.

    After "ingest", `clip` has the table's columns, `id`, `source`, `audio`, `captions`, `speaker`, `group` and `split`.
    After "probe" it also has `content`, `seconds`, `sample_rate`, `channels`, `peak`, `rms` and `clipped`. After a
    stage, by name, it also has that stage's numbers and text. It runs after any stage whose column is in `reads`, or is
    named in its code, its constants or its setting. Reading any other stage's column fails the run.
    """

    def register(check: C) -> C:
        FILTERS[name] = Filter(check, setting, reason or name, after, tuple(reads))
        return check

    return register
