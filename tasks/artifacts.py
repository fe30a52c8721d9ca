"""What a run shows on its page in Prefect's UI: how far it is, its summary, its rejects and its log."""

import contextvars
import logging
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, cast
from uuid import UUID

import httpx
from prefect import get_run_logger
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId, ArtifactFilterKey
from prefect.runtime import flow_run

from audiotok.pipeline.run import Run
from audiotok.pipeline.summary import RunOutcome, headline, rejects_command, summarise, summary_lines
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.tasks.policy import begun_tasks

UPDATE_SECONDS = 3.0, 30.0  # at first, and at most: each update is an event on the run's timeline
_KEYS = ["audiotok-progress", "audiotok-rejects", "audiotok-summary"]
# What Markdown would take for formatting, a link or HTML.
_MARKUP = re.compile(r"[<*`\[~\\@\n\r]|&#?\w+;|\b_|_\b|www\.|(http|ftp)s?:|^[ \t#>=+-]|^\d+[.)] ", re.IGNORECASE)


def _as_text(text: str) -> str:
    """For Markdown, where only a code span shows any text as it is."""
    if not _MARKUP.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


def _markdown_table(names: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(names)
    lines = [header, ["---"] * len(header), *([_as_text(cell).replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _order(run: Run, begun: Collection[str]) -> str:
    """Name the steps that ran. The graph is drawn on a timeline, where quick steps lie on top of each other."""
    steps = [["ingest"], ["probe"], ["cut"], ["filter"]]
    for entries, _ in run.rounds:
        names = [entry.name for entry in entries]
        steps += [names, [f"filter by {', '.join(names)}"]]
    steps += [[entry.name for entry in run.main_groups], ["merge"], ["pairs"], ["ledger"], ["publish"]]
    steps += [[f"export {target.format}" for target in run.recipe.exports]]
    side_by_side = (", ".join(name for name in names if name in begun) for names in steps)
    return " → ".join(filter(None, side_by_side))


def _remove_earlier_cards() -> None:
    """Retry runs the flow again under the same id, and the last attempt's cards would contradict this one's."""
    ours = ArtifactFilter(
        flow_run_id=ArtifactFilterFlowRunId(any_=[UUID(flow_run.id)]), key=ArtifactFilterKey(any_=_KEYS)
    )
    with get_client(sync_client=True) as client:
        for artifact in client.read_artifacts(artifact_filter=ours):
            client.delete_artifact(artifact.id)


def _leave_rejects(draft: StagedVersion, command: str | None) -> None:
    """Prefect's default UI shows a table's cells as text, and its older one as Markdown. Both agree on Markdown."""
    rows = [{column: str(cell) for column, cell in reject.items()} for reject in draft.sample_rejects]
    about = f"{len(rows)} of {draft.rows['rejected']:,} rejected rows."
    about += f" To list them all: {_as_text(command)}" if command else ""
    if any(_MARKUP.search(cell) for row in rows for cell in row.values()):
        create_markdown_artifact(_markdown_table(rows[0], map(dict.values, rows)), "audiotok-rejects", about)
    else:
        create_table_artifact(rows, "audiotok-rejects", about)


class RunPage:
    """However the run ends, the page says how far it got."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self.outcome = RunOutcome()
        self._ended = threading.Event()
        self._percent = 0.0
        self._begun: set[str] = set()
        self._rejects_command: str | None = None

    @contextmanager
    def watching(self, run: Run) -> Iterator[RunOutcome]:
        """Yield the outcome for the flow to fill in. Leave this before the run closes and takes its ledger with it."""
        self.run = run
        try:
            yield self.outcome
        finally:
            if self.outcome.draft and self.outcome.draft.reject_counts:
                with suppress(OSError):  # a store that cannot be written must not hide how the run ended
                    self._rejects_command = rejects_command(run, self.outcome)

    def __enter__(self) -> Self:
        begun_tasks.set(self._begun)
        if flow_run.run_count > 1:
            _remove_earlier_cards()
        self._shown = self._progress()
        self._artifact = cast(UUID, create_progress_artifact(self._shown[0], "audiotok-progress", self._shown[1]))
        self._updating = threading.Thread(target=contextvars.copy_context().run, args=[self._update], daemon=True)
        self._updating.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._ended.set()
        self._updating.join()
        summary = summarise(self.run, self.outcome) if self.run and self.outcome.draft else None
        first = headline(summary) if summary else "Nothing was published."
        if error:
            first += " The run failed." if isinstance(error, Exception) else " The run was stopped."
        elif not self.outcome.published:
            first += " This was a trial."
        lines = [("error", str(error))] * isinstance(error, Exception) + (summary_lines(summary) if summary else [])
        lines += [("order", order)] if self.run and (order := _order(self.run, self._begun)) else []
        markdown = f"## {first}\n\n{_markdown_table(('part', 'result'), lines) if lines else ''}"
        with suppress(httpx.HTTPError):  # a page that cannot be written must not hide how the run ended
            self._show(self._percent if error else 100, first)
            if draft := self.outcome.draft:  # past a gate, the rejects are what one most needs to see
                _leave_rejects(draft, self._rejects_command)
            create_markdown_artifact(markdown, key="audiotok-summary", description=first)
        if not error:
            get_run_logger().info("\n".join([first, *(f"{label}: {line}" for label, line in lines)]))

    def _progress(self) -> tuple[float, str]:
        """The stages take the middle of the bar. It never goes back."""
        run, outcome = self.run, self.outcome
        if not run:
            percent, doing = 0.0, "Checking the recipe, its tables and its models."
        elif not run.progress.total_records:
            percent, doing = 2, "Reading the tables."
        elif not outcome.draft:
            idle = "Merging the results." if "merge" in self._begun else "Looking up what is stored."
            percent, doing = 5 + 85 * run.progress.fraction_done(), run.progress.describe() or idle
        elif not outcome.published:
            percent, doing = 90, "Publishing."
        else:
            percent, doing = 95, "Exporting."
        self._percent = max(self._percent, round(percent, 1))
        return self._percent, f"{self._percent:.0f}%. {doing}"

    def _update(self) -> None:
        seconds, longest = UPDATE_SECONDS
        while not self._ended.wait(seconds := min(1.05 * seconds, longest)):
            with suppress(httpx.HTTPError):
                self._show(*self._progress())

    def _show(self, percent: float, description: str) -> None:
        if self._shown != (percent, description):
            update_progress_artifact(self._artifact, percent, description)
            self._shown = percent, description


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
