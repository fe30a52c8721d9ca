"""Faults that trying again cannot cure. Every other exception is taken as passing, and is retried."""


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
