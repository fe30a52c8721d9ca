"""Say what a run would compute, and write nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from audiotok.ingest.step import each_partition
from audiotok.io.database import open_database
from audiotok.merge.records import count_served, empty_caption_at, gather, inputs_of, rows_read
from audiotok.pipeline.direct import through_stages
from audiotok.pipeline.run import Run
from audiotok.pipeline.summary import Summary, tally
from audiotok.recipe import GivenRecipe
from audiotok.stages.base import Stage
from audiotok.store.history import hold_warning
from audiotok.workers.base import Workers

# A vote's row has two records, and is rejected if either is.
_REASONS = """
    SELECT reason, count(*) FROM (
        SELECT verdict.reason FROM records WHERE role = 'clip'
        UNION ALL SELECT min(verdict.reason) FROM records WHERE role <> 'clip' GROUP BY source, row
    ) GROUP BY reason ORDER BY reason"""


def plan(
    recipe: GivenRecipe, recompute: Sequence[str] = (), limit: int | None = None, *, workers: Workers | None = None
) -> Summary:
    """New files are digested and probed, since only that tells a renamed file from a new one. No stage runs.

    So a clip that a filter has yet to see a stage's column for counts as accepted.
    """
    with Run(recipe, recompute, limit, dry=True, workers=workers) as run:
        partitions = [through_stages(run, clips, dry=True) for clips in each_partition(run.sources)]
        work: dict[Stage[Any], tuple[int, float]] = {
            it: (run.computer.computed[it.name], 0) for it in run.probing.stages
        }
        with open_database(records=gather(partitions)) as db:
            for stage in (stage for entry in (*run.measures, *run.others) for stage in entry.stages):
                lacking = f"{stage.name}_lacking"
                each = f"SELECT max(seconds) AS seconds FROM ({inputs_of(stage, lacking)}) WHERE {lacking} GROUP BY key"
                [(count, seconds)] = db.rows(f"SELECT count(*), coalesce(sum(seconds), 0) FROM ({each})")
                work[stage] = count + (empty_caption_at(partitions).get(stage.name, True) is None), seconds
            reasons, served = dict(db.rows(_REASONS)), count_served(db, run.publishing.stages)
        read = sum(rows_read(partitions).values())
        rows = {"read": read, "accepted": reasons.pop(None, 0), "rejected": sum(reasons.values())}
        current = run.store.current()
        warnings = [current and hold_warning(current), *partitions[-1][0].reading.warnings]
        return {
            "version": current and current.number,
            **tally(run, rows, reasons, Counter({stage.name: count for stage, (count, _) in work.items()}), served),
            "estimate": run.computer.rates.estimate(work),
            "warnings": list(filter(None, warnings)),
        }
