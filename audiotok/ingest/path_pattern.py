"""Columns from the end of a path, by a pattern such as `{text}_{speaker}_{take}.wav`."""

import re

from audiotok.ingest.cells import malformed_row
from audiotok.io.user_values import short_repr
from audiotok.recipe.source_settings import PATTERN_PLACEHOLDER


class PathPattern:
    """A field lies within one name of the path. `*` stands for a part that is not wanted."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.names = [name for name in re.findall(PATTERN_PLACEHOLDER, pattern) if name]
        # For each name of the path: its fields, and the texts around them.
        self._levels = [re.split(PATTERN_PLACEHOLDER, level) for level in pattern.split("/")]

    def cells(self, path: str) -> dict[str, str]:
        names = path.replace("\\", "/").split("/")[-len(self._levels) :]
        cells: dict[str, str] = {}
        for name, level in zip(names, self._levels, strict=False):
            fields, texts = level[1::2], level[::2]
            earliest = _values(name, texts)
            if earliest is None or len(names) < len(self._levels):
                raise malformed_row(f"the path does not end as the pattern {self._pattern} does")
            latest = [it[::-1] for it in reversed(_values(name[::-1], [it[::-1] for it in reversed(texts)]) or [])]
            for field, one, other in zip(fields, earliest, latest, strict=True):
                if field and one != other:
                    raise malformed_row(
                        f"by the pattern {self._pattern}, {field} could be {short_repr(one)} or {short_repr(other)}"
                    )
                cells |= {field: one} if field else {}
        return cells


def _values(name: str, texts: list[str]) -> list[str] | None:
    """What lies between the texts, with each of those as early as it can be."""
    if len(texts) == 1 or not (name.startswith(texts[0]) and name.endswith(texts[-1])):
        return [] if [name] == texts else None
    rest, values = name[len(texts[0]) : len(name) - len(texts[-1])], []
    for text in texts[1:-1]:
        if (at := rest.find(text, 1)) < 0:
            return None
        values.append(rest[:at])
        rest = rest[at + len(text) :]
    return [*values, rest] if rest else None
