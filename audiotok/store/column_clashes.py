"""Handle columns of a user's table that have the same name as a column of audiotok or of a stage."""

from collections.abc import Callable, Collection

from audiotok.io.user_values import parse_exact_number

# audiotok copies these columns from the user's table, so the two values differ only where the recipe overrides one.
TAKEN_FROM_TABLE = ("speaker", "split", "group", "start_s", "end_s")


def rename_clashing_columns(names: Collection[str], is_taken: Callable[[str], bool]) -> dict[str, str]:
    """Map each name that is taken to `table_NAME`. The prefix is repeated until the new name is free."""
    renamed: dict[str, str] = {}
    clashing = [name for name in names if is_taken(name)]
    for name in sorted(clashing):
        new_name = f"table_{name}"
        while new_name in names or new_name in renamed.values() or is_taken(new_name):
            new_name = f"table_{new_name}"
        renamed[name] = new_name
    return renamed


def is_redundant_cell(cell: object, own_value: object) -> bool:
    """Return True if a cell of the user's table is empty, or equals audiotok's own value as text or as a number."""
    text = "" if cell is None else str(cell).strip()
    if text in ("", str(own_value)):
        return True
    number = parse_exact_number(text)
    return number is not None and number == parse_exact_number(own_value)
