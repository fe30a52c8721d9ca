"""Turn audio with captions, transcripts or preference votes into training data for audio models.

The public names are listed in `__init__.pyi` and described in docs/api.md. Each is imported when it is first used, so
that `audiotok --help` and a trainer's data loader do not wait for Prefect or torch.
"""

import importlib
import sys
from typing import Any

import lazy_loader

from audiotok.moved import ReleasedPathFinder
from audiotok.moved_names import MOVED_MODULES
from audiotok.version import __version__ as __version__

# The hook must come before Python's own finders, since it also handles modules that they would find.
sys.meta_path.insert(0, ReleasedPathFinder())

_get_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    # A released plug-in may reach `audiotok.exports` after importing only `audiotok`.
    if name in MOVED_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    return _get_public_name(name)
