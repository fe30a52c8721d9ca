"""The probe step: hash and measure the audio of each record in a partition, and cut recordings into fixed windows.

A record is one use of a piece of audio. The step gives each record two hashes. `digest` is the hash of its file.
`content` also covers the span and the channel that the record selects, and is the key of its results in later stages.
The `verdict` column holds the reason for rejecting a record, and is null while the record is accepted.

- A *partition* is a slice of the corpus that fits in memory. Its columns are spread over several scratch files.
- A *source* is one of the recipe's inputs, such as a table or a folder.
- A *span* is the part of a file from `start_s` to `end_s`. If `in_samples` is true, those two count samples.
- A *window* is a span of the fixed length `window_s`. `position` is a record's place in the corpus.
- A *stage* is a computation whose results are stored under a *key*, which is a hash of its input. A table of results
  has one row for each input. `result_rejections` turns the failures in such a table into a `verdict` column.
- A record is `ready_made` if its file holds tokens from another program, and not audio.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import field, frozen
from numpy.typing import NDArray

from audiotok.audio.decoded_cache import FILE_BYTES_SUBFOLDER, DecodedAudioCache
from audiotok.ingest.read_sources import SPAN_SUFFIX_SQL, IngestedPartition
from audiotok.ingest.sidecars import SidecarFinder
from audiotok.ingest.unused_sidecars import unused_beside_recordings
from audiotok.io.counted_warnings import CountedWarning, count_warnings
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import Table, with_columns, write_columns
from audiotok.runtime.audio_cache_space import clear_cache_subfolder
from audiotok.runtime.run_stage_group import result_locations, result_rejections
from audiotok.runtime.stage_runner import StageRunner
from audiotok.runtime.workers.jobs import AUDIO_COLUMNS
from audiotok.stages.base import Stage
from audiotok.steps.probe.probe_stages import Digest, HeaderProbe, Probe
from audiotok.steps.probe.ready_made_tokens import ReadyMadeTokens
from audiotok.store.content_keys import apply_repairs_to_keys, compute_content_keys

LONG_COLUMNS_BYTES = 1000  # a record's `extras` (the other columns of its table, as JSON) are long above this size
# This is the key of a file's digest. `mark` is the file's modification time or ETag.
FILE_KEY_SQL = "CASE WHEN path IS NOT NULL THEN md5(concat_ws(chr(0), path, cell, size, mark)) END"
_NORMALIZED_SPAN_SQL = """
    if(in_samples, round(start_s / sample_rate, 9), start_s) AS start_s,
    if(in_samples, round(end_s / sample_rate, 9), end_s) AS end_s,
    if(channels = 1, NULL, channel) AS channel"""
# Subtracting 1e-9 stops a rounding error from adding an empty last window.
_WINDOW_COUNT_SQL = """
    CASE WHEN verdict IS NULL AND window_s > 0 THEN greatest(ceil(seconds / window_s - 1e-9), 1) ELSE 0 END::BIGINT"""
_WINDOW_TIMES_SQL = """
    round(window_index * window_s, 9) AS window_start,
    least(round((window_index + 1) * window_s, 9), seconds) AS window_end"""
_REPLACE_SPAN_SQL = """
    * REPLACE (coalesce(new_start, start_s) AS start_s, if(new_start IS NULL, end_s, new_end) AS end_s)"""
_ADD_SPAN_TO_ID_SQL = f"""
    * EXCLUDE (new_start, new_end) REPLACE (if(new_start IS NULL, id, id || {SPAN_SUFFIX_SQL}) AS id)"""


@dataclass(frozen=True)
class ProbeConfig:
    """The probe step's part of a recipe."""

    digest: Digest
    header_probe: HeaderProbe
    probe: Probe
    ready_made: ReadyMadeTokens | None  # set if a table of pairs names token files in place of audio
    recompute: Collection[str]  # the names in the run's `recompute` option
    cut_sources: Collection[str]  # the sources whose clips are known only after the cut step
    shares_long_columns: bool = False  # see `expand_to_spans`

    def should_recompute(self, stage: Stage[Any]) -> bool:
        """Return True if the run must ignore the stored results of one of this step's stages."""
        if stage is self.digest:
            # Recomputing anything hashes the files again, since a file may have changed and kept its size and time.
            return bool(self.recompute)
        if stage is self.ready_made:
            return "pairs" in self.recompute
        return "probe" in self.recompute

    @property
    def stages(self) -> list[Stage[Any]]:
        """Return all the stages that the probe step may run."""
        stages: list[Stage[Any]] = [self.digest, self.header_probe, self.probe]
        if self.ready_made:
            stages.append(self.ready_made)
        return stages


