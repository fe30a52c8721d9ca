"""Say what a run would compute and keep, and encode nothing."""

from collections.abc import Sequence
from typing import Any

from audiotok.io.database import Database, open_database
from audiotok.pipeline.direct import each_partition, process_partition
from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run
from audiotok.pipeline.summary import Summary, summary_counts
from audiotok.runtime.workers.base import Workers
from audiotok.stages.base import Stage
from audiotok.steps.merge.corpus_records import (
    count_rows_read,
    count_stage_inputs,
    empty_caption_locations,
    gather_records,
    rejected_hours_by_reason,
    stage_inputs_sql,
)
from audiotok.steps.merge.recording_totals import total_recordings
from audiotok.store.history import rollback_warning
from audiotok.store.stage_columns import Column

# A vote's row has two records, and is rejected if either is.
_REASONS = """
    SELECT reason, count(*) FROM (
        SELECT verdict.reason FROM records WHERE role = 'clip'
        UNION ALL SELECT min(verdict.reason) FROM records WHERE role <> 'clip' GROUP BY source, row
    ) GROUP BY reason ORDER BY reason"""
KEPT_FRACTIONS = (0.95, 0.9, 0.75, 0.5)  # of the hours, for which a threshold is sought


def plan(
    recipe: RecipeLike,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    *,
    measure: bool = False,
    workers: Workers | None = None,
) -> Summary:
    """New files are digested, probed and cut, since only that tells which clips are new. Nothing is written.

    A clip that a filter has yet to see a stage's column for counts as accepted. With `measure`, the stages that filters
    read or that give scores are run, and their results are stored for the run to come.
    """
    with Run(recipe, recompute, limit, dry=not measure, workers=workers) as run:
        entries = [*run.measures, *run.main_groups]
        scoring = [it for it in entries if it in run.measures or any(column.better for column in it.columns)]
        dry = [it for it in entries if not (measure and it in scoring)]
        partitions = [process_partition(run, clips, [it.name for it in dry]) for clips in each_partition(run)]
        computed = run.runner.computed.copy()
        first = [*run.probe_config.stages, *([run.cut_config.speech] if run.cut_config else [])]
        work: dict[Stage[Any], tuple[int, float]] = {} if measure else {it: (computed[it.name], 0) for it in first}
        with open_database(records=gather_records(partitions)) as db:
            for stage in (stage for entry in dry for stage in entry.stages):
                lacking = f"{stage.name}_lacking"
                inputs = stage_inputs_sql(stage, lacking)
                each = f"SELECT max(seconds) AS seconds FROM ({inputs}) WHERE {lacking} GROUP BY key"
                [(count, seconds)] = db.rows(f"SELECT count(*), coalesce(sum(seconds), 0) FROM ({each})")
                computed[stage.name] = count + (empty_caption_locations(partitions).get(stage.name, True) is None)
                work[stage] = computed[stage.name], seconds
            reasons, served = dict(db.rows(_REASONS)), count_stage_inputs(db, run.publish_config.stages)
            recordings, keeping = total_recordings(db, partitions), _keeping(db, run.publish_config.columns)
        if measure:
            run.runner.save()
        read = sum(count_rows_read(partitions).values())
        rows = {"read": read, "accepted": reasons.pop(None, 0), "rejected": sum(reasons.values())}
        current = run.store.current()
        warnings = [current and rollback_warning(current), *run.warnings(), *partitions[-1][0].reading.warnings]
        for entry in (it for it in dry if it.name in run.filters.after_measures.stage_groups):
            if count := max(computed[stage.name] for stage in entry.stages):
                warnings.append(
                    f"Clips that count as kept, since {entry.name} has yet to see them: {count:,}. "
                    "`audiotok plan --measure` runs it, and encodes nothing."
                )
        return {
            "version": current and current.number,
            **summary_counts(run, rows, reasons, computed, served, recordings),
            **keeping,
            "measured": [it.name for it in (*first, *(s for e in scoring for s in e.stages)) if measure],
            "estimate": run.runner.rates.estimate(work),
            "warnings": list(filter(None, warnings)),
        }


def _keeping(db: Database, columns: Sequence[Column]) -> Summary:
    """The hours that the filters keep and cost, and for each score, what other thresholds would keep."""
    kept = "SELECT DISTINCT id, seconds FROM records WHERE role = 'clip' AND verdict IS NULL"
    thresholds = {}
    for column in (it for it in columns if it.better and not it.per_caption):
        scored = f"""
            SELECT {column.in_records} AS score, sum(seconds) AS seconds FROM records
            WHERE {column.stage}_wanted AND score IS NOT NULL GROUP BY score"""
        order = "DESC" if column.better == "higher" else "ASC"
        shares = f"SELECT score, sum(seconds) OVER (ORDER BY score {order}) / sum(seconds) OVER () AS share"
        db.create("shares", f"{shares}, seconds FROM ({scored})")
        if seconds := db.value("SELECT sum(seconds) FROM shares"):
            least = "SELECT arg_min(score, share), round(min(share), 4) FROM shares WHERE share >= ?"
            keeps = [
                {"value": value, "share": it}
                for value, it in dict(db.rows(least, s)[0] for s in KEPT_FRACTIONS).items()
            ]
            bound = "min" if column.better == "higher" else "max"
            thresholds[column.name] = {"bound": bound, "hours": round(seconds / 3600, 6), "keeps": keeps}
    hours = round(db.value(f"SELECT coalesce(sum(seconds), 0) FROM ({kept})") / 3600, 6)
    return {"hours": hours, "lost_hours": rejected_hours_by_reason(db), "thresholds": thresholds}
