"""Modules and names that were released under another path, by which programs may still import them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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
    "audiotok.pairs.settings": "audiotok.settings.pairs",
    "audiotok.sources.settings": "audiotok.settings.sources",
    "audiotok.stages.ready_made": "audiotok.probe.ready_made",
    "audiotok.wording": "audiotok.report.wording",
}
# Each of these had its names shared out among several modules.
SPLIT = {
    "audiotok.codecs.onnx.frontends": ("audiotok.audio.whisper_features", "audiotok.codecs.onnx.htk"),
    "audiotok.sources": (),
    "audiotok.sources.cells": ("audiotok.ingest.cells", "audiotok.io.values"),
    "audiotok.stages.probe": ("audiotok.probe.stages", "audiotok.audio.facts"),
}


class _SplitModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        for module in map(importlib.import_module, () if name.startswith("__") else SPLIT[self.__name__]):
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")


class Forwarder:
    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        if name not in MOVED and name not in SPLIT:
            return None
        return ModuleSpec(name, self, is_package=name == "audiotok.sources")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return _SplitModule(spec.name) if spec.name in SPLIT else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
