"""Summarise what a run did, both as the dict that `--json` prints and as lines for people to read.

A plan's summary has much the same form. It lacks the key "changed", which is how the two are told apart.

Terms:

- A version is a numbered snapshot of the dataset.
- The ledger is the table that lists every input row as accepted or rejected.
- A stage computes one result for each clip or caption, such as a clip's tokens.
- A plan reports what a run would do, without encoding anything.
- A staged version has its tables written, but is not yet published.
- The store is held after a rollback to an older version: runs then publish nothing new.
- A run is superseded if another run read the sources later than it did. It then publishes nothing.
- A part is the work of a run that has `only` or `shard`. Its summary has the key "part".
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from audiotok.outputs.exports.export_version import ExportResult, format_export_line
from audiotok.outputs.report.durations import format_duration
from audiotok.pipeline.part_totals import PartTotals
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_options import CPU
from audiotok.steps.cut.cut_spans import SPEAKER_DURATION_COLUMNS, TEXT_DURATION_COLUMNS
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
    part: PartTotals | None = None  # A run of a part has this, and none of the above.


def summarise(run: Run, outcome: RunOutcome) -> Summary:
    """Return the dict that `audiotok run --json` prints. The outcome must have its `staged` or its `part`."""
    if outcome.part:
        return _summarise_part(run, outcome.part)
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


def _summarise_part(run: Run, totals: PartTotals) -> Summary:
    assert run.part
    part: dict[str, Any] = {"only": list(run.part.only), "shard": str(run.part.shard) if run.part.shard else None}
    if run.part.asks_for(CPU, run.recipe):
        part |= {"waiting": totals.waiting_counts, "waiting_shards": totals.waiting_shards}
    counts = summary_counts(
        run, totals.rows, totals.reject_counts, run.runner.computed, totals.input_counts, totals.recordings
    )
    return {
        "version": None,
        "changed": False,
        "held": False,
        "part": part,
        **counts,
        "rates": run.runner.rates.summary(),
        "warnings": [*run.warnings(), *totals.warnings, *run.runner.warnings],
        "exports": [],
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

    `rows` has the counts "read", "accepted" and "rejected", and `reject_counts` has the rejected rows by reason.
    `recordings` has the totals of the recordings that were cut into clips, if any were.

    For each stage name, `input_counts` has how many inputs the stage has, and `computed` how many were not cached.
    """
    config = run.config
    if config.cut and recordings:  # also list the models that find where to cut
        cut_counts = {config.cut.speech.name: recordings.vad_count}
        for stage, work in config.cut.by_slow_stage(recordings.windows, recordings.segmentations).items():
            cut_counts[stage.name] = work.total
        input_counts = cut_counts | input_counts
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
    """Yield the warnings of every step of the run, and those about empty splits and empty exports."""
    if outcome.published and outcome.published.superseded:
        yield "Another run read the sources after this one did, so what it found stands and this one published nothing."
    yield from run.warnings()
    yield from staged.warnings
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
        is_hub_dataset = getattr(source, "dataset", None)  # its `split` says what to read, not where clips go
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
    if part := summary.get("part"):
        steps = f"only {', '.join(part['only'])}" if part["only"] else "every stage"
        shard = f" for shard {part['shard']}" if part["shard"] else ""
        return f"Ran {steps}{shard}. The results are stored, and a run of the whole recipe publishes them."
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
    if waiting_counts := summary.get("part", {}).get("waiting"):
        lines.append(("waiting", ", ".join(f"{count:,} for {step}" for step, count in waiting_counts.items())))
    if estimate := summary.get("estimate"):
        lines.append(("time", _format_estimate(estimate)))
    if pairs := summary.get("pairs"):
        lines += _pair_lines(pairs)
    lines += [(export["format"], format_export_line(export)) for export in summary.get("exports", [])]
    lines += [("note", note) for note in summary["notes"]]
    lines += [("warning", warning) for warning in summary.get("warnings", [])]
    return lines


