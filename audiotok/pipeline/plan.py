"""Say what a run would compute, and write nothing."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from audiotok.ingest.records import write_records
from audiotok.io import files
from audiotok.pipeline.backlog import Backlog
from audiotok.pipeline.records import gather_records
from audiotok.pipeline.run import Run
from audiotok.pipeline.schedule import compute
from audiotok.pipeline.summary import Summary, tally
from audiotok.store.history import hold_warning
from audiotok.workers.pool import Pool

# A vote's row has two records, and is rejected if either is.
_ROWS = """(
    SELECT verdict.reason FROM judged WHERE role = 'clip'
    UNION ALL SELECT min(verdict.reason) FROM judged WHERE role <> 'clip' GROUP BY source, row)"""


def plan(recipe: str | os.PathLike[str], recompute: Sequence[str] = (), limit: int | None = None) -> Summary:
    """New files are digested and probed, since only that tells a renamed file from a new one. No model runs."""
    with ThreadPoolExecutor(os.cpu_count()) as threads, Run(recipe, recompute, limit, dry=True) as run:
        tables = [run.cached("ingest", reader.key(limit)) for reader in run.readers]
        for reader, uri in zip(run.readers, tables, strict=True):
            if not files.kind(uri):
                write_records(reader, uri, limit)
        gather_records(run, tables)
        pool = run.pool
        assert isinstance(pool, Pool)
        compute(run, lambda job, advance: threads.submit(pool.run, job, advance).result, probe_only=True)
        backlog, current = Backlog(run), run.store.current()
        work = {stage: backlog.work_left(stage) for stage in run.stages}
        work |= {stage: (run.computed[stage.name], 0) for stage in run.reading("file", "new audio", "token file")}
        return {
            "version": current and current.number,
            **tally(run, _ROWS),
            "estimate": run.rates.estimate(work),
            "warnings": [warning] if current and (warning := hold_warning(current)) else [],
        }
