"""Turn a stage's inputs into jobs, send the jobs to the workers, and wait for them.

A job is one stage on one batch of inputs. The worker writes the job's results to shards (Parquet files) itself, and
sends back only the index rows: each result's key, scalar values and location.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.audio.decoded_cache import DecodedAudioCache
from audiotok.errors import is_permanent
from audiotok.runtime.audio_cache_space import divide_among_batches, plan_decode_jobs
from audiotok.runtime.progress import Progress
from audiotok.runtime.rates import StageRates
from audiotok.runtime.stage_inputs import copy_rows, cpu_batches, gpu_batches
from audiotok.runtime.workers.base import Workers
from audiotok.runtime.workers.jobs import AUDIO_CACHE_COLUMNS, AUDIO_COLUMNS, Job, JobResult, PickledStage
from audiotok.stages.base import Stage

_POLL_SECONDS = 0.5  # how often a waiting thread checks whether the run has ended
_UPSTREAM_COLUMN_PREFIXES = ("shard_", "row_", "value_")  # the columns that carry the outputs of other stages


class _JobInfo(NamedTuple):
    number: int  # unique within the run
    audio_seconds: float


class JobDispatcher:
    """The object that runs the jobs of one run, and counts their work. It is thread-safe."""

    def __init__(self, run_id: str, workers: Workers, progress: Progress, audio_cache_bytes: int, store: str) -> None:
        """Take `audio_cache_bytes` as the size of one partition's decoded-audio cache, which limits GPU batches."""
        self.rates = StageRates(store)
        self.computed: Counter[str] = Counter()  # how many inputs were computed, by stage name
        self._run_id = run_id
        self._workers = workers
        self._progress = progress
        self._audio_cache_bytes = audio_cache_bytes
        self._stage_warnings: dict[str, None] = {}  # used as an ordered set
        self._job_numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._closed = threading.Event()

    @property
    def warnings(self) -> list[str]:
        return [*self._workers.warnings, *self._stage_warnings]

    def close(self) -> None:
        """Make every thread that is waiting in `run_jobs` raise InterruptedError."""
        self._closed.set()

    def run_jobs(
        self,
        stage: Stage[Any],
        inputs: pa.Table,
        output_folder: str,
        audio_cache: DecodedAudioCache | None,
        count_as_computed: bool,
    ) -> tuple[list[pa.Table], list[BaseException]]:
        """Compute a result for every input. Return the index rows of each finished job, and the errors of the others.

        A permanent error cancels the remaining jobs. After a transient error they go on, so that a retry has less
        to do. With `count_as_computed`, the work is added to `computed` and `rates`.
        """
        pickled_stage = PickledStage.from_stage(stage)
        parallel_jobs = self._workers.max_parallel_jobs(pickled_stage)
        finished_by_job: dict[int, int] = {}

        def report_progress(job_number: int, finished: int) -> None:
            self._progress.add(stage.name, finished=finished - finished_by_job.get(job_number, 0))
            finished_by_job[job_number] = finished

        running: dict[Future[JobResult], _JobInfo] = {}
        index_rows: list[pa.Table] = []
        errors: list[BaseException] = []
        try:
            for job, info in self._make_jobs(stage, pickled_stage, inputs, output_folder, audio_cache):
                future = self._workers.submit(job, partial(report_progress, info.number))
                running[future] = info

            while running and not any(is_permanent(error) for error in errors):
                for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    info = running.pop(future)
                    if error := _job_error(future):
                        errors.append(error)
                        continue
                    result = future.result()
                    index_rows.append(result.index)
                    report_progress(info.number, len(result.index))
                    with self._lock:
                        self._stage_warnings |= dict.fromkeys(result.warnings)
                        if count_as_computed:
                            self.computed[stage.name] += len(result.index)
                            self.rates.add(stage, result, info.audio_seconds, parallel_jobs)
                if self._closed.is_set():
                    raise InterruptedError("The run has ended.")
        finally:
            for future in running:
                future.cancel()
            unfinished = len(inputs) - sum(finished_by_job.values())
            self._progress.add(stage.name, started=-unfinished)  # a retry will count them as started again
        return index_rows, errors

    def _make_jobs(
        self,
        stage: Stage[Any],
        pickled_stage: PickledStage,
        inputs: pa.Table,
        output_folder: str,
        audio_cache: DecodedAudioCache | None,
    ) -> Iterator[tuple[Job, _JobInfo]]:
        """Split the inputs into batches, and yield a job for each batch."""
        is_on_gpu = self._workers.is_on_gpu(pickled_stage)
        parallel_jobs = self._workers.max_parallel_jobs(pickled_stage)
        if is_on_gpu:
            batch_rows = list(gpu_batches(stage, inputs, parallel_jobs, self._audio_cache_bytes))
        else:
            batch_rows = list(cpu_batches(stage, inputs, parallel_jobs))

        batch_caches: Sequence[DecodedAudioCache | None] = [None] * len(batch_rows)
        if audio_cache:
            batch_caches = divide_among_batches(audio_cache, inputs, batch_rows)

        columns = _columns_to_send(stage, inputs, has_audio_cache=audio_cache is not None)
        for rows, batch_cache in zip(batch_rows, batch_caches, strict=True):
            number = next(self._job_numbers)
            batch = copy_rows(inputs, rows)
            shard_prefix = f"{output_folder}/{self._run_id}-{number:06d}"
            decode_jobs = []
            if audio_cache and is_on_gpu:
                decode_jobs = plan_decode_jobs(audio_cache, batch.select([*columns, "seconds"]))
            job = Job(pickled_stage, shard_prefix, batch.select(columns), batch_cache, decode_jobs)
            yield job, _JobInfo(number, audio_seconds=pc.sum(batch["seconds"]).as_py() or 0)


def _columns_to_send(stage: Stage[Any], inputs: pa.Table, has_audio_cache: bool) -> list[str]:
    """Return the names of the columns of `inputs` that a worker needs to run the stage."""
    upstream_columns = [name for name in inputs.column_names if name.startswith(_UPSTREAM_COLUMN_PREFIXES)]
    candidates: list[str] = []
    if "audio" in stage.reads:
        candidates += [*AUDIO_COLUMNS, "gain_db"]
        if has_audio_cache:
            candidates += AUDIO_CACHE_COLUMNS
    candidates += [read for read in stage.reads if isinstance(read, str) and read != "audio"]
    return ["key", *upstream_columns, *(name for name in candidates if name in inputs.column_names)]


def _job_error(future: Future[JobResult]) -> BaseException | None:
    if future.cancelled():
        return InterruptedError("The run has ended.")
    return future.exception()