def _format_counts(counts: dict[str, int]) -> str:
    """Return text such as "1,200 read, 3 rejected"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _cut_lines(cut: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a line for all the cut recordings together and, if they are few, a line for each.

    Each line is a label and its text. `cut` has the count "recordings", their total seconds, and under "each" a dict
    for every recording, with its "audio" and its own seconds.
    """
    yield "recordings", f"{cut['recordings']:,}, {_format_cut_seconds(cut)}"
    if cut["recordings"] <= MAX_RECORDINGS_LISTED:
        for recording in cut["each"]:
            yield "recording", f"{recording['audio']}, {_format_cut_seconds(recording)}"


def _format_cut_seconds(amounts: dict[str, Any]) -> str:
    """Return a recording's length, what became of its seconds and, if it has a text, how much of that was not read.

    `amounts` has the whole length under "seconds", and the parts under keys such as "kept", "silent" and "too_short".
    """
    categories = ["kept", "silent", "too_short"]
    rarer_categories = ("too_long", *TEXT_DURATION_COLUMNS, *SPEAKER_DURATION_COLUMNS)
    categories += [name for name in rarer_categories if amounts.get(name)]
    parts = [f"{format_duration(amounts[name] / 3600)} {name.replace('_', ' ')}" for name in categories]
    line = f"{format_duration(amounts['seconds'] / 3600)}: {', '.join(parts)}"
    if amounts.get("text_words"):
        line += f"; {amounts['unread_words']:,} of {amounts['text_words']:,} words of text not read"
    if amounts.get("unread_lines"):
        line += f" (lines {amounts['unread_lines']})"
    return line


def _would_keep_lines(plan: Summary) -> Iterator[tuple[str, str]]:
    """Yield a plan's line on the hours that its filters keep, and a line of thresholds for each score.

    Each line is a label and its text. A score's text reads like "of 2 h measured, a min of 2.5 keeps 95%, 3 keeps 50%".
    """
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
    """Return one worker's speed at a stage as text. For audio, say whether "decoding" or the "model" limits it."""
    if "limit" not in rate:  # the stage reads no audio
        return f"{rate['items_a_second']:,.0f} a second on each {rate['device']} worker"
    limit = "the model" if rate["limit"] == "model" else "decoding"
    return f"{rate['audio_hours_an_hour']:,.0f} audio hours an hour on each {rate['device']} worker, limited by {limit}"


def _format_estimate(estimate: dict[str, Any]) -> str:
    """Return a plan's estimate of the run's time as text.

    `estimate` has the total "seconds", and under "stages" each stage's seconds, or None if its speed is not known.
    """
    stages_without_rate = [name for name, seconds in estimate["stages"].items() if seconds is None]
    if stages_without_rate:
        return f"unknown: this store has no past rate for {', '.join(stages_without_rate)}"
    return f"about {format_duration(estimate['seconds'] / 3600)} of computing, at this store's past rates"


def _pair_lines(pairs: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a line with the counts of the preference pairs, and a line with the figures that would reveal a bias.

    Each line is a label and its text. These keys of `pairs` need explaining:

    - "rejected" counts the pairs that were left out, by reason. "rejected_hours" is the length of the losing clips.
    - "longer_wins" and "a_wins" are the fractions of pairs that the longer clip, or the clip shown as A, won.
    - "padding" is the fraction of frames that would be padding if every clip were padded to the longest.
    - "margins" has the least, median and greatest amount by which a chosen clip outscores its losing clip.
    - "largest_group" is the size of the largest set of pairs that are linked by shared prompts or clips.
    """
    left_out_text = f"; rejected: {_format_counts(pairs['rejected'])}" if pairs["rejected"] else ""
    yield "pairs", f"{pairs['kept']:,} kept ({_format_counts(pairs['splits']) or 'none'}){left_out_text}"

    audit_phrases = [
        f"{format_duration(pairs['chosen_hours'])} chosen",
        f"{format_duration(pairs['rejected_hours'])} rejected",
    ]
    fraction_labels = {"longer_wins": "longer wins", "a_wins": "A wins", "padding": "padding"}
    audit_phrases += [f"{label} {pairs[key]:.0%}" for key, label in fraction_labels.items() if pairs[key] is not None]
    audit_phrases += [f"{statistic} margin {margin:.3g}" for statistic, margin in (pairs["margins"] or {}).items()]
    audit_phrases.append(f"largest linked group {pairs['largest_group']:,}")
    yield "audit", ", ".join(audit_phrases)
