"""Run jobs in worker processes on this machine. A job runs one stage on one batch of inputs.

There is one worker for each CPU core and one for each GPU. Each worker computes on a single thread, and keeps its
models loaded until the run ends.

A stage computes one result for each clip or caption, such as a clip's tokens. A partition is a slice of the corpus that
fits in memory.
"""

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

WORKER_BYTES = 1536 << 20  # enough for torch, Mimi and CLAP in one process
LARGE_SHARE = 0.6  # the share of memory that all copies of one large model may take together
JOBS_PER_GPU = 3  # one job runs on the GPU while CPU workers decode the audio for the next two
_AUDIO_CACHE_MEMORY_DIVISOR = 16  # one partition's decoded audio may take at most 1/16 of memory

# These are the exit statuses with which a decoder ends its process, and the detail that the clip's rejection gets.
# SIGKILL is not listed, because it comes from outside the process and may not happen again.
_DECODER_FAILURES: dict[int, str] = {
    -signal.SIGPROF: "the decoder hung",  # sent by a timer when decoding makes no progress
    -signal.SIGSEGV: "the decoder crashed (SIGSEGV)",
    -signal.SIGABRT: "the decoder crashed (SIGABRT)",
    -signal.SIGFPE: "the decoder crashed (SIGFPE)",
}


def _ignore_progress(_finished_count: int) -> None:
    pass


def _load_stage(stage: PickledStage, device: str, _report: ReportProgress) -> None:
    """Load a stage in the worker process that calls this. The stage is not returned, so no model is sent back."""
    stage.get_loaded(device)


class _WorkerGroup:
    """Interchangeable worker processes, and a thread pool in which their jobs wait. Each thread handles one job."""

    def __init__(self, devices: list[str], jobs_per_worker: int = 1) -> None:
        self.workers = [WorkerProcess(device) for device in devices]
        self.executor = ThreadPoolExecutor(len(devices) * jobs_per_worker)
        # The most recently used worker is used first, so that a small run starts only the processes that it needs.
        self._idle_workers: LifoQueue[WorkerProcess] = LifoQueue()
        for worker in self.workers:
            self._idle_workers.put(worker)

    @contextmanager
    def reserve_worker(self) -> Iterator[WorkerProcess]:
        """Wait for an idle worker, and keep it for the caller until the block ends."""
        worker = self._idle_workers.get()
        try:
            yield worker
        finally:
            self._idle_workers.put(worker)

    def call(self, work: Work[T], report: ReportProgress = _ignore_progress) -> T:
        """Call `work` in the next idle worker, and return its result."""
        with self.reserve_worker() as worker:
            return worker.call(work, report)

    def close(self) -> None:
        """Kill the worker processes, and cancel the jobs that have not started."""
        for worker in self.workers:
            worker.stop()
        self.executor.shutdown(cancel_futures=True)


