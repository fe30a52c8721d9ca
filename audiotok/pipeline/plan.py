"""Say what a run would compute, and write nothing."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from audiotok import files
from audiotok.pipeline.run import Run
from audiotok.pipeline.schedule import compute
from audiotok.pipeline.summary import Summary, tally
from audiotok.sources.records import write_records

# A vote's row has two records, and is rejected if either is.
_ROWS = """(
    SELECT verdict.reason FROM judged WHERE role = 'clip'
    UNION ALL SELECT min(verdict.reason) FROM judged WHERE role <> 'clip' GROUP BY source, row)"""


def plan(recipe: str | os.PathLike[str], recompute: Sequence[str] = (), limit: int | None = None) -> Summary:
    """New files are digested and probed, since only that tells a renamed file from a new one. No model runs."""
    with ThreadPoolExecutor(os.cpu_count()) as threads, Run(recipe, recompute, limit, dry=True) as run:
        tables = [run.cached("ingest", feed.key(limit)) for feed in run.feeds]
        for feed, uri in zip(run.feeds, tables, strict=True):
            if not files.kind(uri):
                write_records(feed, uri, limit)
        compute(run, tables, lambda job, advance: threads.submit(run.pool.run, job, advance).result, probe_only=True)
        current = run.store.current()
        return {"version": current and current.number, **tally(run, _ROWS)}
