"""Turn a stage's inputs into jobs, send the jobs to the workers, and wait for them.

A job is one stage on one batch of inputs. The worker writes the job's results to shards (Parquet files) itself, and
sends back only the index rows: each result's key, scalar values and location.

A stage computes one result for each clip or caption, such as a clip's tokens. `inputs` is a table with one row for each
clip or caption. Its column `key` is the hash under which the result is stored, and `seconds` is the length of the
audio. The other columns hold what the stage reads.
"""

import itertools
import re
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
_UPSTREAM_COLUMN = re.compile(r"(shard|row|value)_\d+")  # the columns that carry the outputs of other stages


class _JobInfo(NamedTuple):
    number: int  # unique within the run
    audio_seconds: float


class JobDispatcher:
    """The object that runs the jobs of one run, and counts their work. It is thread-safe."""

    def __init__(self, run_id: str, workers: Workers, progress: Progress, audio_cache_bytes: int, store: str) -> None:
        """Set up the counters of one run.

        `audio_cache_bytes` is how much decoded audio may be cached for one partition (a slice of the corpus). It limits
        the size of GPU batches. `store` is the URI of the folder where the speeds of past runs are saved.
        """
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
        """Return the workers' warnings, followed by each distinct warning that a finished job reported."""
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

        A permanent error (one that a retry would repeat) cancels the remaining jobs. After any other error they
        continue, so that a retry has less to do. The progress display is always updated. With `count_as_computed`,
        the work is also added to `computed` and `rates`. Raise InterruptedError if `close` is called meanwhile.
        """
        pickled_stage = PickledStage.from_stage(stage)
        parallel_jobs = self._workers.max_parallel_jobs(pickled_stage)
        finished_count_by_job: dict[int, int] = {}

        def report_progress(job_number: int, finished: int) -> None:
            """Take a job's total of finished inputs, and add to the display those that it has not yet counted."""
            self._progress.add(stage.name, finished=finished - finished_count_by_job.get(job_number, 0))
            finished_count_by_job[job_number] = finished

        info_by_running_future: dict[Future[JobResult], _JobInfo] = {}
        index_rows: list[pa.Table] = []
        errors: list[BaseException] = []
        try:
            for job, job_info in self._make_jobs(stage, pickled_stage, inputs, output_folder, audio_cache):
                future = self._workers.submit(job, partial(report_progress, job_info.number))
                info_by_running_future[future] = job_info

            while info_by_running_future and not any(is_permanent(error) for error in errors):
                for future in wait(info_by_running_future, _POLL_SECONDS, FIRST_COMPLETED).done:
                    job_info = info_by_running_future.pop(future)
                    if error := _job_error(future):
                        errors.append(error)
                        continue
                    job_result = future.result()
                    index_rows.append(job_result.index)
                    report_progress(job_info.number, len(job_result.index))
                    with self._lock:
                        self._stage_warnings |= dict.fromkeys(job_result.warnings)
                        if count_as_computed:
                            self.computed[stage.name] += len(job_result.index)
                            self.rates.add(stage, job_result, job_info.audio_seconds, parallel_jobs)
                if self._closed.is_set():
                    raise InterruptedError("The run has ended.")
        finally:
            for future in info_by_running_future:
                future.cancel()
            unfinished = len(inputs) - sum(finished_count_by_job.values())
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
        """Split the inputs into batches, and yield for each batch its job, with the job's number and seconds of audio.

        Each job gets a share of the space in `audio_cache`, and a unique prefix for the names of its shards. A GPU job
        also gets decode jobs, with which the CPU workers put its audio in the cache before it starts.
        """
        is_on_gpu = self._workers.is_on_gpu(pickled_stage)
        parallel_jobs = self._workers.max_parallel_jobs(pickled_stage)
        if is_on_gpu:
            batch_slices = list(gpu_batches(stage, inputs, parallel_jobs, self._audio_cache_bytes))
        else:
            batch_slices = list(cpu_batches(stage, inputs, parallel_jobs))

        batch_caches: Sequence[DecodedAudioCache | None] = [None] * len(batch_slices)
        if audio_cache:
            batch_caches = divide_among_batches(audio_cache, inputs, batch_slices)

        column_names = _columns_to_send(stage, inputs, has_audio_cache=audio_cache is not None)
        for rows, batch_cache in zip(batch_slices, batch_caches, strict=True):
            job_number = next(self._job_numbers)
            batch = copy_rows(inputs, rows)
            shard_prefix = f"{output_folder}/{self._run_id}-{job_number:06d}"
            decode_jobs = []
            if audio_cache and is_on_gpu:
                decode_jobs = plan_decode_jobs(audio_cache, batch.select([*column_names, "seconds"]), stage)
            job = Job(pickled_stage, shard_prefix, batch.select(column_names), batch_cache, decode_jobs)
            yield job, _JobInfo(job_number, audio_seconds=pc.sum(batch["seconds"]).as_py() or 0)


def _columns_to_send(stage: Stage[Any], inputs: pa.Table, has_audio_cache: bool) -> list[str]:
    """Return the names of the columns of `inputs` that a worker needs to run the stage.

    These are `key`, the outputs of other stages, and the audio's location or the captions if the stage reads them.
    """
    upstream_columns = [name for name in inputs.column_names if _UPSTREAM_COLUMN.fullmatch(name)]
    candidates: list[str] = []
    if "audio" in stage.reads:
        candidates += [*AUDIO_COLUMNS, "gain_db"]
        if has_audio_cache:
            candidates += AUDIO_CACHE_COLUMNS
    # The other strings in `stage.reads`, such as "caption", are also the names of their columns.
    candidates += [input_kind for input_kind in stage.reads if isinstance(input_kind, str) and input_kind != "audio"]
    return ["key", *upstream_columns, *(name for name in candidates if name in inputs.column_names)]


def _job_error(future: Future[JobResult]) -> BaseException | None:
    """Return a finished job's exception, an InterruptedError if it was cancelled, or None if it succeeded."""
    if future.cancelled():
        return InterruptedError("The run has ended.")
    return future.exception()
