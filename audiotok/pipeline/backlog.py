"""What each stage needs, what of that it lacks, and the batches and jobs that will supply it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from audiotok.audio.references import AudioRef
from audiotok.io import downloads
from audiotok.io.database import literal
from audiotok.pipeline.index import results_folder
from audiotok.pipeline.run import Run
from audiotok.pipeline.verdicts import judged
from audiotok.stages.base import Reads, Stage
from audiotok.workers.jobs import Done, Job, StoredArray

# Batches grow from the first size, so that a GPU starts soon, and shrink at the end, so that no worker ends alone.
SMALL_BATCH, LARGE_BATCH = 32, 1024
SMALL_BATCH_BYTES, LARGE_BATCH_BYTES = 4 << 20, 256 << 20
WORKERS_A_MACHINE = 64  # at most; a larger pool is a cluster, where each machine has a cache of its own

_PASSED = "verdict IS NULL AND peak IS NOT NULL"
_SCORED = f"{_PASSED} AND role IN ('clip', 'scored take')"
# For each kind of input that is a file: its key, and which judged records need it.
AUDIO_NEEDS: dict[Reads, tuple[str, str]] = {
    "file": ("file_key", "early_verdict IS NULL"),
    "new audio": ("content", "early_verdict IS NULL AND NOT ready_made"),
    "token file": ("content", "early_verdict IS NULL AND ready_made"),
    "audio": ("content", _PASSED),
    "training audio": ("content", f"{_PASSED} AND role = 'clip'"),
    "audio to score": ("content", _SCORED),
}
CAPTIONS = f"""
    SELECT position, content, unnest(captions) AS caption, generate_subscripts(captions, 1) AS nth
    FROM judged WHERE {_SCORED}"""
SCORE_KEY = "md5(content || caption)"


@dataclass(frozen=True)
class Batch:
    """Rows `first` to `last` of a backlog table."""

    table: str
    first: int
    last: int
    size: int

    @property
    def rows(self) -> str:
        return f"FROM {self.table} WHERE n BETWEEN {self.first} AND {self.last}"


def _backlog_table(stage: Stage[Any]) -> str:
    return "backlog" if stage.reads in AUDIO_NEEDS else f"backlog_{stage.name}"


def _needs(stage: Stage[Any], records: str = "judged") -> str:
    """A row for each `key` that a stage needs and each `item`, a clip or a caption, that needs it."""
    if stage.reads in AUDIO_NEEDS:
        key, wanted = AUDIO_NEEDS[stage.reads]
        item = "hash(path, cell, start_s, end_s, archive_key)"
        return f"SELECT {key} AS key, {item} AS item, * FROM {records} WHERE {wanted}"
    if stage.reads == "caption":
        captions = f"SELECT position, caption FROM ({CAPTIONS}) UNION ALL SELECT -1, ''"
        return f"""
            SELECT md5(caption) AS key, key AS item, caption, min(position) AS position
            FROM ({captions}) GROUP BY caption"""
    return f"""
        SELECT {SCORE_KEY} AS key, key AS item, content, caption, min(position) AS position
        FROM ({CAPTIONS}) GROUP BY content, caption"""


class Backlog:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._db = run.db
        self._claimed: dict[str, set[str]] = {stage.name: set() for stage in run.stages}  # keys of jobs in flight
        self._jobs = dict.fromkeys(self._claimed, 0)
        self.sizes: dict[str, int] = {}  # of each backlog table

    def _lacking(self, stage: Stage[Any], records: str = "judged") -> str:
        stored = f"FROM stored_{stage.name}"
        if self._run.is_forced(stage):
            stored += f" WHERE starts_with(shard, {literal(self._run.id)})"
        return f"SELECT * FROM ({_needs(stage, records)}) AS needs ANTI JOIN ({stored}) AS stored USING (key)"

    def count(self, stage: Stage[Any]) -> tuple[int, int]:
        """How many results the stage still lacks, and how many clips or captions it serves. Needs `judged`."""
        lacking = self._db.value(f"SELECT count(DISTINCT key) FROM ({self._lacking(stage)})")
        return lacking, self._db.value(f"SELECT count(DISTINCT item) FROM ({_needs(stage)})")

    def work_left(self, stage: Stage[Any]) -> tuple[int, float]:
        """The results that the stage still lacks, and their seconds of audio. Needs `judged`."""
        seconds = "max(seconds)" if stage.reads in AUDIO_NEEDS else "0"
        each = f"SELECT key, {seconds} AS seconds FROM ({self._lacking(stage)}) GROUP BY key"
        [(count, total)] = self._db.rows(f"SELECT count(*), coalesce(sum(seconds), 0) FROM ({each})")
        return count, total

    def size(self, stage: Stage[Any]) -> int:
        return self.sizes.get(_backlog_table(stage), 0)

    def audio_batches(self, stages: list[Stage[Any]], records: str = "FROM records") -> Iterator[Batch]:
        """Batches of the records that any of these stages may lack. A recording's spans stay together."""
        self.judge(records)
        lacking = " UNION ALL ".join(f"SELECT position FROM ({self._lacking(stage)})" for stage in stages)
        self._db.create(
            "backlog",
            f"""
            SELECT * EXCLUDE (first), dense_rank() OVER (ORDER BY first) AS n FROM (
                SELECT *, min(position) OVER (PARTITION BY file_key) AS first FROM records WHERE position IN ({lacking})
            ) ORDER BY n""",
        )
        return self._cut("backlog", "if(cell IS NULL, size, 0)")

    def judge(self, records: str = "FROM records") -> None:
        self._db.create("judged", judged(self._run, records))

    def other_batches(self, stage: Stage[Any]) -> Iterator[Batch]:
        """Batches of captions or scores. They follow from which records passed, so they come after every probe."""
        table = _backlog_table(stage)
        lacking = f"({self._lacking(stage)})"
        if stage.reads == "embeddings":
            lacking = f"""(
                SELECT lacking.*, text.shard AS text_shard, text.shard_row AS text_row, sound.shard, sound.shard_row
                FROM {lacking} AS lacking
                JOIN stored_clap text ON text.key = md5(caption) JOIN stored_clap_audio sound ON sound.key = content
                WHERE text.reason IS NULL AND sound.reason IS NULL)"""
        self._db.create(table, f"SELECT *, row_number() OVER (ORDER BY position, key) AS n FROM {lacking} ORDER BY n")
        return self._cut(table, "0", least=LARGE_BATCH if stage.reads == "embeddings" else None)

    def _cut(self, table: str, size: str, least: int | None = None) -> Iterator[Batch]:
        units = f"SELECT n, count(*) AS members, max({size}) AS bytes FROM {table} GROUP BY n"
        [(left, left_bytes)] = self._db.rows(
            f"SELECT coalesce(sum(members), 0), coalesce(sum(bytes), 0) FROM ({units})"
        )
        self.sizes[table] = left
        if not left:
            return iter(())
        workers = self._run.pool.slots()
        in_cache = math.inf
        if table == "backlog" and self._db.value("SELECT bool_or(starts_with(path, 's3://')) FROM backlog"):
            # Digest, probe and the models each hold a batch a worker, and all must stay in the download cache.
            in_cache = downloads.limit_bytes() / (4 * (3 * min(len(self._run.pool), WORKERS_A_MACHINE) + 2))
        least = least or min(SMALL_BATCH, math.ceil(left / workers))

        def batches(left: int, left_bytes: int) -> Iterator[Batch]:
            first, count, count_bytes, done = 1, 0, 0, 0
            for n, members, unit_bytes in self._db.stream(f"{units} ORDER BY n"):
                count, count_bytes = count + members, count_bytes + unit_bytes
                enough = max(least, min(left // (2 * workers), done // workers, LARGE_BATCH))
                enough_bytes = max(SMALL_BATCH_BYTES, min(left_bytes // (2 * workers), LARGE_BATCH_BYTES))
                if count >= min(enough, left) or count_bytes >= min(enough_bytes, in_cache):
                    yield Batch(table, first, n, count)
                    left, left_bytes, done = left - count, left_bytes - count_bytes, done + count
                    first, count, count_bytes = n + 1, 0, 0

        return batches(left, left_bytes)

    def serves(self, stage: Stage[Any], batch: Batch) -> bool:
        return batch.table == _backlog_table(stage)

    def claim(self, stage: Stage[Any], batch: Batch) -> Job | None:
        """Make a job of what the stage lacks of a batch, less what a job in flight will supply."""
        claimed = self._claimed[stage.name]
        new = {key: (value, seconds) for key, value, seconds in self._inputs(stage, batch) if key not in claimed}
        if not new:
            return None
        inputs = {key: value for key, (value, _) in new.items()}
        claimed.update(inputs)
        self._jobs[stage.name] += 1
        number = self._jobs[stage.name]
        prefix = f"{self._run.output}/{results_folder(stage)}/{self._run.id}-{number:06d}"
        return Job(stage, number, prefix, inputs, sum(seconds or 0 for _, seconds in new.values()))

    def finish(self, job: Job, done: Done) -> None:
        self._run.indexes[job.stage.name].add([done.index])
        self._run.rates.add(job, done, self._run.pool.slots(job.stage))
        self._run.computed[job.stage.name] += len(job.inputs)
        self._claimed[job.stage.name].difference_update(job.inputs)

    def _inputs(self, stage: Stage[Any], batch: Batch) -> list[tuple[str, Any, float | None]]:
        if stage.reads == "caption":
            return self._db.rows(f"SELECT key, caption, 0 {batch.rows} ORDER BY n")
        if stage.reads == "embeddings":
            texts, sounds = (self._run.indexes[name].folder for name in ("clap", "clap_audio"))
            rows = self._db.rows(f"SELECT key, text_shard, text_row, shard, shard_row {batch.rows} ORDER BY n")
            return [
                (
                    key,
                    (StoredArray(f"{texts}/{a}", i, "text_pool"), StoredArray(f"{sounds}/{b}", j, "audio_embedding")),
                    0,
                )
                for key, a, i, b, j in rows
            ]
        lacking = self._lacking(stage, f"({judged(self._run, batch.rows)})")
        rows = self._db.rows(f"""
            SELECT key, seconds, path, size, mark, cell, start_s, end_s, archive_key
            FROM ({lacking}) ORDER BY n, position""")
        return [(key, AudioRef(path, (size, mark), *rest), seconds) for key, seconds, path, size, mark, *rest in rows]
