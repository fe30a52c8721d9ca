"""This machine's workers. Each has one thread of compute and keeps its models loaded until the run ends."""

import logging
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import LifoQueue
from typing import Literal, TypeVar

import joblib

from audiotok.errors import AudiotokError, BadInput
from audiotok.workers.base import Workers
from audiotok.workers.jobs import Done, Job, PackedStage
from audiotok.workers.machine import memory_bytes, try_gpus
from audiotok.workers.process import Report, Work, Worker, WorkerDied

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]

WORKER_BYTES = 3 << 29  # torch, Mimi and CLAP in one process
# The ways a decoder brings its process down. SIGKILL is not one: that comes from outside, and may pass.
_DECODER_DEATHS = {
    -signal.SIGPROF: "the decoder hung",
    **{-number: f"the decoder crashed ({number.name})" for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE)},
}


def _load(stage: PackedStage, device: str, _report: Report) -> None:
    stage.resident(device)


class _Team:
    """Workers that can stand in for each other, and the queue of their jobs."""

    def __init__(self, devices: list[str]) -> None:
        self.workers = list(map(Worker, devices))
        self.queue = ThreadPoolExecutor(len(devices))
        self._idle: LifoQueue[Worker] = LifoQueue()  # last in, first out: a small run starts only the workers it needs
        for worker in self.workers:
            self._idle.put(worker)

    def call(
        self, work: Work[T], report: Report = lambda _count: None, then_restart: Callable[[T], bool] | None = None
    ) -> T:
        """`then_restart` says from the result whether the worker now holds something, such as memory on each card."""
        worker = self._idle.get()
        try:
            result = worker.call(work, report)
            if then_restart and then_restart(result):
                worker.restart()
            return result
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
        self.queue.shutdown(cancel_futures=True)


class Pool(Workers):
    def __init__(self, device: Device = "auto", cpu_workers: int | None = None) -> None:
        fit_in_memory = max(memory_bytes() // WORKER_BYTES, 1)
        self.cpu_workers: int = cpu_workers or min(joblib.cpu_count(), fit_in_memory)
        self._device = device
        self._cpus = _Team(["cpu"] * self.cpu_workers)
        self._for_models: _Team | None = None
        self._lock = threading.Lock()

    def slots(self, stage: PackedStage) -> int:
        return len(self._team(stage).workers)

    def gpus(self) -> list[int]:
        """Those that torch can use. A worker tries them, so that the flow never imports torch."""
        faults = [] if self._device == "cpu" else self._cpus.call(try_gpus, then_restart=bool)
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
            if self._for_models:
                self._for_models.close()

    def check(self, stages: Sequence[PackedStage]) -> None:
        for loading in [self._team(it).queue.submit(self._team(it).call, partial(_load, it)) for it in stages]:
            loading.result()

    def submit(self, job: Job, report: Report) -> Future[Done]:
        return self._team(job.stage).queue.submit(self.run, job, report)

    def run(self, job: Job, report: Report = lambda _count: None) -> Done:
        """Run a job on the next idle worker. A clip on which the decoder dies twice becomes that clip's fault."""
        suspects: set[int] = set()
        while True:
            try:
                return self._team(job.stage).call(job.run, report)
            except WorkerDied as death:
                at = death.finished
                if not job.stage.guards_decoder or death.status not in _DECODER_DEATHS:
                    raise
                if at is None or at == len(job.inputs) or at in job.faults:
                    raise
                if at in suspects:
                    job.faults[at] = BadInput("undecodable", _DECODER_DEATHS[death.status])
                suspects.add(at)
                job.resume = True

    def _team(self, stage: PackedStage) -> _Team:
        if not stage.has_model:
            return self._cpus
        with self._lock:
            if self._for_models is None:
                cards = [f"cuda:{gpu}" for gpu in self.gpus()]
                self._for_models = _Team(cards) if cards else self._cpus
            return self._for_models
