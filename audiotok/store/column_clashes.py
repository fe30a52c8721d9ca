"""What a table's column is called where audiotok, or a stage, has a column of the same name."""

from collections.abc import Callable, Collection

from audiotok.io.user_values import parse_exact_number

# Ours are taken from the table's, so the two differ only where a recipe overrides the table.
TAKEN_FROM_TABLE = ("speaker", "split", "group", "start_s", "end_s")


def rename_clashing_columns(names: Collection[str], is_taken: Callable[[str], bool]) -> dict[str, str]:
    """Return `table_NAME` for each column whose name is taken. The prefix is repeated until it is free."""
    renamed: dict[str, str] = {}
    for name in sorted(filter(is_taken, names)):
        new = f"table_{name}"
        while new in names or new in renamed.values() or is_taken(new):
            new = f"table_{new}"
        renamed[name] = new
    return renamed


def is_redundant_cell(cell: object, ours: object) -> bool:
    """Return True if a table's cell is empty, or is the value that audiotok took from it."""
    text = "" if cell is None else str(cell).strip()
    number = parse_exact_number(text)
    return text in ("", str(ours)) or (number is not None and number == parse_exact_number(ours))
