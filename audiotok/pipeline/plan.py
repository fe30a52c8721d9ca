"""Report what a run would compute and keep, without encoding anything.

A stage group is one key of the recipe's `stages`. A plan only looks most groups up in the store: these are the dry
groups. In the table `records`, `verdict` is the reason for rejecting a record, and is null for an accepted one.

Terms:

- A stage computes one result for each clip or caption, such as a clip's tokens.
- The store is the folder that holds the stages' results and the published datasets.
- A partition is a slice of the corpus that fits in memory.
- The probe is the step that hashes and decodes each file, to find its length and level.
- The table `records` has one row for each use of a piece of audio. `role` is "clip" unless the record belongs to a
  table of pairs, and `source` and `row` say where it was read. For each stage, `STAGE_wanted` is True if the record
  needs the stage, and `STAGE_lacking` is True if its result has yet to be computed.
- A score is a stage's column that ranks clips. Its `better` is "higher" or "lower".
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from audiotok.io.database import Database, open_database
from audiotok.pipeline.direct import each_partition, process_partition
from audiotok.pipeline.recipe import RecipeLike
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_config import RunConfig
from audiotok.pipeline.summary import Summary, summary_counts
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.runtime.workers.base import Workers
from audiotok.stages.base import Stage
from audiotok.steps.merge.applied_edits import edit_warnings, write_edits_table
from audiotok.steps.merge.corpus_records import (
    ProcessedPartition,
    count_rows_by_reason,
    count_rows_read,
    count_stage_inputs,
    empty_caption_locations,
    gather_records,
    rejected_hours_by_reason,
    stage_inputs_sql,
)
from audiotok.steps.merge.recording_totals import recording_warnings, total_recordings
from audiotok.store.history import rollback_warning
from audiotok.store.stage_columns import Column

KEPT_FRACTIONS = (0.95, 0.9, 0.75, 0.5)  # for each score, the plan finds the thresholds that keep these shares of hours

_KEPT_SECONDS_SQL = """
    SELECT coalesce(sum(seconds), 0)
    FROM (SELECT DISTINCT id, seconds FROM records WHERE role = 'clip' AND verdict IS NULL)"""
# This gives the score that keeps the smallest share of the audio that is still at least `?`, and that share.
_STRICTEST_THRESHOLD_SQL = "SELECT arg_min(score, share), round(min(share), 4) FROM shares WHERE share >= ?"


def plan(
    recipe: RecipeLike,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    *,
    measure: bool = False,
    workers: Workers | None = None,
) -> Summary:
    """Return what a run of the recipe would compute and keep, as `audiotok plan --json` prints it.

    New files are hashed, probed and cut, since only that shows which clips are new. Nothing is written to the store.
    A clip counts as accepted if a filter needs a stage's column that is not yet computed for it.

    With `measure`, the stages that filters read or that give scores are run too. Their results are stored, so that the
    next run can reuse them.
    """
    with Run(recipe, recompute, limit, dry=not measure, workers=workers) as run:
        config = run.config
        measured_groups = _groups_with_scores(config) if measure else []
        dry_groups = [group for group in config.groups if group not in measured_groups]
        dry_names = [group.name for group in dry_groups]
        partitions = [process_partition(run, partition, dry_names) for partition in each_partition(run)]

        # Count the missing results, and the accepted and rejected rows, over the whole corpus.
        with open_database(records=gather_records(partitions)) as db:
            dry_stages = [stage for group in dry_groups for stage in group.stages]
            missing_work = {stage: _missing_work(db, stage, partitions) for stage in dry_stages}
            reject_counts = count_rows_by_reason(db)
            input_counts = count_stage_inputs(db, config.publish.stages)
            recordings = total_recordings(db, partitions)
            unapplied_edits = []
            if config.edit and limit is None:
                write_edits_table(db, config.edit.edits, db.scratch)
                unapplied_edits = list(edit_warnings(db, config.edit.edits))
            hours_and_thresholds = _hours_and_thresholds(db, config.publish.columns)

        slow_cut_work = {}
        if config.cut and recordings:
            slow_cut_work = config.cut.by_slow_stage(recordings.windows, recordings.segmentations)
        if not measure:
            missing_work |= {stage: (work.missing, work.missing_seconds) for stage, work in slow_cut_work.items()}

        # For a stage that ran, report what it computed. For a dry stage, report what a run would compute.
        compute_count_by_stage = run.runner.computed.copy()
        for stage, (missing_count, _) in missing_work.items():
            compute_count_by_stage[stage.name] = missing_count

        # Work is a count of inputs and their seconds of audio. The estimate of the run's time is made from it.
        work_of_next_run: dict[Stage[Any], tuple[int, float]] = {}
        measured_stages: list[Stage[Any]] = []
        if measure:
            run.runner.save()
            measured_stages = [*_probe_and_cut_stages(config), *slow_cut_work]
            measured_stages += [stage for group in measured_groups for stage in group.stages]
        else:  # this plan's probing is not stored, so a run will do it again
            work_of_next_run = {
                stage: (compute_count_by_stage[stage.name], 0) for stage in _probe_and_cut_stages(config)
            }
        work_of_next_run |= missing_work

        accepted_count = reject_counts.pop(None, 0)  # accepted rows have no reason
        read_count = sum(count_rows_read(partitions).values())
        row_counts = {"read": read_count, "accepted": accepted_count, "rejected": sum(reject_counts.values())}
        current_version = run.store.current()
        last_partition, _ = partitions[-1]  # ingest's totals are cumulative, so the last one has all the warnings
        warnings = [
            rollback_warning(current_version) if current_version else None,
            *run.warnings(),
            *last_partition.ingest_totals.warnings,
            *recording_warnings(partitions),
            *unapplied_edits,
            *_unmeasured_clip_warnings(config, dry_groups, compute_count_by_stage),
        ]
        return {
            "version": current_version.number if current_version else None,
            **summary_counts(run, row_counts, reject_counts, compute_count_by_stage, input_counts, recordings),
            **hours_and_thresholds,
            "measured": [stage.name for stage in measured_stages],
            "estimate": run.runner.rates.estimate(work_of_next_run),
            "warnings": [warning for warning in warnings if warning],
        }


def _groups_with_scores(config: RunConfig) -> list[StageGroup]:
    """Return the groups that `plan --measure` runs: those that run before the filters, and those that give a score."""
    scoring_groups = [group for group in config.main_groups if any(column.better for column in group.columns)]
    return config.measure_groups + scoring_groups


def _probe_and_cut_stages(config: RunConfig) -> list[Stage[Any]]:
    """Return the stages that every plan runs, since they show which clips there are."""
    if config.cut:
        return [*config.probe.stages, config.cut.speech]
    return config.probe.stages


def _missing_work(db: Database, stage: Stage[Any], partitions: Sequence[ProcessedPartition]) -> tuple[int, float]:
    """Return how many distinct inputs a run would compute for a stage, and their seconds of audio."""
    missing_column = f"{stage.name}_lacking"
    inputs_sql = stage_inputs_sql(stage, missing_column)  # this gives a row for each clip or caption
    # Identical inputs share a `key`, and are computed only once.
    [(count, seconds)] = db.rows(f"""
        SELECT count(*), coalesce(sum(seconds), 0) FROM (
            SELECT max(seconds) AS seconds FROM ({inputs_sql}) WHERE {missing_column} GROUP BY key
        )""")
    # A stage that reads only captions also computes the empty caption, which belongs to no record.
    empty_caption_at = empty_caption_locations(partitions)
    if stage.name in empty_caption_at and empty_caption_at[stage.name] is None:
        count += 1
    return count, seconds


def _unmeasured_clip_warnings(
    config: RunConfig, dry_groups: Sequence[StageGroup], missing_counts: Counter[str]
) -> Iterator[str]:
    """Yield a warning for each dry group whose columns a filter reads, if some clips have no result of it."""
    read_by_filters = {name for measure_round in config.measure_rounds for name in measure_round.filters.stage_groups}
    for group in dry_groups:
        if group.name not in read_by_filters:
            continue
        if count := max(missing_counts[stage.name] for stage in group.stages):
            yield (
                f"Clips that count as kept, since {group.name} has yet to see them: {count:,}. "
                "`audiotok plan --measure` runs it, and encodes nothing."
            )


def _hours_and_thresholds(db: Database, columns: Sequence[Column]) -> Summary:
    """Return the hours that the filters keep and reject and, for each score, what other thresholds would keep.

    The dict has "hours" (kept), "lost_hours" (by reason for rejection) and "thresholds" (by name of score).
    """
    thresholds = {}
    for column in columns:
        is_score_of_clip = column.better and not column.per_caption
        if not is_score_of_clip:
            continue
        if score_thresholds := _thresholds_for_score(db, column):
            thresholds[column.name] = score_thresholds
    hours = round(db.value(_KEPT_SECONDS_SQL) / 3600, 6)
    return {"hours": hours, "lost_hours": rejected_hours_by_reason(db), "thresholds": thresholds}


def _thresholds_for_score(db: Database, column: Column) -> dict[str, Any] | None:
    """Return the strictest thresholds that keep each of KEPT_FRACTIONS, or None if no audio has this score yet.

    For example, {"bound": "min", "hours": 12.0, "keeps": [{"value": 2.5, "share": 0.95}, ...]} says that 12 hours have
    the score, and that a filter with `min: 2.5` would keep 95% of them.
    """
    higher_is_better = column.better == "higher"
    best_first = "DESC" if higher_is_better else "ASC"
    # `share` is the fraction of the scored audio that has this score or a better one.
    db.create(
        "shares",
        f"""
        SELECT score, sum(seconds) OVER (ORDER BY score {best_first}) / sum(seconds) OVER () AS share, seconds
        FROM (
            SELECT {column.in_records} AS score, sum(seconds) AS seconds FROM records
            WHERE {column.stage}_wanted AND score IS NOT NULL GROUP BY score
        )""",
    )
    scored_seconds = db.value("SELECT sum(seconds) FROM shares")
    if not scored_seconds:
        return None

    share_by_threshold = {}  # two fractions may lead to the same threshold
    for fraction in KEPT_FRACTIONS:
        [(threshold, share)] = db.rows(_STRICTEST_THRESHOLD_SQL, fraction)
        share_by_threshold[threshold] = share
    return {
        "bound": "min" if higher_is_better else "max",
        "hours": round(scored_seconds / 3600, 6),
        "keeps": [{"value": threshold, "share": share} for threshold, share in share_by_threshold.items()],
    }
