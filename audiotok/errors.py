"""Faults that trying again cannot cure. Every other exception is taken as passing, and is retried."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError


class AudiotokError(Exception):
    """The user has something to fix. The message names the thing, the cause and the way out."""


class BadInput(AudiotokError):
    """One clip or caption is at fault. A run rejects it and goes on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


class UnknownLayout(AudiotokError):
    """A table lacks a column that it needs."""


def is_lasting(error: object) -> bool:
    return isinstance(error, AudiotokError | InterruptedError | PermissionError | NotADirectoryError)


def optional(package: str, user: str) -> Any:
    """Import a package that one of audiotok's extras installs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise AudiotokError(f"{user} needs one more package: pip install {package}") from error


def explain(error: "ValidationError", *within: str) -> str:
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
