"""Parse columns out of the end of a file's path, with a pattern such as `{text}_{speaker}_{take}.wav`."""

import re

from audiotok.errors import BadInput
from audiotok.ingest.cells import malformed_row
from audiotok.io.user_values import short_repr
from audiotok.recipe.source_settings import PATTERN_PLACEHOLDER


class PathPattern:
    """A source's `pattern`. Each `{field}` captures text, and `*` skips text. Neither can contain a slash."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        # `PATTERN_PLACEHOLDER` matches `{field}` or `*`, and captures the field's name.
        self.field_names = [name for name in re.findall(PATTERN_PLACEHOLDER, pattern) if name]
        # Each segment (between slashes) is a list that alternates literal text and field names. A `*` is None.
        # For example, "{text}_*.wav" gives ["", "text", "_", None, ".wav"].
        self._segments = [re.split(PATTERN_PLACEHOLDER, segment) for segment in pattern.split("/")]

    def parse(self, path: str) -> dict[str, str]:
        """Return the value of each field in `path`. Raise BadInput if it does not match, or can match in two ways."""
        path_segments = path.replace("\\", "/").split("/")[-len(self._segments) :]
        if len(path_segments) < len(self._segments):
            raise self._mismatch_error()

        value_by_field = {}
        for path_segment, pattern_segment in zip(path_segments, self._segments, strict=True):
            literals = pattern_segment[::2]
            fields = pattern_segment[1::2]
            # A value is unambiguous if matching from the left and matching from the right agree on it.
            values_from_left = _match_from_left(path_segment, literals)
            if values_from_left is None:
                raise self._mismatch_error()
            values_from_right = _match_from_right(path_segment, literals)
            for field, from_left, from_right in zip(fields, values_from_left, values_from_right, strict=True):
                if not field:  # This is a `*`, whose text is not kept.
                    continue
                if from_left != from_right:
                    choices = f"{short_repr(from_left)} or {short_repr(from_right)}"
                    raise malformed_row(f"by the pattern {self._pattern}, {field} could be {choices}")
                value_by_field[field] = from_left
        return value_by_field

    def _mismatch_error(self) -> BadInput:
        return malformed_row(f"the path does not end as the pattern {self._pattern} does")


def _match_from_left(text: str, literals: list[str]) -> list[str] | None:
    """Return the parts of `text` between the literals, or None if it does not match. No part may be empty.

    Each literal is matched as early as possible: "a_b_c.wav" with ["", "_", ".wav"] gives ["a", "b_c"].
    """
    if len(literals) == 1:
        return [] if text == literals[0] else None
    prefix, *separators, suffix = literals
    if not (text.startswith(prefix) and text.endswith(suffix)):
        return None

    remaining = text[len(prefix) : len(text) - len(suffix)]
    values = []
    for separator in separators:
        index = remaining.find(separator, 1)  # Start at 1, so that the part before it is not empty.
        if index < 0:
            return None
        values.append(remaining[:index])
        remaining = remaining[index + len(separator) :]
    return [*values, remaining] if remaining else None


def _match_from_right(text: str, literals: list[str]) -> list[str]:
    """Return the parts of `text` between the literals, with each literal matched as late as possible.

    "a_b_c.wav" with ["", "_", ".wav"] gives ["a_b", "c"]. It reverses all the strings and matches them from the left.
    """
    mirrored_literals = [literal[::-1] for literal in reversed(literals)]
    mirrored_values = _match_from_left(text[::-1], mirrored_literals) or []
    return [value[::-1] for value in reversed(mirrored_values)]
