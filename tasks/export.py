"""The export task."""

from audiotok.exports import step as library
from audiotok.exports.base import Export
from audiotok.exports.step import ExportResult
from audiotok.publish.step import PublishResult
from audiotok.tasks.policy import step_task


@step_task(lambda target, **_: f"export {target.format}")
def export(published: PublishResult, target: Export) -> ExportResult:
    """Write the version in a trainer's format, unless it is there already."""
    return library.export_current(published.version, target)
