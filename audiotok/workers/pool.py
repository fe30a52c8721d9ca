"""A run's workers. Each has one thread of compute and keeps its models loaded until the run ends."""

import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import LifoQueue
from typing import Any, Literal, TypeVar

import joblib
import psutil

from audiotok.errors import AudiotokError, BadInput
from audiotok.stages.base import Stage
from audiotok.stages.probe import Probe
from audiotok.workers.jobs import Done, Job, resident
from audiotok.workers.process import Report, Work, Worker, WorkerDied

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]

WORKER_BYTES = 3 << 29  # torch, Mimi and CLAP in one process
# The ways a decoder brings its process down. SIGKILL is not one: that comes from outside, and may pass.
_DECODER_DEATHS = {
    -signal.SIGPROF: "the decoder hung",
    **{-number: f"the decoder crashed ({number.name})" for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE)},
}


def count_gpus(_device: str, _report: Report) -> int:
    import torch

    return torch.cuda.device_count()


def _load(stage: Stage[Any], device: str, _report: Report) -> None:
    resident(stage, device)


class Workers(ABC):
    """Where a run's jobs go: this machine's pool, or a cluster."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def slots(self, stage: Stage[Any] | None = None) -> int:
        """How many of them can run a stage, or with None, one that has no model."""

    @abstractmethod
    def check(self, stages: Sequence[Stage[Any]]) -> None:
        """Load each stage in a worker, where it stays, so that a bad model is known before any work."""

    @abstractmethod
    def close(self) -> None: ...


class Pool(Workers):
    def __init__(self, device: Device = "auto", cpu_workers: int | None = None) -> None:
        fit_in_memory = max(psutil.virtual_memory().total // WORKER_BYTES, 1)
        self.cpu_workers: int = cpu_workers or min(joblib.cpu_count(), fit_in_memory)
        self._device = device
        self._workers: list[Worker] = []
        self._idle_cpus = self._add_workers(["cpu"] * self.cpu_workers)
        self._idle_for_models: LifoQueue[Worker] | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._workers)

    def slots(self, stage: Stage[Any] | None = None) -> int:
        on_gpus = stage is not None and self._idle(stage) is not self._idle_cpus
        return len(self) - self.cpu_workers if on_gpus else self.cpu_workers

    def gpus(self) -> int:
        """A worker counts them, so that the flow never imports torch."""
        gpus = 0 if self._device == "cpu" else self._call(self._idle_cpus, count_gpus)
        if self._device == "cuda" and not gpus:
            raise AudiotokError("The recipe says `device: cuda`, but torch sees no GPU here.")
        return gpus

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def check(self, stages: Sequence[Stage[Any]]) -> None:
        with ThreadPoolExecutor() as threads:
            for loading in [threads.submit(self._call, self._idle(stage), partial(_load, stage)) for stage in stages]:
                loading.result()

    def run(self, job: Job, advance: Callable[[], object] = lambda: None) -> Done:
        """Run a job on the next idle worker. A clip on which the decoder dies twice becomes that clip's fault."""
        finished: set[str] = set()
        suspects: set[str] = set()

        def report(key: str) -> None:
            if key not in finished:
                finished.add(key)
                advance()

        while True:
            try:
                return self._call(self._idle(job.stage), job.run, report)
            except WorkerDied as death:
                key = next((key for key in job.inputs if key not in finished), None)
                if not isinstance(job.stage, Probe) or death.status not in _DECODER_DEATHS or key is None:
                    raise
                if key in job.faults:
                    raise
                if key in suspects:
                    job.faults[key] = BadInput("undecodable", _DECODER_DEATHS[death.status])
                suspects.add(key)

    def _add_workers(self, devices: list[str]) -> LifoQueue[Worker]:
        idle: LifoQueue[Worker] = LifoQueue()  # last in, first out: a small run starts only the workers it needs
        for device in devices:
            self._workers.append(Worker(device))
            idle.put(self._workers[-1])
        return idle

    def _idle(self, stage: Stage[Any]) -> LifoQueue[Worker]:
        if not stage.has_model or self._device == "cpu":
            return self._idle_cpus
        with self._lock:
            if self._idle_for_models is None:
                gpus = self.gpus()
                self._idle_for_models = (
                    self._add_workers([f"cuda:{gpu}" for gpu in range(gpus)]) if gpus else self._idle_cpus
                )
            return self._idle_for_models

    @staticmethod
    def _call(idle: LifoQueue[Worker], work: Work[T], report: Report = lambda _key: None) -> T:
        worker = idle.get()
        try:
            return worker.call(work, report)
        finally:
            idle.put(worker)
