"""Handle columns of a user's table that have the same name as a column of audiotok or of a stage."""

from collections.abc import Callable, Collection

from audiotok.io.user_values import parse_exact_number

# audiotok copies these columns from the user's table, so the two values differ only where the recipe overrides one.
TAKEN_FROM_TABLE = ("speaker", "split", "group", "start_s", "end_s")


def rename_clashing_columns(names: Collection[str], is_taken: Callable[[str], bool]) -> dict[str, str]:
    """Return a new name, `table_NAME`, for each of the user's column names for which `is_taken` is true.

    The prefix is repeated until the new name is free. For example, `tokens` becomes `table_table_tokens` if the user's
    table also has a column `table_tokens`.
    """
    new_name_by_old: dict[str, str] = {}
    clashing_names = [name for name in names if is_taken(name)]
    for name in sorted(clashing_names):
        new_name = f"table_{name}"
        while new_name in names or new_name in new_name_by_old.values() or is_taken(new_name):
            new_name = f"table_{new_name}"
        new_name_by_old[name] = new_name
    return new_name_by_old


def is_redundant_cell(cell: object, own_value: object) -> bool:
    """Return True if a cell of the user's table adds nothing to `own_value`, audiotok's value for the same column.

    That is so if the cell is empty, or if the two are equal as text or as numbers, such as "1.50" and 1.5.
    """
    text = "" if cell is None else str(cell).strip()
    if text in ("", str(own_value)):
        return True
    number = parse_exact_number(text)
    return number is not None and number == parse_exact_number(own_value)
