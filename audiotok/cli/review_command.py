"""The `review` command. Its docstring is its help text."""

import os
import shlex
import sys
import threading
import webbrowser
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import typer

from audiotok.cli.run_commands import RecipePath


def review(
    recipe: RecipePath,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The page's port. 0 takes any free one.")] = 4300,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser, if this is a terminal.")] = True,
) -> None:
    """Listen to the current version's clips on a local page, and drop, keep or correct them."""
    from audiotok.io import files
    from audiotok.outputs.review.review_session import ReviewConfig
    from audiotok.outputs.review.server import serve_review
    from audiotok.pipeline.recipe import load_recipe

    uri = files.absolute(recipe)
    loaded = load_recipe(uri)

    @lru_cache(1)
    def filters_as_of(_stat: files.FileStat) -> Any:
        """Return the recipe's filters. The stat is only the cache's key, so a changed recipe is read again."""
        return load_recipe(uri).model_dump(include={"filters"})["filters"]

    def announce(url: str) -> None:
        print(f"Reviewing at {url} (Ctrl-C stops).", file=sys.stderr, flush=True)
        # With no display, Python would open a text browser in this terminal.
        has_display = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if browser and has_display and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    commands = [f"audiotok run {shlex.quote(uri)}", "prefect deployment run audiotok/manual --watch"]
    config = ReviewConfig(loaded.store, loaded.edits, lambda: filters_as_of(files.stat(uri)), commands)
    with suppress(KeyboardInterrupt):  # That is how this command is meant to end.
        serve_review(config, port, announce)
