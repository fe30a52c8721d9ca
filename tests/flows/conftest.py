"""A Prefect server as a team would start it, for the tests that need one to themselves."""

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from tests.support import servers
from tests.support.shared_server import migrated_home

# docs/deploying.md asks for these, so that `--watch` shows a run's log.
LOG_STREAMING = {
    "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
    "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
}


@pytest.fixture(scope="module")
def running_stock_server(server, tmp_path_factory):
    port = servers.free_port()
    environment = migrated_home(tmp_path_factory.mktemp("home")) | {"PREFECT_API_URL": servers.Api(port).url}
    with servers.prefect_server(port, environment | LOG_STREAMING) as api:
        yield api


@pytest.fixture
def stock_server(running_stock_server, monkeypatch):
    """Point this process and its children at a `prefect server start` that no other test is using."""
    api = running_stock_server
    monkeypatch.setenv("PREFECT_API_URL", api.url)
    with temporary_settings({PREFECT_API_URL: api.url}):
        yield api
