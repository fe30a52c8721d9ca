"""The nightly flow over two work pools, and its alerts, with a real server and two real workers."""

import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.flow_engine import run_flow
from prefect.states import Cancelled, Completed, Failed, Pending
from prefect.workers.process import ProcessWorker

from audiotok import AudiotokError
from audiotok.flows import child_runs
from audiotok.flows.two_pools import two_pools
from tests.support.corpus import DMEL, run, whole
from tests.support.servers import ROOT, background, command, until

# Each stage notes the pool in which it computes. The stage that has a model fails if the file `fail` is there.
PLUGIN = """
import os
from pathlib import Path

import pyarrow as pa

import audiotok
from audiotok.stages.base import ClipStage, StageSettings

FOLDER = Path({folder!r})


def note(stage):
    with (FOLDER / "computed").open("a") as file:
        print(stage, "on", os.environ.get("POOL"), file=file)


class Model(ClipStage):
    kind = "model"
    revision = 1
    rate_hz = 16_000
    has_model = True
    schema = pa.schema({{"samples": pa.int64()}})

    def load(self, device):
        super().load(device)
        try:
            (FOLDER / "fail").unlink()
        except FileNotFoundError:
            return
        raise audiotok.AudiotokError("This card has fallen off the bus.")

    def process_clip(self, blocks):
        note("model")
        return {{"samples": sum(map(len, blocks))}}


@audiotok.register_stage("model")
class ModelSettings(StageSettings):
    def build(self, pins):
        return [Model()]


@audiotok.register_stage("light", columns={{"loudest": float}})
def light(samples):
    note("light")
    return {{"loudest": float(samples.max())}}
"""


@pytest.fixture
def recipe(corpus, stock_server):
    """Create the two pools and the deployments of `two-pools.yaml`, and yield their recipe."""
    corpus.captioned(6)
    (corpus.root / "own.py").write_text(PLUGIN.format(folder=str(corpus.root)))
    stages = DMEL | {"model": {}, "light": {}}
    recipe = corpus.recipe(plugins="own.py", stages=stages, exports=[{"format": "jsonl", "to": "out"}])
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        for pool in ("audiotok-cpu", "audiotok-gpu"):
            client.create_work_pool(
                WorkPoolCreate(name=pool, type="process", base_job_template=template), overwrite=True
            )
    deploy = "--no-prompt", "deploy", "--all", "--prefect-file", ROOT / "deployments/two-pools.yaml"
    done = command("prefect", *deploy, env={"AUDIOTOK_RECIPE": recipe}, cwd=corpus.root)
    assert done.returncode == 0, done.stdout
    yield str(recipe)
    stock_server.delete_deployments()


def last_parent(api):
    [parent] = api.find(
        "flow_runs",
        flows={"name": {"any_": ["audiotok-two-pools"]}},
        flow_runs={"start_time": {"is_null_": False}},
        sort="START_TIME_DESC",
        limit=1,
    )
    return parent


