"""Make float32 mean float32 while our models run, whatever the process has been told.

NVIDIA's containers and many training scripts turn on TF32, or bfloat16 on a CPU. Either changes about a tenth of the
tokens, which would then be stored as float32's.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

# Below `torch.backends`. From torch 2.9 on, each has an `fp32_precision`, which must agree with the older flags.
_OPERATIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
_CUDNN_FLAGS = {"allow_tf32": False, "benchmark": False, "deterministic": True}  # or it picks its method by timing

Setting = tuple[Callable[[], Any], Callable[[Any], None], Any]  # how to read it, how to write it, and the exact value


def _settings() -> list[Setting]:
    """The older flags come first, since writing one also writes the newer ones."""

    def attribute(owner: object, name: str, exact: object) -> Setting:
        return partial(getattr, owner, name), partial(setattr, owner, name), exact

    settings: list[Setting] = [(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")]
    settings += [attribute(torch.backends.cudnn, name, exact) for name, exact in _CUDNN_FLAGS.items()]
    if hasattr(torch.backends, "fp32_precision"):
        settings += [attribute(attrgetter(name)(torch.backends), "fp32_precision", "ieee") for name in _OPERATIONS]
    return settings


class _ExactSettings:
    """The settings are the whole process's, so the first thread to enter changes them and the last restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._settings = _settings()
        self._saved: list[tuple[Callable[[Any], None], Any]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._saved = []
                for read, write, _ in self._settings:
                    with suppress(RuntimeError):  # torch refuses to read an older flag that a newer one contradicts
                        self._saved.append((write, read()))
                for _, write, exact in self._settings:
                    write(exact)
            self._users += 1

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._users -= 1
            for write, value in () if self._users else self._saved:
                write(value)


_exact_settings = _ExactSettings()


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off TF32, reduced precision on the CPU and autocast. It also serves as a decorator."""
    with _exact_settings, ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
