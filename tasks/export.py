"""The export task, which runs once for each of the recipe's `exports`.

A version is a numbered snapshot of the dataset.
"""

from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.export_version import ExportResult, export_current
from audiotok.steps.publish.publish_version import PublishResult
from audiotok.tasks.policy import step_task


def _run_name(target: Export, **_: object) -> str:
    """Return the name of this task run in Prefect's graph, such as "export parquet"."""
    return f"export {target.format}"


@step_task(_run_name)
def export(published: PublishResult, target: Export) -> ExportResult:
    """Write the version in a trainer's format, unless the export's folder already holds it."""
    return export_current(published.version, target)
