import atexit
import os
import shutil
import tempfile

import pytest

from tests import servers
from tests.corpus import Corpus

# Prefect reads its settings once, on import, so they are set before any test module is.
_HOME = tempfile.mkdtemp(prefix="audiotok-tests-")
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
_PORT = servers.free_port()
for _name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[_name]
os.environ.update(
    PREFECT_HOME=_HOME,
    PREFECT_API_URL=f"http://127.0.0.1:{_PORT}/api",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_OFFLINE="1",
    HF_DATASETS_CACHE=f"{_HOME}/datasets",
    AWS_EC2_METADATA_DISABLED="true",
)


@pytest.fixture(scope="session")
def server():
    """One real Prefect server for every flow that the tests run."""
    with servers.prefect_server(_PORT) as api:
        yield api
        # Left to the interpreter's exit, these would spend minutes calling a server that is gone.
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        EventsWorker.drain_all()
        APILogWorker.drain_all()


@pytest.fixture
def corpus(tmp_path, server):
    return Corpus(tmp_path)


@pytest.fixture(scope="session")
def tiny_mimi(tmp_path_factory):
    from tests.seeded import TINY_MIMI, save_mimi

    return save_mimi(tmp_path_factory.mktemp("tiny-mimi"), **TINY_MIMI)


@pytest.fixture(scope="session")
def full_mimi(tmp_path_factory):
    from tests.seeded import save_mimi

    return save_mimi(tmp_path_factory.mktemp("full-mimi"))


@pytest.fixture(scope="session")
def tiny_clap(tmp_path_factory):
    from tests.seeded import save_clap

    return save_clap(tmp_path_factory.mktemp("tiny-clap"))
