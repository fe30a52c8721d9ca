"""Compute the statistics and samples that the HTML report shows. They are stored when a version is published.

Their size does not grow with the corpus. The queries read the database of the staged (not yet published) version. In
its tables, `position` gives the order of the rows, `content` is the digest of a clip's audio, and a record's `verdict`
is null unless it was rejected.

A version is one published state of the dataset. A stage is a computation that runs on every clip, and a `Column`
describes one of its outputs. A score is a column whose `better` is "higher" or "lower". The tables are:

- `clips` has the accepted clips, and `duplicates` has the clips that are copies of another clip.
- `pairs` has the preference pairs, each with a `chosen` and a `rejected` clip.
- `ledger` has every input row, with the `reason` and `detail` of any rejection.
- `records` and `gathered` both have every use of a clip, accepted or not. There, a stage's output is in the column that
  `Column.in_records` names. `STAGE_at` gives the shard (a Parquet file) and row where its arrays are stored.
"""

from collections.abc import Mapping
from typing import Any

from audiotok.io.database import Database, sql_identifier
from audiotok.io.user_values import short_repr
from audiotok.steps.merge.corpus_records import rejected_hours_by_reason
from audiotok.steps.merge.merge_partitions import MergedCorpus
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.steps.publish.score_limits import Score, score_histogram, scores_and_limits
from audiotok.store.stage_columns import Column, find_column

HISTOGRAM_BINS = 24
MAX_LISTED_NAMES = 8  # the largest sources, splits or speakers are listed, and the rest are summed
EXAMPLES = 5  # for each reason for rejection
DUPLICATE_EXAMPLES = 10
SAMPLE_CLIPS = 6
SAMPLE_PAIRS = 3
WORST_CLIPS = 3
CODEBOOK_CLIPS = 400  # the report estimates codebook usage from the tokens of this many clips
_QUANTILE_SAMPLE_ROWS = 10_000
_MAX_EXAMPLE_CHARS = 300

_Row = dict[str, Any]


def compute_report_figures(
    db: Database, staged: StagedVersion, columns: list[Column], filters: Mapping[str, Any]
) -> dict[str, Any]:
    """Return all the data that the report needs: hours, histograms, rejections, duplicates and sample clips.

    `db` is the staged version's database, and `columns` describes the outputs of its stages. `filters` is that
    section of the recipe.
    """
    scores = scores_and_limits(columns, filters)
    db.create("scored_clips", _scored_clips_sql(columns, staged.merged))
    histograms = [score_histogram(db, "scored_clips", score, scores) for score in scores]
    # The largest sample of clips contains the smaller ones, so all ids are hashed only once.
    positions_sql = f"SELECT position FROM clips ORDER BY md5(id), position LIMIT {CODEBOOK_CLIPS}"
    db.create("sampled_clips", f"SELECT * EXCLUDE (extras) FROM clips WHERE position IN ({positions_sql})")
    sample_clips = _sample_rows(db, "sampled_clips", "id", SAMPLE_CLIPS)
    sample_pairs = _sample_rows(db, "pairs", "chosen.content || rejected.content", SAMPLE_PAIRS)
    worst_rankings = _worst_clips_by_score(db, columns, scores)

    # Collect the audio digest of every clip that the report shows, to look up where its audio is.
    shown_contents = [clip["content"] for clip in sample_clips]
    for pair in sample_pairs:
        shown_contents += [pair["chosen"]["content"], pair["rejected"]["content"]]
    for ranking in worst_rankings:
        shown_contents += [clip["content"] for clip in ranking["clips"]]

    duplicate_examples = db.dicts(f"FROM duplicates ORDER BY leaks DESC, position LIMIT {DUPLICATE_EXAMPLES}")
    recordings = staged.merged.recordings
    cut_totals = recordings.summary | {"each": None} if recordings else None  # without the list of each recording
    return {
        "hours": {column: _hours_by(db, column) for column in ("source", "split", "speaker")},
        "histograms": {"level": _histogram(db, "20 * log10(rms + 1e-12)")},  # in dBFS
        "scores": [histogram for histogram in histograms if histogram],
        "conditions": _describe_conditions(filters),
        "rejects": _rejects_by_reason(db),
        "lost_hours": rejected_hours_by_reason(db),
        "cut": cut_totals,
        "worst": worst_rankings,
        "duplicates": staged.merged.duplicate_counts | {"examples": duplicate_examples},
        "audit": staged.pairs.audit,
        "clips": sample_clips,
        "pairs": sample_pairs,
        "recordings": _audio_locations(db, shown_contents),
        "token_places": _sample_token_locations(db, columns, sample_clips, sample_pairs),
    }


