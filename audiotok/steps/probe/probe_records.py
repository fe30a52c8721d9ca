"""The probe step: give each record the digest of its content and the facts of its sound, and cut windows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen
from numpy.typing import NDArray

from audiotok.audio.decoded_cache import FILE_BYTES_SUBFOLDER, DecodedAudioCache
from audiotok.ingest.read_sources import SPAN_SUFFIX_SQL, IngestedPartition
from audiotok.io.database import select_in_memory
from audiotok.io.scratch_tables import Table, with_columns, write_columns
from audiotok.runtime.audio_cache_space import clear_cache_subfolder
from audiotok.runtime.run_stage_group import result_locations, result_rejections
from audiotok.runtime.stage_runner import StageRunner
from audiotok.runtime.workers.jobs import AUDIO_COLUMNS
from audiotok.stages.base import Stage
from audiotok.steps.probe.probe_stages import Digest, HeaderProbe, Probe
from audiotok.steps.probe.ready_made_tokens import ReadyMadeTokens

LONG_COLUMNS_BYTES = 1000
FILE_KEY_SQL = "CASE WHEN path IS NOT NULL THEN md5(concat_ws(chr(0), path, cell, size, mark)) END"
_CONTENT = """CASE
    WHEN ready_made THEN md5(digest || ':' || coalesce(archive_key, ''))
    WHEN start_s IS NOT NULL THEN md5(digest || printf('@%.9f-%.9f', start_s, coalesce(end_s, 0)))
    ELSE digest END"""
_OF_CHANNEL = "if(channel IS NULL, plain, md5(plain || '#' || channel))"
# The first release took other sound from such a file, and what it made of that is under the plain key.
_REPAIRED = "if(repair IS NULL, content, md5(content || ' repaired'))"
_IN_SECONDS = """
    if(in_samples, round(start_s / sample_rate, 9), start_s) AS start_s,
    if(in_samples, round(end_s / sample_rate, 9), end_s) AS end_s,
    if(channels = 1, NULL, channel) AS channel"""


@dataclass(frozen=True)
class ProbeConfig:
    digest: Digest
    header_probe: HeaderProbe
    probe: Probe
    ready_made: ReadyMadeTokens | None
    recompute: Collection[str]  # the run's
    cut_sources: Collection[str]  # whose clips are known only after the cut step
    shares_long_columns: bool = False  # among a recording's clips. See `in_spans`.

    def should_recompute(self, stage: Stage[Any]) -> bool:
        """Whatever is computed again, the files are digested again: one may have changed and kept its stamp."""
        if stage is self.digest:
            return bool(self.recompute)
        return ("pairs" if stage is self.ready_made else "probe") in self.recompute

    @property
    def stages(self) -> list[Stage[Any]]:
        return [self.digest, self.header_probe, self.probe, *filter(None, [self.ready_made])]


@frozen
class ProbedPartition(IngestedPartition):
    """`digest` is of a record's file. `content` is of its own part of that, and is the key of its results."""

    schema = pa.schema([*IngestedPartition.schema, ("digest", pa.string()), ("content", pa.string()), *Probe.schema])

    added_rows: dict[str, int]  # for each source: each span that is cut from a recording counts as a row
    recordings: Table | None  # the cut step's account of their seconds
    reused: bool  # no file had to be opened


def _content(records: pa.Table) -> pa.ChunkedArray:
    return select_in_memory(f"{_CONTENT} AS plain, {_OF_CHANNEL}", records)[1]


def possible_content_keys(records: pa.Table) -> list[tuple[str, str]]:
    """The `content` that each record has, if its file needs no repair and if it does."""
    plain = pa.table({"content": _content(records), "repair": pa.repeat("", len(records))})
    return list(zip(plain["content"].to_pylist(), select_in_memory(_REPAIRED, plain)[0].to_pylist(), strict=True))


class PartitionProber:
    """The look-ups of one partition."""

    def __init__(self, probing: ProbeConfig, computer: StageRunner, number: int) -> None:
        self.computed = 0
        self._probing, self._computer, self._stash = probing, computer, computer.audio_cache_space.for_partition(number)

    def get_or_compute(
        self, stage: Stage[Any], inputs: pa.Table, forced: bool, stash: DecodedAudioCache | None = None
    ) -> pa.Table:
        found, count = self._computer.get_or_compute(stage, inputs, forced, stash)
        self.computed += count
        return found

    def keyed(
        self,
        stage: Stage[Any],
        records: pa.Table,
        keys: pa.ChunkedArray,
        wanted: pa.ChunkedArray,
        is_last: bool = False,
    ) -> pa.Table:
        """With `is_last`, it decodes the very clips that the stages will want."""
        inputs = {"key": keys, "content": keys, "wanted": wanted, "seconds": pa.nulls(len(records), pa.float64())}
        stash = self._stash if is_last else replace(self._stash, specs=())
        return self.get_or_compute(stage, with_columns(records, inputs), self._probing.should_recompute(stage), stash)

    def measure(self, records: pa.Table, cache_audio: bool) -> dict[str, Any]:
        """Each record's `content`, facts and verdict."""
        content = _content(records)
        standing, ready_made = records["verdict"].is_null(), records["ready_made"]
        found = self.keyed(self._probing.probe, records, content, pc.and_not(standing, ready_made), cache_audio)
        columns = {name: found[name] for name in Probe.schema.names}
        columns["content"] = content
        if found["repair"].null_count < len(found):
            [columns["content"]] = select_in_memory(
                _REPAIRED, pa.table({"content": content, "repair": found["repair"]})
            ).columns
        columns["verdict"] = pc.coalesce(records["verdict"], result_rejections(found))
        if stage := self._probing.ready_made:
            found = self.keyed(stage, records, content, wanted := pc.and_(standing, ready_made))
            columns[f"{stage.name}_wanted"] = wanted
            columns |= {f"{stage.name}_at": result_locations(found), f"{stage.name}_frames": found["frames"]}
            columns["seconds"] = pc.coalesce(columns["seconds"], found["seconds"])
            columns["verdict"] = pc.coalesce(columns["verdict"], result_rejections(found))
        return columns

    def close(self) -> None:
        clear_cache_subfolder(self._stash, FILE_BYTES_SUBFOLDER)


