"""The interface through which a run sends jobs to its workers, and an implementation that uses no other process.

A job runs one stage on one batch of inputs.

A stage computes one result for each clip or caption, such as a clip's tokens. A partition is a slice of the corpus that
fits in memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future

from audiotok.runtime.workers.jobs import Job, JobResult, PickledStage
from audiotok.runtime.workers.process import ReportProgress

AUDIO_CACHE_BYTES_PER_WORKER = 256 << 20  # 45 minutes of float32 audio at 24 kHz


class Workers(ABC):
    """Something that runs jobs, such as a pool of processes or a cluster. Any thread may submit a job."""

    warnings: Sequence[str] = ()  # messages for the run's summary

    # The shared memory that each partition of the corpus may fill with decoded audio. It is 0 if the workers share no
    # memory with this process.
    audio_cache_bytes = 0

    @abstractmethod
    def max_parallel_jobs(self, stage: PickledStage) -> int:
        """Return how many jobs of this stage can run at the same time."""

    def is_on_gpu(self, stage: PickledStage) -> bool:
        """Return True if this stage's jobs will run on a GPU."""
        return False

    @abstractmethod
    def submit(self, job: Job, report: ReportProgress) -> Future[JobResult]:
        """Start a job. While it runs, `report` may be called with the number of inputs that are finished."""

    @abstractmethod
    def preload(self, stages: Sequence[PickledStage]) -> None:
        """Load each stage in one worker and leave it loaded, so that a bad model fails before any work is done."""

    def close(self) -> None:  # noqa: B027  a subclass may have nothing to stop
        """Stop the workers, along with any jobs that are running."""


class InProcessWorkers(Workers):
    """An implementation that runs each job immediately, in the calling thread and on the CPU.

    A debugger can see everything, but a crash in a decoder ends the whole process.
    """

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
