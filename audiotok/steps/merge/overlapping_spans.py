"""Find clips that share audio with a clip in another split, because they are overlapping spans of one recording.

A span is a part of a recording, from `start_s` (null means 0) for `seconds`. Its `position` is its place in the corpus.
A bucket is one minute of a recording. Only spans that share a bucket are compared, which avoids comparing all pairs.
"""

from audiotok.io.database import Database

MIN_OVERLAP_SECONDS = 0.1  # the times of adjacent spans often overlap a little because of rounding
_BUCKET_SECONDS = 60  # only spans that touch the same minute of a recording are compared


def find_overlaps(db: Database, spans_table: str, output_table: str, split_order: str) -> None:
    """Create `output_table`, with a row for each span that overlaps a span in a split of higher priority.

    `split_order` is an ORDER BY expression that puts the split of highest priority first. `spans_table` has the columns
    `position`, `id`, `split`, `canonical_split` (the same for all spellings of one split), `digest` (of the recording),
    `channel`, `start_s` and `seconds`.

    The output has the span's `position`, `id` and `split`, and `kept`: the id and split of the span that it overlaps.
    """
    # Only recordings with spans in several splits matter. Each span gets one row for each bucket that it touches.
    # `rank` numbers a recording's splits by priority, from 1. Of two equal splits, the one that appears first wins.
    db.create(
        "bucketed_spans",
        f"""
        WITH candidates AS (
            SELECT
                *,
                coalesce(start_s, 0) AS from_s,
                from_s + seconds AS to_s,
                min(position) OVER (PARTITION BY digest, canonical_split) AS first_position_of_split
            FROM {spans_table}
            WHERE digest IN (
                SELECT digest FROM {spans_table} GROUP BY digest HAVING min(canonical_split) <> max(canonical_split)
            )
        ), ranked AS (
            SELECT *, dense_rank() OVER (PARTITION BY digest ORDER BY {split_order}, first_position_of_split) AS rank
            FROM candidates
        )
        SELECT
            *,
            unnest(generate_series(
                floor(from_s / {_BUCKET_SECONDS})::BIGINT, floor(to_s / {_BUCKET_SECONDS})::BIGINT
            )) AS bucket
        FROM ranked""",
    )
    # A null channel means all channels, so it overlaps any channel. If a span overlaps several spans, `arg_min` picks
    # the earliest span in the split of highest priority.
    db.create(
        output_table,
        f"""
        SELECT
            copy.position,
            copy.id,
            copy.split,
            arg_min({{id: kept.id, split: kept.split}}, (kept.rank, kept.position)) AS kept
        FROM bucketed_spans AS copy
        JOIN bucketed_spans AS kept USING (digest, bucket)
        WHERE kept.rank < copy.rank
            AND coalesce(copy.channel = kept.channel, true)
            AND least(copy.to_s, kept.to_s) - greatest(copy.from_s, kept.from_s) > {MIN_OVERLAP_SECONDS}
        GROUP BY ALL""",
    )
