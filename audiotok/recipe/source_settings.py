"""The `sources` section of a recipe. A source is a table, a folder or a Hugging Face dataset of audio clips."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from audiotok.io.user_values import normalize_name
from audiotok.recipe import Location, Name, Settings
from audiotok.recipe.hub_names import GraphPathOrName, PathOrName

# This matches `{column}` or `*` in a source's `pattern`. Its one group captures the column's name.
PATTERN_PLACEHOLDER = r"\{([^{}/]+)\}|\*"

T = TypeVar("T")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


OneOrMore = Annotated[list[T], BeforeValidator(_as_list)]  # a list, for which a recipe may give one bare item


def _check_encoding(name: str) -> str:
    """Return the name of a text encoding unchanged, or raise ValueError if Python does not know it."""
    try:
        codecs.lookup(name)
    except LookupError:
        raise ValueError(f"there is no encoding '{name}'; try utf-8, cp1252, cp949 or utf-16") from None
    return name


def _check_file_name_pattern(pattern: str) -> str:
    """Return a pattern such as "{text}_{speaker}.wav" unchanged, or raise ValueError if it is malformed."""
    columns = [name for name in re.findall(PATTERN_PLACEHOLDER, pattern) if name]  # A `*` gives "".
    # `re.split` alternates between the literal text and the captured group, so every second item is literal text.
    literals = re.split(PATTERN_PLACEHOLDER, pattern)[::2]

    repeats_a_column = len(set(columns)) < len(columns)
    has_adjacent_placeholders = "" in literals[1:-1]  # as in "{text}{speaker}"
    has_stray_brace = any("{" in literal or "}" in literal for literal in literals)
    if not columns or repeats_a_column or has_adjacent_placeholders or has_stray_brace:
        raise ValueError("should be like {text}_{speaker}.wav: columns in braces, each once, with something between")
    return pattern


class TableSettings(Settings):
    """The keys that say where a table and its audio are. Items of `sources` and of `pairs` both have them."""

    name: Name | None = None  # by default, the table's file name without its suffix
    table: Location | None = None
    audio: Location | None = None  # where the table's audio paths start; with no table, the audio to read
    split: Name | None = None  # the split for all rows
    encoding: Annotated[str, AfterValidator(_check_encoding)] = "utf-8"
    strip_prefix: Name | None = None  # removed from the start of absolute paths that were written on another machine


class SourceColumns(Settings):
    """The name of the table's column for each role. A role that is None is looked for under its usual names."""

    audio: Name | None = None
    text: OneOrMore[Name] | None = None
    speaker: Name | None = None
    group: Name | None = None  # clips with the same value go to the same split; "speaker" needs no such column
    reference: Name | Literal[False] | None = None  # audio to compare the voice with; False means no such column
    split: Name | None = None
    start: Name | None = None
    end: Name | None = None
    duration: Name | None = None
    channel: Name | None = None


class CutSettings(Settings):
    """The keys of a source's `cut`, which cuts long recordings into clips."""

    min_seconds: float = Field(3, ge=0.1)
    max_seconds: float = Field(20, ge=1, le=3600)
    subtitles: bool | Name = True  # whether to use subtitle files, or the language of the ones to use
    text: bool = False  # take the captions from the text file beside each recording
    sentences: bool | None = None  # end clips where sentences end; by default, only with `text`
    # These choose the Whisper model that finds the words' times. By default, they are those of the `transcribe` stage.
    model: PathOrName | None = None
    revision: Name | None = None
    language: Name | None = None
    speakers: bool = False  # never join two voices in a clip
    segmentation_model: GraphPathOrName | None = None  # finds the speakers' turns in a recording that has no RTTM file

    @property
    def needs_word_times(self) -> bool:
        return self.text or bool(self.sentences)

    @property
    def bounds_ms(self) -> tuple[int, int]:
        """Return the shortest and the longest allowed length of a clip, in milliseconds."""
        return round(1000 * self.min_seconds), round(1000 * self.max_seconds)

    @property
    def subtitle_language(self) -> str | None:
        """Return the language that `subtitles` names, if it names one."""
        return self.subtitles if isinstance(self.subtitles, str) else None

    @model_validator(mode="after")
    def _check_bounds_in_order(self) -> Self:
        if self.max_seconds <= self.min_seconds:
            raise ValueError(f"max_seconds ({self.max_seconds:g}) should be over min_seconds ({self.min_seconds:g})")
        return self

    @model_validator(mode="after")
    def _check_every_key_has_effect(self) -> Self:
        if self.text and self.sentences is False:
            raise ValueError("`text` always cuts at sentences, so remove `sentences: false`")
        if (self.model or self.language) and not self.needs_word_times:
            raise ValueError("`model` and `language` go with `sentences: true` or `text: true`")
        if self.revision and not self.model:
            raise ValueError("`revision` goes with `model`")
        if self.segmentation_model and not self.speakers:
            raise ValueError("`segmentation_model` goes with `speakers: true`")
        return self


class Source(TableSettings):
    """One item of a recipe's `sources`."""

    dataset: PathOrName | None = None  # a Hugging Face dataset, to which the next two keys apply
    configuration: Name | None = None
    revision: Name | None = None
    columns: SourceColumns = SourceColumns()
    constants: dict[str, Any] = Field(default_factory=dict)  # columns to add to every row
    spans: bool = True  # False ignores the table's start and end times, for files that are already cut
    time_unit: Literal["seconds", "milliseconds", "samples"] | None = None  # the unit of those times
    channel: int | None = Field(None, ge=0, lt=1000)  # the channel to read, counting from 0
    pattern: Annotated[str, AfterValidator(_check_file_name_pattern)] | None = None  # reads columns from file names
    window_seconds: float | None = Field(None, ge=0.1)  # cuts each recording into windows of this length
    cut: CutSettings | None = None

    @field_validator("cut", mode="before")
    @classmethod
    def _expand_boolean_cut(cls, cut: Any) -> Any:
        """Read `cut: true` as cutting with the default settings, and `cut: false` as no cutting."""
        if cut is True:
            return {}
        if cut is False:
            return None
        return cut

    @property
    def cut_by(self) -> str | None:
        """Return the name of the key that splits this source's recordings into clips, or None if none does."""
        if self.cut:
            return "cut"
        if self.window_seconds:
            return "window_seconds"
        return None

    @property
    def speaker(self) -> str | None:
        """Return the speaker that `constants` gives to every row, if it names one."""
        return str(self.constants["speaker"]) if "speaker" in self.constants else None

    @property
    def is_split_by_speaker(self) -> bool:
        """Return True if all clips of one speaker go to the same split. The speaker may be found by a later step."""
        return normalize_name(self.columns.group or "") == "speaker"

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        """Raise ValueError if the source has keys that conflict, or does not say where its clips are."""
        if self.cut and self.window_seconds:
            raise ValueError("give `cut` or `window_seconds`, not both")
        if self.table and self.dataset:
            raise ValueError("give `table` or `dataset`, not both")
        if not (self.table or self.dataset or self.audio):
            raise ValueError("give `table`, `dataset`, or `audio` for a folder with no table")
        if (self.configuration or self.revision) and not self.dataset:
            raise ValueError("`configuration` and `revision` go with `dataset`")
        return self


def sources_split_by_speaker(sources: Mapping[str, Source]) -> list[str]:
    """Return the names of the sources whose `group` is the speaker."""
    return [name for name, source in sources.items() if source.is_split_by_speaker]
