"""The probe step: give each record the digest of its content and the facts of its sound, and cut windows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from attrs import frozen

from audiotok.audio.stash import FILES
from audiotok.compute.computer import Computer
from audiotok.compute.stashing import clear
from audiotok.compute.step import faults, places
from audiotok.ingest.step import SPAN_IN_ID, Clips
from audiotok.io.database import select
from audiotok.io.tables import with_columns, write_columns
from audiotok.probe.ready_made import ReadyMadeTokens
from audiotok.probe.stages import Digest, Form, Probe
from audiotok.stages.base import Stage
from audiotok.workers.jobs import AUDIO_COLUMNS

FILE_KEY = "CASE WHEN path IS NOT NULL THEN md5(concat_ws(chr(0), path, cell, size, mark)) END"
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
class Probing:
    digest: Digest
    form: Form
    probe: Probe
    ready_made: ReadyMadeTokens | None
    recompute: Collection[str]  # the run's

    def is_forced(self, stage: Stage[Any]) -> bool:
        """Whatever is computed again, the files are digested again: one may have changed and kept its stamp."""
        if stage is self.digest:
            return bool(self.recompute)
        return ("pairs" if stage is self.ready_made else "probe") in self.recompute

    @property
    def stages(self) -> list[Stage[Any]]:
        return [self.digest, self.form, self.probe, *filter(None, [self.ready_made])]


@frozen
class Probed(Clips):
    """`digest` is of a record's file. `content` is of its own part of that, and is the key of its results."""

    schema = pa.schema([*Clips.schema, ("digest", pa.string()), ("content", pa.string()), *Probe.schema])

    added_rows: dict[str, int]  # for each source: each of a recording's windows counts as a row
    reused: bool  # no file had to be opened


def probe(clips: Clips, probing: Probing, computer: Computer) -> Probed:
    computed = 0
    stash = computer.stashing.of_partition(clips.number)

    def supply(
        stage: Stage[Any], records: pa.Table, keys: pa.ChunkedArray, wanted: pa.ChunkedArray, is_last: bool = False
    ) -> pa.Table:
        """With `is_last`, it decodes the very clips that the stages will want."""
        nonlocal computed
        inputs = {"key": keys, "content": keys, "wanted": wanted, "seconds": pa.nulls(len(records), pa.float64())}
        own = stash if is_last else replace(stash, wants=())
        found, count = computer.supply(stage, with_columns(records, inputs), probing.is_forced(stage), own)
        computed += count
        return found

    def measured(records: pa.Table, is_last: bool) -> dict[str, Any]:
        [content] = select(f"{_CONTENT} AS plain, {_OF_CHANNEL}", records).columns[1:]
        standing, ready_made = records["verdict"].is_null(), records["ready_made"]
        found = supply(probing.probe, records, content, pc.and_not(standing, ready_made), is_last)
        columns = {name: found[name] for name in probing.probe.schema.names}
        columns["content"] = content
        if found["repair"].null_count < len(found):
            [columns["content"]] = select(_REPAIRED, pa.table({"content": content, "repair": found["repair"]})).columns
        columns["verdict"] = pc.coalesce(records["verdict"], faults(found))
        if stage := probing.ready_made:
            found = supply(stage, records, content, wanted := pc.and_(standing, ready_made))
            columns[f"{stage.name}_wanted"] = wanted
            columns |= {f"{stage.name}_at": places(found), f"{stage.name}_frames": found["frames"]}
            columns["seconds"] = pc.coalesce(columns["seconds"], found["seconds"])
            columns["verdict"] = pc.coalesce(columns["verdict"], faults(found))
        return columns

    records = clips.read(["verdict", "ready_made", "window_s", "in_samples", *AUDIO_COLUMNS])
    [keys] = select(FILE_KEY, records).columns
    file_count = pc.count_distinct(keys).as_py()
    for stage in probing.stages:
        by_file = stage in (probing.digest, probing.form)
        computer.progress.add(stage.name, seen=len(records), inputs=file_count if by_file else len(records))
    found = supply(probing.digest, records, keys, records["verdict"].is_null())
    columns = {"digest": found["digest"], "verdict": pc.coalesce(records["verdict"], faults(found))}
    if pc.any(wanted := pc.or_(records["in_samples"], records["channel"].is_valid())).as_py():
        whole = {name: pa.nulls(len(records), records[name].type) for name in ("start_s", "end_s", "channel")}
        wanted = pc.and_(wanted, columns["verdict"].is_null())
        found = supply(probing.form, with_columns(records, whole), columns["digest"], wanted)
        form = select(_IN_SECONDS, with_columns(records, {name: found[name] for name in probing.form.schema.names}))
        columns |= {name: form[name] for name in whole}
        columns["verdict"] = pc.coalesce(columns["verdict"], pc.if_else(wanted, faults(found), None))
    has_windows = records["window_s"].null_count < len(records)
    columns |= measured(with_columns(records, columns), not has_windows)
    files: tuple[str, ...]
    if has_windows:
        windows, added_rows = _cut_windows(with_columns(clips.read(), columns))
        files = (write_columns(clips.scratch, with_columns(windows, measured(windows, is_last=True))),)
    else:
        files, added_rows = clips.adding(pa.table(columns)), {}
    clear(stash, FILES)
    return Probed(clips.number, files, clips.reading, added_rows, not computed)


def _cut_windows(records: pa.Table) -> tuple[pa.Table, dict[str, int]]:
    """Replace each sound recording that is to be cut with a record for each window. They all keep its `position`."""
    counts = "CASE WHEN verdict IS NULL THEN greatest(ceil(seconds / window_s - 1e-9), 1) * (window_s > 0)::INT END"
    cuts = select(f"{counts}::BIGINT", records)[0].fill_null(0).to_numpy()  # 0 for a record that stays whole
    repeats = cuts.clip(min=1)
    added = pa.table({"source": records["source"], "rows": repeats - 1}).group_by("source").aggregate([("rows", "sum")])
    rows = np.repeat(np.arange(len(records)), repeats)
    nth = pa.array(np.arange(len(rows)) - (np.cumsum(repeats) - repeats)[rows], mask=cuts[rows] == 0)
    windows = select(
        """* REPLACE (
            coalesce(round(nth * window_s, 9), start_s) AS start_s,
            if(nth IS NULL, end_s, least(round((nth + 1) * window_s, 9), seconds)) AS end_s)""",
        with_columns(records.take(rows), {"nth": nth}),
    )
    windows = select(f"* EXCLUDE (nth) REPLACE (if(nth IS NULL, id, id || {SPAN_IN_ID}) AS id)", windows)
    return windows.cast(records.schema), dict(
        zip(added["source"].to_pylist(), added["rows_sum"].to_pylist(), strict=True)
    )
