"""Run the flow in this process, with or without a Prefect server."""

import logging
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.pipeline.run import check_options
from audiotok.recipe import GivenRecipe, as_typed, load_recipe

NO_ANALYTICS = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
_OWN_SERVER: dict[Any, Any] = {
    "server.ephemeral.enabled": True,
    "server.ephemeral.startup_timeout_seconds": 120,
    "server.analytics_enabled": False,
}

log = logging.getLogger("audiotok")


def is_local(api_url: str) -> bool:
    return urlsplit(api_url).hostname in ("127.0.0.1", "localhost")


def answers(api_url: str) -> bool:
    import httpx

    try:
        httpx.get(f"{api_url.rstrip('/')}/health", timeout=10, trust_env=not is_local(api_url))
    except httpx.TransportError as error:
        return "CERTIFICATE" in str(error)  # it is there, and Prefect has its own settings for whom to trust
    return True


def no_server(api_url: str) -> AudiotokError:
    return AudiotokError(f"Prefect is set to use {api_url}, which does not answer. Start it, or unset PREFECT_API_URL.")


def end_with_us(pid: int) -> "subprocess.Popen[bytes]":
    """Have a process ended when this one ends, even by `kill -9`, which closes the pipe that the watcher waits on."""
    watcher = ["sh", "-c", 'read _; kill "$0" 2>/dev/null', str(pid)]
    return subprocess.Popen(watcher, stdin=subprocess.PIPE, start_new_session=True)


@cache
def _temporary_server() -> tuple[str, object]:
    """Start it deaf to Ctrl-C. If it died with the run, Prefect would spend minutes trying to report that."""
    from prefect import settings
    from prefect.server.api.server import SubprocessASGIServer

    from audiotok.flows.database import local_database

    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # a child inherits the mask
    try:
        server = SubprocessASGIServer()  # the one that Prefect's clients share, and stop at exit
        with settings.temporary_settings({getattr(settings, name): it for name, it in local_database().items()}):
            server.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert server.server_process
    return server.api_url, end_with_us(server.server_process.pid)


def run(
    recipe: GivenRecipe,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    override_gates: bool = False,
) -> dict[str, Any]:
    """Run a recipe, by its path or as a dict, and give the summary that `audiotok run --json` prints."""
    check_options(load_recipe(recipe), recompute, limit)  # before the seconds that Prefect takes to start
    for name, value in NO_ANALYTICS.items():
        os.environ.setdefault(name, value)
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    from audiotok.flows.main import audiotok

    unset = set()
    if (api_url := get_current_settings().api.url) and not answers(api_url):
        if "PREFECT_API_URL" in os.environ or not is_local(api_url):
            raise no_server(api_url)
        log.info("Prefect's profile names %s, which is not running, so this run starts a server of its own.", api_url)
        unset = {PREFECT_API_URL}
    with temporary_settings(_OWN_SERVER, restore_defaults=unset) as settings:
        api_url = settings.api.url or _temporary_server()[0]
        with temporary_settings({PREFECT_API_URL: api_url}):
            given = as_typed(recipe) if isinstance(recipe, Mapping) else files.absolute(recipe)
            return audiotok(given, list(recompute), limit, override_gates)
