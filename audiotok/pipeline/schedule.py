"""Move new work through the stages in batches, a bounded number in flight.

A batch is digested and probed while the ones before it are in the models, so no stage waits for the whole corpus.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from audiotok.pipeline.backlog import AUDIO_NEEDS, Backlog, Batch
from audiotok.pipeline.progress import Progress
from audiotok.pipeline.records import cut_windows
from audiotok.pipeline.run import Run
from audiotok.stages.base import Stage
from audiotok.workers.jobs import Done, Job

Wait = Callable[[], Done]
Submit = Callable[[Job, Callable[[], object]], Wait]  # starts a job, which calls back for each input that it finishes


def compute(run: Run, submit: Submit, *, probe_only: bool = False) -> None:
    """Store every result that the `records` table needs, and leave those records in `judged`."""
    digest, probes = run.reading("file"), run.reading("new audio", "token file")
    models = [] if probe_only else run.reading("audio", "training audio", "audio to score", "caption")
    with Progress() as progress:
        line = _Line(run, submit, progress)
        backlog = line.backlog
        if any(source.window_seconds for source in run.recipe.sources):  # a recording's windows follow from its length
            recordings = "FROM records WHERE window_s IS NOT NULL"
            _drain(line.through(probes, line.through(digest, backlog.audio_batches(digest + probes, recordings))))
            backlog.judge(recordings)
            cut_windows(run, "FROM judged")

        def ready() -> Iterator[Batch]:
            hearers = [stage for stage in digest + probes + models if stage.reads in AUDIO_NEEDS]
            yield from line.through(probes, line.through(digest, backlog.audio_batches(hearers)))
            if backlog.sizes["backlog"]:
                backlog.judge()
            for stage in models:
                if stage.reads == "caption":
                    yield from backlog.other_batches(stage)

        _drain(line.through(models, ready()))
        for stage in [] if probe_only else run.reading("embeddings"):
            _drain(line.through([stage], backlog.other_batches(stage)))


def _drain(batches: Iterable[Batch]) -> None:
    deque(batches, maxlen=0)


class _Line:
    def __init__(self, run: Run, submit: Submit, progress: Progress) -> None:
        self.backlog = Backlog(run)
        self._run = run
        self._submit = submit
        self._progress = progress
        self._claimed: Counter[str] = Counter()

    def through(self, stages: list[Stage[Any]], batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield each batch, in order, once these stages have stored what it needs."""
        in_flight: deque[tuple[Batch, list[tuple[Job, Wait]]]] = deque()
        seen: Counter[str] = Counter()
        for batch in batches:
            started = []
            for stage in (stage for stage in stages if self.backlog.serves(stage, batch)):
                job = self.backlog.claim(stage, batch)
                seen[stage.name] += batch.size
                self._claimed[stage.name] += len(job.inputs) if job else 0
                to_come = self.backlog.size(stage) - seen[stage.name]
                self._progress.expect(stage.name, self._claimed[stage.name] + to_come)
                if job:
                    started.append((job, self._submit(job, partial(self._progress.advance, stage.name))))
            in_flight.append((batch, started))
            if len(in_flight) > len(self._run.pool):
                yield self._finish(*in_flight.popleft())
        while in_flight:
            yield self._finish(*in_flight.popleft())

    def _finish(self, batch: Batch, started: list[tuple[Job, Wait]]) -> Batch:
        for job, wait in started:
            self.backlog.finish(job, wait())
        return batch
