"""Prefect's own server, but for one thing: a request that finds its database busy is tried again.

SQLite refuses at once a transaction that read before another one wrote, and Prefect answers 503. Its client tries
again, but its UI does not, so starting a run would fail now and then.
"""

import asyncio
import os
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

SHUTDOWN_SECONDS = 15
RETRY_DELAYS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


class _Attempt:
    """One go at a request. Its body is kept in `received` for the next, and a refusal never reaches the client."""

    def __init__(self, received: list[Message], receive: Receive, send: Send) -> None:
        self.refused = False
        self._replayed = iter(list(received))
        self._received, self._receive, self._send = received, receive, send

    async def receive(self) -> Message:
        if (message := next(self._replayed, None)) is None:
            self._received.append(message := await self._receive())
        return message

    async def send(self, message: Message) -> None:
        self.refused = self.refused or message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE
        if not self.refused:
            await self._send(message)


def retry_when_busy(app: App) -> App:
    async def handle(scope: Message, receive: Receive, send: Send) -> None:
        received: list[Message] = []
        for delay in RETRY_DELAYS_SECONDS if scope["type"] == "http" else ():
            attempt = _Attempt(received, receive, send)
            try:
                await app(dict(scope), attempt.receive, attempt.send)
            except Exception:
                if not attempt.refused:  # Starlette raises again what it has answered
                    raise
            if not attempt.refused:
                return
            await asyncio.sleep(delay)
        await app(scope, _Attempt(received, receive, send).receive if received else receive, send)

    return handle


def _serve(descriptor: int, *, is_temporary: bool) -> None:
    """Serve on an inherited socket until standard input closes, as it does however the parent ends."""
    import uvicorn
    from prefect.server.api.server import create_app

    app = retry_when_busy(create_app(ephemeral=is_temporary, final=True))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.should_exit = True
        time.sleep(SHUTDOWN_SECONDS)
        os._exit(1)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]), is_temporary=sys.argv[2] == "temporary")
