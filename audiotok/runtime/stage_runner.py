"""Look a stage's results up, and have the workers compute what is lacking, once however many partitions ask."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.audio.decode import DECODER_REASONS
from audiotok.audio.decoded_cache import DecodedAudioCache
from audiotok.errors import FileChanged, is_permanent
from audiotok.io import files
from audiotok.io.array_cells import is_array
from audiotok.io.scratch_tables import with_columns
from audiotok.runtime.audio_cache_space import AudioCacheSpace, divide_among_batches, plan_decode_jobs
from audiotok.runtime.progress import Progress
from audiotok.runtime.rates import StageRates
from audiotok.runtime.stage_inputs import copy_rows, cpu_batches, drop_duplicate_keys, gpu_batches, result_keys
from audiotok.runtime.workers.base import Workers
from audiotok.runtime.workers.jobs import AUDIO_CACHE_COLUMNS, AUDIO_COLUMNS, Job, JobResult, PickledStage
from audiotok.stages.base import Stage, StageOutput
from audiotok.store.result_index import ResultIndex

_FAILED_READS = ["System error.", "Input/output error"]  # in the decoders' words
# Earlier releases said this, too, of a whole WAV file whose header counts its own bytes.
_PERHAPS_WHOLE = r"^by its own framing the file lacks \d{1,4} bytes"


def results_folder(stage: Stage[Any]) -> str:
    return f"results/{stage.kind}-{stage.fingerprint}"


def index_file_name(stage: Stage[Any]) -> str:
    return f"index-{stage.kind}-{stage.fingerprint}.parquet"


@dataclass(eq=False)
class _Claim:
    """Keys that one partition has handed to the workers."""

    keys: pa.ChunkedArray
    ended: threading.Event = field(default_factory=threading.Event)


@dataclass
class _Folder:
    """The state of one folder of results. All of it is under `lock`."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    index: ResultIndex | None = None
    is_stale: bool = False  # a failed job may have left shards that the index lacks
    claims: list[_Claim] = field(default_factory=list)


