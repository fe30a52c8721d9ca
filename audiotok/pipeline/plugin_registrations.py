"""Keep what a recipe's plug-ins register away from the other recipes in the process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from audiotok.outputs.exports import EXPORTS
from audiotok.recipe.filters import FILTERS, Filter
from audiotok.recipe.plugins import LOADED_PLUGINS, load_plugin
from audiotok.stages.registry import stage_kinds

Registry = dict[str, Any]

_lock = threading.RLock()
# By plug-in: the entries that its imports replaced. A module runs once, so it would not replace them a second time.
_replaced_by_imports: dict[str, list[Registry]] = {}


def _registries() -> list[Registry]:
    return [cast(Registry, stage_kinds()), FILTERS, EXPORTS]


def _is_from_plugin_file(entry: object) -> bool:
    definition = entry.check if isinstance(entry, Filter) else entry
    return getattr(definition, "__module__", None) in LOADED_PLUGINS


@contextmanager
def isolated_registrations() -> Iterator[None]:
    """On leaving, remove what plug-in files registered, and put back whatever was replaced.

    A new name that an imported module registered stays, as it would if the program had imported that module.
    """
    with _lock:
        before = [dict(registry) for registry in _registries()]
        try:
            yield
        finally:
            for registry, earlier in zip(_registries(), before, strict=True):
                for name in [name for name, entry in registry.items() if _is_from_plugin_file(entry)]:
                    del registry[name]
                registry.update(earlier)


def register_plugin(uri: str) -> str:
    """Run a plug-in's file. Call this inside `registrations_undone`."""
    before = [dict(registry) for registry in _registries()]
    remembered = _replaced_by_imports.setdefault(uri, [{} for _ in before])
    for registry, replaced in zip(_registries(), remembered, strict=True):
        registry.update(replaced)

    load_plugin(uri)
    for registry, earlier, replaced in zip(_registries(), before, remembered, strict=True):
        changed = {name: registry[name] for name in earlier if registry[name] is not earlier[name]}
        replaced.update({name: entry for name, entry in changed.items() if not _is_from_plugin_file(entry)})
    return uri