def child_states(api):
    children = api.find("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [last_parent(api)["id"]]}})
    return {child["name"]: child["state_name"] for child in children}


def take_notes(corpus):
    lines = (corpus.root / "computed").read_text().splitlines()
    (corpus.root / "computed").write_text("")
    return sorted(lines)


def test_each_stage_runs_on_its_pool_a_failed_child_is_retried_and_no_gpu_is_started_for_nothing(
    corpus, recipe, stock_server, page
):
    def night():
        watch = "--watch", "--watch-timeout", 220
        done = command("prefect", "deployment", "run", "audiotok-two-pools/nightly", *watch, env={"COLUMNS": 300})
        assert done.returncode == 0, done.stdout
        return done.stdout

    with ExitStack() as stack:
        for pool in ("cpu", "gpu"):
            start = "worker", "start", "--pool", f"audiotok-{pool}", "--type", "process", "--install-policy", "never"
            settings = {"PREFECT_WORKER_QUERY_SECONDS": 1, "POOL": pool}
            stack.enter_context(background("prefect", *start, "--limit", 1, env=settings))

        (corpus.root / "fail").touch()
        summary = night().partition("Published version 1.")[2]
        assert "GPU pool: Runs: 2. Clips or recordings that wait for them: 6 for model." in summary
        assert "model: 0 computed, 6 cached" in summary
        assert take_notes(corpus) == ["light on cpu"] * 6 + ["model on gpu"] * 6
        states = child_states(stock_server)
        [failed] = [name for name, state in states.items() if state == "Failed"]
        names = {"CPU stages", "GPU shard 0/2", "GPU shard 1/2", f"{failed}, attempt 2", "publish and export"}
        assert states == dict.fromkeys(names, "Completed") | {failed: "Failed"}

        page.goto(f"{stock_server.ui}/v2/runs/flow-run/{last_parent(stock_server)['id']}")
        page.get_by_role("tab", name="Subflow Runs").click()
        for name in names:
            expect(page.get_by_role("link", name=name, exact=True).first).to_be_visible()

        assert "Nothing changed: version 1 is current." in night()
        assert set(child_states(stock_server)) == {"CPU stages", "publish and export"}
        corpus.captioned(7)
        assert two_pools(recipe, gpu_runs=8)["version"] == 2
        assert sum(name.startswith("GPU shard") for name in child_states(stock_server)) == 1
        assert take_notes(corpus) == ["light on None", "model on gpu"]

    assert list(corpus.root.glob("out/train/*.jsonl.gz"))
    run(corpus.recipe(**json.loads(corpus.recipe_path.read_text()) | {"store": "alone", "exports": []}))
    assert whole(corpus.store) == whole(corpus.root / "alone")


def test_night_fails_and_publishes_nothing_if_no_gpu_run_succeeds(corpus, recipe, stock_server, monkeypatch):
    monkeypatch.setattr(child_runs, "POLL_SECONDS", 0.1)
    with pytest.raises(AudiotokError, match=r"Attempt 3 at GPU shard 0/1 was still (Scheduled|Late) after 0.001 min"):
        two_pools(recipe, gpu_timeout_minutes=0.001)
    attempts = ["GPU shard 0/1", "GPU shard 0/1, attempt 2", "GPU shard 0/1, attempt 3"]
    assert child_states(stock_server) == {"CPU stages": "Completed"} | dict.fromkeys(attempts, "Cancelled")
    assert "Nothing was published" in stock_server.artifacts(last_parent(stock_server))["audiotok-summary"]
    assert not (corpus.store / "versions").exists()

    def cancel_by_hand(_seconds):
        for waiting in stock_server.find("flow_runs", flow_runs={"name": {"any_": attempts[:1]}}):
            with get_client(sync_client=True) as client:
                client.set_flow_run_state(waiting["id"], Cancelled())

    def press_ctrl_c(_seconds):
        raise KeyboardInterrupt

    for action, error in ((cancel_by_hand, AudiotokError), (press_ctrl_c, KeyboardInterrupt)):
        monkeypatch.setattr(child_runs, "time", type("Clock", (), {"sleep": action, "monotonic": time.monotonic}))
        with pytest.raises(error):
            two_pools(recipe)
        assert child_states(stock_server) == {"CPU stages": "Completed", attempts[0]: "Cancelled"}

    with pytest.raises(AudiotokError, match="There is no deployment audiotok-gpu/other"):
        two_pools(recipe, gpu_deployment="audiotok-gpu/other")
    assert child_states(stock_server) == {}


def test_retry_of_a_failed_night_runs_its_children_afresh(corpus, recipe, stock_server, monkeypatch):
    monkeypatch.setattr(child_runs, "POLL_SECONDS", 0.1)
    parameters = {"recipe": recipe, "gpu_timeout_minutes": 0.001}
    with pytest.raises(AudiotokError, match="Child runs that did not succeed"):
        two_pools(**parameters)
    parent_id = last_parent(stock_server)["id"]

    def retry():
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(parent_id, Pending(), force=True)
            return run_flow(two_pools, flow_run=client.read_flow_run(parent_id), parameters=parameters)

    with pytest.raises(AudiotokError, match="was still"):
        retry()
    children = stock_server.find("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [parent_id]}})
    assert sum(child["name"].startswith("GPU shard") for child in children) == 2 * child_runs.ATTEMPTS

    run(recipe, only=["gpu"])
    assert retry()["version"] == 1


def test_alert_comes_when_no_nightly_run_has_completed_and_not_while_they_do(recipe, stock_server):
    posts = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    def end_a_run(deployment_name, state):
        [deployment] = stock_server.find("deployments", deployments={"name": {"any_": [deployment_name]}})
        created = client.create_flow_run_from_deployment(deployment["id"], parameters={"recipe": recipe})
        client.set_flow_run_state(created.id, state, force=True)

    window_seconds = 10
    with HTTPServer(("127.0.0.1", 0), Listener) as webhook, get_client(sync_client=True) as client:
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        notify = "python", ROOT / "deployments/notify.py", f"http://127.0.0.1:{webhook.server_port}/"
        try:
            assert command(*notify).returncode == 0
            assert command(*notify, "--hours", window_seconds / 3600).returncode == 0
            assert len(client.read_automations()) == 2
            quiet_until = time.monotonic() + 2.5 * window_seconds
            while time.monotonic() < quiet_until:
                end_a_run("nightly", Completed())
                end_a_run("gpu", Failed())  # Its parent would retry it.
                time.sleep(2)
            assert posts == []

            def has_alert_though_other_runs_complete():
                end_a_run("gpu", Completed())
                time.sleep(1)
                return posts

            until(has_alert_though_other_runs_complete)
        finally:
            webhook.shutdown()
            for automation in client.read_automations():
                client.delete_automation(automation.id)
    assert posts[0].startswith("audiotok missed a night: No nightly run has completed")