def _sample_rows(db: Database, table: str, key_sql: str, count: int, columns: str = "*") -> list[_Row]:
    """Return `count` rows of a table in their order. A hash of `key_sql` picks them, so the sample is stable."""
    sampled_positions_sql = f"SELECT position FROM {table} ORDER BY md5({key_sql}), position LIMIT {count}"
    return db.dicts(f"SELECT {columns} FROM {table} WHERE position IN ({sampled_positions_sql}) ORDER BY position")


def _sample_token_locations(
    db: Database, columns: list[Column], sample_clips: list[_Row], sample_pairs: list[_Row]
) -> list[dict[str, Any]]:
    """Return the shard and row of the tokens of some clips, or if clips have no tokens, of some pairs' chosen sides.

    The samples only show whether the version has any clips or pairs. Up to `CODEBOOK_CLIPS` locations are drawn from
    the whole table. Each is `{"shard": file name, "row": row number}`.
    """
    token_column = find_column(columns, "tokens")
    if sample_clips and token_column:
        rows = _sample_rows(db, "sampled_clips", "id", CODEBOOK_CLIPS, columns=f"{token_column.stage}_at AS location")
    elif sample_pairs and sample_pairs[0]["chosen_at"]:
        rows = _sample_rows(db, "pairs", "chosen.content", CODEBOOK_CLIPS, columns="chosen_at AS location")
    else:
        rows = []
    return [row["location"] for row in rows]


def _audio_locations(db: Database, contents: list[str]) -> dict[str, _Row]:
    """Map each of these audio digests to the file and span from which the report can read that audio.

    The first record with that digest is used. `cell` says where the audio is inside an archive or a table, `digest` is
    the hash of the whole file, and `ready_made` is true for a file of tokens.
    """
    query = """
        SELECT
            content,
            arg_min(
                {
                    uri: path, cell: cell, start_s: start_s, end_s: end_s, channel: channel, digest: digest,
                    ready_made: ready_made
                },
                position
            )
        FROM gathered
        WHERE content IN ?
        GROUP BY content
        ORDER BY content"""
    return dict(db.rows(query, contents))


def _scored_clips_sql(columns: list[Column], merged: MergedCorpus) -> str:
    """Return a query with one row for each clip, accepted or rejected, in the form that `score_histogram` reads."""
    # `STAGE_wanted` is true for the records that the stage was asked to process.
    values = [
        f"if({column.stage}_wanted, {column.in_records}, NULL) AS {column.in_records}"
        for column in columns
        if column.is_number
    ]
    selected = [
        "position, seconds, rms, verdict.reason AS reject_reason",
        "if(verdict.reason = 'where', verdict.detail, NULL) AS reject_detail",
        "is_kept" if merged.edits else "false AS is_kept",
        *values,
    ]
    if not merged.has_multi_row_clips:
        return f"SELECT {', '.join(selected)} FROM records WHERE role = 'clip'"
    # Several rows may name one clip. The first that was accepted stands for it, or else the first of all.
    first_rows = """
        SELECT arg_min(position, (verdict IS NOT NULL, position)) AS position
        FROM records WHERE role = 'clip' GROUP BY id"""
    return f"SELECT {', '.join(selected)} FROM records SEMI JOIN ({first_rows}) USING (position)"


def _describe_conditions(filters: Mapping[str, Any]) -> dict[str, str]:
    """Return each condition of the `where` filter in words, such as {"dnsmos": "at least 2.8"}, by its column."""
    where = filters.get("where")
    if not isinstance(where, dict):
        return {}
    descriptions = {}
    for column, rules in where.items():
        if not isinstance(rules, dict):  # A plug-in has replaced the filter.
            continue
        phrases = []
        for key, words in (("min", "at least"), ("max", "at most"), ("one_of", "one of"), ("none_of", "none of")):
            if isinstance(rules.get(key), int | float):
                phrases.append(f"{words} {rules[key]:g}")
            elif rules.get(key):
                phrases.append(f"{words} {short_repr(rules[key])}")
        descriptions[column] = " and ".join(phrases)
    return descriptions


def _histogram(db: Database, value_sql: str) -> dict[str, Any] | None:
    """Return a histogram of a SQL expression over the clips, or None if it is null for all of them.

    `low` and `high` are the extreme values. The bins span `low` to `top`, and the last bin also holds higher values.
    """
    non_null_rows_sql = f"(FROM (SELECT {value_sql} AS x FROM clips) WHERE x IS NOT NULL)"
    [(low, high, mean)] = db.rows(f"SELECT min(x), max(x), avg(x) FROM {non_null_rows_sql}")
    if low is None:
        return None
    # If there is a long tail, the bins end at the 99th percentile of a stable sample. Otherwise one long recording
    # would squeeze all other clips into the first bin.
    sample_sql = f"SELECT x FROM {non_null_rows_sql} ORDER BY hash(x) LIMIT {_QUANTILE_SAMPLE_ROWS}"
    percentile_99 = db.value(f"SELECT quantile_disc(x, 0.99) FROM ({sample_sql})")
    range_to_percentile = percentile_99 - low
    has_long_tail = range_to_percentile > 0 and high - low > 2 * range_to_percentile
    top = percentile_99 if has_long_tail else high

    bin_width = (top - low) / HISTOGRAM_BINS or 1  # 1 if all values are equal
    query = f"SELECT least(floor((x - ?) / ?), ?)::INT AS bin, count(*) FROM {non_null_rows_sql} GROUP BY 1"
    count_by_bin = dict(db.rows(query, low, bin_width, HISTOGRAM_BINS - 1))
    counts = [count_by_bin.get(index, 0) for index in range(HISTOGRAM_BINS)]
    return {"low": low, "top": top, "high": high, "mean": round(mean, 6), "counts": counts}


