"""The commands that look at a table or folder before there is a recipe."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

Encoding = Annotated[str, typer.Option(help="The table's encoding, such as cp1252.")]


def peek(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table of clips or votes, or a folder.")],
    encoding: Encoding = "utf-8",
) -> None:
    """Print each row as ingest reads it, one JSON object a line. Opens no audio."""
    from audiotok.recipe.starter import open_guessed, peek_rows

    reader = open_guessed(table, encoding)[1]
    for note in reader.notes:
        print(note, file=sys.stderr)
    for row in peek_rows(reader):
        sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")


def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A table of clips or votes, or a folder.")],
    to: Annotated[Path, typer.Option(help="Where to write the recipe.")] = Path("recipe.yaml"),
    encoding: Encoding = "utf-8",
) -> None:
    """Write a commented recipe for a table or folder."""
    from audiotok.recipe.starter import write_recipe

    write_recipe(path, to, encoding)
    print(f"Wrote {to}. Read it over, then try it with: audiotok run {to} --limit 20")
