"""Count the files that each warning applies to, so that a run's summary has one line for all of them."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class CountedWarning(NamedTuple):
    """A warning, how many things it applies to, and the first of those in alphabetical order."""

    message: str  # a plural phrase with no full stop, such as "Subtitle files that match no recording"
    total: int
    example: str


def count_warnings(messages_and_subjects: Iterable[tuple[str, str]]) -> tuple[CountedWarning, ...]:
    """Count the distinct subjects of each message. A subject is what the message is about, such as a file's path."""
    subjects_by_message = defaultdict(set)
    for message, subject in messages_and_subjects:
        subjects_by_message[message].add(subject)
    return tuple(
        CountedWarning(message, len(subjects), min(subjects)) for message, subjects in subjects_by_message.items()
    )


def format_warnings(warnings: Iterable[CountedWarning]) -> list[str]:
    """Add up the warnings that have the same message, and return "MESSAGE: COUNT, such as EXAMPLE." for each."""
    warnings_by_message = defaultdict(list)
    for warning in warnings:
        warnings_by_message[warning.message].append(warning)
    lines = []
    for message, same_warnings in sorted(warnings_by_message.items()):
        total = sum(warning.total for warning in same_warnings)
        example = min(warning.example for warning in same_warnings)
        printable_example = os.fsencode(example).decode(errors="backslashreplace")  # A path may not be UTF-8.
        lines.append(f"{message}: {total:,}, such as {printable_example}.")
    return lines
