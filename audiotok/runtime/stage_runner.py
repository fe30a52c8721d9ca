"""Look a stage's results up in the store, and have the workers compute those that are missing.

A stage is a function from one input (a clip or a caption) to one result. The store keeps results in shards (Parquet
files), under a key that is made from the input's content. A run works on several partitions of the corpus at once,
each in its own thread. A key that two partitions need is still computed only once.

A table of `inputs` has these columns, and whichever others the stage's jobs need:

- `key`: the key of the input's result.
- `wanted`: True if the input needs a result. The other inputs are only looked up.
- `seconds`: the length of the audio, or null if it is not known.

Terms:

- The store is the folder that holds the stages' results and the published datasets.
- A partition is a slice of the corpus that fits in memory.
- A stage's fingerprint is a hash of everything that defines its results, such as its settings and model.
- An index is a table that maps each stored key of one stage to its shard, its row there, and its scalar values.
- A shortcut is a cheap stage that derives another stage's results from output that is already stored.
- A claim is a set of keys that one thread is computing now.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from audiotok.audio.decode import DECODER_REASONS
from audiotok.audio.decoded_cache import DecodedAudioCache
from audiotok.errors import FileChanged, is_permanent
from audiotok.io import files
from audiotok.io.array_cells import is_array
from audiotok.io.scratch_tables import with_columns
from audiotok.runtime.audio_cache_space import AudioCacheSpace
from audiotok.runtime.job_dispatcher import JobDispatcher
from audiotok.runtime.progress import Progress
from audiotok.runtime.stage_inputs import drop_duplicate_keys, result_keys
from audiotok.runtime.workers.base import Workers
from audiotok.stages.base import Stage, StageOutput
from audiotok.store.recompute_markers import mark_as_recomputed
from audiotok.store.result_index import ResultIndex
from audiotok.store.shards import RowReader

# The messages that the decoders give when the disk or the network fails.
_READ_ERROR_DETAILS = ["System error.", "Input/output error"]
# Older stores also have this rejection for complete WAV files whose header counts its own bytes.
_FALSE_TRUNCATION_PATTERN = r"^by its own framing the file lacks \d{1,4} bytes"


def results_folder(stage: Stage[Any]) -> str:
    """Return the folder of a stage's shards, relative to the store."""
    return f"results/{stage.kind}-{stage.fingerprint}"


def index_file_name(stage: Stage[Any]) -> str:
    """Return the name of a stage's saved index in the store's `cache` folder."""
    return f"index-{stage.kind}-{stage.fingerprint}.parquet"


@dataclass(eq=False)
class _Claim:
    """A set of keys that one partition is computing now. Other partitions wait for these keys."""

    keys: pa.ChunkedArray
    released: threading.Event = field(default_factory=threading.Event)