class StageRunner:
    """Any thread may use it. A table of inputs has a `key`, `wanted`, `seconds`, and the columns that a job needs."""

    def __init__(
        self,
        store: str,
        output: str,
        scratch: str,
        run_id: str,
        workers: Workers,
        progress: Progress,
        stashing: AudioCacheSpace,
    ) -> None:
        """New shards go under `output`, which is the store unless the run is dry."""
        self.progress, self.audio_cache_space = progress, stashing
        self.rates = StageRates(store)
        self.computed: Counter[str] = Counter()  # inputs, by stage
        self._store, self._output, self._scratch = store, output, scratch
        self._run_id = run_id
        self._workers = workers
        self._folders: dict[str, _Folder] = defaultdict(_Folder)
        self._shortcuts_of: dict[Stage[Any], list[Stage[Any]]] = {}
        self._said: dict[str, None] = {}  # by the stages, in the workers
        self._job_numbers = count(1)
        self._lock = threading.Lock()
        self._ended = threading.Event()

    @property
    def warnings(self) -> list[str]:
        damaged = [uri for folder in self._folders.values() if folder.index for uri in folder.index.newly_damaged]
        healed = [
            f"Damaged shards, whose results are computed again: {len(damaged):,}, such as {it}." for it in damaged[:1]
        ]
        return [*healed, *self._workers.warnings, *self._said]

    def close(self) -> None:
        self._ended.set()

    def save(self) -> None:
        """What spares the next run time: the indexes, and the rates."""
        for folder in self._folders.values():
            if folder.index:
                folder.index.save()
        self.rates.save()

    @cached_property
    def _stored(self) -> set[str]:
        return {f"results/{name}" for name in files.list_names(f"{self._store}/results")}

    def has_stored_results(self, stage: Stage[Any]) -> bool:
        """Whether the store had results of this stage, or of one that they can be cut from, when first asked."""
        return results_folder(stage) in self._stored or bool(self._shortcuts(stage))

    def _shortcuts(self, stage: Stage[Any]) -> list[Stage[Any]]:
        if stage not in self._shortcuts_of:
            stored = (
                it for it in stage.shortcuts() if self._stored >= {results_folder(of.stage) for of in _outputs(it)}
            )
            self._shortcuts_of[stage] = list(stored)
        return self._shortcuts_of[stage]

    def _folder(self, stage: Stage[Any]) -> _Folder:
        with self._lock:
            return self._folders[results_folder(stage)]

    def _index(self, stage: Stage[Any], folder: _Folder) -> ResultIndex:
        if folder.index is None:
            shards, saved = f"{self._store}/{results_folder(stage)}", f"{self._store}/cache/{index_file_name(stage)}"
            folder.index = ResultIndex(shards, saved, stage.schema, self._scratch, heal=self._output == self._store)
        elif folder.is_stale:
            folder.index.refresh()
        folder.is_stale = False
        return folder.index

    def find(self, stage: Stage[Any], keys: pa.ChunkedArray) -> pa.Table:
        """For each key: its `reason` and `detail` or its values, and its `shard` and `shard_row`; or else nulls."""
        with (folder := self._folder(stage)).lock:
            return self._index(stage, folder).find(keys)

    def find_missing(self, stage: Stage[Any], inputs: pa.Table, forced: bool) -> tuple[pa.Table, pa.ChunkedArray]:
        """Give what is stored, and for each input whether `supply` would compute it."""
        found = self.find(stage, inputs["key"])
        lacking = self._lacking(stage, inputs, found, forced)
        for shortcut in () if forced else self._shortcuts(stage):
            lacking = pc.and_not(lacking, self._with_outputs(shortcut, inputs)["wanted"])
        return found, lacking

    def get_or_compute(
        self,
        stage: Stage[Any],
        inputs: pa.Table,
        recompute: bool,
        stash: DecodedAudioCache | None = None,
        records: int = 0,
    ) -> tuple[pa.Table, int]:
        """As `find`, but with a result for every wanted input. Also gives how many it computed.

        With `forced`, results from before this run do not count. The progress bar learns that so many `records` have
        reached the stage, but only once it is known how much work they bring.
        """
        for shortcut in () if recompute else self._shortcuts(stage):
            self._fill(shortcut, self._with_outputs(shortcut, inputs), recompute, counts=False)
        return self._fill(
            stage, self._with_outputs(stage, inputs), recompute, counts=True, stash=stash, records=records
        )

    def _with_outputs(self, stage: Stage[Any], inputs: pa.Table) -> pa.Table:
        """Add the outputs that a stage reads, or of arrays, where they lie. An input that lacks one is not wanted."""
        for nth, output in enumerate(stage.reads):
            if isinstance(output, StageOutput):
                found = self.find(output.stage, result_keys(output.stage, inputs))
                homes = pc.if_else(pc.starts_with(found["shard"], self._run_id), self._output, self._store)
                shards = pc.binary_join_element_wise(homes, results_folder(output.stage), found["shard"], "/")
                wanted = pc.and_(inputs["wanted"], pc.and_(shards.is_valid(), found["reason"].is_null()))
                places = {f"shard_{nth}": shards, f"row_{nth}": found["shard_row"]}
                if not is_array(output.stage.schema.field(output.field)):
                    places = {f"value_{nth}": found[output.field]}
                inputs = with_columns(inputs, {"wanted": wanted, **places})
        return inputs

    def _lacking(self, stage: Stage[Any], inputs: pa.Table, found: pa.Table, forced: bool) -> pa.ChunkedArray:
        """An earlier run's fault does not count if it was of the moment. The first release stored some such."""
        passing = pa.array([FileChanged.REASON, *(() if stage.guards_decoder else DECODER_REASONS)])
        doubted = pc.or_(pc.is_in(found["reason"], passing), pc.is_in(found["detail"], pa.array(_FAILED_READS)))
        doubted = pc.or_(doubted, pc.match_substring_regex(found["detail"], _PERHAPS_WHOLE).fill_null(False))
        stands = pc.or_(pc.greater(found["shard"], self._run_id), pc.invert(pc.or_(doubted, forced)))
        return pc.and_not(inputs["wanted"], stands.fill_null(False))

    def _fill(
        self,
        stage: Stage[Any],
        inputs: pa.Table,
        forced: bool,
        counts: bool,
        stash: DecodedAudioCache | None = None,
        records: int = 0,
    ) -> tuple[pa.Table, int]:
        folder, computed = self._folder(stage), 0
        arrived = {"seen": records, "inputs": inputs["wanted"].combine_chunks().true_count} if records else {}
        while True:
            with folder.lock:
                found = self._index(stage, folder).find(inputs["key"])
                if not len(lacking := inputs.filter(self._lacking(stage, inputs, found, forced))):
                    self.progress.add(stage.name, **arrived)
                    return found, computed
                lacking, awaited = drop_duplicate_keys(lacking), []
                for other in folder.claims:
                    if pc.any(theirs := pc.is_in(lacking["key"], other.keys)).as_py():
                        lacking = lacking.filter(pc.invert(theirs))
                        awaited.append(other)
                folder.claims.append(claim := _Claim(lacking["key"]))
            self.progress.add(stage.name, started=len(lacking), **arrived)
            arrived = {}
            try:
                if len(lacking):
                    self._run(stage, folder, lacking, counts, stash)
                    computed += len(lacking)
            except BaseException:
                folder.is_stale = True
                raise
            finally:
                with folder.lock:
                    folder.claims.remove(claim)
                claim.ended.set()
            for other in awaited:  # if it failed, the next round claims its keys
                other.ended.wait()

    def _jobs(
        self, stage: Stage[Any], inputs: pa.Table, stash: DecodedAudioCache | None
    ) -> Iterator[tuple[int, Job, float]]:
        """Each with its number, and its seconds of audio."""
        packed = PickledStage.from_stage(stage)
        on_gpu = self._workers.is_on_gpu(packed)
        slots = self._workers.max_parallel_jobs(packed)
        parts = list(
            gpu_batches(stage, inputs, slots, self.audio_cache_space.bytes_per_partition)
            if on_gpu
            else cpu_batches(stage, inputs, slots)
        )
        sent = ["key", *(name for name in inputs.column_names if name.startswith(("shard_", "row_", "value_")))]
        asked = [*AUDIO_COLUMNS, "gain_db", *(AUDIO_CACHE_COLUMNS if stash else ())] * ("audio" in stage.reads)
        sent += [name for name in (*asked, *stage.reads) if name in inputs.column_names and name != "audio"]
        for rows, share in zip(
            parts, divide_among_batches(stash, inputs, parts) if stash else [None] * len(parts), strict=True
        ):
            number, batch = next(self._job_numbers), copy_rows(inputs, rows)
            prefix = f"{self._output}/{results_folder(stage)}/{self._run_id}-{number:06d}"
            ahead = plan_decode_jobs(stash, batch.select([*sent, "seconds"])) if stash and on_gpu else []
            yield number, Job(packed, prefix, batch.select(sent), share, ahead), pc.sum(batch["seconds"]).as_py() or 0

    def _run(
        self, stage: Stage[Any], folder: _Folder, inputs: pa.Table, counts: bool, stash: DecodedAudioCache | None
    ) -> None:
        """A fault that may pass is raised once the other jobs have ended, so that the next attempt has less to do."""
        workers = self._workers.max_parallel_jobs(PickledStage.from_stage(stage))
        finished: dict[int, int] = {}  # by job

        def report(job: int, count: int) -> None:
            self.progress.add(stage.name, finished=count - finished.get(job, 0))
            finished[job] = count

        running: dict[Future[JobResult], tuple[int, float]] = {}
        indexes: list[pa.Table] = []
        faults: list[BaseException] = []
        try:
            for number, job, seconds in self._jobs(stage, inputs, stash):
                running[self._workers.submit(job, partial(report, number))] = number, seconds
            while running and not any(map(is_permanent, faults)):
                for future in wait(running, 0.5, FIRST_COMPLETED).done:
                    number, seconds = running.pop(future)
                    if fault := InterruptedError("The run has ended.") if future.cancelled() else future.exception():
                        faults.append(fault)
                        continue
                    indexes.append((done := future.result()).index)
                    report(number, len(done.index))
                    with self._lock:
                        self._said |= dict.fromkeys(done.warnings)
                        if counts:
                            self.computed[stage.name] += len(done.index)
                            self.rates.add(stage, done, seconds, workers)
                if self._ended.is_set():
                    raise InterruptedError("The run has ended.")
        finally:
            for future in running:
                future.cancel()
            self.progress.add(stage.name, started=sum(finished.values()) - len(inputs))
        with folder.lock:
            self._index(stage, folder).add(indexes)
        if faults:
            raise next(filter(is_permanent, faults), faults[0])


def _outputs(stage: Stage[Any]) -> list[StageOutput]:
    return [it for it in stage.reads if isinstance(it, StageOutput)]
