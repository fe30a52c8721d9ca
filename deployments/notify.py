"""Make Prefect post to a webhook, such as Slack's, whenever a run of audiotok fails or crashes.

Usage, with Prefect configured to use your server: python deployments/notify.py WEBHOOK_URL
"""

import sys

from prefect.automations import Automation
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import EventTrigger

webhook = CustomWebhookNotificationBlock(name="audiotok", url=sys.argv[1], json_data={"text": "{{subject}}: {{body}}"})
notification = SendNotification(
    block_document_id=webhook.save("audiotok-webhook", overwrite=True),
    subject="audiotok run {{ flow_run.name }} failed",
    body="{{ flow_run.state.message }}",
)
on_failure = EventTrigger(
    expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"},
    match_related={"prefect.resource.role": "flow", "prefect.resource.name": "audiotok"},
)
Automation(name="audiotok failed", trigger=on_failure, actions=[notification]).create()
