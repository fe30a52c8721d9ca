"""One Prefect server for all of a benchmark's runs, so that none of them times a server's start."""

import os
import tempfile
from contextlib import contextmanager

from audiotok.flows.local import NO_ANALYTICS
from tests.support.servers import free_port, prefect_server


@contextmanager
def own_server():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        port = free_port()
        os.environ.update(NO_ANALYTICS, PREFECT_HOME=home, PREFECT_API_URL=f"http://127.0.0.1:{port}/api")
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        with prefect_server(port):
            yield
