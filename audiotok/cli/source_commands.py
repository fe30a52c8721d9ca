"""The commands that look at a table or folder before there is a recipe for it: `peek` and `init`.

A recipe is the YAML file that describes a run. A table's layout says which of its columns hold the audio, the captions
and so on. Both commands guess the layout, and print their guesses as notes.
"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from audiotok.cli.store_commands import escape_unprintable

Encoding = Annotated[str, typer.Option(help="The table's encoding, such as cp1252.")]


def peek(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table of clips or votes, a folder or an archive.")],
    encoding: Encoding = "utf-8",
) -> None:
    """Print each row as a run would read it, one JSON object per line. No audio is opened."""
    from audiotok.pipeline.starter_recipe import explain_layout, open_guessed, peek_rows

    _, reader = open_guessed(table, encoding)
    _print_notes(explain_layout(reader))
    for row in peek_rows(reader):
        # Writing bytes keeps the output in UTF-8, whatever the locale is.
        line = json.dumps(row, ensure_ascii=False) + "\n"
        sys.stdout.buffer.write(line.encode())
    _print_notes(reader.read_warnings)


def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A table of clips or votes, a folder or an archive.")],
    to: Annotated[Path, typer.Option(help="Where to write the recipe.")] = Path("recipe.yaml"),
    encoding: Encoding = "utf-8",
) -> None:
    """Write a commented recipe for a table or folder."""
    from audiotok.pipeline.starter_recipe import write_recipe

    notes = write_recipe(path, to, encoding)
    _print_notes(notes)
    print(f"Wrote {to}. Read it over, then try it with: audiotok run {to} --limit 20")


def _print_notes(notes: list[str]) -> None:
    """Print each note to stderr, so that it stays out of piped output. Control characters are escaped."""
    for note in notes:
        print(escape_unprintable(note), file=sys.stderr)
