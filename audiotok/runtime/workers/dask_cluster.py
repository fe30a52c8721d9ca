"""Run jobs on a Dask cluster. A job runs one stage on one batch of inputs.

Each thread of a Dask worker starts one of our own worker processes, which holds the models and runs the jobs. A cluster
therefore has the same thread limits and the same protection from decoder crashes as one machine, and gives the same
tokens. Dask workers declare the resource "CPU" or "GPU", and jobs ask for one of those.
"""

import logging
import os
import threading
from collections.abc import Sequence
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

WAIT_SECONDS = 600  # how long to wait for a cluster's first worker

_pool_by_thread: dict[int, WorkerPool] = {}  # used only inside a Dask worker


def _pool_of_this_thread() -> WorkerPool:
    """Return the pool with one CPU worker that belongs to this Dask worker thread, creating it on first use."""
    from distributed import get_worker

    thread_id = threading.get_ident()
    if thread_id not in _pool_by_thread:
        has_gpu = get_worker().state.total_resources.get("GPU")
        _pool_by_thread[thread_id] = WorkerPool("cuda" if has_gpu else "cpu", cpu_workers=1)
    return _pool_by_thread[thread_id]


def run_on_dask_worker(job: Job) -> JobResult:
    """Run a job. This is the function that Dask calls on its workers."""
    return _pool_of_this_thread().run(job)


def _preload_on_dask_worker(stage: PickledStage) -> None:
    _pool_of_this_thread().preload([stage])


def _local_cluster(cpu_count: int, gpus: list[int], folder: str) -> Any:
    """Start a Dask cluster on this machine, with `cpu_count` CPU workers and one worker for each GPU index in `gpus`.

    The workers keep their temporary files in `folder`.
    """
    from distributed import Nanny, Scheduler, SpecCluster

    network_options = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    worker_options = network_options | {
        "nthreads": 1,
        "memory_limit": 0,  # no limit
        "local_directory": folder,
        "silence_logs": logging.CRITICAL,
    }

    options_by_worker: dict[str, dict[str, Any]] = {}
    for index in range(cpu_count):
        options_by_worker[f"cpu-{index}"] = {"resources": {"CPU": 1}}
    for gpu in gpus:
        device_id = _cuda_device_id(gpu)
        options_by_worker[f"gpu-{device_id}"] = {"resources": {"GPU": 1}, "env": {"CUDA_VISIBLE_DEVICES": device_id}}

    # A Nanny is Dask's supervisor, which runs one worker in a subprocess.
    workers = {name: {"cls": Nanny, "options": worker_options | options} for name, options in options_by_worker.items()}
    scheduler = {"cls": Scheduler, "options": network_options}
    return SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL)


def _cuda_device_id(gpu: int) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES that selects the GPU to which this process gives the index `gpu`.

    For example, if this process has CUDA_VISIBLE_DEVICES=2,5, then index 1 gives "5".
    """
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices:
        return visible_devices.split(",")[gpu]
    return str(gpu)


class DaskWorkers(Workers):
    """Workers on the Dask cluster at a scheduler's address, or on a new local cluster if the address is "local".

    The cluster is contacted or started on first use, so a run with nothing to compute does not need it.
    """

    def __init__(self, address: str, device: Device, cpu_workers: int | None) -> None:
        import_optional("distributed", "`cluster`")  # fail early if Dask is not installed
        self._address = address
        self._device = device
        self._cpu_workers = cpu_workers
        self._cleanup = ExitStack()
        self._client: Any = None
        self._lock = threading.Lock()

    @property
    def client(self) -> Any:
        """Return the Dask client, connecting on first use."""
        with self._lock:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def _connect(self) -> Any:
        """Return a new client, after waiting for all workers of a local cluster or for one worker of a remote one."""
        if self._address == "local":
            cluster, expected_workers = self._start_local_cluster()
        else:
            cluster = self._address
            expected_workers = 1
        distributed = import_optional("distributed", "`cluster`")
        client = self._cleanup.enter_context(distributed.Client(cluster, set_as_default=False))
        client.wait_for_workers(expected_workers, WAIT_SECONDS)
        return client

    def _start_local_cluster(self) -> tuple[Any, int]:
        """Start a cluster with the workers that a local pool would have. Return it and its number of workers."""
        pool = WorkerPool(self._device, self._cpu_workers)  # used only to count cores and to test the GPUs
        self._cleanup.callback(pool.close)
        gpus = pool.usable_gpus()
        pool.close()

        folder = self._cleanup.enter_context(scratch_folder())
        cluster = self._cleanup.enter_context(_local_cluster(pool.cpu_workers, gpus, folder))
        self.warnings = pool.warnings
        return cluster, pool.cpu_workers + len(gpus)

    def close(self) -> None:
        """Close the client and, if the cluster is local, stop it and delete its temporary folder."""
        self._cleanup.close()

    def _worker_infos(self) -> list[dict[str, Any]]:
        """Return the scheduler's current description of each worker, which has "nthreads" and "resources"."""
        scheduler_info = self.client.scheduler_info(n_workers=-1)  # -1 lists all workers
        return list(scheduler_info["workers"].values())

    def _any_worker_has(self, resource: str) -> bool:
        return any(worker["resources"].get(resource) for worker in self._worker_infos())

    @cached_property
    def _has_gpus(self) -> bool:
        """Return True if the cluster has GPU workers. Raise AudiotokError if its workers cannot run this recipe."""
        has_gpus = self._any_worker_has("GPU")
        if self._device == "cuda" and not has_gpus:
            raise AudiotokError("The recipe says `device: cuda`, but no worker was started with --resources GPU=1.")
        if has_gpus and not self._any_worker_has("CPU"):
            raise AudiotokError("Beside its GPU workers, the cluster needs some started with --resources CPU=1.")
        return has_gpus

    def resources(self, stage: PickledStage) -> dict[str, int]:
        """Return the Dask resources that a job of this stage asks for. A cluster with no GPUs needs none."""
        if not self._has_gpus:
            return {}
        if stage.has_model and self._device != "cpu":
            return {"GPU": 1}
        return {"CPU": 1}

    def is_on_gpu(self, stage: PickledStage) -> bool:
        return "GPU" in self.resources(stage)

    def max_parallel_jobs(self, stage: PickledStage) -> int:
        """Return the total threads of the Dask workers that have the resources that this stage needs, or at least 1."""
        needed_resources = self.resources(stage)
        thread_count = 0
        for worker in self._worker_infos():
            if all(resource in worker["resources"] for resource in needed_resources):
                thread_count += worker["nthreads"]
        return max(thread_count, 1)

    def submit(self, job: Job, report: ReportProgress) -> Future[JobResult]:
        """Send a job to the cluster. `report` is never called, so progress is seen only when the job ends."""
        job.resume = True  # if a worker dies, Dask gives its job to another, which should keep the finished results
        # With `pure=False`, Dask runs every call, and does not reuse the result of an equal one.
        executor = self.client.get_executor(resources=self.resources(job.stage), pure=False)
        future: Future[JobResult] = executor.submit(run_on_dask_worker, job)
        return future

    def preload(self, stages: Sequence[PickledStage]) -> None:
        """Load each stage in one suitable worker and wait, so that a bad model fails before any work is done."""
        futures = [
            self.client.submit(_preload_on_dask_worker, stage, resources=self.resources(stage), pure=False)
            for stage in stages
        ]
        for future in futures:
            future.result()
