"""The `sources` part of a recipe."""

import codecs
import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from audiotok.recipe import Location, Name, Settings
from audiotok.recipe.hub_names import PathOrName

PATTERN_PLACEHOLDER = r"\{([^{}/]+)\}|\*"  # in a `pattern`

T = TypeVar("T")
OneOrMore = Annotated[list[T], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]


def _known_encoding(name: str) -> str:
    try:
        codecs.lookup(name)
    except LookupError:
        raise ValueError(f"there is no encoding '{name}'; try utf-8, cp1252, cp949 or utf-16") from None
    return name


def _sound_pattern(pattern: str) -> str:
    names, texts = (
        [name for name in re.findall(PATTERN_PLACEHOLDER, pattern) if name],
        re.split(PATTERN_PLACEHOLDER, pattern)[::2],
    )
    if not names or len(set(names)) < len(names) or not all(texts[1:-1]) or set("".join(texts)) & set("{}"):
        raise ValueError("should be like {text}_{speaker}.wav: columns in braces, each once, with something between")
    return pattern


class TableSettings(Settings):
    """Where a table and its audio are. Clip sources and pair tables share these keys."""

    name: Name | None = None
    table: Location | None = None
    audio: Location | None = None
    split: Name | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    strip_prefix: Name | None = None


class SourceColumns(Settings):
    audio: Name | None = None
    text: OneOrMore[Name] | None = None
    speaker: Name | None = None
    group: Name | None = None
    split: Name | None = None
    start: Name | None = None
    end: Name | None = None
    duration: Name | None = None
    channel: Name | None = None


class CutSettings(Settings):
    min_seconds: float = Field(3, ge=0.1)
    max_seconds: float = Field(20, ge=1, le=3600)
    subtitles: bool | Name = True  # or the language of those to take

    @property
    def bounds_ms(self) -> tuple[int, int]:
        return round(1000 * self.min_seconds), round(1000 * self.max_seconds)

    @model_validator(mode="after")
    def _bounds_in_order(self) -> Self:
        if self.max_seconds <= self.min_seconds:
            raise ValueError(f"max_seconds ({self.max_seconds:g}) should be over min_seconds ({self.min_seconds:g})")
        return self


class Source(TableSettings):
    dataset: PathOrName | None = None
    configuration: Name | None = None
    revision: Name | None = None
    columns: SourceColumns = SourceColumns()
    constants: dict[str, Any] = Field(default_factory=dict)
    spans: bool = True
    time_unit: Literal["seconds", "milliseconds", "samples"] | None = None
    channel: int | None = Field(None, ge=0, lt=1000)
    pattern: Annotated[str, AfterValidator(_sound_pattern)] | None = None
    window_seconds: float | None = Field(None, ge=0.1)
    cut: CutSettings | None = None

    @field_validator("cut", mode="before")
    @classmethod
    def _bare_cut(cls, given: Any) -> Any:
        """`cut: true` takes the defaults."""
        return ({} if given else None) if isinstance(given, bool) else given

    @property
    def cut_by(self) -> str | None:
        """The key that makes many clips of each of its recordings."""
        return "cut" if self.cut else "window_seconds" if self.window_seconds else None

    @property
    def speaker(self) -> str | None:
        return str(self.constants["speaker"]) if "speaker" in self.constants else None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.cut and self.window_seconds:
            raise ValueError("give `cut` or `window_seconds`, not both")
        if self.table and self.dataset:
            raise ValueError("give `table` or `dataset`, not both")
        if not (self.table or self.dataset or self.audio):
            raise ValueError("give `table`, `dataset`, or `audio` for a folder with no table")
        if (self.configuration or self.revision) and not self.dataset:
            raise ValueError("`configuration` and `revision` go with `dataset`")
        return self
