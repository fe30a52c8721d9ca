"""What a run did, as the object that `--json` prints and as lines for people."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from audiotok.outputs.exports.export_version import ExportResult, format_export_line
from audiotok.outputs.report.durations import format_duration
from audiotok.pipeline.run import Run
from audiotok.steps.merge.recording_totals import RecordingTotals
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.steps.publish.publish_version import PublishResult
from audiotok.store.history import rollback_warning
from audiotok.store.rejects import format_rejects_command, save_rejects

Summary = dict[str, Any]

MAX_RECORDINGS_LISTED = 10  # up to so many recordings each get a line


@dataclass
class RunOutcome:
    """As far as a run has got."""

    draft: StagedVersion | None = None
    published: PublishResult | None = None
    exports: list[ExportResult] = field(default_factory=list)


def summary_counts(
    run: Run,
    rows: dict[str, int],
    reasons: dict[str, int],
    computed: Counter[str],
    served: dict[str, int],
    recordings: RecordingTotals | None,
) -> Summary:
    """What a run's summary and a plan share."""
    if run.cut_config and recordings:
        served = {run.cut_config.speech.name: recordings.vad_count, **served}
    return {
        "rows": rows,
        "reasons": reasons,
        "files": {"digested": computed[run.probe_config.digest.name], "probed": computed[run.probe_config.probe.name]},
        "stages": {
            name: {"computed": computed[name], "cached": max(it - computed[name], 0)} for name, it in served.items()
        },
        **({"cut": recordings.summary} if recordings else {}),
        "notes": run.notes,
    }


def rejects_command(run: Run, outcome: RunOutcome) -> str:
    """Return the command that lists this very run's rejected rows. Where no version holds them, they are saved."""
    assert outcome.draft
    published = outcome.published
    if published and not (published.superseded or rollback_warning(published.version)):
        return format_rejects_command(run.store, "--version", published.version.number)
    return save_rejects(run.store, run.id, outcome.draft.ledger.path)


def _warnings(run: Run, draft: StagedVersion, outcome: RunOutcome) -> Iterator[str | None]:
    if outcome.published and outcome.published.superseded:
        yield "Another run read the sources after this one did, so what it found stands and this one published nothing."
    yield from (
        *run.warnings(),
        *draft.merged.reading.warnings,
        *draft.merged.warnings,
        *draft.pairs.warnings,
        draft.merged.leak_warning,
        *run.runner.warnings,
    )
    recipe = run.recipe
    shares = [name for name, share in recipe.splits.items() if share and "splits" in recipe.model_fields_set]
    named = [it.split for it in (*recipe.sources, *recipe.pairs) if it.split and not getattr(it, "dataset", None)]
    if empty := [name for name in dict.fromkeys([*shares, *named, *recipe.held_out]) if name not in draft.splits]:
        yield f"These splits came out empty: {', '.join(empty)}."
    for it in (export.summary for export in outcome.exports):
        yield it.get("empty") and f"The {it['format']} export is empty: {it['empty']}."
        yield it.get("warning") and f"The {it['format']} export: {it['warning']}"


def summarise(run: Run, outcome: RunOutcome) -> Summary:
    draft, published = outcome.draft, outcome.published
    assert draft
    hold = published and rollback_warning(published.version)
    return {
        "version": published and published.version.number,
        "changed": bool(published and not published.reused),
        "held": bool(hold),
        **summary_counts(
            run,
            draft.rows,
            draft.reject_counts,
            run.runner.computed,
            draft.merged.input_counts,
            draft.merged.recordings,
        ),
        "clips": draft.clips,
        "hours": draft.hours,
        "pairs": draft.pairs.audit,
        "rates": run.runner.rates.summary(),
        "duplicates": draft.merged.duplicate_counts,
        "warnings": list(filter(None, [hold, *_warnings(run, draft, outcome)])),
        "exports": [it.summary for it in outcome.exports],
    }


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