@frozen
class ProbedPartition(IngestedPartition):
    """A partition whose records have their `digest`, their `content` key and the measurements of their audio."""

    schema = pa.schema([*IngestedPartition.schema, ("digest", pa.string()), ("content", pa.string()), *Probe.schema])

    added_rows: dict[str, int]  # by source: the rows gained by cutting, since each span of a recording counts as a row
    recordings: Table | None  # from the cut step: how many seconds of each recording were kept and dropped
    reused: bool  # no file had to be opened
    warnings: tuple[CountedWarning, ...] = field(default=(), kw_only=True)  # about recordings that were cut or windowed


class PartitionProber:
    """The object that runs the probe's stages on one partition, and counts the inputs that had to be computed."""

    def __init__(self, config: ProbeConfig, runner: StageRunner, partition_number: int) -> None:
        self.computed = 0
        self._config = config
        self._runner = runner
        self._audio_cache = runner.audio_cache_space.for_partition(partition_number)

    def get_or_compute(
        self, stage: Stage[Any], inputs: pa.Table, recompute: bool, audio_cache: DecodedAudioCache | None = None
    ) -> pa.Table:
        """Return a stage's result for each row of `inputs`, and add the number of new results to `self.computed`.

        `inputs` has the columns `key` and `wanted`, and the columns that the stage reads. A wanted row is computed if
        no result is stored under its key, or if `recompute` is true.
        """
        results, computed_count = self._runner.get_or_compute(stage, inputs, recompute, audio_cache)
        self.computed += computed_count
        return results

    def get_or_compute_with_own_audio(self, stage: Stage[Any], inputs: pa.Table, recompute: bool) -> pa.Table:
        """Do as `get_or_compute` does, and let the CPU workers prepare the audio if the stage runs on a GPU."""
        assert stage.want
        audio_cache = replace(self._audio_cache, specs=(stage.want,))
        results = self.get_or_compute(stage, inputs, recompute, audio_cache)
        clear_cache_subfolder(audio_cache, stage.want.subfolder)
        return results

    def run_stage(
        self,
        stage: Stage[Any],
        records: pa.Table,
        keys: pa.ChunkedArray,
        wanted: pa.ChunkedArray,
        cache_audio: bool = False,
    ) -> pa.Table:
        """Return the results of one of the probe's stages under `keys`. Only `wanted` records are computed.

        With `cache_audio`, the decoded samples are kept for the later stages. Set it only if the records are the
        final clips, which will not be cut again.
        """
        unknown_seconds = pa.nulls(len(records), pa.float64())
        inputs = with_columns(records, {"key": keys, "content": keys, "wanted": wanted, "seconds": unknown_seconds})
        # `specs` lists the formats in which decoded samples are cached. With none, only the files' bytes are cached.
        audio_cache = self._audio_cache if cache_audio else replace(self._audio_cache, specs=())
        return self.get_or_compute(stage, inputs, self._config.should_recompute(stage), audio_cache)

    def digest_files(self, records: pa.Table) -> dict[str, Any]:
        """Hash the accepted records' files, and return the records' `digest` and new `verdict` columns."""
        file_keys = select_in_memory(FILE_KEY_SQL, records)[0]
        digests = self.run_stage(self._config.digest, records, file_keys, wanted=records["verdict"].is_null())
        return {"digest": digests["digest"], "verdict": pc.coalesce(records["verdict"], result_rejections(digests))}

    def measure(self, records: pa.Table, cache_audio: bool) -> dict[str, Any]:
        """Return new columns for records that have a `digest`: `content`, the measurements and the `verdict`.

        The measurements are the fields of `Probe.schema`, such as `seconds`, `peak` and `rms`. Only accepted records
        are decoded. A file of tokens is checked and stored instead, which adds the columns `STAGE_wanted`, `STAGE_at`
        (where the tokens are stored) and `STAGE_frames`.
        """
        content = compute_content_keys(records)
        is_accepted = records["verdict"].is_null()
        is_token_file = records["ready_made"]

        is_accepted_audio = pc.and_not(is_accepted, is_token_file)
        probed = self.run_stage(self._config.probe, records, content, is_accepted_audio, cache_audio)
        columns = {name: probed[name] for name in Probe.schema.names}
        columns["content"] = content
        has_repaired_files = probed["repair"].null_count < len(probed)
        if has_repaired_files:  # a damaged file that the decoder repaired gets a different content key
            columns["content"] = apply_repairs_to_keys(content, probed["repair"])
        columns["verdict"] = pc.coalesce(records["verdict"], result_rejections(probed))

        if token_stage := self._config.ready_made:
            wanted = pc.and_(is_accepted, is_token_file)
            tokens = self.run_stage(token_stage, records, content, wanted)
            columns[f"{token_stage.name}_wanted"] = wanted
            columns[f"{token_stage.name}_at"] = result_locations(tokens)
            columns[f"{token_stage.name}_frames"] = tokens["frames"]
            columns["seconds"] = pc.coalesce(columns["seconds"], tokens["seconds"])
            columns["verdict"] = pc.coalesce(columns["verdict"], result_rejections(tokens))
        return columns

    def close(self) -> None:
        """Delete the files' bytes from the cache. The decoded samples stay there for the later stages."""
        clear_cache_subfolder(self._audio_cache, FILE_BYTES_SUBFOLDER)


