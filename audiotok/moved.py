"""Modules that were released under another path, by which programs may still name them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "audiotok.arrays": "audiotok.io.arrays",
    "audiotok.columnar": "audiotok.io.row_groups",
    "audiotok.conditions": "audiotok.settings.conditions",
    "audiotok.digests": "audiotok.io.digests",
    "audiotok.downloads": "audiotok.io.downloads",
    "audiotok.files": "audiotok.io.files",
    "audiotok.scratch": "audiotok.io.scratch",
    "audiotok.splits": "audiotok.settings.splits",
    "audiotok.starter": "audiotok.recipe.starter",
    "audiotok.store.dataset": "audiotok.dataset.reader",
    "audiotok.store.loader": "audiotok.dataset.loader",
}


class Forwarder:
    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
