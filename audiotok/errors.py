"""Faults that trying again cannot cure. Every other exception is taken as passing, and is retried."""

import errno
import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


_PROGRAMMING_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError, NotImplementedError),
    *(RecursionError, SyntaxError, TypeError, ValueError),
)


class AudiotokError(Exception):
    """The user has something to fix. The message names the thing, the cause and the way out."""


class BadInput(AudiotokError):
    """One clip or caption is at fault. A run rejects it and goes on."""

    def __init__(self, reason: object, detail: object) -> None:
        self.reason = str(reason or "bad_input")  # a stored result with no reason counts as accepted
        self.detail = "" if detail is None else str(detail).encode(errors="backslashreplace").decode()
        super().__init__(self.reason, self.detail)

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class FileChanged(BadInput):
    """A file is not as it was when the run listed it. Its rows are rejected for this run alone."""

    REASON = "still_changing"


class DamagedFile(AudiotokError):
    """A file cannot be parsed."""


class UnknownLayout(AudiotokError):
    """A table lacks a column that it needs."""


def is_permanent(error: object) -> bool:
    return isinstance(error, AudiotokError | InterruptedError | PermissionError | NotADirectoryError)


@contextmanager
def wrap_plugin_errors(failure: str) -> Iterator[None]:
    """Raise a programming error in a plug-in as an AudiotokError, which is not retried. `failure` starts its message.

    A RuntimeError is how torch reports both a wrong shape and a GPU's fault, so it is told apart by its text.
    """
    try:
        yield
    except (OSError, FileChanged):
        raise
    except (*_PROGRAMMING_ERRORS, BadInput) as error:
        raise AudiotokError(f"{failure}: {error!r}") from error
    except RuntimeError as error:
        is_about_tensors = re.search(r"\b(shapes?|sizes?|dimensions?|dtype|expected)\b", str(error), re.IGNORECASE)
        is_about_gpu = re.search(r"CUDA|cuDNN|out of memory", str(error))
        kind = AudiotokError if is_about_tensors and not is_about_gpu else RuntimeError
        raise kind(f"{failure}: {error!r}") from error


@contextmanager
def wrap_parser_errors(name: object, as_what: str) -> Iterator[None]:
    """Around another library's parser, which may raise anything at all for a damaged file. A failed read stays one."""
    try:
        yield
    except Exception as error:
        failed_read = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if isinstance(error, AudiotokError) or failed_read or type(error).__module__.startswith("botocore"):
            raise
        raise DamagedFile(
            f"{name} is damaged, cut short or not {as_what}: {str(error)[:200] or repr(error)}"
        ) from error


def import_optional(package: str, user: str) -> Any:
    """Import a package that one of audiotok's extras installs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise AudiotokError(f"{user} needs one more package: pip install {package}") from error


def format_validation_error(error: "ValidationError", *within: str) -> str:
    """Put pydantic's faults on one line, each led by its key."""
    faults = []
    for fault in error.errors():
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in (*within, *fault["loc"]))
        key, message = "".join(parts).lstrip("."), fault["msg"].removeprefix("Value error, ")
        if fault["type"] in ("model_type", "dict_type"):
            message = f"should hold keys and values, not {fault['input']!r:.60}"
        elif fault["type"] == "missing":
            message = "this key is required"
        faults.append(f"{key}: {message}" if key else message)
    return "; ".join(faults[:5])
