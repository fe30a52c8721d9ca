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
_MARKUP = re.compile(r"[^\w ,;:.%()]|\b_|_\b|www\.|^ |^\d+[.)] ")  # anything but plain words and figures


def _as_text(text: str) -> str:
    """The UI renders Markdown and HTML, in a table artifact's cells too. Only a code span shows any text as it is."""
    if not _MARKUP.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def leave_artifacts(run: Run, summary: Summary) -> None:
    rows = [f"| {label} | " + _as_text(line).replace("|", r"\|") + " |" for label, line in facts(summary)]
    markdown = "\n".join([f"**{headline(summary)}**", "", "| part | result |", "|---|---|", *rows])
    create_markdown_artifact(markdown, key="audiotok-summary", description="What the run read, computed and wrote.")
    rejects, total = first_rejects(run, MAX_REJECTS), summary["rows"]["rejected"]
    description = f"{len(rejects)} of {total:,} rejected rows. `audiotok rejects STORE` lists all of a version's."
    table = [{column: _as_text(str(cell)) for column, cell in reject.items()} for reject in rejects]
    create_table_artifact(table, key="audiotok-rejects", description=description)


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
