"""The commands that look at a table or folder before there is a recipe."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from audiotok.cli.store_commands import escape_unprintable

Encoding = Annotated[str, typer.Option(help="The table's encoding, such as cp1252.")]


def _say(lines: list[str]) -> None:
    for line in lines:
        print(escape_unprintable(line), file=sys.stderr)


def peek(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table of clips or votes, a folder or an archive.")],
    encoding: Encoding = "utf-8",
) -> None:
    """Print each row as ingest reads it, one JSON object a line. Opens no audio."""
    from audiotok.pipeline.starter_recipe import explain_layout, open_guessed, peek_rows

    reader = open_guessed(table, encoding)[1]
    _say(explain_layout(reader))
    for row in peek_rows(reader):
        sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
    _say(reader.read_warnings)


def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A table of clips or votes, a folder or an archive.")],
    to: Annotated[Path, typer.Option(help="Where to write the recipe.")] = Path("recipe.yaml"),
    encoding: Encoding = "utf-8",
) -> None:
    """Write a commented recipe for a table or folder."""
    from audiotok.pipeline.starter_recipe import write_recipe

    _say(write_recipe(path, to, encoding))
    print(f"Wrote {to}. Read it over, then try it with: audiotok run {to} --limit 20")
