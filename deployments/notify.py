"""Make Prefect post to a webhook, such as Slack's, when a run of audiotok fails, and when a night has no run.

Usage, with Prefect configured to use your server: python deployments/notify.py WEBHOOK_URL [--hours 26]

Running this again replaces the two automations that it created.
"""

import argparse
from datetime import timedelta

from prefect.automations import Automation
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.orchestration import get_client
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import EventTrigger, Posture

# The child runs of audiotok-two-pools are not listed. They are retried, and their parent fails if that does not help.
FLOWS = ["audiotok", "audiotok-two-pools"]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("webhook_url")
parser.add_argument("--hours", type=float, default=26, help="How long `nightly` may go without a run that completes.")
options = parser.parse_args()

webhook = CustomWebhookNotificationBlock(
    name="audiotok", url=options.webhook_url, json_data={"text": "{{subject}}: {{body}}"}
)
webhook_id = webhook.save("audiotok-webhook", overwrite=True)
of_our_flows = {"prefect.resource.role": "flow", "prefect.resource.name": FLOWS}
of_nightly_deployments = {"prefect.resource.role": "deployment", "prefect.resource.name": "nightly"}

failed = Automation(
    name="audiotok failed",
    trigger=EventTrigger(expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"}, match_related=of_our_flows),
    actions=[
        SendNotification(
            block_document_id=webhook_id,
            subject="audiotok run {{ flow_run.name }} failed",
            body="{{ flow_run.state.message }}",
        )
    ],
)
# A proactive trigger fires when its event does not happen.
missed = Automation(
    name="audiotok missed a night",
    trigger=EventTrigger(
        posture=Posture.Proactive,
        expect={"prefect.flow-run.Completed"},
        match_related=[of_our_flows, of_nightly_deployments],
        threshold=1,
        within=timedelta(hours=options.hours),
    ),
    actions=[
        SendNotification(
            block_document_id=webhook_id,
            subject="audiotok missed a night",
            body=f"No nightly run has completed in {options.hours:g} hours. Check the schedule and the workers.",
        )
    ],
)

with get_client(sync_client=True) as client:
    for automation in (failed, missed):
        for earlier in client.read_automations_by_name(automation.name):
            client.delete_automation(earlier.id)
        automation.create()