def _hours_by(db: Database, column: str) -> list[_Row]:
    """Return the clips and hours for each value of a column, such as each speaker, with the most hours first.

    Each row has the keys `name` (the column's value), `names`, `clips` and `hours`. The first `MAX_LISTED_NAMES` values
    get a row each, with `names` equal to 1. The others are summed in a last row, whose `name` is null and whose `names`
    is their number.
    """
    return db.dicts(f"""
        SELECT
            if(rank <= {MAX_LISTED_NAMES}, name, NULL) AS name,
            count(*) AS names,
            sum(clips)::BIGINT AS clips,
            round(sum(seconds) / 3600, 6) AS hours
        FROM (
            SELECT
                {column} AS name,
                count(*) AS clips,
                sum(seconds) AS seconds,
                row_number() OVER (ORDER BY round(sum(seconds), 3) DESC, {column}) AS rank
            FROM clips
            WHERE {column} IS NOT NULL
            GROUP BY {column}
        )
        GROUP BY 1
        ORDER BY min(rank)""")


def _rejects_by_reason(db: Database) -> list[_Row]:
    """Return each reason for rejection with its number of rows and its first examples, the most common reason first.

    The `where` filter is listed once for each `failed_column`.
    """
    # This is a SQL struct. `arg_min(struct, position, n)` below lists the structs of the first n rows.
    example = f"""{{
        source: source, row: row, audio: left(audio, {_MAX_EXAMPLE_CHARS}), detail: left(detail, {_MAX_EXAMPLE_CHARS})
    }}"""
    return db.dicts(f"""
        SELECT
            reason,
            if(reason = 'where', split_part(detail, ' is ', 1), NULL) AS failed_column,
            count(*) AS rows,
            arg_min({example}, position, {EXAMPLES}) AS examples
        FROM ledger
        WHERE reason IS NOT NULL
        GROUP BY reason, failed_column
        ORDER BY count(*) DESC, reason, failed_column""")


def _worst_clips_by_score(db: Database, columns: list[Column], scores: list[Score]) -> list[dict[str, Any]]:
    """Return rankings of the clips near a score's limit, by which a listener can judge that limit.

    There is a ranking for each score that has a limit, and for the first score of each stage.

    A ranking is a dict with the score's title as "by", its "limit" and that limit's "bound". Its "clips" are the worst
    that were accepted, and then the best that the limit rejected.
    """
    ranked_columns = [column for column in columns if column.better and not column.per_caption]
    # Going backwards lets a stage's first score overwrite its later scores.
    first_score_names = {column.stage: column.name for column in reversed(ranked_columns)}.values()
    values = [
        f"if({column.stage}_wanted, {column.in_records}, NULL) AS {sql_identifier(column.name)}"
        for column in columns
        if not column.is_array and not column.per_caption
    ]
    shown = ", ".join(["id, content, seconds, captions, verdict.reason AS reason, verdict.detail AS detail", *values])
    rankings = []
    for score in scores:
        if score.name == "seconds" or not (score.has_limit or score.name in first_score_names):
            continue
        worst_first, best_first = ("ASC", "DESC") if score.bound == "min" else ("DESC", "ASC")
        is_past_limit = "false"
        if score.limit is not None:
            is_past_limit = (
                f"{score.failure_sql} AND {score.sql} {'<' if score.bound == 'min' else '>'} {score.limit!r}"
            )
        clips = []
        for condition, order in (("reject_reason IS NULL", worst_first), (is_past_limit, best_first)):
            ranked = f"""
                SELECT position, {score.sql} AS value FROM scored_clips
                WHERE value IS NOT NULL AND {condition}
                ORDER BY value {order}, position
                LIMIT {WORST_CLIPS}"""
            clips += db.dicts(
                f"SELECT {shown} FROM records JOIN ({ranked}) USING (position) ORDER BY value {order}, position"
            )
        if clips:
            rankings.append({"by": score.title, "bound": score.bound, "limit": score.limit, "clips": clips})
    return rankings
