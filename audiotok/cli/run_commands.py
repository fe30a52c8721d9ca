"""The commands that run a recipe."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

RecipePath = Annotated[str, typer.Argument(metavar="RECIPE", help="The recipe's path or URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Recompute = Annotated[
    list[str] | None,
    typer.Option(
        metavar="STAGE", help="Compute again even if stored: ingest, probe, cut, loudness, pairs, or a stage's name."
    ),
]
Limit = Annotated[int | None, typer.Option(metavar="N", help="A trial: read N rows of each table and publish nothing.")]


def _show(summary: dict[str, Any], as_json: bool) -> None:
    from audiotok.pipeline.summary import headline, summary_lines

    if as_json:
        print(json.dumps(summary))
    else:
        lines = summary_lines(summary)
        width = max(10, *(len(label) for label, _ in lines))
        print(headline(summary), *(f"  {label:<{width}} {line}" for label, line in lines), sep="\n")


def _typed(program: str) -> str:
    """How to call a program of this installation, which may not be on the PATH."""
    ours = Path(sys.executable).with_name(program)
    return program if shutil.which(program) == str(ours) or not ours.exists() else _short(ours)


def _short(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def run(
    recipe: RecipePath,
    recompute: Recompute = None,
    limit: Limit = None,
    override_gates: Annotated[
        bool, typer.Option("--override-gates", help="Publish this once even past a gate.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a recipe. Needs no server."""
    # Prefect's own lines, tracebacks among them, still reach its UI.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from audiotok.flows import local

    _show(local.run(recipe, recompute or [], limit, override_gates), as_json)


def plan(
    recipe: RecipePath,
    recompute: Recompute = None,
    limit: Limit = None,
    as_json: AsJson = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Transcribe and score what is new, and store that. Encodes nothing.")
    ] = False,
) -> None:
    """Say what a run would compute and keep. Writes nothing, unless told to measure."""
    from audiotok.pipeline.plan import plan

    _show(plan(recipe, recompute or [], limit, measure=measure), as_json)


def serve(
    recipe: RecipePath,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The local server's port. [default: 4200]")] = None,
    cron: Annotated[str, typer.Option(help="When `nightly` runs.")] = "0 2 * * *",
    timezone: Annotated[str, typer.Option(help="The time zone of --cron, such as Europe/Paris.")] = "UTC",
) -> None:
    """Start Prefect's UI and the manual and nightly deployments."""
    from audiotok.flows.local import NO_ANALYTICS

    os.environ.update(NO_ANALYTICS | dict(os.environ))
    from audiotok.flows.serve import serve

    in_shell = os.environ.get("PREFECT_API_URL")

    def announce(api_url: str, ui_url: str) -> None:
        prefix = f"PREFECT_API_URL={api_url} " if in_shell else ""
        print(
            f"Serving audiotok/manual and audiotok/nightly ({cron}, {timezone}). Ctrl-C stops.",
            f"  UI:        {ui_url}",
            f"  Run it:    {prefix}{_typed('prefect')} deployment run audiotok/manual --watch",
            sep="\n",
            file=sys.stderr,
        )

    serve(recipe, port, cron, timezone, announce)


def demo(folder: Annotated[Path, typer.Argument(help="Where to put the demo.")] = Path("audiotok-demo")) -> None:
    """Make a small corpus and its recipe, and run it."""
    from audiotok.cli.demo import make_demo

    recipe = make_demo(folder.expanduser().absolute())
    run(str(recipe))
    audiotok, shown, store = _typed("audiotok"), _short(recipe), recipe.with_name("store")
    peek = shlex.quote(f"import audiotok; print(audiotok.open_dataset({json.dumps(str(store))})[0])")
    print(
        "\nTry next:",
        f"  Look and listen, in a browser:          {_short(recipe.parent / 'out' / 'report.html')}",
        f"  Run it again, and nothing is computed:  {audiotok} run {shown}",
        f"  See which rows were rejected, and why:  {audiotok} rejects {_short(store)}",
        f"  Edit the recipe, and see the cost:      {audiotok} plan {shown}",
        f"  Open Prefect's UI, with a nightly run:  {audiotok} serve {shown}",
        f"  Start on your own table or folder:      {audiotok} init PATH",
        f"  Read a clip:                            {_typed('python')} -c {peek}",
        sep="\n",
    )
