"""What a run leaves in Prefect's UI."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact

from audiotok.pipeline.run import Run
from audiotok.pipeline.summary import Summary, facts, first_rejects, headline

MAX_REJECTS = 200


def _as_text(text: str) -> str:
    """Markdown shows a character reference as the character, and never acts on it."""
    return re.sub(r"[\\`*\[\]<>|&~:@\n]|(?<![a-z0-9])_|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)


def leave_artifacts(run: Run, summary: Summary) -> None:
    rows = [f"| {label} | {_as_text(line)} |" for label, line in facts(summary)]
    markdown = "\n".join([f"**{headline(summary)}**", "", "| part | result |", "|---|---|", *rows])
    create_markdown_artifact(markdown, key="audiotok-summary", description="What the run read, computed and wrote.")
    rejects, total = first_rejects(run, MAX_REJECTS), summary["rows"]["rejected"]
    description = f"{len(rejects)} of {total:,} rejected rows. `audiotok rejects STORE` lists all of a version's."
    create_table_artifact(rejects, key="audiotok-rejects", description=description)


@contextmanager
def logs_in_ui() -> Iterator[None]:
    """Send the library's log lines to the flow run's own logger."""
    run_logger = get_run_logger()

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_logger.log(record.levelno, "%s", record.getMessage())

    log, handler = logging.getLogger("audiotok"), Forward()
    level, propagate = log.level, log.propagate
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
