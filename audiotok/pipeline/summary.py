"""Summarise what a run did, both as the dict that `--json` prints and as lines for people to read.

A plan's summary has much the same form. It lacks the key "changed", which is how the two are told apart.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from audiotok.outputs.exports.export_version import ExportResult, format_export_line
from audiotok.outputs.report.durations import format_duration
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.run import Run
from audiotok.steps.merge.recording_totals import RecordingTotals
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.steps.publish.publish_version import PublishResult
from audiotok.store.history import rollback_warning
from audiotok.store.rejects import format_rejects_command, save_rejects

Summary = dict[str, Any]

MAX_RECORDINGS_LISTED = 10  # with more cut recordings than this, only their total is shown


@dataclass
class RunOutcome:
    """The results of a run's last steps, filled in as the run reaches them."""

    staged: StagedVersion | None = None  # the tables of the new version, before it is published
    published: PublishResult | None = None
    exports: list[ExportResult] = field(default_factory=list)


def summarise(run: Run, outcome: RunOutcome) -> Summary:
    """Return the summary of a run that has got at least as far as the ledger."""
    staged = outcome.staged
    published = outcome.published
    assert staged
    merged = staged.merged
    held_warning = rollback_warning(published.version) if published else None
    warnings = [held_warning, *_run_warnings(run, staged, outcome)]
    counts = summary_counts(
        run, staged.rows, staged.reject_counts, run.runner.computed, merged.input_counts, merged.recordings
    )
    return {
        "version": published.version.number if published else None,
        "changed": bool(published and not published.reused),
        "held": bool(held_warning),
        **counts,
        "clips": staged.clips,
        "hours": staged.hours,
        "pairs": staged.pairs.audit,
        "rates": run.runner.rates.summary(),
        "duplicates": merged.duplicate_counts,
        "warnings": [warning for warning in warnings if warning],
        "exports": [export.summary for export in outcome.exports],
    }


def summary_counts(
    run: Run,
    rows: dict[str, int],
    reject_counts: dict[str, int],
    computed: Counter[str],
    input_counts: dict[str, int],
    recordings: RecordingTotals | None,
) -> Summary:
    """Return the part of the summary that a run and a plan share.

    For each stage name, `input_counts` has how many inputs the stage has, and `computed` how many were not cached.
    """
    config = run.config
    if config.cut and recordings:
        input_counts = {config.cut.speech.name: recordings.vad_count, **input_counts}
    summary: Summary = {
        "rows": rows,
        "reasons": reject_counts,
        "files": {"digested": computed[config.probe.digest.name], "probed": computed[config.probe.probe.name]},
        "stages": {
            name: {"computed": computed[name], "cached": max(input_count - computed[name], 0)}
            for name, input_count in input_counts.items()
        },
    }
    if recordings:
        summary["cut"] = recordings.summary
    summary["notes"] = run.notes
    return summary


def rejects_command(run: Run, outcome: RunOutcome) -> str:
    """Return the command that lists this run's rejected rows. If no version holds those rows, save them first."""
    assert outcome.staged
    published = outcome.published
    if published and not published.superseded and not rollback_warning(published.version):
        return format_rejects_command(run.store, "--version", published.version.number)
    return save_rejects(run.store, run.id, outcome.staged.ledger.path)


def _run_warnings(run: Run, staged: StagedVersion, outcome: RunOutcome) -> Iterator[str]:
    if outcome.published and outcome.published.superseded:
        yield "Another run read the sources after this one did, so what it found stands and this one published nothing."
    yield from run.warnings()
    yield from staged.merged.ingest_totals.warnings
    yield from staged.merged.warnings
    yield from staged.pairs.warnings
    if staged.merged.leak_warning:
        yield staged.merged.leak_warning
    yield from run.runner.warnings
    if empty_splits := _empty_splits(run.recipe, staged.splits):
        yield f"These splits came out empty: {', '.join(empty_splits)}."
    for export in outcome.exports:
        export_format = export.summary.get("format")
        if empty_reason := export.summary.get("empty"):
            yield f"The {export_format} export is empty: {empty_reason}."
        if warning := export.summary.get("warning"):
            yield f"The {export_format} export: {warning}"


def _empty_splits(recipe: Recipe, filled_splits: Collection[str]) -> list[str]:
    """Return the splits that the recipe asks for by name and that are not among `filled_splits`."""
    requested = []
    if "splits" in recipe.model_fields_set:
        requested += [name for name, fraction in recipe.splits.items() if fraction]
    for source in (*recipe.sources, *recipe.pairs):
        is_hub_dataset = getattr(source, "dataset", None)  # whose `split` selects what to read
        if source.split and not is_hub_dataset:
            requested.append(source.split)
    requested += recipe.held_out
    return [name for name in dict.fromkeys(requested) if name not in filled_splits]


def _is_plan(summary: Summary) -> bool:
    return "changed" not in summary


