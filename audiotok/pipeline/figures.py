"""All that a report says of a whole version, worked out as it is published. Its size does not grow with the corpus."""

from typing import Any

from audiotok.io.database import Database
from audiotok.pipeline.audit import audit_pairs
from audiotok.pipeline.duplicates import count_duplicates
from audiotok.pipeline.run import Run

BINS = 24
LARGEST = 8  # sources, splits or speakers; the rest are summed
EXAMPLES = 5
SAMPLE_CLIPS, SAMPLE_PAIRS = 6, 3
CODEBOOK_CLIPS = 400
_WHERE_HEARD = "{uri: path, cell: cell, start_s: start_s, end_s: end_s, digest: digest, ready_made: ready_made}"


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


def gather_figures(run: Run) -> dict[str, Any]:
    db = run.db
    clips = _samples(db, "clips", "id", SAMPLE_CLIPS, "* EXCLUDE (extras)")
    pairs = _samples(db, "pairs", "chosen.content || rejected.content", SAMPLE_PAIRS)
    contents = [it["content"] for it in (*clips, *(pair[side] for pair in pairs for side in ("chosen", "rejected")))]
    heard = f"SELECT content, arg_min({_WHERE_HEARD}, position) FROM settled WHERE content IN ? GROUP BY content"
    tokens = []
    if clips and "codec" in run.indexes:
        tokens = _samples(db, "clips", "id", CODEBOOK_CLIPS, "codec_at AS place")
    elif pairs and pairs[0]["chosen_at"]:
        tokens = _samples(db, "pairs", "chosen.content", CODEBOOK_CLIPS, "chosen_at AS place")
    histograms = {
        "seconds": "SELECT seconds AS x FROM clips",
        "level": "SELECT 20 * log10(rms + 1e-12) AS x FROM clips",
    }
    if "clap_score" in run.indexes:
        histograms["clap_score"] = "SELECT unnest(clap_score) AS x FROM clips"
    audit, warnings = audit_pairs(db) if run.recipe.pairs else (None, [])
    copies = db.dicts(f"FROM duplicates ORDER BY leaks DESC, position LIMIT {2 * EXAMPLES}")
    return {
        "hours": {column: _hours(db, column) for column in ("source", "split", "speaker")},
        "histograms": {name: _histogram(db, values) for name, values in histograms.items()},
        "rejects": _rejects(db),
        "duplicates": count_duplicates(db) | {"examples": copies},
        "audit": audit,
        "warnings": warnings,
        "clips": clips,
        "pairs": pairs,
        "recordings": dict(db.rows(f"{heard} ORDER BY content", contents)),
        "token_places": [row["place"] for row in tokens],
    }
