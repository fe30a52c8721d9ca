"""The `pairs` part of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from audiotok.settings import Name, Settings
from audiotok.settings.conditions import Where
from audiotok.settings.sources import OneOrMore, Origin


class PairColumns(Settings):
    prompt: Name | None = None
    chosen: Name | None = None
    rejected: Name | None = None
    audio_a: Name | None = None
    audio_b: Name | None = None
    audio: Name | None = None
    preference: Name | None = None
    pair_id: Name | None = None
    split: Name | None = None
    id: Name | None = None
    start_s: Name | None = None
    end_s: Name | None = None
    vocal_start_s: Name | None = None
    vocal_end_s: Name | None = None
    tags: Name | None = None


class Mine(Settings):
    by: Name = "clap_score"
    better: Literal["higher", "lower"] = "higher"
    against: Literal["worst", "each"] = "worst"
    chosen_no_worse_than: float | None = None
    rejected_no_worse_than: float | None = None
    min_margin: NonNegativeFloat = 0
    max_margin: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _margins_in_order(self) -> Self:
        if self.max_margin is not None and self.max_margin < self.min_margin:
            raise ValueError("max_margin is under min_margin")
        return self


class TokenFiles(Settings):
    where: Where = Field(default_factory=dict)
    path: Name
    key: Name | None = None


class ReadyMade(Settings):
    frame_rate: PositiveFloat
    codebook_sizes: Annotated[list[Annotated[int, Field(ge=1, le=65_535)]], Field(min_length=1)]
    files: OneOrMore[TokenFiles] = Field(default_factory=list)


class PairTable(Origin):
    columns: PairColumns = PairColumns()
    mine: Mine | None = None
    tokens: ReadyMade | None = None

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.table or self.mine):
            raise ValueError("give `table`, or `mine` to make pairs from the clips in `sources`")
        if self.tokens and not self.table:
            raise ValueError("ready-made `tokens` need a `table`")
        return self
