"""The `audiotok` command line.

Each command is a function in one of the `*_commands` modules, and its docstring is its help text. A command imports
what it needs only when it runs, so that `audiotok --help` is quick.
"""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Annotated

import typer

from audiotok.cli import codec_commands, review_command, run_commands, source_commands, store_commands, version_commands
from audiotok.errors import AudiotokError
from audiotok.version import __version__

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

# `--help` lists them in this order.
_COMMANDS = (
    run_commands.demo,
    source_commands.init,
    source_commands.peek,
    run_commands.plan,
    run_commands.run,
    run_commands.serve,
    review_command.review,
    store_commands.report,
    store_commands.rejects,
    store_commands.export,
    codec_commands.encode,
    codec_commands.decode,
    codec_commands.inspect,
    version_commands.versions,
    version_commands.diff,
    version_commands.rollback,
    version_commands.pin,
    version_commands.verify,
    version_commands.gc,
)

app = typer.Typer(
    help="Turn audio with captions, transcripts or preference votes into training data for audio models.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in _COMMANDS:
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    """Print audiotok's version and exit, if `--version` was given."""
    if is_requested:
        print(f"audiotok {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before any command. Each option's own callback does its work."""


def main(args: Sequence[str] | None = None) -> None:
    """Run a command, and then raise SystemExit with its exit code.

    With no `args`, this is the program's entry point and reads `sys.argv`. With `args`, such as `["versions", store]`,
    it runs the command inside the calling program, and afterwards restores that program's logging and signal handlers.

    An error is printed as one line. Set the environment variable AUDIOTOK_TRACEBACK to see its traceback.
    """
    if args is None:
        atexit.register(gc.freeze)  # Otherwise Python spends a second at exit looking for garbage among its modules.
    # As the entry point, this does not restore the handlers, because the cleanup at exit still needs them.
    with nullcontext() if args is None else _restore_logging_and_signals():
        _log_to_stderr()
        _treat_stop_signals_as_ctrl_c()
        try:
            # The name is fixed, because shell completion is registered under it, even from `python -m audiotok`.
            app(args, prog_name="audiotok")
        except Exception as error:
            if os.environ.get("AUDIOTOK_TRACEBACK"):
                raise
            print(_format_error(error), file=sys.stderr)
            sys.exit(1)


@contextmanager
def _restore_logging_and_signals() -> Iterator[None]:
    """Undo, on leaving, any changes to the "audiotok" logger and to the handlers of the stop signals."""
    logger = logging.getLogger("audiotok")
    level = logger.level
    log_handlers = list(logger.handlers)
    propagate = logger.propagate
    signal_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in _STOP_SIGNALS}
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers = log_handlers
        logger.propagate = propagate
        for signal_number, handler in signal_handlers.items():
            if signal.getsignal(signal_number) != handler:
                signal.signal(signal_number, handler)


def _log_to_stderr() -> None:
    """Print the "audiotok" logger's messages from level INFO up to stderr, and not through the root logger too."""
    logger = logging.getLogger("audiotok")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


def _treat_stop_signals_as_ctrl_c() -> None:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, so that a stopped run cleans up after itself."""
    if threading.current_thread() is not threading.main_thread():
        return  # Python lets only the main thread set signal handlers.
    for signal_number in _STOP_SIGNALS:
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # Under nohup, SIGHUP is ignored and must stay so.
            signal.signal(signal_number, signal.default_int_handler)


def _format_error(error: Exception) -> str:
    """Return the line to print for an error. It names the error's type unless the message was written for users."""
    if isinstance(error, AudiotokError | OSError):
        return f"audiotok: {error}"
    return f"audiotok: {type(error).__name__}: {error}"
