"""What a run did, as the object that `--json` prints and as lines for people."""

from typing import Any

from audiotok.pipeline.audit import audit_pairs
from audiotok.pipeline.backlog import Backlog
from audiotok.pipeline.duplicates import count_duplicates, describe_leaks
from audiotok.pipeline.run import Run
from audiotok.report.wording import length

Summary = dict[str, Any]


def tally(run: Run, rows: str) -> Summary:
    """Count a table with a `reason` for each row, and each stage's work: done in this run, or else still to do."""
    reasons = dict(run.db.rows(f"SELECT reason, count(*) FROM {rows} GROUP BY reason ORDER BY reason"))
    accepted = reasons.pop(None, 0)
    rejected = sum(reasons.values())
    backlog = Backlog(run)
    work = {}
    for stage in run.stages:
        lacking, served = backlog.count(stage)
        computed = run.computed[stage.name] + lacking
        work[stage.name] = {"computed": computed, "cached": max(served - computed, 0)}
    return {
        "rows": {"read": accepted + rejected, "accepted": accepted, "rejected": rejected},
        "reasons": reasons,
        "files": {"digested": work.pop("digest")["computed"], "probed": work.pop("probe")["computed"]},
        "stages": work,
        "notes": [note for reader in run.readers for note in reader.notes],
    }


def summarise(run: Run) -> Summary:
    """Sum up a run that has not yet published or exported."""
    [(clips, seconds)] = run.db.rows("SELECT count(*), coalesce(sum(seconds), 0) FROM clips")
    pairs, warnings = audit_pairs(run.db) if run.recipe.pairs else (None, [])
    return {
        "version": None,
        "changed": False,
        "held": False,
        **tally(run, "ledger"),
        "clips": clips,
        "hours": round(seconds / 3600, 6),
        "pairs": pairs,
        "rates": run.rates.summary(),
        "duplicates": count_duplicates(run.db),
        "warnings": [*warnings, *filter(None, [describe_leaks(run.db)])],
        "exports": [],
    }


def first_rejects(run: Run, most: int) -> list[dict[str, Any]]:
    """Rejects of every reason, taking turns, so that a common reason does not hide a rare one."""
    query = f"""
        SELECT source, row, audio, reason, detail FROM (
            FROM ledger WHERE reason IS NOT NULL
            ORDER BY row_number() OVER (PARTITION BY reason ORDER BY position), position LIMIT {most}
        ) ORDER BY position"""
    return run.db.dicts(query)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _pace(rate: dict[str, Any] | None) -> str:
    if not rate:
        return ""
    if "limit" not in rate:
        return f"; {rate['items_a_second']:,.0f} a second on each {rate['device']} worker"
    limit = {"model": "the model", "decoding": "decoding"}[rate["limit"]]
    return (
        f"; {rate['audio_hours_an_hour']:,.0f} audio hours an hour on each {rate['device']} worker, limited by {limit}"
    )


def headline(summary: Summary) -> str:
    if "changed" not in summary:
        return "A run would publish a version only if it differs from the current one. This plan wrote nothing."
    if summary["version"] is None:
        return "Nothing was published."
    if summary["changed"]:
        return f"Published version {summary['version']}."
    if summary["held"]:
        return f"Nothing was published: the store is held at version {summary['version']}."
    return f"Nothing changed: version {summary['version']} is current."


def facts(summary: Summary) -> list[tuple[str, str]]:
    """A label and a line for each part of a summary or a plan."""
    reasons = f" ({_counts(summary['reasons'])})" if summary["reasons"] else ""
    lines = [("rows", _counts(summary["rows"]) + reasons)]
    if summary.get("clips"):
        lines.append(("clips", f"{summary['clips']:,}, {length(summary['hours'])}"))
    if any((copies := summary.get("duplicates", {})).values()):
        lines.append(("duplicates", _counts(copies)))
    verb = "computed" if "changed" in summary else "to compute"
    for name, it in summary["stages"].items():
        lines.append(
            (name, f"{it['computed']:,} {verb}, {it['cached']:,} cached{_pace(summary.get('rates', {}).get(name))}")
        )
    if estimate := summary.get("estimate"):
        unknown = ", ".join(name for name, seconds in estimate["stages"].items() if seconds is None)
        known = f"about {length((estimate['seconds'] or 0) / 3600)} of computing, at this store's past rates"
        lines.append(("time", f"unknown: this store has no past rate for {unknown}" if unknown else known))
    if pairs := summary.get("pairs"):
        rejected = f"; rejected: {_counts(pairs['rejected'])}" if pairs["rejected"] else ""
        lines.append(("pairs", f"{pairs['kept']:,} kept ({_counts(pairs['splits']) or 'none'}){rejected}"))
        audit = [f"{length(pairs['chosen_hours'])} chosen", f"{length(pairs['rejected_hours'])} rejected"]
        shares = {"longer_wins": "longer wins", "a_wins": "A wins", "padding": "padding"}
        audit += [f"{label} {pairs[key]:.0%}" for key, label in shares.items() if pairs[key] is not None]
        audit += [f"{name} margin {margin:.3g}" for name, margin in (pairs["margins"] or {}).items()]
        lines.append(("audit", ", ".join([*audit, f"largest linked group {pairs['largest_group']:,}"])))
    lines += [(export["format"], export_line(export)) for export in summary.get("exports", [])]
    lines += [("note", note) for note in summary["notes"]]
    return lines + [("warning", warning) for warning in summary.get("warnings", [])]


def export_line(export: dict[str, Any]) -> str:
    padding = f", {export['padding']:.0%} padding" if export.get("padding") else ""
    place = "/".join(filter(None, [export["to"], export.get("file")]))
    return f"{place} ({'written' if export['written'] else 'unchanged'}{padding})"
