"""Fill a run's page in Prefect's UI with its progress, its summary and a sample of its rejected rows.

These are Prefect artifacts: cards that the UI shows for a flow run.

Terms:

- A version is a numbered snapshot of the dataset.
- A gate is a limit in the recipe, such as on rejected rows, past which a run refuses to publish.
- The outcome holds the results of the run's last steps. Its `staged` is set once the new version's tables are written,
  and `published` once the version is published.
- A trial is a run with a row limit, which publishes nothing.
"""

import contextvars
import logging
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self, cast
from uuid import UUID

import httpx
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
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.summary import RunOutcome, Summary, headline, rejects_command, summarise, summary_lines
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.tasks.policy import begun_tasks
from audiotok.tasks.run_log import log_text

# Each update of the progress bar is an event on the run's timeline, so the updates slow down over a long run.
UPDATE_SECONDS = 3.0, 30.0  # the first interval, and the longest
_UPDATE_INTERVAL_GROWTH = 1.05
# The stages fill the progress bar between these two percentages.
_STAGES_START_PERCENT = 5
_STAGES_END_PERCENT = 90

_PROGRESS_KEY = "audiotok-progress"
_REJECTS_KEY = "audiotok-rejects"
_SUMMARY_KEY = "audiotok-summary"
# This matches anything that Markdown would read as formatting, a link or HTML. In order: a special character, an HTML
# entity, an underscore at the edge of a word, a web address, and the start of a heading, a quote, code or a list.
_MARKUP = re.compile(r"[<*`\[~\\@\n\r]|&#?\w+;|\b_|_\b|www\.|(http|ftp)s?:|^[ \t#>=+-]|^\d+[.)] ", re.IGNORECASE)


class RunPage:
    """A context manager that keeps a flow run's page up to date. However the run ends, the page says how far it got."""

    def __init__(self) -> None:
        self.run: Run | None = None  # set once the recipe has passed its checks
        self.outcome = RunOutcome()
        self._ended = threading.Event()
        self._percent = 0.0
        self._begun_tasks: set[str] = set()
        self._rejects_command: str | None = None

    @contextmanager
    def watching(self, run: Run) -> Iterator[RunOutcome]:
        """Show this run's progress, and yield the outcome for the flow to fill in.

        At the end of the block, if any rows were rejected, work out the command that lists them. That may copy them to
        the store, so leave this block before the run closes and deletes its temporary tables.
        """
        self.run = run
        try:
            yield self.outcome
        finally:
            if self.outcome.staged and self.outcome.staged.reject_counts:
                with suppress(OSError):  # a store that cannot be written must not hide how the run ended
                    self._rejects_command = rejects_command(run, self.outcome)

    def __enter__(self) -> Self:
        """Create the progress bar, and start a thread that updates it. On a retry, delete the old artifacts first."""
        begun_tasks.set(self._begun_tasks)  # each task adds its name to this set when it begins
        delete_artifacts_of_earlier_attempts()
        percent, description = self._current_progress()
        self._progress_artifact = cast(UUID, create_progress_artifact(percent, _PROGRESS_KEY, description))
        self._shown_progress = (percent, description)
        flow_context = contextvars.copy_context()  # Prefect finds the current flow run through context variables
        self._updater = threading.Thread(target=flow_context.run, args=[self._update_until_ended], daemon=True)
        self._updater.start()
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        """Stop the updates, and show the final progress, the rejected rows and the summary. Also log the summary."""
        self._ended.set()
        self._updater.join()
        summary = summarise(self.run, self.outcome) if self.run and (self.outcome.staged or self.outcome.part) else None
        title = self._final_title(summary, error)
        lines = self._final_lines(summary, error)

        with suppress(httpx.HTTPError):  # a page that cannot be written must not hide how the run ended
            self._show_progress(self._percent if error else 100, title)
            if self.outcome.staged:  # also after an error: when a gate fails, the user most needs the rejected rows
                _create_rejects_artifact(self.outcome.staged, self._rejects_command)
        show_summary(title, lines)

    def _final_title(self, summary: Summary | None, error: BaseException | None) -> str:
        """Return the summary's heading: what was published, and whether the run failed, was stopped or was a trial."""
        title = headline(summary) if summary else "Nothing was published."
        if isinstance(error, Exception):
            return f"{title} The run failed."
        if error:  # such as Ctrl-C or Prefect's Cancel button
            return f"{title} The run was stopped."
        if not self.outcome.published and not self.outcome.part:
            return f"{title} This was a trial."
        return title

    def _final_lines(self, summary: Summary | None, error: BaseException | None) -> list[tuple[str, str]]:
        """Return the label and the text of each row in the summary's table."""
        lines = []
        if isinstance(error, Exception):
            lines.append(("error", str(error)))
        if summary:
            lines += summary_lines(summary)
        order = _describe_task_order(self.run.config, self._begun_tasks) if self.run else ""
        if order:
            lines.append(("order", order))
        return lines

    def _current_progress(self) -> tuple[float, str]:
        """Return the percentage and the text for the progress bar. The percentage never falls."""
        percent, activity = self._current_activity()
        self._percent = max(self._percent, round(percent, 1))
        return self._percent, f"{self._percent:.0f}%. {activity}"

    def _current_activity(self) -> tuple[float, str]:
        """Return how far the run is, as a percentage, and a sentence on what it is doing."""
        if not self.run:
            return 0, "Checking the recipe, its tables and its models."
        progress = self.run.progress
        if not progress.total_records:
            return 2, "Reading the tables."
        if not self.outcome.staged:
            percent = _STAGES_START_PERCENT + (_STAGES_END_PERCENT - _STAGES_START_PERCENT) * progress.fraction_done()
            when_idle = "Merging the results." if "merge" in self._begun_tasks else "Looking up what is stored."
            return percent, progress.describe() or when_idle
        if not self.outcome.published:
            return _STAGES_END_PERCENT, "Publishing."
        return 95, "Exporting."

    def _update_until_ended(self) -> None:
        """Update the progress bar at growing intervals until the run ends. A failed request is ignored."""
        interval, longest_interval = UPDATE_SECONDS
        while True:
            interval = min(_UPDATE_INTERVAL_GROWTH * interval, longest_interval)
            if self._ended.wait(interval):
                return
            with suppress(httpx.HTTPError):
                self._show_progress(*self._current_progress())

    def _show_progress(self, percent: float, description: str) -> None:
        """Send the percentage and the text to Prefect's progress bar, unless it already shows them."""
        if self._shown_progress != (percent, description):
            update_progress_artifact(self._progress_artifact, percent, description)
            self._shown_progress = (percent, description)


