"""All that a report says of a whole version, worked out as it is published. Its size does not grow with the corpus."""

from typing import Any

from audiotok.io.database import Database, sql_identifier
from audiotok.steps.merge.corpus_records import rejected_hours_by_reason
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.store.stage_columns import Column, find_column

BINS = 24
LARGEST = 8  # sources, splits or speakers; the rest are summed
EXAMPLES = 5
SAMPLE_CLIPS, SAMPLE_PAIRS = 6, 3
WORST = 3
CODEBOOK_CLIPS = 400
_RECORDING = """{
    uri: path, cell: cell, start_s: start_s, end_s: end_s, channel: channel, digest: digest, ready_made: ready_made}"""


def _histogram(db: Database, values: str) -> dict[str, Any] | None:
    [(low, high, mean)] = db.rows(f"SELECT min(x), max(x), avg(x) FROM ({values})")
    if low is None:
        return None
    # By a stable sample, so that one long recording does not squeeze all else into the first bin.
    sample = f"SELECT x FROM ({values}) ORDER BY hash(x) LIMIT 10000"
    top = db.value(f"SELECT quantile_disc(x, 0.99) FROM ({sample})")
    top = top if high - low > 2 * (top - low) > 0 else high
    width = (top - low) / BINS or 1
    counts = dict(
        db.rows(f"SELECT least(floor((x - ?) / ?), ?)::INT, count(*) FROM ({values}) GROUP BY 1", low, width, BINS - 1)
    )
    bins = [counts.get(at, 0) for at in range(BINS)]
    return {"low": low, "top": top, "high": high, "mean": round(mean, 6), "counts": bins}


def _hours(db: Database, column: str) -> list[dict[str, Any]]:
    return db.dicts(f"""
        SELECT if(nth <= {LARGEST}, name, NULL) AS name, count(*) AS names, sum(clips)::BIGINT AS clips,
            round(sum(seconds) / 3600, 6) AS hours
        FROM (
            SELECT {column} AS name, count(*) AS clips, sum(seconds) AS seconds,
                row_number() OVER (ORDER BY round(sum(seconds), 3) DESC, {column}) AS nth
            FROM clips WHERE {column} IS NOT NULL GROUP BY {column}
        ) GROUP BY 1 ORDER BY min(nth)""")


def _rejects(db: Database) -> list[dict[str, Any]]:
    example = "{source: source, row: row, audio: left(audio, 300), detail: left(detail, 300)}"
    return db.dicts(f"""
        SELECT reason, count(*) AS rows, arg_min({example}, position, {EXAMPLES}) AS examples
        FROM ledger WHERE reason IS NOT NULL GROUP BY reason ORDER BY count(*) DESC, reason""")


def _samples(db: Database, table: str, key: str, count: int, columns: str = "*") -> list[dict[str, Any]]:
    chosen = f"SELECT position FROM {table} ORDER BY md5({key}), position LIMIT {count}"
    return db.dicts(f"SELECT {columns} FROM {table} WHERE position IN ({chosen}) ORDER BY position")


def _worst(db: Database, columns: list[Column]) -> list[dict[str, Any]]:
    """By each stage's first score: the worst of the clips that were kept, and of those that were not."""
    scores = {it.stage: it for it in reversed(columns) if it.better and not it.per_caption}
    values = [it for it in columns if not (it.is_array or it.per_caption)]
    cells = ", ".join(f"if({it.stage}_wanted, {it.in_records}, NULL) AS {sql_identifier(it.name)}" for it in values)
    found = []
    for score in reversed(scores.values()):
        clips = [
            clip
            for verdict in ("IS NULL", "IS NOT NULL")
            for clip in db.dicts(f"""
                SELECT id, content, seconds, captions, verdict.reason AS reason, {cells} FROM records
                WHERE role = 'clip' AND {score.stage}_wanted AND {score.in_records} IS NOT NULL AND verdict {verdict}
                ORDER BY {score.in_records} {"ASC" if score.better == "higher" else "DESC"}, position LIMIT {WORST}""")
        ]
        found += [{"by": score.title or score.name, "clips": clips}] * bool(clips)
    return found


def compute_report_figures(db: Database, draft: StagedVersion, columns: list[Column]) -> dict[str, Any]:
    """`db` is the draft's."""
    clips = _samples(db, "clips", "id", SAMPLE_CLIPS, "* EXCLUDE (extras)")
    pairs = _samples(db, "pairs", "chosen.content || rejected.content", SAMPLE_PAIRS)
    contents = [it["content"] for it in (*clips, *(pair[side] for pair in pairs for side in ("chosen", "rejected")))]
    worst = _worst(db, columns)
    contents += [clip["content"] for it in worst for clip in it["clips"]]
    recordings = f"SELECT content, arg_min({_RECORDING}, position) FROM gathered WHERE content IN ? GROUP BY content"
    tokens = []
    if clips and (column := find_column(columns, "tokens")):
        tokens = _samples(db, "clips", "id", CODEBOOK_CLIPS, f"{column.stage}_at AS place")
    elif pairs and pairs[0]["chosen_at"]:
        tokens = _samples(db, "pairs", "chosen.content", CODEBOOK_CLIPS, "chosen_at AS place")
    built_in = {"seconds": "seconds", "level": "20 * log10(rms + 1e-12)"}
    measured = {
        it.name: f"unnest({sql_identifier(it.name)})" if it.per_caption else sql_identifier(it.name)
        for it in columns
        if it.is_number
    }
    copies = db.dicts(f"FROM duplicates ORDER BY leaks DESC, position LIMIT {2 * EXAMPLES}")

    def histograms(values: dict[str, str]) -> dict[str, Any]:
        return {
            name: _histogram(db, f"FROM (SELECT {it} AS x FROM clips) WHERE x IS NOT NULL")
            for name, it in values.items()
        }

    return {
        "hours": {column: _hours(db, column) for column in ("source", "split", "speaker")},
        "histograms": histograms(built_in),
        "stage_histograms": histograms(measured),
        "rejects": _rejects(db),
        "lost_hours": rejected_hours_by_reason(db),
        "cut": draft.merged.recordings and draft.merged.recordings.summary | {"each": None},
        "worst": worst,
        "duplicates": draft.merged.duplicate_counts | {"examples": copies},
        "audit": draft.pairs.audit,
        "warnings": draft.pairs.warnings,
        "clips": clips,
        "pairs": pairs,
        "recordings": dict(db.rows(f"{recordings} ORDER BY content", contents)),
        "token_places": [row["place"] for row in tokens],
    }
