"""Find clips that share sound with a clip in another split, because they are spans of the same recording."""

from audiotok.io.database import Database

LEAST_SECONDS = 0.1  # neighbours' times often overlap by a rounding error
_BUCKET_SECONDS = 60  # only spans that touch the same minute of a recording are compared


def find_overlaps(db: Database, spans: str, into: str, split_rank: str) -> None:
    """List each of the `spans` that overlaps one in a split that comes earlier by `split_rank`, and that one.

    A span has a `position`, an `id`, a `split`, its recording's `digest`, a `channel`, a `start_s` and its `seconds`.
    `same_split` is equal for the names of one split.
    """
    db.create(
        "shared_spans",
        f"""
        WITH shared AS (
            SELECT *, coalesce(start_s, 0) AS first_s, first_s + seconds AS last_s,
                min(position) OVER (PARTITION BY digest, same_split) AS split_start
            FROM {spans}
            WHERE digest IN (SELECT digest FROM {spans} GROUP BY digest HAVING min(same_split) <> max(same_split))
        ), ranked AS (
            SELECT *, dense_rank() OVER (PARTITION BY digest ORDER BY {split_rank}, split_start) AS rank FROM shared
        )
        SELECT *, unnest(generate_series(
            floor(first_s / {_BUCKET_SECONDS})::BIGINT, floor(last_s / {_BUCKET_SECONDS})::BIGINT)) AS bucket
        FROM ranked""",
    )
    db.create(
        into,
        f"""
        SELECT copy.position, copy.id, copy.split,
            arg_min({{id: kept.id, split: kept.split}}, (kept.rank, kept.position)) AS kept
        FROM shared_spans AS copy JOIN shared_spans AS kept USING (digest, bucket)
        WHERE kept.rank < copy.rank AND coalesce(copy.channel = kept.channel, true)
            AND least(copy.last_s, kept.last_s) - greatest(copy.first_s, kept.first_s) > {LEAST_SECONDS}
        GROUP BY ALL""",
    )