def show_summary(title: str, lines: Sequence[tuple[str, str]]) -> None:
    """Put a summary on the current flow run's page, and in its log, where `prefect deployment run --watch` shows it."""
    table = _markdown_table(("part", "result"), lines) if lines else ""
    with suppress(httpx.HTTPError):  # a page that cannot be written must not hide how the run ended
        create_markdown_artifact(f"## {title}\n\n{table}", key=_SUMMARY_KEY, description=title)
    log_text(logging.INFO, "\n".join([title, *(f"{label}: {line}" for label, line in lines)]))


def _describe_task_order(config: RunConfig, begun_task_names: Collection[str]) -> str:
    """Return the tasks that ran, in order, such as "ingest → probe → filter → mel, codec → merge".

    Prefect draws its graph on a timeline, where quick tasks lie on top of each other and their order is hard to see.
    """
    # The tasks in one level do not depend on each other.
    levels = [["ingest"], ["probe"], ["cut"], ["edit"], ["filter"]]
    for measure_round in config.measure_rounds:  # stages that run early, each round followed by a filter task
        group_names = [group.name for group in measure_round.groups]
        levels += [group_names, [f"filter by {', '.join(group_names)}"]]
    levels.append([group.name for group in config.main_groups])
    levels += [["count"], ["merge"], ["pairs"], ["ledger"], ["publish"]]
    levels.append([f"export {target.format}" for target in config.exports])

    begun_levels = [[name for name in level if name in begun_task_names] for level in levels]
    return " → ".join(", ".join(level) for level in begun_levels if level)


def delete_artifacts_of_earlier_attempts() -> None:
    """Delete this flow run's artifacts. A retry keeps the run's id, and the old ones would contradict the new."""
    if flow_run.run_count <= 1:
        return
    own_artifacts = ArtifactFilter(
        flow_run_id=ArtifactFilterFlowRunId(any_=[UUID(flow_run.id)]),
        key=ArtifactFilterKey(any_=[_PROGRESS_KEY, _REJECTS_KEY, _SUMMARY_KEY]),
    )
    with get_client(sync_client=True) as client:
        for artifact in client.read_artifacts(artifact_filter=own_artifacts):
            client.delete_artifact(artifact.id)


def _create_rejects_artifact(staged: StagedVersion, list_command: str | None) -> None:
    """Show a sample of the rejected rows, and the command that lists them all.

    Prefect's default UI shows the cells of a table artifact as text, but its older UI reads them as Markdown. So if a
    cell looks like markup, the rows go in a Markdown artifact, which both UIs show alike.
    """
    rows = [{column: str(cell) for column, cell in reject.items()} for reject in staged.sample_rejects]
    description = f"{len(rows)} of {staged.rows['rejected']:,} rejected rows."
    if list_command:
        description += f" To list them all: {_escape_markdown(list_command)}"

    if any(_MARKUP.search(cell) for row in rows for cell in row.values()):
        table = _markdown_table(rows[0].keys(), [row.values() for row in rows])
        create_markdown_artifact(table, _REJECTS_KEY, description)
    else:
        create_table_artifact(rows, _REJECTS_KEY, description)


def _markdown_table(column_names: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a Markdown table whose cells are escaped, so that their text is shown as it is."""
    header = list(column_names)
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append([_escape_markdown(cell).replace("|", r"\|") for cell in row])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escape_markdown(text: str) -> str:
    """Return Markdown that shows `text` as it is. Text with any markup goes in a code span, which alone is safe."""
    if not _MARKUP.search(text):
        return text
    # A code span must be on one line, and its fence must have more backticks than any run of them inside it.
    longest_backtick_run = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * (longest_backtick_run + 1)
    return f"{fence} {' '.join(text.splitlines())} {fence}"
