"""The export step."""

from typing import Any

from attrs import frozen

from audiotok.exports.base import Export
from audiotok.store.versions import Store, Version


@frozen
class Exported:
    summary: dict[str, Any]
    reused: bool  # its folder held it already


def export(version: Version, target: Export) -> Exported:
    there = target.already_there(version)
    return Exported(target.outcome(version, there or target.run(version), written=not there), bool(there))


def export_current(version: Version, target: Export) -> Exported:
    """For a run. If a faster one has published meanwhile, ours must not be what is left in the folder."""
    while True:
        exported, newest = export(version, target), Store(version.store).current()
        if not newest or newest.number <= version.number or target.destination(newest) != target.destination(version):
            return exported
        version = newest


def export_line(export: dict[str, Any]) -> str:
    padding = f", {export['padding']:.0%} padding" if export.get("padding") else ""
    place = "/".join(filter(None, [export["to"], export.get("file")]))
    if export.get("empty"):
        return f"{place} (empty: {export['empty']})"
    left_out = "".join(f"; left out {count:,} {why}" for why, count in export.get("left_out", {}).items())
    return f"{place} ({'written' if export['written'] else 'unchanged'}{padding}{left_out})"
