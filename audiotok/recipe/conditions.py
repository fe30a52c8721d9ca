"""The `where` conditions of a recipe, which test the cells of a row.

A `where` maps each column to one value, a list of values, or a dict of rules:

    where: {lang: en, speaker: [tara, leo], votes: {min: 2}, gender: {none_of: [""]}}
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from audiotok.io.user_values import normalize_name, parse_bool, parse_exact_number, short_repr
from audiotok.recipe import Settings
from audiotok.recipe.source_settings import OneOrMore

_FLOAT_EXACT_LIMIT = 2**53  # a float holds every integer below this exactly


def _float_if_exact(number: float) -> float:
    """Convert a number to a float, unless it is so large that a float might round it."""
    return float(number) if abs(number) < _FLOAT_EXACT_LIMIT else number


Number = Annotated[int | float, AfterValidator(_float_if_exact)]
Value = bool | Number | str | None


class Aliases(list[Any]):
    """A cell that has several equivalent values. A condition may match any of them, and messages show the first."""

    def __repr__(self) -> str:
        return repr(self[0])


def _equals(cell: object, recipe_value: Value) -> bool:
    """Return True if a table's cell equals a value from the recipe.

    A table may hold any cell as text, so the cell is parsed as the type of `recipe_value`. None equals an empty cell.
    """
    if isinstance(recipe_value, bool):
        return parse_bool(cell) is recipe_value
    if isinstance(recipe_value, int | float):
        return parse_exact_number(cell) == recipe_value
    cell_text = "" if cell is None else str(cell).strip()
    return cell_text == (recipe_value or "")


def _any_equal(cell_items: list[Any], recipe_values: list[Value]) -> bool:
    return any(_equals(cell_item, recipe_value) for cell_item in cell_items for recipe_value in recipe_values)


class Condition(Settings):
    """The rules that one column's cell must meet. `min` and `max` are inclusive."""

    one_of: OneOrMore[Value] | None = None
    none_of: OneOrMore[Value] = []  # noqa: RUF012  pydantic copies the default
    min: Number | None = None
    max: Number | None = None

    def holds(self, cell: object) -> bool:
        """Return True if the cell meets every rule.

        A cell that is a list, such as `captions`, equals a value or is within the bounds if any of its items is.
        """
        cell_items = cell if isinstance(cell, list) else [cell]
        if _any_equal(cell_items, self.none_of):
            return False
        if self.one_of is not None and not _any_equal(cell_items, self.one_of):
            return False
        if self.min is None and self.max is None:
            return True

        lower = -math.inf if self.min is None else self.min
        upper = math.inf if self.max is None else self.max
        for cell_item in cell_items:
            number = parse_exact_number(cell_item)
            if number is not None and lower <= number <= upper:
                return True
        return False


class OptionalCondition(Condition):
    """A condition that a missing value also meets. It is for a column that does not apply to every clip."""

    def holds(self, cell: object) -> bool:
        return cell is None or super().holds(cell)


def _expand_shorthand(condition: Any) -> Any:
    """Read a bare value or list, as in `lang: en`, as `lang: {one_of: en}`."""
    return condition if isinstance(condition, dict) else {"one_of": condition}


Where = dict[str, Annotated[Condition, BeforeValidator(_expand_shorthand)]]  # a condition for each column


def describe_failed_condition(row: Mapping[str, Any], where: Where) -> str | None:
    """Return a message about the first cell that fails its condition, or None if the row meets all conditions.

    A condition on a column that the row does not have is skipped. Column names are compared in normalised form, but a
    column with the exact name is preferred.
    """
    cells_by_normalized_name = {normalize_name(column): cell for column, cell in row.items()}
    for column, condition in where.items():
        normalized_name = normalize_name(column)
        if normalized_name not in cells_by_normalized_name:
            continue
        cell = row[column] if column in row else cells_by_normalized_name[normalized_name]
        if not condition.holds(cell):
            return f"{column} is {short_repr(cell)}"
    return None
