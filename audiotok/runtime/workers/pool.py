"""This machine's workers. Each has one thread of compute and keeps its models loaded until the run ends."""

import logging
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from queue import LifoQueue
from typing import Literal, TypeVar

import joblib

from audiotok.errors import AudiotokError, BadInput
from audiotok.runtime.workers.base import AUDIO_CACHE_BYTES_PER_WORKER, Workers
from audiotok.runtime.workers.jobs import DecodeJob, Job, JobResult, PickledStage
from audiotok.runtime.workers.machine import check_gpus, memory_limit_bytes
from audiotok.runtime.workers.process import ReportProgress, Work, WorkerDied, WorkerProcess
from audiotok.runtime.workers.stopwatch import Stopwatch

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]

WORKER_BYTES = 3 << 29  # torch, Mimi and CLAP in one process
LARGE_SHARE = 0.6  # of memory, for the copies of one large model
JOBS_PER_GPU = 3  # one on the card, while the cores decode for the next two
# The ways a decoder brings its process down. SIGKILL is not one: that comes from outside, and may pass.
_DECODER_DEATHS = {
    -signal.SIGPROF: "the decoder hung",
    **{-number: f"the decoder crashed ({number.name})" for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE)},
}


def _unheard(_count: int) -> None:
    pass


def _load(stage: PickledStage, device: str, _report: ReportProgress) -> None:
    stage.get_loaded(device)


class _Team:
    """Workers that can stand in for each other, and the queue of their jobs."""

    def __init__(self, devices: list[str], jobs_each: int = 1) -> None:
        self.workers = list(map(WorkerProcess, devices))
        self.queue = ThreadPoolExecutor(len(devices) * jobs_each)
        self._idle: LifoQueue[WorkerProcess] = (
            LifoQueue()
        )  # last in, first out: a small run starts only the workers it needs
        for worker in self.workers:
            self._idle.put(worker)

    @contextmanager
    def worker(self) -> Iterator[WorkerProcess]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def call(self, work: Work[T], report: ReportProgress = _unheard) -> T:
        with self.worker() as worker:
            return worker.call(work, report)

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
        self.queue.shutdown(cancel_futures=True)


class WorkerPool(Workers):
    def __init__(self, device: Device = "auto", cpu_workers: int | None = None) -> None:
        fit_in_memory = max(memory_limit_bytes() // WORKER_BYTES, 1)
        self.cpu_workers: int = cpu_workers or min(joblib.cpu_count(), fit_in_memory)
        self.audio_cache_bytes = min(AUDIO_CACHE_BYTES_PER_WORKER * self.cpu_workers, memory_limit_bytes() // 16)
        self._decoding = Stopwatch()
        self._freed_at: dict[str, float] = {}  # by that watch: when each GPU last ended a job
        self._device = device
        self._cpus = _Team(["cpu"] * self.cpu_workers)
        self._for_models: _Team | None = None
        self._for_large: dict[str, _Team] = {}  # by stage: fewer workers, where all of them could not hold its model
        self._large_bytes = math.inf if cpu_workers else LARGE_SHARE * memory_limit_bytes()
        self._lock = threading.Lock()

    def max_parallel_jobs(self, stage: PickledStage) -> int:
        return len(self._team(stage).workers)

    def is_on_gpu(self, stage: PickledStage) -> bool:
        return self._team(stage).workers[0].device != "cpu"

    def usable_gpus(self) -> list[int]:
        """Those that torch can use. A worker tries them, so that the flow never imports torch."""
        with self._cpus.worker() as worker:
            if faults := [] if self._device == "cpu" else worker.call(check_gpus, _unheard):
                worker.restart()  # it now holds memory on each card
        usable = [card for card, fault in enumerate(faults) if not fault]
        self.warnings = [
            f"torch cannot use GPU {card}, so it is left out: {it}" for card, it in enumerate(faults) if it
        ]
        if self._device == "cuda" and not usable:
            raise AudiotokError(
                " ".join(["The recipe says `device: cuda`, but torch can use no GPU here.", *self.warnings])
            )
        for warning in self.warnings:
            logging.getLogger("audiotok").warning(warning)
        return usable

    def close(self) -> None:
        self._cpus.close()
        with self._lock:
            for team in filter(None, [self._for_models, *self._for_large.values()]):
                team.close()

    def preload(self, stages: Sequence[PickledStage]) -> None:
        for loading in [self._team(it).queue.submit(self._team(it).call, partial(_load, it)) for it in stages]:
            loading.result()

    def submit(self, job: Job, report: ReportProgress) -> Future[JobResult]:
        return self._team(job.stage).queue.submit(self.run, job, report)

    def run(self, job: Job, report: ReportProgress = _unheard) -> JobResult:
        """Run a job on the next idle worker. A clip on which the decoder dies twice becomes that clip's fault."""
        if self.is_on_gpu(job.stage):
            return self._run_on_gpu(job, report)
        suspects: set[int] = set()
        while True:
            try:
                with self._decoding.running() if job.stage.is_probing else nullcontext():
                    return self._team(job.stage).call(job.run, report)
            except WorkerDied as death:
                at = death.finished
                if not job.stage.guards_decoder or death.status not in _DECODER_DEATHS:
                    raise
                if at is None or at == len(job.inputs) or at in job.crashing_inputs:
                    raise
                if at in suspects:
                    job.crashing_inputs[at] = BadInput("undecodable", _DECODER_DEATHS[death.status])
                suspects.add(at)
                job.resume = True

    def _feed(self, feed: DecodeJob) -> None:
        with self._decoding.running():
            self._cpus.call(feed.run)

    def _run_on_gpu(self, job: Job, report: ReportProgress) -> JobResult:
        for feeding in [self._cpus.queue.submit(self._feed, it) for it in job.decode_jobs]:
            feeding.result()
        with self._team(job.stage).worker() as card:
            started = self._decoding.seconds()
            idle = started - self._freed_at.get(card.device, started)
            done = card.call(replace(job, decode_jobs=()).run, report)
            self._freed_at[card.device] = self._decoding.seconds()
        return replace(done, idle_seconds=idle)

    def _team(self, stage: PickledStage) -> _Team:
        if not stage.has_model:
            return self._cpus
        with self._lock:
            if self._for_models is None:
                cards = [f"cuda:{gpu}" for gpu in self.usable_gpus()]
                self._for_models = _Team(cards, JOBS_PER_GPU) if cards else self._cpus
            if self._for_models is not self._cpus or stage.memory_bytes * self.cpu_workers <= self._large_bytes:
                return self._for_models
            if stage.name not in self._for_large:
                self._for_large[stage.name] = _Team(["cpu"] * max(int(self._large_bytes // stage.memory_bytes), 1))
            return self._for_large[stage.name]
