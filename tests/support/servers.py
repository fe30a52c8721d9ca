"""Run real servers and commands, all on the loopback address."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
STARTUP = Path(__file__).with_name("startup")

# A port must still be free when its server comes to take it, which may be minutes later. So these lie below the range
# from which the system lends ports, none is given twice, and each of pytest's workers has its own.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN = range(10_000 + _WORKER, 22_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
_PORTS = iter(random.SystemRandom().sample(_OWN, len(_OWN)))


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is left.")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        time.sleep(0.1)
    raise TimeoutError(f"{condition} did not hold in {seconds} s")


def command(program, *arguments, env=None, cwd=None):
    """Run an installed program to its end. A None in `env` unsets that variable."""
    line = [BIN / program, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=_environment(env), cwd=cwd, timeout=240)


def _environment(changes):
    changed = os.environ | (changes or {})
    environment = {name: str(value) for name, value in changed.items() if value is not None}
    return environment | {"PYTHONPATH": with_startup_folder(environment.get("PYTHONPATH"))}


def with_startup_folder(python_path):
    """Return a PYTHONPATH on which Python finds `startup/sitecustomize.py`."""
    folders = python_path.split(os.pathsep) if python_path else []
    if str(STARTUP) not in folders:
        folders.append(str(STARTUP))
    return os.pathsep.join(folders)


@contextmanager
def background(program, *arguments, env=None):
    """Yield the process, with `output()` for what it has printed. It and its children end with the block."""
    with tempfile.NamedTemporaryFile() as log:
        line = [BIN / program, *map(str, arguments)]
        process = subprocess.Popen(line, stdout=log, stderr=log, env=_environment(env), start_new_session=True)
        process.output = Path(log.name).read_text
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Api:
    """Query a Prefect server. On a shared one, `own_prefixes` start the paths and URLs of our own recipes."""

    def __init__(self, port, own_prefixes=("",)):
        self._own_prefixes = own_prefixes
        self.ui = f"http://127.0.0.1:{port}"
        self.url = f"{self.ui}/api"

    def is_up(self):
        return httpx.get(f"{self.url}/health").is_success

    def find(self, things, **filters):
        return httpx.post(f"{self.url}/{things}/filter", json=filters, timeout=60).raise_for_status().json()

    def last_run(self):
        """Return the flow run that started last, leaving out those of pytest's other workers."""
        started = {"start_time": {"is_null_": False}}
        for run in self.find("flow_runs", flow_runs=started, sort="START_TIME_DESC", limit=50):
            if any(prefix in str(run["parameters"]) for prefix in self._own_prefixes):
                return run
        raise LookupError(f"No recent run has a recipe in {self._own_prefixes}.")

    def delete_deployments(self):
        from prefect.client.orchestration import SyncPrefectClient

        with SyncPrefectClient(self.url) as client:  # This client retries when the server's database is busy.
            for deployment in client.read_deployments():
                client.delete_deployment(deployment.id)

    def tasks(self, flow_run, last):
        """Return each task run by name. They reach the server as events, so wait for the `last` one to end."""

        def settled():
            runs = self.find("task_runs", flow_runs={"id": {"any_": [flow_run["id"]]}})
            ended = all(run["state_type"] in ("COMPLETED", "FAILED") for run in runs)
            return (
                ended
                and any(run["name"].removesuffix(" (reused)") == last for run in runs)
                and {run["name"]: run for run in runs}
            )

        return until(settled)

    def graph(self, flow_run):
        """Return each task's parents, as the UI draws them."""
        nodes = dict(httpx.get(f"{self.url}/flow_runs/{flow_run['id']}/graph-v2").raise_for_status().json()["nodes"])
        return {it["label"]: {nodes[parent["id"]]["label"] for parent in it["parents"]} for it in nodes.values()}

    def artifacts(self, flow_run, part="data"):
        found = self.find("artifacts", artifacts={"flow_run_id": {"any_": [flow_run["id"]]}})
        return {artifact["key"]: artifact[part] for artifact in found}


def drain_prefect_client():
    """Send this process's events and logs. At exit, Prefect would spend minutes calling a server that is gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all()
    APILogWorker.drain_all()


@contextmanager
def prefect_server(port, env=None):
    """Run `prefect server start`, and yield its `Api`."""
    api = Api(port)
    with background("prefect", "server", "start", "--host", "127.0.0.1", "--port", port, env=env):
        until(api.is_up, 240)
        yield api
        drain_prefect_client()
