"""Write to a flow run's log, which Prefect's UI and `prefect deployment run --watch` show."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_run_logger
from rich.markup import escape


def log_text(level: int, text: str) -> None:
    """Log a text that may hold a user's words.

    `--watch` reads a log line as Rich's markup. Unescaped, a name such as "[red]" would vanish, and "[/a]" would crash.
    """
    get_run_logger().log(level, "%s", escape(text))


@contextmanager
def logs_in_ui() -> Iterator[None]:
    """Send the library's log lines to the flow run's own logger, so that they appear in Prefect's UI."""
    run_logger = get_run_logger()

    class ForwardToRunLogger(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_logger.log(record.levelno, "%s", escape(record.getMessage()))  # See `log_text`.

    library_logger = logging.getLogger("audiotok")
    original_level = library_logger.level
    original_propagate = library_logger.propagate
    handler = ForwardToRunLogger()
    library_logger.setLevel(logging.INFO)
    library_logger.propagate = False
    library_logger.addHandler(handler)
    try:
        yield
    finally:
        library_logger.removeHandler(handler)
        library_logger.setLevel(original_level)
        library_logger.propagate = original_propagate
