"""Start one Prefect server for all of a benchmark's runs, so that no run's time includes starting a server."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from audiotok.flows.local import NO_ANALYTICS
from tests.support.servers import free_port, prefect_server


@contextmanager
def temporary_prefect_server() -> Iterator[None]:
    """Run a server until the block ends, and set the environment variables that make Prefect use it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        port = free_port()
        os.environ.update(NO_ANALYTICS, PREFECT_HOME=home, PREFECT_API_URL=f"http://127.0.0.1:{port}/api")
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        with prefect_server(port):
            yield
