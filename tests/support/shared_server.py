"""Share one Prefect server between all of pytest's workers.

pytest's first process listens on the server's port from the start, and starts the server when a test connects. It is
the server that `audiotok serve` starts. With `prefect server start`, a click in the UI could fail because another test
was writing to the database.
"""

import fcntl
import os
import select
import shutil
import socket
import sqlite3
import threading
from contextlib import closing, contextmanager
from pathlib import Path

from audiotok.flows.server_process import running_server
from tests.support.servers import Api, background, drain_prefect_client, until


def _folder():
    return Path(os.environ["AUDIOTOK_TEST_SERVER_FOLDER"])


def _save_migrated_database():
    source, copy = (sqlite3.connect(_folder() / name) for name in ("prefect.db", "copying.db"))
    with closing(source), closing(copy):
        source.backup(copy)
    (_folder() / "copying.db").rename(_folder() / "migrated.db")


@contextmanager
def started_on_demand(listener):
    """Run the server from the first connection to `listener` until the end of the block."""
    environment = os.environ | {"PREFECT_HOME": str(_folder())}
    finished = threading.Event()

    def serve():
        while not select.select([listener], [], [], 0.1)[0]:
            if finished.is_set():
                return
        with running_server(listener, environment, is_temporary=False):
            _save_migrated_database()
            finished.wait()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


@contextmanager
def connected(port, own_prefixes):
    """Wait for the server, and yield its `Api`."""
    socket.create_connection(("127.0.0.1", port)).close()
    until((_folder() / "migrated.db").exists, 240)
    yield Api(port, own_prefixes)
    drain_prefect_client()


def migrated_home(home):
    """Make a Prefect home whose database is ready and has no runs, and return the environment that uses it.

    Making the database takes most of the time that a new server needs to start.
    """
    home.mkdir(exist_ok=True)
    shutil.copy(_folder() / "migrated.db", home / "prefect.db")
    return {"PREFECT_HOME": home, "PREFECT_API_BLOCKS_REGISTER_ON_START": "false"}


@contextmanager
def serving(server, *arguments):
    """Run `audiotok serve` on the shared server, and yield its process once it is ready.

    Its deployments have fixed names, so tests take turns, and each removes what it made.
    """
    with (_folder() / "deployments.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            with background("audiotok", "serve", *arguments) as serve:
                until(lambda: "Serving" in serve.output())
                yield serve
        finally:
            server.delete_deployments()
