"""What stands between a bad night and a published version."""

import pyarrow as pa

from audiotok.errors import AudiotokError
from audiotok.io.parquet import read_batches
from audiotok.pipeline.duplicates import count_duplicates, describe_leaks
from audiotok.pipeline.run import Run
from audiotok.store.versions import Version

LEAST_ROWS = 20  # fewer new rows than this say nothing about the night


def _why_rejected(run: Run, rows: str) -> str:
    commonest = run.db.rows(f"""
        SELECT reason, count(*), arg_min(source || ' row ' || row || ': ' || detail, position)
        FROM {rows} WHERE reason IS NOT NULL GROUP BY reason ORDER BY count(*) DESC, reason LIMIT 1""")
    return "".join(
        f" The commonest reason is {reason} ({count}), as in {example}." for reason, count, example in commonest
    )


def refuse_empty(run: Run) -> None:
    if not run.db.value("SELECT (SELECT count(*) FROM clips) + (SELECT count(*) FROM pairs)"):
        raise AudiotokError(f"Every row was rejected, so nothing was published.{_why_rejected(run, 'ledger')}")


def check_gates(run: Run, last: Version | None, *, same_recipe: bool) -> None:
    gates, db = run.recipe.gates, run.db
    way_out = "Nothing was published, and the work is kept. To publish all the same, run once with --override-gates."
    known = read_batches(last.table("ledger"), ["signature"]) if last and last.is_readable("ledger") else []
    db.load("known_rows", pa.schema({"signature": pa.string()}), known)
    new_rows = "(FROM ledger ANTI JOIN known_rows USING (signature))"
    [(new, broken)] = db.rows(f"SELECT count(*), count(*) FILTER (broken) FROM {new_rows}")
    if new >= LEAST_ROWS and broken / new > gates.max_rejected:
        raise AudiotokError(
            f"Gate max_rejected: {broken} of {new} new or changed rows are broken ({broken / new:.0%}), over the limit "
            f"of {gates.max_rejected:.0%}.{_why_rejected(run, f'(FROM {new_rows} WHERE broken)')} {way_out}"
        )
    if gates.max_leaks is not None and count_duplicates(db)["leaks"] > gates.max_leaks:
        raise AudiotokError(f"Gate max_leaks: over the limit of {gates.max_leaks:,}. {describe_leaks(db)} {way_out}")
    for table in ("clips", "pairs") if last and same_recipe else ():
        assert last
        before, now = sum(last.manifest[table].values()), db.value(f"SELECT count(*) FROM {table}")
        if before and (before - now) / before > gates.max_shrink:
            raise AudiotokError(
                f"Gate max_shrink: the dataset would go from {before} {table} to {now} ({1 - now / before:.0%} fewer), "
                f"over the limit of {gates.max_shrink:.0%}. {way_out}"
            )
