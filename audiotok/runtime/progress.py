"""Show how far each stage is. A terminal gets a bar for each stage that has work, and a log gets periodic lines.

A stage computes one result for each clip or caption, such as a clip's tokens. A record is one use of a piece of audio;
a row of a user's table usually gives one. One record may give a stage several inputs, such as one for each of its
captions.
"""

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
MODEL_WEIGHT = 20  # a clip costs about this many times more in a model than any other input costs

log = logging.getLogger("audiotok")


def _format_rate(bar: progress.Task) -> str:
    """Return a stage's speed and remaining time, such as "12.5/s, 0:01:20 left".

    The speed is the average since the stage started. Stages take turns on the workers, so a recent speed would swing
    between zero and the maximum.
    """
    elapsed_seconds = bar.finished_time or bar.elapsed or math.inf  # infinity makes the rate 0 before the start
    rate = bar.completed / elapsed_seconds
    if rate and bar.remaining:
        return f"{rate:,.1f}/s, {timedelta(seconds=round(bar.remaining / rate))} left"
    return f"{rate:,.1f}/s"


class _RateColumn(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(_format_rate(task), style="progress.data.speed")


@dataclass
class _StageCounts:
    weight: int  # the relative cost of one input
    seen: int = 0  # the ingested records that have reached the stage
    inputs: int = 0  # the files, clips or captions that those records gave the stage, whether stored or not
    started: int = 0  # the inputs that were sent to the workers
    finished: int = 0  # the inputs that the workers have computed
    bar: progress.TaskID | None = None


class Progress:
    """The progress display of one run. It is thread-safe.

    Records that have not reached a stage yet count as work for it. So a total falls when their results turn out to be
    in the store.
    """

    def __init__(self, stages: Sequence[Stage[Any]]) -> None:
        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            _RateColumn(),
            console=console,
            disable=not console.is_terminal,
            redirect_stdout=False,
        )
        self._counts: dict[str, _StageCounts] = {}
        for stage in stages:
            is_audio_model = stage.has_model and "audio" in stage.reads
            self._counts[stage.name] = _StageCounts(weight=MODEL_WEIGHT if is_audio_model else 1)
        self.total_records = 0  # in the corpus, as far as ingest has counted
        self._fraction_done = 0.0
        self._lock = threading.Lock()
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_error: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def set_total_records(self, records: int) -> None:
        self.total_records = records

    def add(self, stage: str, *, seen: int = 0, inputs: int = 0, started: int = 0, finished: int = 0) -> None:
        """Add to the counts of the stage with this name (see `_StageCounts`), and update the display.

        A stage's bar appears when its first inputs are started. If there is no terminal, a line is logged instead, at
        most once in LOG_INTERVAL_SECONDS.
        """
        with self._lock:
            counts = self._counts[stage]
            counts.seen += seen
            counts.inputs += inputs
            counts.started += started
            counts.finished += finished
            if finished > 0:
                self._advance_fraction(counts.weight * finished)

            if counts.started and counts.bar is None:
                counts.bar = self._bars.add_task(stage)
            if counts.bar is not None:
                self._bars.update(counts.bar, total=self._expected_total(counts), completed=counts.finished)

            if finished and self._bars.disable and time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS:
                self._last_log_time = time.monotonic()
                log.info(self.describe())

    def _expected_total(self, counts: _StageCounts) -> int:
        """Estimate how many inputs a stage will compute: those started, plus those of the records still to come."""
        unseen_records = max(self.total_records - counts.seen, 0)
        if not counts.seen:
            return counts.started + unseen_records
        # Assume that each record still to come gives as many inputs as the average record so far.
        inputs_to_come = unseen_records * counts.inputs // counts.seen
        return counts.started + inputs_to_come

    def _advance_fraction(self, finished_work: int) -> None:
        """Raise the overall fraction done, after some work has finished. Work is a count of inputs times their weight.

        For example, if the fraction is 0.6 and a quarter of the outstanding work has just finished, the fraction rises
        by a quarter of the remaining 0.4, to 0.7. So when the estimate of the total changes, the fraction does not
        jump.
        """
        remaining_work = sum(
            counts.weight * max(self._expected_total(counts) - counts.finished, 0) for counts in self._counts.values()
        )
        self._fraction_done += (1 - self._fraction_done) * finished_work / (finished_work + remaining_work)

    def fraction_done(self) -> float:
        """Return how far all the stages are together, from 0 to 1. The value never falls."""
        return self._fraction_done

    def describe(self) -> str:
        """Return one line with the count and speed of each unfinished stage."""
        return "; ".join(
            f"{bar.description} {bar.completed:,.0f} of {bar.total:,.0f} at {_format_rate(bar)}"
            for bar in self._bars.tasks
            if bar.remaining
        )
