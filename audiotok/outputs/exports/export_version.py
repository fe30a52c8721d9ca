"""The export step, which brings one export up to date with a published version of a dataset.

A store is the folder that keeps a dataset's versions, which are its numbered snapshots. A rollback restores an earlier
version, which is then called the held version. Runs export the held version even though the recipe may have changed
since. A `target` is one item of the recipe's `exports`: a format, its options and a destination.
"""

from typing import Any

from attrs import frozen

from audiotok.errors import AudiotokError
from audiotok.io.export_overlap import ExportOverlapError
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.output_folder import ForeignFileError
from audiotok.recipe.plugins import catching_plugin_errors
from audiotok.store.history import rollback_warning
from audiotok.store.versions import Store, Version


@frozen
class ExportResult:
    """The result of the export step for one export."""

    summary: dict[str, Any]  # the export's item in the run's summary: `format`, `to`, `written` and its own counts
    reused: bool  # True if the destination was already up to date


def export_if_changed(version: Version, target: Export) -> ExportResult:
    """Write the export, unless its destination already holds this version with the same options."""
    with catching_plugin_errors(type(target), f"The {target.format} export failed"):
        existing_summary = target.already_there(version)  # None unless the destination is up to date
        reused = bool(existing_summary)
        summary = existing_summary or target.run(version)
        run_summary_item = target.outcome(version, summary, written=not reused)
        return ExportResult(run_summary_item, reused)


def _export_held_version(version: Version, target: Export) -> ExportResult:
    """Export a version that a rollback restored, or skip it with a warning if it can no longer be exported.

    Such a version may lack a stage that the recipe has now, or its audio files may have changed since.
    """
    try:
        return export_if_changed(version, target)
    except (ForeignFileError, ExportOverlapError):
        raise  # These are problems with the destination, whichever version is exported.
    except AudiotokError as error:
        warning = f"its folder was left as it is, since the held version {version.number} cannot be exported. {error}"
        summary = {
            "format": target.format,
            "to": target.destination(version),
            "written": False,
            "skipped": True,
            "warning": warning,
        }
        return ExportResult(summary, reused=False)


def export_current(version: Version, target: Export) -> ExportResult:
    """Export a run's version, and then any newer version that a concurrent run has published meanwhile.

    Otherwise a slow run could leave its older version in the folder, on top of a faster run's export.
    """
    while True:
        is_held = bool(rollback_warning(version))  # Only a version that a rollback restored has this warning.
        result = _export_held_version(version, target) if is_held else export_if_changed(version, target)

        newest = Store(version.store).current()
        if not newest or newest.number <= version.number:
            return result
        if target.destination(newest) != target.destination(version):  # Each version has its own folder.
            return result
        version = newest


def format_export_line(export: dict[str, Any]) -> str:
    """Return one line that describes an `ExportResult.summary`, such as "out/dpo (written, 12% padding)"."""
    path = export["to"]
    if export.get("file"):
        path += f"/{export['file']}"
    if export.get("skipped"):
        return f"{path} (skipped)"
    if export.get("empty"):
        return f"{path} (empty: {export['empty']})"

    status = "written" if export["written"] else "unchanged"
    if export.get("padding"):
        status += f", {export['padding']:.0%} padding"
    for reason, count in export.get("left_out", {}).items():
        status += f"; left out {count:,} {reason}"
    if export.get("no_speaker"):
        status += f"; {export['no_speaker']:,} with no speaker"
    return f"{path} ({status})"
