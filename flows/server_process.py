"""Start a Prefect server that ends when we do, and no sooner.

`timeout`, Slurm and systemd signal every process of a job. If the server died of that, Prefect would spend minutes
trying to tell it that the run was stopped. So it takes no signals, and ends when its standard input closes.
"""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import httpx

from audiotok.errors import AudiotokError

START_SECONDS, STOP_SECONDS = 180, 10
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def api_url_of(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}/api"


def _wait_until_up(server: "subprocess.Popen[bytes]", api_url: str, output: IO[bytes]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            httpx.get(f"{api_url}/health", timeout=10, trust_env=False)
        except httpx.TransportError:
            time.sleep(0.1)
        else:
            return
    output.seek(0)
    raise AudiotokError(f"Prefect's server did not start: {output.read().decode(errors='replace')[-500:]}")


@contextmanager
def running_server(
    listener: socket.socket, environment: Mapping[str, str], *, is_temporary: bool
) -> Iterator["subprocess.Popen[bytes]"]:
    """Serve on a socket that is already bound, and which this closes. A temporary server has no UI and no scheduler."""
    api_url, mode = api_url_of(listener), "temporary" if is_temporary else "full"
    with tempfile.TemporaryFile() as output:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # a child inherits the mask
        try:
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", "audiotok.flows.server", str(listener.fileno()), mode],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        finally:
            listener.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

        try:
            _wait_until_up(server, api_url, output)
            yield server
        finally:
            try:
                server.communicate(timeout=STOP_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()
