"""The export task."""

from audiotok.outputs.exports import export_version as library
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.export_version import ExportResult
from audiotok.steps.publish.publish_version import PublishResult
from audiotok.tasks.policy import step_task


@step_task(lambda target, **_: f"export {target.format}")
def export(published: PublishResult, target: Export) -> ExportResult:
    """Write the version in a trainer's format, unless it is there already."""
    return library.export_current(published.version, target)
