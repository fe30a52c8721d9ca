"""The export task."""

from audiotok.exports import step as library
from audiotok.exports.base import Export
from audiotok.exports.step import Exported
from audiotok.publish.step import Published
from audiotok.tasks.policy import step


@step(lambda target, **_: f"export {target.format}")
def export(published: Published, target: Export) -> Exported:
    """Write the version in a trainer's format, unless it is there already."""
    return library.export_current(published.version, target)
