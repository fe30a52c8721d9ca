"""The registry of the kinds of stage that a recipe can list under `stages`, both built-in and from plug-ins.

A *stage* computes a dict of column values for each clip, and its *kind* is the name under which it is registered, such
as "mel". A *recipe* is the user's YAML file, and a *plug-in* is a Python file that the recipe loads.
"""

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

# These name the pipeline's own steps, or the internal stages under which those steps store results.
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

# Plug-ins could use these names before they were built in. Such a plug-in still gets its own stage.
_REPLACEABLE_KINDS = ("speaker",)

_BUILT_IN_MODULE_PREFIX = f"{stages.__name__}."

_KINDS: dict[str, type[StageSettings]] = {}  # the settings class of each kind of stage
_built_in_kinds: set[str] = set()


@cache
def stage_kinds() -> Mapping[str, type[StageSettings]]:
    """Return the live mapping from each registered kind of stage to its settings class.

    The first call imports every module in this package, which registers the built-in stages.
    """
    for module in pkgutil.iter_modules(stages.__path__, _BUILT_IN_MODULE_PREFIX):
        importlib.import_module(module.name)
    return _KINDS


def check_stage_name(name: str) -> None:
    """Raise AudiotokError if a stage may not have this name."""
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
    """Return a decorator that registers a function as a stage, which a recipe can then list as `stages.NAME`.

    The function is called as `function(samples, **settings)`. `samples` is one whole clip as mono float32 at
    `rate_hz`, and `settings` are the stage's keys in the recipe. The function returns a dict of numbers, text or
    arrays, and each item becomes a column of the dataset. To reject a clip, it raises `BadInput`.

    Stored results are reused until the function's source code, its settings, `rate_hz` or `revision` change. Change
    `revision` when something that the function calls has changed.

    `columns` maps each column's name to `float`, `int`, `bool` or `str`. Without `columns`, the function is called once
    on synthetic audio to infer the types.

    The decorator also takes a subclass of `StageSettings`, for a stage that has a model or reads captions. Only `name`
    is used then.
    """

    def register(definition: T) -> T:
        """Register a settings class, or one made from a function, under `name`. Refuse a built-in stage's name."""
        check_stage_name(name)
        is_built_in = (definition.__module__ or "").startswith(_BUILT_IN_MODULE_PREFIX)
        if is_built_in:
            _built_in_kinds.add(name)
        # `stage_kinds` first registers the built-in stages.
        elif name in stage_kinds() and name in _built_in_kinds and name not in _REPLACEABLE_KINDS:
            raise AudiotokError(f"There is a built-in stage named '{name}'. Choose another name.")

        if isinstance(definition, type) and issubclass(definition, StageSettings):
            _KINDS[name] = definition
        else:
            _KINDS[name] = make_settings_class(name, definition, rate_hz, revision, columns)
        return definition

    return register