def _seconds(account: dict[str, Any]) -> str:
    names = ["kept", "silent", "too_short", *["too_long"] * bool(account["too_long"])]
    parts = (f"{format_duration(account[name] / 3600)} {name.replace('_', ' ')}" for name in names)
    return f"{format_duration(account['seconds'] / 3600)}: {', '.join(parts)}"


def _thresholds(score: dict[str, Any]) -> str:
    each = (f"{it['value']:g} keeps {it['share']:.0%}" for it in score["keeps"])
    return f"of {format_duration(score['hours'])} measured, a {score['bound']} of {', '.join(each)}"


def headline(summary: Summary) -> str:
    if "changed" not in summary:
        wrote = "stored its measures, and encoded nothing" if summary["measured"] else "wrote nothing"
        return f"A run would publish a version only if it differs from the current one. This plan {wrote}."
    if summary["version"] is None:
        return "Nothing was published."
    if summary["changed"]:
        return f"Published version {summary['version']}."
    if summary["held"]:
        return f"Nothing was published: the store is held at version {summary['version']}."
    return f"Nothing changed: version {summary['version']} is current."


def summary_lines(summary: Summary) -> list[tuple[str, str]]:
    """A label and a line for each part of a summary or a plan."""
    reasons = f" ({_counts(summary['reasons'])})" if summary["reasons"] else ""
    lines = [("rows", _counts(summary["rows"]) + reasons)]
    if cut := summary.get("cut"):
        lines += [("recordings", f"{cut['recordings']:,}, {_seconds(cut)}")]
        lines += [
            ("recording", f"{it['audio']}, {_seconds(it)}")
            for it in cut["each"]
            if cut["recordings"] <= MAX_RECORDINGS_LISTED
        ]
    if "lost_hours" in summary:
        lost = "".join(f"; {why} costs {format_duration(hours)}" for why, hours in summary["lost_hours"].items())
        lines.append(("would keep", format_duration(summary["hours"]) + lost))
        lines += [(name, _thresholds(it)) for name, it in summary["thresholds"].items()]
    if summary.get("clips"):
        lines.append(("clips", f"{summary['clips']:,}, {format_duration(summary['hours'])}"))
    if any((copies := summary.get("duplicates", {})).values()):
        lines.append(("duplicates", _counts(copies)))
    for name, it in summary["stages"].items():
        verb = "computed" if "changed" in summary or name in summary["measured"] else "to compute"
        lines.append(
            (name, f"{it['computed']:,} {verb}, {it['cached']:,} cached{_pace(summary.get('rates', {}).get(name))}")
        )
    if estimate := summary.get("estimate"):
        unknown = ", ".join(name for name, seconds in estimate["stages"].items() if seconds is None)
        known = f"about {format_duration((estimate['seconds'] or 0) / 3600)} of computing, at this store's past rates"
        lines.append(("time", f"unknown: this store has no past rate for {unknown}" if unknown else known))
    if pairs := summary.get("pairs"):
        rejected = f"; rejected: {_counts(pairs['rejected'])}" if pairs["rejected"] else ""
        lines.append(("pairs", f"{pairs['kept']:,} kept ({_counts(pairs['splits']) or 'none'}){rejected}"))
        audit = [
            f"{format_duration(pairs['chosen_hours'])} chosen",
            f"{format_duration(pairs['rejected_hours'])} rejected",
        ]
        shares = {"longer_wins": "longer wins", "a_wins": "A wins", "padding": "padding"}
        audit += [f"{label} {pairs[key]:.0%}" for key, label in shares.items() if pairs[key] is not None]
        audit += [f"{name} margin {margin:.3g}" for name, margin in (pairs["margins"] or {}).items()]
        lines.append(("audit", ", ".join([*audit, f"largest linked group {pairs['largest_group']:,}"])))
    lines += [(export["format"], format_export_line(export)) for export in summary.get("exports", [])]
    lines += [("note", note) for note in summary["notes"]]
    return lines + [("warning", warning) for warning in summary.get("warnings", [])]