def probe_records(clips: IngestedPartition, probing: ProbeConfig, computer: StageRunner) -> ProbedPartition:
    prober = PartitionProber(probing, computer, clips.number)
    records = clips.read(["verdict", "ready_made", "window_s", "in_samples", *AUDIO_COLUMNS])
    [keys] = select_in_memory(FILE_KEY_SQL, records).columns
    file_count = pc.count_distinct(keys).as_py()
    computer.progress.add(probing.digest.name, seen=len(records), inputs=file_count)
    found = prober.keyed(probing.digest, records, keys, records["verdict"].is_null())
    for stage in probing.stages[1:]:
        inputs = file_count if stage is probing.header_probe else len(records)
        computer.progress.add(stage.name, seen=len(records), inputs=inputs)
    columns = {"digest": found["digest"], "verdict": pc.coalesce(records["verdict"], result_rejections(found))}
    if pc.any(wanted := pc.or_(records["in_samples"], records["channel"].is_valid())).as_py():
        whole = {name: pa.nulls(len(records), records[name].type) for name in ("start_s", "end_s", "channel")}
        wanted = pc.and_(wanted, columns["verdict"].is_null())
        found = prober.keyed(probing.header_probe, with_columns(records, whole), columns["digest"], wanted)
        form = select_in_memory(
            _IN_SECONDS, with_columns(records, {name: found[name] for name in probing.header_probe.schema.names})
        )
        columns |= {name: form[name] for name in whole}
        columns["verdict"] = pc.coalesce(columns["verdict"], pc.if_else(wanted, result_rejections(found), None))
    has_windows = records["window_s"].null_count < len(records)
    sources = clips.read(["source"])["source"].unique().to_pylist() if probing.cut_sources else []
    will_cut = any(source in probing.cut_sources for source in sources)
    columns |= prober.measure(with_columns(records, columns), not (has_windows or will_cut))
    files: tuple[str, ...]
    if has_windows:
        windows, added_rows = _cut_windows(with_columns(clips.read(), columns), probing.shares_long_columns)
        files = (
            write_columns(clips.scratch, with_columns(windows, prober.measure(windows, cache_audio=not will_cut))),
        )
    else:
        files, added_rows = clips.add_columns(pa.table(columns)), {}
    prober.close()
    return ProbedPartition(clips.number, files, clips.reading, added_rows, None, not prober.computed)


def _cut_windows(records: pa.Table, shares_long_columns: bool) -> tuple[pa.Table, dict[str, int]]:
    """Replace each sound recording that is to be cut with a record for each window."""
    counts = "CASE WHEN verdict IS NULL THEN greatest(ceil(seconds / window_s - 1e-9), 1) * (window_s > 0)::INT END"
    cuts = select_in_memory(f"{counts}::BIGINT", records)[0].fill_null(0).to_numpy()  # 0 for a record that stays whole
    repeats = cuts.clip(min=1)
    rows = np.repeat(np.arange(len(records)), repeats)
    nth = pa.array(np.arange(len(rows)) - (np.cumsum(repeats) - repeats)[rows], mask=cuts[rows] == 0)
    times = select_in_memory(
        "round(nth * window_s, 9), least(round((nth + 1) * window_s, 9), seconds)",
        with_columns(records.select(["window_s", "seconds"]).take(rows), {"nth": nth}),
    )
    return expand_to_spans(records, rows, times[0], times[1], shares_long_columns)


def expand_to_spans(
    records: pa.Table,
    rows: NDArray[np.int64],
    starts: pa.ChunkedArray,
    ends: pa.ChunkedArray,
    shares_long_columns: bool = False,
) -> tuple[pa.Table, dict[str, int]]:
    """Take each of the `rows`, as a span of itself where it has a start. A recording's spans all keep its `position`.

    With `shares_long_columns`, only a recording's first span keeps long `extras`, and the others get null.
    Also gives how many rows each source has gained.
    """
    is_long = np.asarray(pc.greater(pc.binary_length(records["extras"]), LONG_COLUMNS_BYTES).fill_null(False))
    is_shared = (np.diff(rows, prepend=-1) == 0) & is_long[rows] & shares_long_columns
    extras = records["extras"].take(pa.array(rows, mask=is_shared))

    gained = pa.table({"source": records["source"], "rows": np.bincount(rows, minlength=len(records)) - 1})
    added = gained.group_by("source").aggregate([("rows", "sum")])
    spans = select_in_memory(
        "* REPLACE (coalesce(first, start_s) AS start_s, if(first IS NULL, end_s, last) AS end_s)",
        with_columns(records.drop_columns("extras").take(rows), {"first": starts, "last": ends}),
    )
    spans = select_in_memory(
        f"* EXCLUDE (first, last) REPLACE (if(first IS NULL, id, id || {SPAN_SUFFIX_SQL}) AS id)", spans
    )
    spans = with_columns(spans, {"extras": extras}).select(records.column_names)
    return spans.cast(records.schema), dict(
        zip(added["source"].to_pylist(), added["rows_sum"].to_pylist(), strict=True)
    )
