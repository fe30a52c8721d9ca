"""Make torch compute in true float32 while our models run, whatever the process's settings are.

NVIDIA's containers and many training scripts turn on TF32, or bfloat16 on a CPU. Either setting changes about a tenth
of the tokens, and those tokens would then be stored as if float32 had made them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch

# These are attributes of `torch.backends`. Since torch 2.9, each has an `fp32_precision` setting, which must agree with
# the older flags.
_BACKEND_OPERATIONS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
# With `benchmark` on, cuDNN would choose its algorithm by timing, so results could differ from run to run.
_CUDNN_FLAGS = {"allow_tf32": False, "benchmark": False, "deterministic": True}


class _TorchSetting(NamedTuple):
    """One global setting of torch, and the value that it must have for exact float32."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    exact_value: Any


def _attribute_setting(owner: object, name: str, exact_value: object) -> _TorchSetting:
    """Describe a setting that is stored in the attribute `name` of `owner`."""
    return _TorchSetting(partial(getattr, owner, name), partial(setattr, owner, name), exact_value)


def _precision_settings() -> list[_TorchSetting]:
    """List torch's settings that affect float32 results, in the order in which they must be written.

    The older flags come first, because writing an older flag also overwrites the newer settings.
    """
    settings = [_TorchSetting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")]
    for name, exact_value in _CUDNN_FLAGS.items():
        settings.append(_attribute_setting(torch.backends.cudnn, name, exact_value))
    if hasattr(torch.backends, "fp32_precision"):
        for name in _BACKEND_OPERATIONS:
            operation = attrgetter(name)(torch.backends)
            settings.append(_attribute_setting(operation, "fp32_precision", "ieee"))
    return settings


class _ExactSettings:
    """A context manager that sets torch's precision settings to their exact values, and restores them afterwards.

    All threads share these settings. The first thread to enter changes them, and the last to leave restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_blocks = 0  # how many `with` blocks are open, in all threads
        self._settings = _precision_settings()
        self._saved_values: list[tuple[_TorchSetting, Any]] = []

    def __enter__(self) -> None:
        """Count one more open block. If it is the first, save the settings and write their exact values."""
        with self._lock:
            if self._active_blocks == 0:
                self._save_current_values()
                for setting in self._settings:
                    setting.write(setting.exact_value)
            self._active_blocks += 1

    def __exit__(self, *_error: object) -> None:
        """Count one block as closed. If it was the last, restore the saved settings."""
        with self._lock:
            self._active_blocks -= 1
            if self._active_blocks == 0:
                for setting, value in self._saved_values:
                    setting.write(value)

    def _save_current_values(self) -> None:
        self._saved_values = []
        for setting in self._settings:
            with suppress(RuntimeError):  # torch refuses to read an older flag that a newer setting contradicts
                self._saved_values.append((setting, setting.read()))


_exact_settings = _ExactSettings()


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off TF32, reduced precision on the CPU and autocast, for a `with` block or a decorated function."""
    with _exact_settings, ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
