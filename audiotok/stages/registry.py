"""The kinds of stage that a recipe can name."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from audiotok import stages
from audiotok.errors import AudiotokError
from audiotok.stages.base import StageSettings
from audiotok.stages.function_stage import DEFAULT_RATE_HZ, make_settings_class

T = TypeVar("T", bound=Callable[..., Any])

# The run's own steps, and the stages that they store results under.
RESERVED_NAMES = (
    "clips",
    "cut",
    "digest",
    "export",
    "filter",
    "ingest",
    "ledger",
    "merge",
    "pairs",
    "probe",
    "publish",
    "tokens",
)

_KINDS: dict[str, type[StageSettings]] = {}
_BUILT_IN: set[str] = set()


@cache
def stage_kinds() -> Mapping[str, type[StageSettings]]:
    for module in pkgutil.iter_modules(stages.__path__, f"{stages.__name__}."):
        importlib.import_module(module.name)
    return _KINDS


def check_stage_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise AudiotokError(f"A stage cannot be named {name!r}. Use up to 64 letters, digits and _, from a letter on.")
    if name.lower() in RESERVED_NAMES:
        raise AudiotokError(f"A stage cannot be named '{name}', which audiotok uses itself. Choose another name.")


def register_stage(
    name: str,
    rate_hz: int = DEFAULT_RATE_HZ,
    revision: int | str = 1,
    columns: Mapping[str, type] | None = None,
) -> Callable[[T], T]:
    """Make `function(samples, **settings)` the recipe's `stages.NAME`. It returns a dict of numbers, text or arrays.

    `samples` is one clip, as mono float32 at `rate_hz`. The function's source, its settings and `revision` make its
    fingerprint, so change `revision` when something that it calls has changed. To reject a clip, raise `BadInput`.
    Its columns are learned by calling it once on a made-up sound, unless `columns` gives each one's type: `float`,
    `int`, `bool` or `str`.

    It also takes a subclass of `StageSettings`, for a stage that has a model or reads captions.
    """

    def register(given: T) -> T:
        check_stage_name(name)
        if (given.__module__ or "").startswith(f"{stages.__name__}."):
            _BUILT_IN.add(name)
        elif name in stage_kinds() and name in _BUILT_IN:
            raise AudiotokError(f"There is a built-in stage named '{name}'. Choose another name.")
        if isinstance(given, type) and issubclass(given, StageSettings):
            _KINDS[name] = given
        else:
            _KINDS[name] = make_settings_class(name, given, rate_hz, revision, columns)
        return given

    return register
