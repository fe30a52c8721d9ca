"""audiotok's exceptions, and the rule for which errors are retried.

An error is permanent if trying again cannot cure it, as with a mistake in a recipe. Every other error is transient, as
with a lost connection, and the task that raised it is retried.

A *recipe* is the user's YAML file of settings. A *plug-in* is the user's own Python code, which a recipe can load.
"""

import errno
import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


_PROGRAMMING_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)
_MAX_VALIDATION_MESSAGES = 5


class AudiotokError(Exception):
    """A permanent error that the user has to fix. The message names the thing, the cause and the way out."""


class BadInput(AudiotokError):
    """An error in one clip or caption. A run rejects that input and goes on.

    `reason` is a short code such as "too_long", by which rejections are counted. `detail` explains this one case.
    """

    def __init__(self, reason: object, detail: object) -> None:
        self.reason = str(reason or "bad_input")  # Never empty: an empty reason would mean "not rejected".
        # A file name may hold characters that are not valid UTF-8, which could not be stored. They are escaped.
        self.detail = "" if detail is None else str(detail).encode(errors="backslashreplace").decode()
        super().__init__(self.reason, self.detail)

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class FileChanged(BadInput):
    """A file has changed since the run listed it. Its rows are rejected in this run only."""

    REASON = "still_changing"


class DamagedFile(AudiotokError):
    """A file cannot be parsed."""


class UnknownLayout(AudiotokError):
    """A user's table lacks a required column."""


def is_permanent(error: object) -> bool:
    """Return True if a retry would not cure this error."""
    return isinstance(error, AudiotokError | InterruptedError | PermissionError | NotADirectoryError)


@contextmanager
def wrap_plugin_errors(message_prefix: str) -> Iterator[None]:
    """Re-raise a programming error in a plug-in's code as an AudiotokError, so that it is not retried.

    A BadInput that the plug-in did not catch counts as a programming error too. The new message starts with
    `message_prefix`. Errors that may be transient, such as a failed read or a GPU failure, keep their type.
    """
    try:
        yield
    except (OSError, FileChanged):
        raise
    except (*_PROGRAMMING_ERRORS, BadInput) as error:
        raise AudiotokError(f"{message_prefix}: {error!r}") from error
    except RuntimeError as error:
        # torch raises RuntimeError both for a wrong shape and for a GPU failure. Only the text tells them apart.
        is_about_tensors = re.search(r"\b(shapes?|sizes?|dimensions?|dtype|expected)\b", str(error), re.IGNORECASE)
        is_about_gpu = re.search(r"CUDA|cuDNN|out of memory", str(error))
        error_type = AudiotokError if is_about_tensors and not is_about_gpu else RuntimeError
        raise error_type(f"{message_prefix}: {error!r}") from error


@contextmanager
def wrap_parser_errors(file_name: object, expected_format: str) -> Iterator[None]:
    """Re-raise an error from another library's parser as DamagedFile.

    A parser may raise any type of exception for a damaged file. A failed read from the disk or from S3 is not damage,
    so it passes through unchanged and is retried. `expected_format` is a phrase for the message, such as "a zip".
    """
    try:
        yield
    except Exception as error:
        # Parsers raise OSError with no errno for bad data, and a seek to a damaged offset gives EINVAL.
        is_disk_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        is_s3_error = type(error).__module__.startswith("botocore")
        if isinstance(error, AudiotokError) or is_disk_error or is_s3_error:
            raise
        cause = str(error)[:200] or repr(error)
        raise DamagedFile(f"{file_name} is damaged, cut short or not {expected_format}: {cause}") from error


def import_optional(package: str, needed_by: str) -> Any:
    """Import an optional dependency. If it is missing, say which feature needs it and how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise AudiotokError(f"{needed_by} needs one more package: pip install {package}") from error


def format_validation_error(error: "ValidationError", *parent_keys: str) -> str:
    """Format the first few of pydantic's validation errors as one line of `key.path: message` items.

    `parent_keys` is the path of the validated value inside the recipe. It is put in front of every key.
    """
    messages = []
    for problem in error.errors():
        if problem["type"] in ("model_type", "dict_type"):
            message = f"should hold keys and values, not {problem['input']!r:.60}"
        elif problem["type"] == "missing":
            message = "this key is required"
        else:
            message = problem["msg"].removeprefix("Value error, ")
        key_path = _format_key_path((*parent_keys, *problem["loc"]))
        messages.append(f"{key_path}: {message}" if key_path else message)
    return "; ".join(messages[:_MAX_VALIDATION_MESSAGES])


def _format_key_path(keys: tuple[str | int, ...]) -> str:
    """Format keys and list indices as a path, such as `exports[0].format`."""
    parts = [f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys]
    return "".join(parts).lstrip(".")
