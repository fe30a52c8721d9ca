"""Workers on a Dask cluster.

Each Dask worker keeps one of our worker processes, which holds the models. So a cluster has the same thread limits and
the same guard against a crashing decoder as one machine has, and gives the same tokens.
"""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from audiotok.errors import AudiotokError, import_optional
from audiotok.io.scratch import scratch_folder
from audiotok.runtime.workers.base import Workers
from audiotok.runtime.workers.jobs import Job, JobResult, PickledStage
from audiotok.runtime.workers.pool import Device, WorkerPool
from audiotok.runtime.workers.process import ReportProgress

WAIT_SECONDS = 600  # for a cluster's first worker

_pools: dict[int, WorkerPool] = {}


def _own_pool() -> WorkerPool:
    from distributed import get_worker

    if (thread := threading.get_ident()) not in _pools:
        _pools[thread] = WorkerPool("cuda" if get_worker().state.total_resources.get("GPU") else "cpu", 1)
    return _pools[thread]


def run_on_dask_worker(job: Job) -> JobResult:
    return _own_pool().run(job)


def _check_here(stage: PickledStage) -> None:
    _own_pool().preload([stage])


def _local_cluster(cpus: int, gpus: list[int], folder: str) -> Any:
    from distributed import Nanny, Scheduler, SpecCluster

    quiet = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    each = quiet | {"nthreads": 1, "memory_limit": 0, "local_directory": folder, "silence_logs": logging.CRITICAL}
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [chosen.split(",")[gpu] if chosen else str(gpu) for gpu in gpus]
    options: dict[str, dict[str, Any]] = {f"cpu-{at}": {"resources": {"CPU": 1}} for at in range(cpus)}
    options |= {f"gpu-{gpu}": {"resources": {"GPU": 1}, "env": {"CUDA_VISIBLE_DEVICES": gpu}} for gpu in visible}
    workers = {name: {"cls": Nanny, "options": each | own} for name, own in options.items()}
    return SpecCluster(workers, {"cls": Scheduler, "options": quiet}, silence_logs=logging.CRITICAL)


class DaskWorkers(Workers):
    """Connects, or starts, on first use: a night with nothing new needs no cluster."""

    def __init__(self, address: str, device: Device, cpu_workers: int | None) -> None:
        import_optional("distributed", "`cluster`")
        self._address = address
        self._device = device
        self._cpu_workers = cpu_workers
        self._stack = ExitStack()
        self._client: Any = None
        self._lock = threading.Lock()

    @property
    def client(self) -> Any:
        with self._lock:
            self._client = self._client or self._connect()
            return self._client

    def _connect(self) -> Any:
        target, least = self._address, 1
        if target == "local":
            pool = WorkerPool(self._device, self._cpu_workers)
            self._stack.callback(pool.close)
            cpus, gpus = pool.cpu_workers, pool.usable_gpus()
            pool.close()
            target = self._stack.enter_context(_local_cluster(cpus, gpus, self._stack.enter_context(scratch_folder())))
            least, self.warnings = cpus + len(gpus), pool.warnings
        connect = import_optional("distributed", "`cluster`").Client
        client = self._stack.enter_context(connect(target, set_as_default=False))
        client.wait_for_workers(least, WAIT_SECONDS)
        return client

    def close(self) -> None:
        self._stack.close()

    def _count(self, counts: Callable[[dict[str, float]], object]) -> int:
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        return sum(worker["nthreads"] for worker in workers if counts(worker["resources"]))

    @cached_property
    def _has_gpus(self) -> bool:
        gpus = self._count(lambda resources: resources.get("GPU"))
        if self._device == "cuda" and not gpus:
            raise AudiotokError("The recipe says `device: cuda`, but no worker was started with --resources GPU=1.")
        if gpus and not self._count(lambda resources: resources.get("CPU")):
            raise AudiotokError("Beside its GPU workers, the cluster needs some started with --resources CPU=1.")
        return bool(gpus)

    def resources(self, stage: PickledStage) -> dict[str, int]:
        if not self._has_gpus:
            return {}
        return {"GPU": 1} if stage.has_model and self._device != "cpu" else {"CPU": 1}

    def is_on_gpu(self, stage: PickledStage) -> bool:
        return "GPU" in self.resources(stage)

    def max_parallel_jobs(self, stage: PickledStage) -> int:
        needed = self.resources(stage)
        return max(self._count(lambda resources: needed.keys() <= resources.keys()), 1)

    def submit(self, job: Job, report: ReportProgress) -> Future[JobResult]:
        job.resume = True  # Dask gives a dead worker's job to another
        executor = self.client.get_executor(resources=self.resources(job.stage), pure=False)
        future: Future[JobResult] = executor.submit(run_on_dask_worker, job)
        return future

    def preload(self, stages: Sequence[PickledStage]) -> None:
        for loading in [self.client.submit(_check_here, it, resources=self.resources(it), pure=False) for it in stages]:
            loading.result()
