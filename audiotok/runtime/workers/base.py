"""What a run asks of its workers, and the plainest way to give it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future

from audiotok.runtime.workers.jobs import Job, JobResult, PickledStage
from audiotok.runtime.workers.process import ReportProgress

AUDIO_CACHE_BYTES_PER_WORKER = 256 << 20  # 45 minutes at 24 kHz


class Workers(ABC):
    """Where a run's jobs go. Any thread may submit one."""

    warnings: Sequence[str] = ()  # for the run's summary
    audio_cache_bytes = 0  # the shared memory that each partition may fill, where the workers share any

    @abstractmethod
    def max_parallel_jobs(self, stage: PickledStage) -> int:
        """How many jobs of a stage can run side by side."""

    def is_on_gpu(self, stage: PickledStage) -> bool:
        return False

    @abstractmethod
    def submit(self, job: Job, report: ReportProgress) -> Future[JobResult]:
        """`report` may be called now and then while the job runs."""

    @abstractmethod
    def preload(self, stages: Sequence[PickledStage]) -> None:
        """Load each stage in a worker, where it stays, so that a bad model is known before any work."""

    def close(self) -> None:  # noqa: B027  there may be nothing to end
        """End the workers, and any jobs with them."""


class InProcessWorkers(Workers):
    """Runs each job at once, on the CPU. Nothing guards against a decoder's crash, but a debugger sees everything."""

    audio_cache_bytes = AUDIO_CACHE_BYTES_PER_WORKER

    def max_parallel_jobs(self, stage: PickledStage) -> int:
        return 1

    def submit(self, job: Job, report: ReportProgress) -> Future[JobResult]:
        future: Future[JobResult] = Future()
        future.set_result(job.run("cpu", report))
        return future

    def preload(self, stages: Sequence[PickledStage]) -> None:
        for stage in stages:
            stage.get_loaded("cpu")
