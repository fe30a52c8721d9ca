"""The `select` option of an export and of `open_dataset`, which takes a part of a published version's clips."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from audiotok.recipe import Name, Settings, parse_yaml_text
from audiotok.recipe.conditions import Where
from audiotok.recipe.pair_settings import Better

# A limit in minutes on the clips that share a column's value. It is one number for all values, or `{value: minutes}`.
Cap = PositiveFloat | Annotated[dict[Name, NonNegativeFloat], Field(min_length=1)]


class Selection(Settings):
    """The keys of `select`."""

    where: Where = Field(default_factory=dict)
    best_by: Name | None = None  # the score that decides which clips fill the minutes
    better: Better | None = None  # by default, what the score's stage says, or else "higher"
    max_minutes: PositiveFloat | None = None
    max_minutes_per: dict[Name, Cap] = Field(default_factory=dict)  # by column

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, section: Any) -> Any:
        return parse_yaml_text(section, example="{best_by: dnsmos, max_minutes: 60}")

    @model_validator(mode="after")
    def _check_every_key_has_effect(self) -> Self:
        has_cap = self.max_minutes or self.max_minutes_per
        if self.best_by and not has_cap:
            raise ValueError("`best_by` goes with `max_minutes` or `max_minutes_per`")
        if self.better and not self.best_by:
            raise ValueError("`better` goes with `best_by`")
        if not has_cap and not self.where:
            raise ValueError("give `where`, `max_minutes` or `max_minutes_per`")
        return self

    @property
    def column_names(self) -> list[str]:
        """Return the names of the columns that the selection reads."""
        return list(dict.fromkeys([*self.where, *filter(None, [self.best_by]), *self.max_minutes_per]))
