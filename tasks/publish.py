"""The publish task."""

from audiotok.steps.publish import publish_version as library
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.steps.publish.publish_version import PublishResult
from audiotok.steps.publish.version_contents import PublishConfig
from audiotok.tasks.policy import step_task


@step_task()
def publish(draft: StagedVersion, publishing: PublishConfig, override_gates: bool) -> PublishResult:
    """Check the account and the gates, and write a version unless the current one holds the same."""
    return library.publish_version(draft, publishing, override_gates)
