"""The publish task. Gates are the recipe's limits on a new version, such as how many of its rows may fail.

A version is a numbered snapshot of the dataset. `staged` holds the new version's tables, which are written but not yet
published.
"""

from audiotok.pipeline.run import get_open_run
from audiotok.steps.publish.ledger import StagedVersion
from audiotok.steps.publish.publish_version import PublishResult, publish_version
from audiotok.steps.publish.version_contents import PublishConfig
from audiotok.tasks.policy import step_task


@step_task()
def publish(run_id: str, staged: StagedVersion, config: PublishConfig, override_gates: bool) -> PublishResult:
    """Check the row counts and the gates, and write a new version unless the current one is identical."""
    return publish_version(staged, get_open_run(run_id).for_publishing(config), override_gates)
