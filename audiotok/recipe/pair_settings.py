"""The `pairs` section of a recipe, which describes preference pairs: a prompt, a chosen clip and a rejected clip.

Pairs come from a table of votes, or they are mined. Mining ranks several takes (clips for the same prompt) by a score,
and pairs a better take with a worse one.
"""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from audiotok.recipe import Name, Settings
from audiotok.recipe.conditions import Where
from audiotok.recipe.source_settings import OneOrMore, TableSettings

Better = Literal["higher", "lower"]

# These keys of `mine` hold either one value, or a dict with a value for each score.
_PER_SCORE_KEYS = ("better", "chosen_no_worse_than", "rejected_no_worse_than", "min_margin", "max_margin")


class PairColumns(Settings):
    """The name of the table's column for each role. A role that is None is looked for under its usual names."""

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
    reference: Name | Literal[False] | None = None  # audio to compare the voice with; False means no such column


class Criterion(NamedTuple):
    """One score by which takes are ranked, and the limits that a pair must meet in it. None means no limit."""

    name: str  # the score's column
    sign: int  # 1 if a higher score is better, and -1 if a lower one is
    chosen_no_worse_than: float | None  # the worst score that the chosen take may have
    rejected_no_worse_than: float | None  # the worst score that the rejected take may have
    min_margin: float | None  # the smallest allowed difference between the two takes' scores
    max_margin: float | None  # the largest allowed difference


class MiningSettings(Settings):
    """The keys of `pairs.mine`, which say how to make pairs from scored takes.

    If `by` lists several scores, then `better` and each limit is a dict that holds values by the score's name.
    """

    by: Name | Annotated[list[Name], Field(min_length=1)] = "clap_score"
    better: Better | dict[Name, Better] = "higher"
    against: Literal["worst", "each"] = "worst"  # pair the best take with the worst take, or with each other take
    chosen_no_worse_than: float | dict[Name, float] | None = None
    rejected_no_worse_than: float | dict[Name, float] | None = None
    min_margin: NonNegativeFloat | dict[Name, NonNegativeFloat] = 0.0
    max_margin: NonNegativeFloat | dict[Name, NonNegativeFloat] | None = None

    @property
    def score_names(self) -> list[str]:
        return [self.by] if isinstance(self.by, str) else self.by

    @property
    def criteria(self) -> list[Criterion]:
        """Return the direction and the limits of each score, in the order of `by`."""
        return [
            Criterion(
                name=name,
                sign=-1 if _value_for_score(self.better, name) == "lower" else 1,
                chosen_no_worse_than=_value_for_score(self.chosen_no_worse_than, name),
                rejected_no_worse_than=_value_for_score(self.rejected_no_worse_than, name),
                min_margin=_value_for_score(self.min_margin, name),
                max_margin=_value_for_score(self.max_margin, name),
            )
            for name in self.score_names
        ]

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        """Raise ValueError if `by` repeats a score, a setting does not fit `by`, or max_margin is under min_margin."""
        if len(set(self.score_names)) < len(self.score_names):
            raise ValueError("`by` names a score twice")
        for key in _PER_SCORE_KEYS:
            if key in self.model_fields_set:  # The recipe sets this key.
                _check_per_score_setting(key, getattr(self, key), self.score_names)
        for criterion in self.criteria:
            min_margin = criterion.min_margin or 0
            if criterion.max_margin is not None and criterion.max_margin < min_margin:
                raise ValueError("max_margin is under min_margin")
        return self


def _value_for_score(setting: Any, score_name: str) -> Any:
    """Return a setting's value for one score. The setting is a single value, or a dict of values by score."""
    return setting.get(score_name) if isinstance(setting, dict) else setting


def _check_per_score_setting(key: str, setting: Any, score_names: list[str]) -> None:
    """Raise ValueError if a setting names an unknown score, or does not say which of several scores it is for.

    `key` is the setting's name in the recipe, such as "min_margin". `setting` is its value: one value, or a dict of
    values by score.
    """
    if isinstance(setting, dict):
        unknown_scores = sorted(setting.keys() - set(score_names))
        if unknown_scores:
            raise ValueError(f"{key} names {unknown_scores[0]}, which is not in `by`")
    elif setting is not None and len(score_names) > 1:
        raise ValueError(f"say which score {key} is of, as in `{key}: {{{score_names[0]}: {setting}}}`")


class TokenFiles(Settings):
    """A rule that finds the token file for each row that meets `where`."""

    where: Where = Field(default_factory=dict)
    path: Name  # a template with columns in braces, such as "tokens/{id}.npz"
    key: Name | None = None  # the name of the array inside an .npz file


class ReadyMadeTokenSettings(Settings):
    """The keys of `pairs.tokens`, for pairs whose tokens were computed elsewhere and saved as .npy or .npz files."""

    frame_rate: PositiveFloat  # in Hz
    codebook_sizes: Annotated[list[Annotated[int, Field(ge=1, le=65_535)]], Field(min_length=1)]
    # The first rule that matches a row is used. With no rules, the table's cells name the files.
    files: OneOrMore[TokenFiles] = Field(default_factory=list)


class PairTable(TableSettings):
    """One item of `pairs`: a table of votes, a table of takes to mine, or `mine` alone to mine the recipe's clips."""

    columns: PairColumns = PairColumns()
    mine: MiningSettings | None = None
    tokens: ReadyMadeTokenSettings | None = None

    @model_validator(mode="after")
    def _check_has_input(self) -> Self:
        """Raise ValueError if there is neither `table` nor `mine`, or if there are `tokens` without a `table`."""
        if not (self.table or self.mine):
            raise ValueError("give `table`, or `mine` to make pairs from the clips in `sources`")
        if self.tokens and not self.table:
            raise ValueError("ready-made `tokens` need a `table`")
        return self
