"""The publish task."""

from audiotok.publish import step as library
from audiotok.publish.contents import Publishing
from audiotok.publish.ledger import Draft
from audiotok.publish.step import Published
from audiotok.tasks.policy import step


@step()
def publish(draft: Draft, publishing: Publishing, override_gates: bool) -> Published:
    """Check the account and the gates, and write a version unless the current one holds the same."""
    return library.publish(draft, publishing, override_gates)
