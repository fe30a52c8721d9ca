"""The `pairs` part of a recipe."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from audiotok.recipe import Name, Settings
from audiotok.recipe.conditions import Where
from audiotok.recipe.source_settings import OneOrMore, TableSettings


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


Better = Literal["higher", "lower"]


class Criterion(NamedTuple):
    """One of the scores that takes are ranked by."""

    name: str
    sign: int  # 1 where higher is better
    chosen_no_worse_than: float | None
    rejected_no_worse_than: float | None
    min_margin: float | None
    max_margin: float | None


class MiningSettings(Settings):
    """With several scores in `by`, each other key holds a value for any of them, by its name."""

    by: Name | Annotated[list[Name], Field(min_length=1)] = "clap_score"
    better: Better | dict[Name, Better] = "higher"
    against: Literal["worst", "each"] = "worst"
    chosen_no_worse_than: float | dict[Name, float] | None = None
    rejected_no_worse_than: float | dict[Name, float] | None = None
    min_margin: NonNegativeFloat | dict[Name, NonNegativeFloat] = 0.0
    max_margin: NonNegativeFloat | dict[Name, NonNegativeFloat] | None = None

    @property
    def score_names(self) -> list[str]:
        return [self.by] if isinstance(self.by, str) else self.by

    @property
    def criteria(self) -> list[Criterion]:
        def of(name: str, key: str) -> Any:
            return given.get(name) if isinstance(given := getattr(self, key), dict) else given

        return [
            Criterion(name, -1 if of(name, "better") == "lower" else 1, *(of(name, it) for it in Criterion._fields[2:]))
            for name in self.score_names
        ]

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if len(set(self.score_names)) < len(self.score_names):
            raise ValueError("`by` names a score twice")
        for key in self.model_fields_set.intersection(["better", *Criterion._fields[2:]]):
            if isinstance(given := getattr(self, key), dict):
                if stray := sorted(given.keys() - set(self.score_names)):
                    raise ValueError(f"{key} names {stray[0]}, which is not in `by`")
            elif given is not None and len(self.score_names) > 1:
                raise ValueError(f"say which score {key} is of, as in `{key}: {{{self.score_names[0]}: {given}}}`")
        if any(it.max_margin is not None and it.max_margin < (it.min_margin or 0) for it in self.criteria):
            raise ValueError("max_margin is under min_margin")
        return self


class TokenFiles(Settings):
    where: Where = Field(default_factory=dict)
    path: Name
    key: Name | None = None


class ReadyMadeTokenSettings(Settings):
    frame_rate: PositiveFloat
    codebook_sizes: Annotated[list[Annotated[int, Field(ge=1, le=65_535)]], Field(min_length=1)]
    files: OneOrMore[TokenFiles] = Field(default_factory=list)


class PairTable(TableSettings):
    columns: PairColumns = PairColumns()
    mine: MiningSettings | None = None
    tokens: ReadyMadeTokenSettings | None = None

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if not (self.table or self.mine):
            raise ValueError("give `table`, or `mine` to make pairs from the clips in `sources`")
        if self.tokens and not self.table:
            raise ValueError("ready-made `tokens` need a `table`")
        return self