def probe_records(partition: IngestedPartition, config: ProbeConfig, runner: StageRunner) -> ProbedPartition:
    """Hash and measure a partition's audio. Replace each record that has a `window_s` with its windows."""
    prober = PartitionProber(config, runner, partition.number)
    records = partition.read(["verdict", "ready_made", "window_s", "in_samples", *AUDIO_COLUMNS])
    new_columns = _digest_files(records, config, prober, runner)
    new_columns |= _normalize_spans(with_columns(records, new_columns), config, prober)

    # Decoded samples are cached only for final clips. A record that is about to be cut up is not final.
    has_windows = records["window_s"].null_count < len(records)
    will_be_cut = _has_source_to_cut(partition, config)
    new_columns |= prober.measure(with_columns(records, new_columns), cache_audio=not (has_windows or will_be_cut))

    files: tuple[str, ...]
    if has_windows:
        windows, added_rows = _cut_windows(with_columns(partition.read(), new_columns), config.shares_long_columns)
        windows = with_columns(windows, prober.measure(windows, cache_audio=not will_be_cut))
        files = (write_columns(partition.scratch, windows),)
    else:
        added_rows = {}
        files = partition.add_columns(pa.table(new_columns))
    prober.close()
    return ProbedPartition(
        partition.number,
        files,
        partition.ingest_totals,
        added_rows,
        recordings=None,
        reused=not prober.computed,
        warnings=_warn_of_unused_sidecars(records) if has_windows else (),
    )


def _warn_of_unused_sidecars(records: pa.Table) -> tuple[CountedWarning, ...]:
    """Return warnings about the subtitles and text files beside the recordings that are cut into windows."""
    windowed = records.filter(pc.and_(records["window_s"].is_valid(), records["verdict"].is_null()))
    locations = zip(windowed["path"].to_pylist(), windowed["cell"].to_pylist(), strict=True)
    with suppress(PermissionError):  # A table may name files in a folder that cannot be listed.
        return count_warnings(unused_beside_recordings(SidecarFinder(), locations, cut=None))
    return ()


def _digest_files(
    records: pa.Table, config: ProbeConfig, prober: PartitionProber, runner: StageRunner
) -> dict[str, Any]:
    """Call `prober.digest_files`, and tell the progress display how many inputs each of this step's stages will get."""
    file_count = records.filter(records["path"].is_valid()).group_by(["path", "cell"]).aggregate([]).num_rows
    runner.progress.add(config.digest.name, seen=len(records), inputs=file_count)
    columns = prober.digest_files(records)

    for stage in config.stages:
        if stage is not config.digest:
            input_count = file_count if stage is config.header_probe else len(records)
            runner.progress.add(stage.name, seen=len(records), inputs=input_count)
    return columns