class WorkerPool(Workers):
    """This machine's worker processes. Each process starts when it is first needed.

    By default there is one CPU worker for each core, or fewer if memory is short. If `cpu_workers` is given, that many
    are used whatever the memory.
    """

    def __init__(self, device: Device = "auto", cpu_workers: int | None = None) -> None:
        """Choose the number of CPU workers and the memory budgets from this machine's limits. No process starts yet."""
        memory_bytes = memory_limit_bytes()
        workers_that_fit = max(memory_bytes // WORKER_BYTES, 1)
        self.cpu_workers: int = cpu_workers or min(joblib.cpu_count(), workers_that_fit)
        self.audio_cache_bytes = min(
            AUDIO_CACHE_BYTES_PER_WORKER * self.cpu_workers,
            memory_bytes // _AUDIO_CACHE_MEMORY_DIVISOR,
        )
        self._device = device
        self._model_memory_budget = math.inf if cpu_workers else LARGE_SHARE * memory_bytes

        self._cpus = _WorkerGroup(["cpu"] * self.cpu_workers)
        # The group for stages that have a model: the GPU workers, or `_cpus` if there is no GPU. None until needed.
        self._model_group: _WorkerGroup | None = None
        # Smaller groups of CPU workers, by stage name, for models of which a copy in every worker would not fit.
        self._large_model_groups: dict[str, _WorkerGroup] = {}
        self._lock = threading.Lock()

        # These measure how long a GPU stands idle because its audio is still being decoded.
        self._decoding_clock = Stopwatch()  # it runs only while some CPU worker is decoding
        self._clock_at_last_job_end: dict[str, float] = {}  # by GPU device

    def max_parallel_jobs(self, stage: PickledStage) -> int:
        return len(self._group_for(stage).workers)

    def is_on_gpu(self, stage: PickledStage) -> bool:
        return self._group_for(stage).workers[0].device != "cpu"

    def usable_gpus(self) -> list[int]:
        """Return the indices of the GPUs that torch can use, and set `warnings` to a message about each other GPU.

        The warnings are also logged. Raise AudiotokError if the device is "cuda" and no GPU is usable.
        """
        errors = self._test_gpus()
        usable = []
        warnings = []
        for gpu, error in enumerate(errors):
            if error:
                warnings.append(f"torch cannot use GPU {gpu}, so it is left out: {error}")
            else:
                usable.append(gpu)
        self.warnings = warnings

        if self._device == "cuda" and not usable:
            message = "The recipe says `device: cuda`, but torch can use no GPU here."
            raise AudiotokError(" ".join([message, *warnings]))
        for warning in warnings:
            logging.getLogger("audiotok").warning(warning)
        return usable

    def _test_gpus(self) -> list[str | None]:
        """Return None or an error message for each GPU. A worker does the test, so this process never imports torch."""
        if self._device == "cpu":
            return []
        with self._cpus.reserve_worker() as worker:
            errors = worker.call(check_gpus, _ignore_progress)
            if errors:  # there is at least one GPU, and the worker now holds memory on each
                worker.restart()
        return errors

    def close(self) -> None:
        self._cpus.close()
        with self._lock:
            if self._model_group is not None:
                self._model_group.close()
            for group in self._large_model_groups.values():
                group.close()

    def preload(self, stages: Sequence[PickledStage]) -> None:
        """Load each stage in one worker and wait, so that a bad model fails before any work is done."""
        futures = []
        for stage in stages:
            group = self._group_for(stage)
            futures.append(group.executor.submit(group.call, partial(_load_stage, stage)))
        for future in futures:
            future.result()

    def submit(self, job: Job, report: ReportProgress) -> Future[JobResult]:
        """Queue a job for the group of workers that runs its stage, and return without waiting."""
        return self._group_for(job.stage).executor.submit(self.run, job, report)

    def run(self, job: Job, report: ReportProgress = _ignore_progress) -> JobResult:
        """Run a job in the next idle worker, and wait for its result."""
        if self.is_on_gpu(job.stage):
            return self._run_on_gpu(job, report)
        return self._run_on_cpu(job, report)

    def _run_on_cpu(self, job: Job, report: ReportProgress) -> JobResult:
        """Run a job, and resume it if a decoder kills the worker. A clip that kills a worker twice is rejected."""
        group = self._group_for(job.stage)
        rows_that_crashed: set[int] = set()
        while True:
            # A probing job decodes new files before any model sees them, so its time counts as decoding time.
            timing = self._decoding_clock.running() if job.stage.is_probing else nullcontext()
            try:
                with timing:
                    return group.call(job.run, report)
            except WorkerDied as death:
                row = _row_that_crashed_decoder(job, death)
                if row is None:
                    raise
                if row in rows_that_crashed:  # the second crash: the next attempt skips this row and rejects it
                    job.crashing_inputs[row] = BadInput("undecodable", _DECODER_FAILURES[death.status])
                rows_that_crashed.add(row)
                job.resume = True  # the next attempt keeps the results that are already written

    def _run_on_gpu(self, job: Job, report: ReportProgress) -> JobResult:
        """Decode the job's audio in CPU workers, then run the job on the next idle GPU.

        The result's `idle_seconds` is set to how long that GPU had to wait for decoding before this job.
        """
        futures = [self._cpus.executor.submit(self._run_decode_job, decode_job) for decode_job in job.decode_jobs]
        for future in futures:
            future.result()

        with self._group_for(job.stage).reserve_worker() as worker:
            # The GPU counts as idle for the time spent on decoding since its last job ended.
            clock_now = self._decoding_clock.seconds()
            idle_seconds = clock_now - self._clock_at_last_job_end.get(worker.device, clock_now)
            gpu_job = replace(job, decode_jobs=())  # they are done, so there is no need to send them
            result = worker.call(gpu_job.run, report)
            self._clock_at_last_job_end[worker.device] = self._decoding_clock.seconds()
        return replace(result, idle_seconds=idle_seconds)

    def _run_decode_job(self, decode_job: DecodeJob) -> None:
        """Decode clips into the cache in the next idle CPU worker, and count the time as decoding time."""
        with self._decoding_clock.running():
            self._cpus.call(decode_job.run)

    def _group_for(self, stage: PickledStage) -> _WorkerGroup:
        """Return the group of workers that runs a stage, creating the group on first use.

        A stage with a model runs on the GPUs if there are any. Otherwise it runs in the shared CPU workers, unless that
        many copies of its model would not fit in memory. In that case it gets a smaller group of its own.
        """
        if not stage.has_model:
            return self._cpus
        with self._lock:
            if self._model_group is None:
                gpu_devices = [f"cuda:{gpu}" for gpu in self.usable_gpus()]
                self._model_group = _WorkerGroup(gpu_devices, JOBS_PER_GPU) if gpu_devices else self._cpus

            has_gpus = self._model_group is not self._cpus
            fits_in_every_worker = stage.memory_bytes * self.cpu_workers <= self._model_memory_budget
            if has_gpus or fits_in_every_worker:
                return self._model_group

            if stage.name not in self._large_model_groups:
                copies_that_fit = max(int(self._model_memory_budget // stage.memory_bytes), 1)
                self._large_model_groups[stage.name] = _WorkerGroup(["cpu"] * copies_that_fit)
            return self._large_model_groups[stage.name]


def _row_that_crashed_decoder(job: Job, death: WorkerDied) -> int | None:
    """Return the row of the job's input that was being decoded when the worker died, or None if no clip is to blame."""
    # Only a stage with `guards_decoder` decodes one clip at a time, so only then is it known which clip crashed.
    if not job.stage.guards_decoder or death.status not in _DECODER_FAILURES:
        return None
    row = death.finished_count  # inputs are processed in order, so this is the first one that was not finished
    if row is None or row == len(job.inputs):  # the worker died before the first input, or after the last
        return None
    if row in job.crashing_inputs:  # this input was being skipped
        return None
    return row
