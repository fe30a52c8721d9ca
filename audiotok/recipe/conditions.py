"""The `where` of a recipe: for each column a value, a list of values, or bounds."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from audiotok.io.user_values import normalize_name, parse_bool, parse_exact_number, short_repr
from audiotok.recipe import Settings
from audiotok.recipe.source_settings import OneOrMore


def _float_if_exact(number: float) -> float:
    """A whole number stays an int only where a float would round it."""
    return float(number) if abs(number) < 2**53 else number


Number = Annotated[int | float, AfterValidator(_float_if_exact)]
Value = bool | Number | str | None


class Aliases(list[Any]):
    """Several values by which one cell is known. A condition may name any of them, and a message shows the first."""

    def __repr__(self) -> str:
        return repr(self[0])


def _equals(cell: object, value: Value) -> bool:
    """A table may hold any cell as text, so the recipe's value says how to read it."""
    if isinstance(value, bool):
        return parse_bool(cell) is value
    if isinstance(value, int | float):
        return parse_exact_number(cell) == value
    return ("" if cell is None else str(cell).strip()) == (value or "")


class Condition(Settings):
    one_of: OneOrMore[Value] | None = None
    none_of: OneOrMore[Value] = []  # noqa: RUF012
    min: Number | None = None
    max: Number | None = None

    def holds(self, cell: object) -> bool:
        """A cell that is a list, such as `captions`, equals a value or is within bounds if any of its items is."""
        items = cell if isinstance(cell, list) else [cell]
        if any(_equals(item, value) for item in items for value in self.none_of):
            return False
        if self.one_of is not None and not any(_equals(item, value) for item in items for value in self.one_of):
            return False
        if self.min is None and self.max is None:
            return True
        least, most = -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max
        return any(number is not None and least <= number <= most for number in map(parse_exact_number, items))


class OptionalCondition(Condition):
    """On a column that some clips have no need of."""

    def holds(self, cell: object) -> bool:
        return cell is None or super().holds(cell)


Where = dict[str, Annotated[Condition, BeforeValidator(lambda it: it if isinstance(it, dict) else {"one_of": it})]]


def describe_failed_condition(row: Mapping[str, Any], where: Where) -> str | None:
    """Say which cell fails its condition. A condition on a column that the row's table lacks does not apply."""
    cells = {normalize_name(column): cell for column, cell in row.items()}
    for column, condition in where.items():
        if normalize_name(column) not in cells:
            continue
        cell = row[column] if column in row else cells[normalize_name(column)]  # the exact spelling goes first
        if not condition.holds(cell):
            return f"{column} is {short_repr(cell)}"
    return None
