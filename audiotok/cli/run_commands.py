"""The commands that run a recipe: `run`, `plan`, `serve` and `demo`.

A recipe is the YAML file that names the sources, the stages to compute, the store for the results, and the exports.
A stage is a computation on each clip, such as a codec. A run ends by publishing a new version of the dataset, unless it
fails a gate, which is a limit such as how many rows may be rejected. A command's docstring is its help text.
"""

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
Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="STAGE",
        help="Compute only this and what it depends on, and publish nothing: probe, cut, loudness, a stage's name, "
        "gpu (the stages that have a model) or cpu (what needs no model).",
    ),
]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Compute only shard I of N, counting from 0, and publish nothing.")
]

_MIN_LABEL_WIDTH = 10


def run(
    recipe: RecipePath,
    recompute: Recompute = None,
    limit: Limit = None,
    override_gates: Annotated[
        bool, typer.Option("--override-gates", help="Publish this run even if it fails a gate, such as max_shrink.")
    ] = False,
    as_json: AsJson = False,
    only: Only = None,
    shard: Shard = None,
) -> None:
    """Run a recipe. No Prefect server is needed."""
    print("Checking the recipe, its tables and its models.", file=sys.stderr)
    # Keep Prefect's own log lines and tracebacks off the terminal. They still reach its UI.
    # Prefect reads this setting when it is imported.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from audiotok.flows import local

    summary = local.run(recipe, recompute or [], limit, override_gates, only or [], shard)
    _print_summary(summary, as_json)


def plan(
    recipe: RecipePath,
    recompute: Recompute = None,
    limit: Limit = None,
    as_json: AsJson = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Transcribe and score new clips, and store the results. Encodes nothing.")
    ] = False,
) -> None:
    """Show what a run would compute and keep. Nothing is written, except with --measure."""
    from audiotok.pipeline.plan import plan as plan_recipe

    summary = plan_recipe(recipe, recompute or [], limit, measure=measure)
    _print_summary(summary, as_json)


def serve(
    recipe: RecipePath,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The local server's port. [default: 4200]")] = None,
    cron: Annotated[str, typer.Option(help="When `nightly` runs.")] = "0 2 * * *",
    timezone: Annotated[str, typer.Option(help="The time zone of --cron, such as Europe/Paris.")] = "UTC",
) -> None:
    """Start Prefect's UI and the manual and nightly deployments."""
    from audiotok.flows.local import NO_ANALYTICS

    # These must be set before Prefect is imported. The user's own settings win.
    for variable, default_value in NO_ANALYTICS.items():
        os.environ.setdefault(variable, default_value)
    from audiotok.flows.serve import serve as serve_recipe

    # If the user's shell sets this variable, it overrides Prefect's profile, so the printed command must set it too.
    shell_sets_api_url = bool(os.environ.get("PREFECT_API_URL"))

    def print_instructions(api_url: str, ui_url: str) -> None:
        """Print the UI's address and the command that starts a run. `serve_recipe` calls this with the URLs."""
        prefix = f"PREFECT_API_URL={api_url} " if shell_sets_api_url else ""
        print(
            f"Serving audiotok/manual and audiotok/nightly ({cron}, {timezone}). Ctrl-C stops.",
            f"  UI:        {ui_url}",
            f"  Run it:    {prefix}{_shell_command('prefect')} deployment run audiotok/manual --watch",
            sep="\n",
            file=sys.stderr,
        )

    serve_recipe(recipe, port, cron, timezone, print_instructions)


def demo(folder: Annotated[Path, typer.Argument(help="Where to put the demo.")] = Path("audiotok-demo")) -> None:
    """Make a small corpus and its recipe, and run it."""
    from audiotok.cli.demo import make_demo

    recipe = make_demo(folder.expanduser().absolute())
    run(str(recipe))
    _print_next_steps(recipe)


def _print_next_steps(recipe: Path) -> None:
    """Print commands to try on the demo whose recipe is at this path."""
    audiotok_command = _shell_command("audiotok")
    recipe_path = _shell_path(recipe)
    store = recipe.with_name("store")
    script = f"import audiotok; print(audiotok.open_dataset({json.dumps(str(store))})[0])"
    print(
        "\nTry next:",
        f"  Look and listen, in a browser:          {_shell_path(recipe.parent / 'out' / 'report.html')}",
        f"  Run it again, and nothing is computed:  {audiotok_command} run {recipe_path}",
        f"  See which rows were rejected, and why:  {audiotok_command} rejects {_shell_path(store)}",
        f"  Edit the recipe, and see the cost:      {audiotok_command} plan {recipe_path}",
        f"  Open Prefect's UI, with a nightly run:  {audiotok_command} serve {recipe_path}",
        f"  Start on your own table or folder:      {audiotok_command} init PATH",
        f"  Read a clip:                            {_shell_command('python')} -c {shlex.quote(script)}",
        sep="\n",
    )


def _print_summary(summary: dict[str, Any], as_json: bool) -> None:
    """Print the summary of a run or a plan, as JSON or as a headline followed by labelled lines."""
    from audiotok.pipeline.summary import headline, summary_lines

    if as_json:
        print(json.dumps(summary))
        return
    labelled_lines = summary_lines(summary)
    label_width = max(_MIN_LABEL_WIDTH, *(len(label) for label, _ in labelled_lines))
    print(headline(summary))
    for label, line in labelled_lines:
        print(f"  {label:<{label_width}} {line}")


def _shell_command(program: str) -> str:
    """Return what the user must type to run a program of this Python environment, which may not be on the PATH."""
    program_path = Path(sys.executable).with_name(program)
    is_on_path = shutil.which(program) == str(program_path)
    if is_on_path or not program_path.exists():
        return program
    return _shell_path(program_path)


def _shell_path(path: Path) -> str:
    """Return a path quoted for the shell, and relative to the working directory if it is inside it."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return shlex.quote(str(path))