def headline(summary: Summary) -> str:
    """Return the sentence that opens the summary of a run or a plan."""
    if _is_plan(summary):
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
    """Return a label and a line of text for each part of the summary of a run or a plan."""
    reasons = f" ({_format_counts(summary['reasons'])})" if summary["reasons"] else ""
    lines = [("rows", _format_counts(summary["rows"]) + reasons)]
    if cut := summary.get("cut"):
        lines += _cut_lines(cut)
    if "lost_hours" in summary:
        lines += _would_keep_lines(summary)
    if summary.get("clips"):
        lines.append(("clips", f"{summary['clips']:,}, {format_duration(summary['hours'])}"))
    duplicate_counts = summary.get("duplicates", {})
    if any(duplicate_counts.values()):
        lines.append(("duplicates", _format_counts(duplicate_counts)))
    lines += _stage_lines(summary)
    if estimate := summary.get("estimate"):
        lines.append(("time", _format_estimate(estimate)))
    if pairs := summary.get("pairs"):
        lines += _pair_lines(pairs)
    lines += [(export["format"], format_export_line(export)) for export in summary.get("exports", [])]
    lines += [("note", note) for note in summary["notes"]]
    lines += [("warning", warning) for warning in summary.get("warnings", [])]
    return lines


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _cut_lines(cut: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a line for all the cut recordings together and, if they are few, a line for each."""
    yield "recordings", f"{cut['recordings']:,}, {_format_cut_seconds(cut)}"
    if cut["recordings"] <= MAX_RECORDINGS_LISTED:
        for recording in cut["each"]:
            yield "recording", f"{recording['audio']}, {_format_cut_seconds(recording)}"


def _format_cut_seconds(seconds: dict[str, Any]) -> str:
    """Return a recording's length, and how much of that was kept, silent, too short or too long."""
    categories = ["kept", "silent", "too_short"]
    if seconds["too_long"]:
        categories.append("too_long")
    parts = [f"{format_duration(seconds[name] / 3600)} {name.replace('_', ' ')}" for name in categories]
    return f"{format_duration(seconds['seconds'] / 3600)}: {', '.join(parts)}"


def _would_keep_lines(plan: Summary) -> Iterator[tuple[str, str]]:
    """Yield a plan's line on the hours that its filters keep, and a line of thresholds for each score."""
    losses = "".join(f"; {reason} costs {format_duration(hours)}" for reason, hours in plan["lost_hours"].items())
    yield "would keep", format_duration(plan["hours"]) + losses
    for name, score in plan["thresholds"].items():
        thresholds = ", ".join(f"{choice['value']:g} keeps {choice['share']:.0%}" for choice in score["keeps"])
        yield name, f"of {format_duration(score['hours'])} measured, a {score['bound']} of {thresholds}"


def _stage_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yield a line for each stage, with its counts and, if the stage ran, its speed."""
    for name, counts in summary["stages"].items():
        is_only_planned = _is_plan(summary) and name not in summary["measured"]
        verb = "to compute" if is_only_planned else "computed"
        line = f"{counts['computed']:,} {verb}, {counts['cached']:,} cached"
        if rate := summary.get("rates", {}).get(name):
            line += f"; {_format_speed(rate)}"
        yield name, line


def _format_speed(rate: dict[str, Any]) -> str:
    if "limit" not in rate:  # the stage reads no audio
        return f"{rate['items_a_second']:,.0f} a second on each {rate['device']} worker"
    limit = "the model" if rate["limit"] == "model" else "decoding"
    return f"{rate['audio_hours_an_hour']:,.0f} audio hours an hour on each {rate['device']} worker, limited by {limit}"


def _format_estimate(estimate: dict[str, Any]) -> str:
    stages_without_rate = [name for name, seconds in estimate["stages"].items() if seconds is None]
    if stages_without_rate:
        return f"unknown: this store has no past rate for {', '.join(stages_without_rate)}"
    return f"about {format_duration(estimate['seconds'] / 3600)} of computing, at this store's past rates"


def _pair_lines(pairs: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a line with the counts of the preference pairs, and a line with the figures that would reveal a bias."""
    rejected = f"; rejected: {_format_counts(pairs['rejected'])}" if pairs["rejected"] else ""
    yield "pairs", f"{pairs['kept']:,} kept ({_format_counts(pairs['splits']) or 'none'}){rejected}"

    audit = [f"{format_duration(pairs['chosen_hours'])} chosen", f"{format_duration(pairs['rejected_hours'])} rejected"]
    fraction_labels = {"longer_wins": "longer wins", "a_wins": "A wins", "padding": "padding"}
    audit += [f"{label} {pairs[key]:.0%}" for key, label in fraction_labels.items() if pairs[key] is not None]
    audit += [f"{score} margin {margin:.3g}" for score, margin in (pairs["margins"] or {}).items()]
    audit.append(f"largest linked group {pairs['largest_group']:,}")
    yield "audit", ", ".join(audit)
