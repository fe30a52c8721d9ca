"""Start a Prefect server in a subprocess that lives exactly as long as this process needs it.

`timeout`, Slurm and systemd send their stop signal to every process of a job. If that killed the server, Prefect would
spend minutes trying to tell it that the run was stopped. So the server blocks those signals, and instead ends when its
standard input closes.
"""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import httpx

from audiotok.errors import AudiotokError

START_SECONDS = 180  # how long the server may take to start
STOP_SECONDS = 10  # how long it may take to stop before it is killed
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_LOG_TAIL_CHARACTERS = 500


def api_url_of(listener: socket.socket) -> str:
    """Return the API URL of a Prefect server that listens on this local socket."""
    port = listener.getsockname()[1]
    return f"http://127.0.0.1:{port}/api"


@contextmanager
def running_server(
    listener: socket.socket, environment: Mapping[str, str], *, is_temporary: bool
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a Prefect server, yield its process once it responds, and stop it when the block ends.

    `listener` is a socket that is already bound. The server takes it over, and this process's copy is closed. A
    temporary server has no UI and no scheduler.
    """
    with starting_server(listener, environment, is_temporary=is_temporary) as server:
        server.wait_until_ready()
        yield server.process


@dataclass(frozen=True)
class StartingServer:
    """A server whose process has been started, but which may not respond yet."""

    process: "subprocess.Popen[bytes]"
    api_url: str
    log_file: IO[bytes]

    def wait_until_ready(self) -> None:
        """Wait until the server responds. If it exits or takes too long, raise AudiotokError with its log's end."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                httpx.get(f"{self.api_url}/health", timeout=10, trust_env=False)  # ignore any proxy in the environment
            except httpx.TransportError:
                time.sleep(0.1)
            else:
                return
        self.log_file.seek(0)
        log_text = self.log_file.read().decode(errors="replace")
        raise AudiotokError(f"Prefect's server did not start: {log_text[-_LOG_TAIL_CHARACTERS:]}")


@contextmanager
def starting_server(
    listener: socket.socket, environment: Mapping[str, str], *, is_temporary: bool
) -> Iterator[StartingServer]:
    """Do what `running_server` does, but yield at once, so that the caller can work while the server starts."""
    api_url = api_url_of(listener)
    with tempfile.TemporaryFile() as log_file:
        process = _start_server(listener, environment, log_file, is_temporary=is_temporary)
        try:
            yield StartingServer(process, api_url, log_file)
        finally:
            _stop_server(process)


def _start_server(
    listener: socket.socket, environment: Mapping[str, str], log_file: IO[bytes], *, is_temporary: bool
) -> "subprocess.Popen[bytes]":
    """Start the server's process with the stop signals blocked, and close this process's copy of `listener`."""
    mode = "temporary" if is_temporary else "full"
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # the child inherits this mask
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "audiotok.flows.server", str(listener.fileno()), mode],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    finally:
        listener.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _stop_server(server: "subprocess.Popen[bytes]") -> None:
    """Close the server's standard input, which tells it to stop. Kill it if it has not stopped in time."""
    try:
        server.communicate(timeout=STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