@dataclass
class _ResultsFolderState:
    """The index of one folder of results, and the claims on its keys. Hold `lock` to use the other fields."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    index: ResultIndex | None = None  # opened on first use
    is_stale: bool = False  # a failed job may have left shards that are not in the index
    claims: list[_Claim] = field(default_factory=list)


class StageRunner:
    """The object that finds or computes the results of every stage in one run. It is thread-safe."""

    def __init__(
        self,
        store: str,
        output: str,
        scratch: str,
        run_id: str,
        workers: Workers,
        progress: Progress,
        audio_cache_space: AudioCacheSpace,
    ) -> None:
        """Read results from `store`, and write new shards under `output`. The two differ only in a dry run."""
        self.progress = progress
        self.audio_cache_space = audio_cache_space
        self._dispatcher = JobDispatcher(run_id, workers, progress, audio_cache_space.bytes_per_partition, store)
        self.rates = self._dispatcher.rates
        self.computed = self._dispatcher.computed  # how many inputs were computed, by stage name
        self._store = store
        self._output = output
        self._scratch = scratch
        self._run_id = run_id
        self._folders: dict[str, _ResultsFolderState] = defaultdict(_ResultsFolderState)
        self._folders_lock = threading.Lock()
        self._shortcuts_by_stage: dict[tuple[str, str], list[Stage[Any]]] = {}  # by name and fingerprint

    @property
    def warnings(self) -> list[str]:
        """Return the warnings about damaged shards, followed by those of the workers and the stages."""
        damaged = [uri for folder in self._folders.values() if folder.index for uri in folder.index.newly_damaged]
        warnings = []
        if damaged:
            warnings.append(
                f"Damaged shards, whose results are computed again: {len(damaged):,}, such as {damaged[0]}."
            )
        return warnings + self._dispatcher.warnings

    def close(self) -> None:
        """Make every thread that is waiting for jobs raise InterruptedError."""
        self._dispatcher.close()

    def save(self) -> None:
        """Write the indexes and the measured speeds to the store, for the next run to use."""
        for folder in self._folders.values():
            if folder.index:
                folder.index.save()
        self.rates.save()

    def has_stored_results(self, stage: Stage[Any]) -> bool:
        """Return True if the store had results of this stage at the start, or results to derive them from."""
        return results_folder(stage) in self._stored_folders or bool(self._usable_shortcuts(stage))

    def find(self, stage: Stage[Any], keys: pa.ChunkedArray) -> pa.Table:
        """Return one row for each key. The row is all null if no result is stored.

        A row has the result's location (`shard` and `shard_row`). It also has either the result's scalar values or,
        if the stage rejected the input, a `reason` and a `detail`.
        """
        folder = self._folder_state(stage)
        with folder.lock:
            return self._current_index(stage, folder).find(keys)

    def read_arrays(self, stage: Stage[Any], stored: pa.Table, field: str) -> list[NDArray[Any]]:
        """Return one array field of each result. `stored` has rows from `find`, of which none is null or rejected."""
        reader = RowReader()
        locations = zip(
            self._shard_uris(stage, stored["shard"]).to_pylist(), stored["shard_row"].to_pylist(), strict=True
        )
        return [reader.array(shard, row, field) for shard, row in locations]

    def find_missing(self, stage: Stage[Any], inputs: pa.Table, recompute: bool) -> tuple[pa.Table, pa.ChunkedArray]:
        """Return the stored results, and a mask of the inputs that `get_or_compute` would compute."""
        stored = self.find(stage, inputs["key"])
        is_missing = self._needs_compute(stage, inputs, stored, recompute)
        if not recompute:
            for shortcut in self._usable_shortcuts(stage):
                can_be_derived = self._shortcut_inputs(shortcut, inputs)["wanted"]
                is_missing = pc.and_not(is_missing, can_be_derived)
        return stored, is_missing

    def get_or_compute(
        self,
        stage: Stage[Any],
        inputs: pa.Table,
        recompute: bool,
        audio_cache: DecodedAudioCache | None = None,
        record_count: int = 0,
    ) -> tuple[pa.Table, int]:
        """Compute the missing results. Return the table that `find` then gives, and how many inputs were computed.

        Shortcuts run first, and what they derive is not counted. With `recompute`, results of earlier runs are ignored
        and no shortcut runs. `record_count` is only for the progress display: it is how many ingested records (rows of
        the corpus) these inputs come from.
        """
        if not recompute:
            self.derive_by_shortcuts(stage, inputs)
        return self._compute_missing(
            stage,
            self._add_upstream_outputs(stage, inputs),
            recompute=recompute,
            audio_cache=audio_cache,
            record_count=record_count,
        )

    def derive_by_shortcuts(self, stage: Stage[Any], inputs: pa.Table) -> None:
        """Store each wanted result that one of the stage's shortcuts can derive. The stage itself does not run."""
        for shortcut in self._usable_shortcuts(stage):
            self._compute_missing(shortcut, self._shortcut_inputs(shortcut, inputs), is_shortcut=True)

    @cached_property
    def _stored_folders(self) -> set[str]:
        """Return the folders of results that the store had when this was first read, as `results_folder` names them."""
        return {f"results/{name}" for name in files.list_names(f"{self._store}/results")}

    def _usable_shortcuts(self, stage: Stage[Any]) -> list[Stage[Any]]:
        """Return the stage's shortcuts whose own inputs are in the store.

        A shortcut is a cheap stage that derives the same results from another stage's stored output.
        """
        name_and_fingerprint = (stage.name, stage.fingerprint)
        if name_and_fingerprint not in self._shortcuts_by_stage:
            usable_shortcuts = []
            for shortcut in stage.shortcuts():
                needed_folders = {
                    results_folder(read.stage) for read in shortcut.reads if isinstance(read, StageOutput)
                }
                if needed_folders <= self._stored_folders:
                    usable_shortcuts.append(shortcut)
            self._shortcuts_by_stage[name_and_fingerprint] = usable_shortcuts
        return self._shortcuts_by_stage[name_and_fingerprint]

    def _shortcut_inputs(self, shortcut: Stage[Any], inputs: pa.Table) -> pa.Table:
        """Return the inputs, with `wanted` true only where the shortcut can derive a result that is not yet stored."""
        # Results that are already derived are left out, because `accepts` may be slow.
        is_underived = self.find(shortcut, inputs["key"])["shard"].is_null()
        inputs = with_columns(inputs, {"wanted": pc.and_(inputs["wanted"], is_underived)})
        inputs = self._add_upstream_outputs(shortcut, inputs)
        is_accepted = shortcut.accepts(inputs).fill_null(False)
        return with_columns(inputs, {"wanted": pc.and_(inputs["wanted"], is_accepted)})

    def _folder_state(self, stage: Stage[Any]) -> _ResultsFolderState:
        """Return the index, claims and lock for this stage's folder of results. The state is created on first use."""
        with self._folders_lock:
            return self._folders[results_folder(stage)]

    def _current_index(self, stage: Stage[Any], folder: _ResultsFolderState) -> ResultIndex:
        """Return the folder's index, after opening or refreshing it if needed. The caller holds `folder.lock`."""
        if folder.index is None:
            shards_uri = f"{self._store}/{results_folder(stage)}"
            index_uri = f"{self._store}/cache/{index_file_name(stage)}"
            may_write_to_store = self._output == self._store
            folder.index = ResultIndex(shards_uri, index_uri, stage.schema, self._scratch, heal=may_write_to_store)
        elif folder.is_stale:
            folder.index.refresh()
        folder.is_stale = False
        return folder.index

    def _add_upstream_outputs(self, stage: Stage[Any], inputs: pa.Table) -> pa.Table:
        """Add columns for the outputs of other stages that `stage` reads.

        A scalar output becomes `value_N`, where N is its position in `stage.reads`. An array stays in its shard, and
        `shard_N` and `row_N` say where. An input is no longer wanted if such an output is missing or was rejected.
        """
        for position, stage_output in enumerate(stage.reads):
            if not isinstance(stage_output, StageOutput):
                continue
            upstream_results = self.find(stage_output.stage, result_keys(stage_output.stage, inputs))
            has_output = pc.and_(upstream_results["shard"].is_valid(), upstream_results["reason"].is_null())
            new_columns = {"wanted": pc.and_(inputs["wanted"], has_output)}
            if is_array(stage_output.stage.schema.field(stage_output.field)):
                new_columns[f"shard_{position}"] = self._shard_uris(stage_output.stage, upstream_results["shard"])
                new_columns[f"row_{position}"] = upstream_results["shard_row"]
            else:
                new_columns[f"value_{position}"] = upstream_results[stage_output.field]
            inputs = with_columns(inputs, new_columns)
        return inputs

    def _shard_uris(self, stage: Stage[Any], shard_names: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return each shard's full URI. This run's shards are under its output folder, and others are in the store."""
        is_from_this_run = pc.starts_with(shard_names, self._run_id)
        roots = pc.if_else(is_from_this_run, self._output, self._store)
        return pc.binary_join_element_wise(roots, results_folder(stage), shard_names, "/")

    def _needs_compute(self, stage: Stage[Any], inputs: pa.Table, stored: pa.Table, recompute: bool) -> pa.ChunkedArray:
        """Return a mask of the wanted inputs that have no usable stored result.

        `stored` is what `find` gave for the inputs. A result of this run or a later one is always usable. An older
        result is usable unless `recompute` is set, or it is a rejection that may not happen again, or an earlier
        `recompute` may have replaced it with a result that is now lost.
        """
        index = self._folder_state(stage).index
        assert index  # Finding `stored` opened it.
        may_be_replaced = pc.less(stored["shard"], index.oldest_trusted_run)
        # A shard's name starts with its run's id, and ids sort by time. The mask is null where nothing is stored.
        is_from_this_run_or_later = pc.greater(stored["shard"], self._run_id)
        ignore_if_older = pc.or_(pc.or_(_may_be_transient_error(stage, stored), may_be_replaced), recompute)
        is_usable = pc.or_(is_from_this_run_or_later, pc.invert(ignore_if_older))
        return pc.and_not(inputs["wanted"], is_usable.fill_null(False))

    def _compute_missing(
        self,
        stage: Stage[Any],
        inputs: pa.Table,
        *,
        recompute: bool = False,
        is_shortcut: bool = False,
        audio_cache: DecodedAudioCache | None = None,
        record_count: int = 0,
    ) -> tuple[pa.Table, int]:
        """Compute or wait for results until every wanted input has one. Return them, and the count computed here.

        Each pass of the loop looks the inputs up, claims and computes the missing keys that no other thread has
        claimed, and waits for the other threads' keys. The loop ends when a lookup finds nothing missing.

        A thread releases its own claim before it waits for another's, so two threads never wait for each other.
        """
        folder = self._folder_state(stage)
        computed_count = 0
        pending_progress_counts: dict[str, int] = {}  # counts to give the progress display, once
        if record_count:
            pending_progress_counts = {"seen": record_count, "inputs": inputs["wanted"].combine_chunks().true_count}

        while True:
            with folder.lock:
                stored_results = self._current_index(stage, folder).find(inputs["key"])
                missing_inputs = inputs.filter(self._needs_compute(stage, inputs, stored_results, recompute))
                if not len(missing_inputs):
                    self.progress.add(stage.name, **pending_progress_counts)
                    return stored_results, computed_count
                unclaimed_inputs, other_claims = _exclude_claimed(drop_duplicate_keys(missing_inputs), folder.claims)
                own_claim = _Claim(unclaimed_inputs["key"])
                folder.claims.append(own_claim)

            self.progress.add(stage.name, started=len(unclaimed_inputs), **pending_progress_counts)
            pending_progress_counts = {}
            try:
                if len(unclaimed_inputs):
                    self._compute_and_index(stage, folder, unclaimed_inputs, audio_cache, is_shortcut, recompute)
                    computed_count += len(unclaimed_inputs)
            except BaseException:
                folder.is_stale = True
                raise
            finally:
                with folder.lock:
                    folder.claims.remove(own_claim)
                own_claim.released.set()

            for claim in other_claims:  # if its partition failed, the next pass of this loop claims its keys
                claim.released.wait()

    def _compute_and_index(
        self,
        stage: Stage[Any],
        folder: _ResultsFolderState,
        inputs: pa.Table,
        audio_cache: DecodedAudioCache | None,
        is_shortcut: bool,
        recompute: bool,
    ) -> None:
        """Run jobs for all of `inputs`, and add the results of those that succeed to the index.

        If any job failed, then raise one error: a permanent one (which a retry would repeat) if there is one.
        """
        output_folder = f"{self._output}/{results_folder(stage)}"
        new_index_rows, errors = self._dispatcher.run_jobs(
            stage, inputs, output_folder, audio_cache, count_as_computed=not is_shortcut
        )
        if recompute:
            for shard in {name for rows in new_index_rows for name in rows["shard"].unique().to_pylist()}:
                mark_as_recomputed(f"{output_folder}/{shard}")
        with folder.lock:
            self._current_index(stage, folder).add(new_index_rows)
        if errors:
            permanent_errors = [error for error in errors if is_permanent(error)]
            raise (permanent_errors or errors)[0]


def _may_be_transient_error(stage: Stage[Any], stored: pa.Table) -> pa.ChunkedArray:
    """Return a mask of the rows of `stored` that are rejections which a second attempt may not repeat.

    These are a file that changed while it was read, a failed read, and a file that was wrongly judged truncated. Stores
    from earlier releases hold such rejections. `stored` has the columns `reason` and `detail`.
    """
    transient_reasons = [FileChanged.REASON]
    # `guards_decoder` marks the first stage to decode a clip. For any later stage, the same bytes have already been
    # decoded once, so a decoder error means a failed read.
    if not stage.guards_decoder:
        transient_reasons.extend(DECODER_REASONS)
    has_transient_reason = pc.is_in(stored["reason"], pa.array(transient_reasons))
    is_read_error = pc.is_in(stored["detail"], pa.array(_READ_ERROR_DETAILS))
    may_be_complete = pc.match_substring_regex(stored["detail"], _FALSE_TRUNCATION_PATTERN).fill_null(False)
    return pc.or_(pc.or_(has_transient_reason, is_read_error), may_be_complete)


def _exclude_claimed(inputs: pa.Table, claims: list[_Claim]) -> tuple[pa.Table, list[_Claim]]:
    """Return the inputs whose keys are in none of the claims, and the claims that hold the other keys."""
    overlapping_claims = []
    for claim in claims:
        is_claimed = pc.is_in(inputs["key"], claim.keys)
        if pc.any(is_claimed).as_py():
            inputs = inputs.filter(pc.invert(is_claimed))
            overlapping_claims.append(claim)
    return inputs, overlapping_claims
