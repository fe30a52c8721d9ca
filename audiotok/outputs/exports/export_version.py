"""The export step."""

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
    summary: dict[str, Any]
    reused: bool  # its folder held it already


def export_if_changed(version: Version, target: Export) -> ExportResult:
    with catching_plugin_errors(type(target), f"The {target.format} export failed"):
        there = target.already_there(version)
        return ExportResult(target.outcome(version, there or target.run(version), written=not there), bool(there))


def _export_held(version: Version, target: Export) -> ExportResult:
    """A rollback's version may lack a stage that the recipe has now, or its recordings may have changed since."""
    try:
        return export_if_changed(version, target)
    except (ForeignFileError, ExportOverlapError):
        raise
    except AudiotokError as error:
        warning = f"its folder was left as it is, since the held version {version.number} cannot be exported. {error}"
        about = {"format": target.format, "to": target.destination(version), "written": False}
        return ExportResult(about | {"skipped": True, "warning": warning}, reused=False)


def export_current(version: Version, target: Export) -> ExportResult:
    """For a run. If a faster one has published meanwhile, ours must not be what is left in the folder."""
    while True:
        exported = _export_held(version, target) if rollback_warning(version) else export_if_changed(version, target)
        newest = Store(version.store).current()
        if not newest or newest.number <= version.number or target.destination(newest) != target.destination(version):
            return exported
        version = newest


def format_export_line(export: dict[str, Any]) -> str:
    padding = f", {export['padding']:.0%} padding" if export.get("padding") else ""
    place = "/".join(filter(None, [export["to"], export.get("file")]))
    if export.get("skipped"):
        return f"{place} (skipped)"
    if export.get("empty"):
        return f"{place} (empty: {export['empty']})"
    left_out = "".join(f"; left out {count:,} {why}" for why, count in export.get("left_out", {}).items())
    return f"{place} ({'written' if export['written'] else 'unchanged'}{padding}{left_out})"