def _normalize_spans(records: pa.Table, config: ProbeConfig, prober: PartitionProber) -> dict[str, Any]:
    """Convert spans that are given in samples to seconds, and drop the `channel` of a record whose file is mono.

    Return the columns that change. There are none if no record has such a span or a channel.
    """
    needs_header = pc.or_(records["in_samples"], records["channel"].is_valid())
    if not pc.any(needs_header).as_py():
        return {}

    # Read each file's sample rate and channel count. The span is cleared, because the header describes the whole file.
    span_columns = ("start_s", "end_s", "channel")
    whole_files = with_columns(records, {name: pa.nulls(len(records), records[name].type) for name in span_columns})
    wanted = pc.and_(needs_header, records["verdict"].is_null())
    headers = prober.run_stage(config.header_probe, whole_files, records["digest"], wanted)

    with_headers = with_columns(records, {name: headers[name] for name in config.header_probe.schema.names})
    spans = select_in_memory(_NORMALIZED_SPAN_SQL, with_headers)
    columns = {name: spans[name] for name in span_columns}
    columns["verdict"] = pc.coalesce(records["verdict"], pc.if_else(wanted, result_rejections(headers), None))
    return columns


def _has_source_to_cut(partition: IngestedPartition, config: ProbeConfig) -> bool:
    """Return True if the partition has a record from a source whose recordings the cut step will cut into clips."""
    if not config.cut_sources:
        return False
    sources = partition.read(["source"])["source"].unique().to_pylist()
    return any(source in config.cut_sources for source in sources)


def _cut_windows(records: pa.Table, shares_long_columns: bool) -> tuple[pa.Table, dict[str, int]]:
    """Replace each accepted record that has a `window_s` with one record for each window of that many seconds.

    Return the new records, and how many rows each source has gained.
    """
    window_counts = select_in_memory(_WINDOW_COUNT_SQL, records)[0].to_numpy()  # 0 for a record that stays whole
    repeats = window_counts.clip(min=1)
    first_output_rows = np.cumsum(repeats) - repeats  # the output row at which each record's copies start

    # The arrays below have one value for each output row. For example, the window counts [2, 0, 3] give the
    # parent rows [0, 0, 1, 2, 2, 2] and the window indexes [0, 1, null, 0, 1, 2].
    parent_rows = np.repeat(np.arange(len(records)), repeats)
    stays_whole = window_counts[parent_rows] == 0
    window_index = pa.array(np.arange(len(parent_rows)) - first_output_rows[parent_rows], mask=stays_whole)
    windows = with_columns(records.select(["window_s", "seconds"]).take(parent_rows), {"window_index": window_index})
    times = select_in_memory(_WINDOW_TIMES_SQL, windows)
    return expand_to_spans(records, parent_rows, times["window_start"], times["window_end"], shares_long_columns)


def expand_to_spans(
    records: pa.Table,
    parent_rows: NDArray[np.int64],
    starts: pa.ChunkedArray,
    ends: pa.ChunkedArray,
    shares_long_columns: bool = False,
) -> tuple[pa.Table, dict[str, int]]:
    """Replace records with spans of their audio. Return the new records, and how many rows each source has gained.

    Output row i is a copy of record `parent_rows[i]`, from `starts[i]` to `ends[i]` seconds, with the span added to
    its `id`. If `starts[i]` is null, the record is copied unchanged. All spans of a record keep its `position`.

    With `shares_long_columns`, only a record's first span keeps long `extras`, and its other spans get null. That
    saves memory. `extras` holds the other columns of the user's table as JSON.
    """
    extras_bytes = pc.binary_length(records["extras"])
    has_long_extras = np.asarray(pc.greater(extras_bytes, LONG_COLUMNS_BYTES).fill_null(False))
    is_later_span = np.diff(parent_rows, prepend=-1) == 0  # the previous output row has the same parent
    drops_extras = is_later_span & has_long_extras[parent_rows] & shares_long_columns
    extras = records["extras"].take(pa.array(parent_rows, mask=drops_extras))  # a masked index gives null

    spans = with_columns(records.drop_columns("extras").take(parent_rows), {"new_start": starts, "new_end": ends})
    spans = select_in_memory(_REPLACE_SPAN_SQL, spans)
    spans = select_in_memory(_ADD_SPAN_TO_ID_SQL, spans)
    spans = with_columns(spans, {"extras": extras}).select(records.column_names)
    return spans.cast(records.schema), _count_added_rows(records, parent_rows)


def _count_added_rows(records: pa.Table, parent_rows: NDArray[np.int64]) -> dict[str, int]:
    """Return, by source, how many more rows there are once each record is repeated as in `parent_rows`."""
    added_per_record = np.bincount(parent_rows, minlength=len(records)) - 1
    added = pa.table({"source": records["source"], "rows": added_per_record})
    totals = added.group_by("source").aggregate([("rows", "sum")])
    return dict(zip(totals["source"].to_pylist(), totals["rows_sum"].to_pylist(), strict=True))
