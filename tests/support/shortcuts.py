"""Skip slow work in other libraries that no test needs. None of it touches audiotok's own code."""

import functools
import importlib
from unittest.mock import patch


def _on_first_call(decorator_factory):
    """Return a stand-in for one of Numba's decorators, which compiles a function only if it is called."""

    def factory(*signatures, **options):
        def decorate(function):
            compile_once = functools.cache(lambda: decorator_factory(*signatures, **options)(function))
            return lambda *arguments, **keywords: compile_once()(*arguments, **keywords)

        return decorate

    return factory


def import_librosa_without_compiling():
    """Import librosa's modules. In a new install, that would take 20 s to compile functions that we never call."""
    import numba

    deferred = {name: _on_first_call(getattr(numba, name)) for name in ("guvectorize", "vectorize")}
    with patch.multiple(numba, **deferred):
        for name in ("librosa.core.audio", "librosa.feature.spectral"):
            importlib.import_module(name)


def random_dataset_fingerprints():
    """Return a patch that stops `datasets` pickling a whole tokenizer to name each step's cache file."""
    from datasets.fingerprint import generate_random_fingerprint

    return patch("datasets.arrow_dataset.update_fingerprint", lambda *_: generate_random_fingerprint())
