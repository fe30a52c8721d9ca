"""The `audiotok` command. Each command imports what it needs as it runs, so that `--help` is quick."""

import logging
import os
import signal
import sys

import typer

from audiotok.cli import codec_commands, run_commands, source_commands, store_commands, version_commands
from audiotok.errors import AudiotokError

app = typer.Typer(
    help="Turn audio with captions, transcripts or preference votes into training data for audio models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(
        run_commands.demo,
        source_commands.init,
        source_commands.peek,
        run_commands.plan,
        run_commands.run,
        run_commands.serve,
    ),
    *(
        store_commands.report,
        store_commands.rejects,
        store_commands.export,
        codec_commands.encode,
        codec_commands.decode,
        codec_commands.inspect,
    ),
    *(
        version_commands.versions,
        version_commands.diff,
        version_commands.rollback,
        version_commands.pin,
        version_commands.verify,
        version_commands.gc,
    ),
):
    app.command()(command)


def main() -> None:
    log = logging.getLogger("audiotok")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    try:
        app()
    except Exception as error:
        if os.environ.get("AUDIOTOK_TRACEBACK"):
            raise
        kind = "" if isinstance(error, AudiotokError | OSError) else f"{type(error).__name__}: "
        sys.exit(f"audiotok: {kind}{error}")
