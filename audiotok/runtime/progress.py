"""How far each stage is. A terminal gets a bar for each that has work, and a log a line now and then."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from rich import progress
from rich.console import Console
from rich.text import Text

from audiotok.stages.base import Stage

LOG_INTERVAL_SECONDS = 30
MODEL_WEIGHT = 20  # roughly what a clip costs in a model, against any other input

log = logging.getLogger("audiotok")


def _rate(task: progress.Task) -> str:
    """Over the whole stage: stages take turns on the workers, so a recent rate would swing between none and all."""
    rate = task.completed / (task.finished_time or task.elapsed or math.inf)
    left = f", {timedelta(seconds=round(task.remaining / rate))} left" if rate and task.remaining else ""
    return f"{rate:,.1f}/s{left}"


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_rate(task), style="progress.data.speed")


@dataclass
class _Count:
    weight: int
    seen: int = 0  # records, as ingest counted them, whose inputs the stage has looked up
    inputs: int = 0  # that those give it, stored or not: files, clips or captions
    started: int = 0  # inputs handed to the workers
    finished: int = 0
    bar: progress.TaskID | None = None


class Progress:
    """Any thread may report. Records that a stage has not seen count as work, so totals fall as they prove stored."""

    def __init__(self, stages: Sequence[Stage[Any]]) -> None:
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
        self._counts = {
            stage.name: _Count(MODEL_WEIGHT if stage.has_model and "audio" in stage.reads else 1) for stage in stages
        }
        self.total_records = 0  # of the whole corpus, once ingest has counted them
        self._share = 0.0
        self._lock = threading.Lock()
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_error: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def set_total_records(self, records: int) -> None:
        self.total_records = records

    def add(self, stage: str, *, seen: int = 0, inputs: int = 0, started: int = 0, finished: int = 0) -> None:
        with self._lock:
            it = self._counts[stage]
            it.seen, it.inputs = it.seen + seen, it.inputs + inputs
            it.started, it.finished = it.started + started, it.finished + finished
            if finished > 0:
                self._advance(it.weight * finished)
            if it.started and it.bar is None:
                it.bar = self._bars.add_task(stage)
            if it.bar is not None:
                self._bars.update(it.bar, total=self._total(it), completed=it.finished)
            if finished and self._bars.disable and time.monotonic() - self._logged_at > LOG_INTERVAL_SECONDS:
                self._logged_at = time.monotonic()
                log.info(self.describe())

    def _total(self, count: _Count) -> int:
        unseen = max(self.total_records - count.seen, 0)
        return count.started + (unseen * count.inputs // count.seen if count.seen else unseen)

    def _advance(self, work: int) -> None:
        """Move through what is left of the bar by this work's part of the work that is left.

        So when a later stage turns out to have more or less to do, the bar changes its pace and does not jump or stall.
        """
        left = sum(count.weight * max(self._total(count) - count.finished, 0) for count in self._counts.values())
        self._share += (1 - self._share) * work / (work + left)

    def fraction_done(self) -> float:
        """Return how far the stages are, from 0 to 1. It never falls."""
        return self._share

    def describe(self) -> str:
        bars = (bar for bar in self._bars.tasks if bar.remaining)
        return "; ".join(f"{it.description} {it.completed:,.0f} of {it.total:,.0f} at {_rate(it)}" for it in bars)
