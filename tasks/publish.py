"""The publish task."""

from audiotok.publish import step as library
from audiotok.publish.contents import PublishConfig
from audiotok.publish.ledger import StagedVersion
from audiotok.publish.step import PublishResult
from audiotok.tasks.policy import step_task


@step_task()
def publish(draft: StagedVersion, publishing: PublishConfig, override_gates: bool) -> PublishResult:
    """Check the account and the gates, and write a version unless the current one holds the same."""
    return library.publish_version(draft, publishing, override_gates)
