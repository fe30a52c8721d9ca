"""Run Prefect's server with one addition: a request that finds the database busy is retried.

SQLite immediately refuses a transaction that read the database before another transaction wrote to it, and Prefect then
answers with HTTP 503. Prefect's Python client retries, but its web UI does not, so starting a run from the UI would
sometimes fail.

`server_process.py` runs this module in a subprocess, with a socket's file descriptor and "temporary" or "full" as its
arguments.
"""

import asyncio
import fcntl
import gc
import os
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

# These are the types of ASGI, the standard interface between a Python web server and an application.
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

SHUTDOWN_SECONDS = 15  # the process is ended by force if a graceful shutdown takes longer than this
RETRY_DELAYS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


class _RequestAttempt:
    """The `receive` and `send` functions for one attempt at an HTTP request.

    A client sends its request body only once. So the attempts share the list `request_messages`, in which each attempt
    saves what it receives for the next one to replay.
    """

    def __init__(self, request_messages: list[Message], receive: Receive, send: Send) -> None:
        self.was_busy = False  # True once the application has answered with HTTP 503
        self._request_messages = request_messages
        self._messages_to_replay = iter(list(request_messages))
        self._receive = receive
        self._send = send

    async def receive(self) -> Message:
        """Return the next message that an earlier attempt received, or else a new message from the client."""
        message = next(self._messages_to_replay, None)
        if message is None:
            message = await self._receive()
            self._request_messages.append(message)
        return message

    async def send(self, message: Message) -> None:
        """Pass a message on to the client, unless it belongs to an HTTP 503 response."""
        if message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE:
            self.was_busy = True
        if not self.was_busy:
            await self._send(message)


def retry_when_busy(app: App) -> App:
    """Wrap an ASGI application so that a request is retried, after a short delay, when the answer is HTTP 503."""

    async def handle(scope: Message, receive: Receive, send: Send) -> None:
        """Answer one request. An attempt that gets HTTP 503 is hidden from the client, and is made again."""
        if scope["type"] != "http":  # a WebSocket, or a start-up or shutdown event
            await app(scope, receive, send)
            return

        request_messages: list[Message] = []
        for delay in RETRY_DELAYS_SECONDS:
            attempt = _RequestAttempt(request_messages, receive, send)
            try:
                await app(dict(scope), attempt.receive, attempt.send)
            except Exception:
                # Starlette raises the database's error again after it has answered with 503, and that is expected.
                if not attempt.was_busy:
                    raise
            if not attempt.was_busy:
                return
            await asyncio.sleep(delay)

        # The last attempt uses the real `send`, so its answer reaches the client even if it is 503.
        last_attempt = _RequestAttempt(request_messages, receive, send)
        await app(scope, last_attempt.receive, send)

    return handle


def _serve(socket_fd: int, *, is_temporary: bool) -> None:
    """Serve on an inherited socket until standard input closes, which happens however the parent process ends."""
    server = None

    def stop_when_stdin_closes() -> None:
        """Wait for standard input to close, ask the server to stop, and end the process if that takes too long."""
        os.read(sys.stdin.fileno(), 1)  # the parent never writes, so this blocks until the pipe closes
        if server:  # Otherwise the database has not been opened yet, and there is nothing to wait for.
            server.should_exit = True
            time.sleep(SHUTDOWN_SECONDS)
        os._exit(1)

    threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
    # These imports create about a million objects that stay alive. Python would search them for garbage many times.
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    app = retry_when_busy(create_app(ephemeral=is_temporary, final=True))
    gc.freeze()
    gc.enable()

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with _startup_lock(get_current_settings().home):
                await super().startup(sockets)

    server = Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
    server.run([socket.socket(fileno=socket_fd)])


@contextmanager
def _startup_lock(prefect_home: Path) -> Iterator[None]:
    """Make servers that start together take turns, as those of several shards do. Each may create the database."""
    with ExitStack() as stack:
        with suppress(OSError):  # The folder may be read-only, or its file system may have no locks.
            prefect_home.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context((prefect_home / "audiotok-server.lock").open("a"))
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


if __name__ == "__main__":
    _serve(int(sys.argv[1]), is_temporary=sys.argv[2] == "temporary")
