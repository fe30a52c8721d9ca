"""The filters that a recipe can name."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

Clip = Mapping[str, Any]
Check = Callable[[Clip, Any], str | None]
C = TypeVar("C", bound=Check)


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts(constant)
        yield from (it for it in (constant if isinstance(constant, tuple) else [constant]) if isinstance(it, str))


@dataclass(frozen=True)
class Filter:
    check: Check
    setting: Any  # the type of its value in a recipe
    reason: str
    after: str
    reads: tuple[str, ...] = ()  # stages' columns that it cannot do without

    @property
    def names_in_code(self) -> set[str]:
        """Every text that a user's filter spells out, among which are the columns that it reads."""
        code = getattr(inspect.unwrap(self.check), "__code__", None)
        return set(_texts(code)) if code and not str(self.check.__module__).startswith("audiotok.") else set()


FILTERS: dict[str, Filter] = {}


def register_filter(
    name: str, setting: Any = Any, reason: str | None = None, after: str = "probe", reads: Sequence[str] = ()
) -> Callable[[C], C]:
    """Make `check(clip, setting)` the recipe's `filters.NAME`. It returns None to keep the row, or says why not.

    After "ingest", `clip` has the table's columns, `id`, `source`, `audio`, `captions`, `speaker`, `group` and `split`.
    After "probe" it also has `content`, `seconds`, `sample_rate`, `channels`, `peak`, `rms` and `clipped`. After a
    stage, by name, it also has that stage's numbers and text. It runs after any stage whose column is in `reads`, or is
    spelled out in its own code, as in `clip["pitch_hz"]`.
    """

    def register(check: C) -> C:
        FILTERS[name] = Filter(check, setting, reason or name, after, tuple(reads))
        return check

    return register
