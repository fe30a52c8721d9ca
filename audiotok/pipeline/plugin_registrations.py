"""Keep what one recipe's plug-ins register from affecting other recipes in the same process.

A plug-in is a user's Python file that adds stages, filters or exports to three global registries. Each registry is a
dict from a name to a definition. The file runs again each time its recipe is loaded, but any module that the file
imports runs only once in a process.
"""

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

# For each plug-in's URI and each registry: the definitions with which the plug-in's imported modules replaced existing
# ones. Those modules will not run again, so `register_plugin` has to apply these replacements itself the next time.
_overrides_from_imports: dict[str, list[Registry]] = {}


def _registries() -> list[Registry]:
    """Return the live registries of stages, filters and exports."""
    return [cast(Registry, stage_kinds()), FILTERS, EXPORTS]


def _copy_registries() -> list[Registry]:
    return [dict(registry) for registry in _registries()]


def _is_from_plugin_file(definition: object) -> bool:
    """Return True if a registered definition was written in a plug-in's own file, and not in an imported module."""
    # A Filter wraps the user's function, which is its `check`. Stages and exports are registered as classes.
    class_or_function = definition.check if isinstance(definition, Filter) else definition
    return getattr(class_or_function, "__module__", None) in LOADED_PLUGINS


@contextmanager
def isolated_registrations() -> Iterator[None]:
    """When the block ends, remove what plug-in files registered in it, and restore every definition that was replaced.

    A new name that an imported module registered is kept, as it would be if the program itself had imported the module.
    """
    with _lock:
        snapshots = _copy_registries()
        try:
            yield
        finally:
            for registry, snapshot in zip(_registries(), snapshots, strict=True):
                plugin_names = [name for name, definition in registry.items() if _is_from_plugin_file(definition)]
                for name in plugin_names:
                    del registry[name]
                registry.update(snapshot)


def register_plugin(uri: str) -> str:
    """Run a plug-in's file so that it registers its definitions, and return `uri`.

    Call this inside `isolated_registrations`.

    Python imports a module only once. So if a module that the plug-in imports replaces an existing definition, the
    replacement is saved, and applied again each time that this plug-in runs.
    """
    registries = _registries()
    snapshots = _copy_registries()

    # If this plug-in has run before, apply again the replacements that its imports made then.
    saved_overrides = _overrides_from_imports.setdefault(uri, [{} for _ in registries])
    for registry, overrides in zip(registries, saved_overrides, strict=True):
        registry.update(overrides)

    load_plugin(uri)

    # Save the replacements that its imports have made, for the next time.
    for registry, snapshot, overrides in zip(registries, snapshots, saved_overrides, strict=True):
        for name, old_definition in snapshot.items():
            definition = registry[name]
            if definition is not old_definition and not _is_from_plugin_file(definition):
                overrides[name] = definition
    return uri
