"""The `audiotok` command line.

Each command is a function in one of the `*_commands` modules, and its docstring is its help text. A command imports
what it needs only when it runs, so that `audiotok --help` is quick.
"""

import logging
import os
import signal
import sys

import typer

from audiotok.cli import codec_commands, run_commands, source_commands, store_commands, version_commands
from audiotok.errors import AudiotokError

# `--help` lists them in this order.
_COMMANDS = (
    run_commands.demo,
    source_commands.init,
    source_commands.peek,
    run_commands.plan,
    run_commands.run,
    run_commands.serve,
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
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    """Run the command in `sys.argv`, and exit.

    An error is printed as one line. Set the environment variable AUDIOTOK_TRACEBACK to see its traceback.
    """
    _log_to_stderr()
    _treat_stop_signals_as_ctrl_c()
    try:
        app()
    except Exception as error:
        if os.environ.get("AUDIOTOK_TRACEBACK"):
            raise
        sys.exit(_format_error(error))


def _log_to_stderr() -> None:
    logger = logging.getLogger("audiotok")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


def _treat_stop_signals_as_ctrl_c() -> None:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, so that a stopped run cleans up after itself."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # Under nohup, SIGHUP is ignored and must stay so.
            signal.signal(signal_number, signal.default_int_handler)


def _format_error(error: Exception) -> str:
    """Return the line to print for an error. It names the error's type unless the message was written for users."""
    if isinstance(error, AudiotokError | OSError):
        return f"audiotok: {error}"
    return f"audiotok: {type(error).__name__}: {error}"
