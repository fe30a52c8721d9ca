"""A bar for each stage that has work, with its rate and the time left. Away from a terminal, a line now and then."""

import logging
import math
import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console
from rich.text import Text

LOG_SECONDS = 30

log = logging.getLogger("audiotok")


def _rate(task: progress.Task) -> str:
    """Over the whole stage: stages take turns on the workers, so a recent rate would swing between none and all."""
    rate = task.completed / (task.finished_time or task.elapsed or math.inf)
    left = f", {timedelta(seconds=round(task.remaining / rate))} left" if rate and task.remaining else ""
    return f"{rate:,.1f}/s{left}"


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_rate(task), style="progress.data.speed")


class Progress:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _Rate(),
            console=console,
            disable=not console.is_terminal,
            redirect_stdout=False,
        )
        self._tasks: dict[str, progress.Task] = {}
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_error: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def expect(self, stage: str, total: int) -> None:
        """The total falls as batches turn out to be stored already."""
        if stage not in self._tasks and total:
            self._bars.add_task(stage, total=total)
            self._tasks[stage] = self._bars.tasks[-1]
        elif stage in self._tasks:
            self._bars.update(self._tasks[stage].id, total=total, visible=total > 0)

    def advance(self, stage: str) -> None:
        self._bars.advance(self._tasks[stage].id)
        if self._bars.disable and time.monotonic() - self._logged_at > LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.info("; ".join(_line(task) for task in self._bars.tasks if not task.finished and task.completed))


def _line(task: progress.Task) -> str:
    return f"{task.description} {task.completed:.0f} of {task.total:.0f} at {_rate(task)}"
