"""Run the flow in this process, with or without a Prefect server."""

import atexit
import logging
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.pipeline.recipe import RecipeLike, load_recipe, to_yaml_types
from audiotok.pipeline.run import check_options, parse_step_names

NO_ANALYTICS = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
_OWN_SERVER: dict[Any, Any] = {
    "server.ephemeral.enabled": True,
    "server.analytics_enabled": False,
}

log = logging.getLogger("audiotok")


def is_local(api_url: str) -> bool:
    return urlsplit(api_url).hostname in ("127.0.0.1", "localhost")


def server_responds(api_url: str) -> bool:
    import httpx

    try:
        httpx.get(f"{api_url.rstrip('/')}/health", timeout=10, trust_env=not is_local(api_url))
    except httpx.TransportError as error:
        return "CERTIFICATE" in str(error)  # it is there, and Prefect has its own settings for whom to trust
    return True


def unreachable_server_error(api_url: str) -> AudiotokError:
    return AudiotokError(f"Prefect is set to use {api_url}, which does not answer. Start it, or unset PREFECT_API_URL.")


@cache
def _temporary_server() -> str:
    """Start a server that lasts as long as this process, and return its API's URL."""
    from prefect.settings import get_current_settings

    from audiotok.flows.server_database import database_environment
    from audiotok.flows.server_process import api_url_of, running_server

    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    environment = dict(os.environ) | settings | database_environment() | {"PREFECT_UI_ENABLED": "0"}
    listener = socket.create_server(("127.0.0.1", 0))
    api_url, stack = api_url_of(listener), ExitStack()
    stack.enter_context(running_server(listener, environment, is_temporary=True))
    atexit.register(stack.close)
    return api_url


def run(
    recipe: RecipeLike,
    recompute: Sequence[str] = (),
    limit: int | None = None,
    override_gates: bool = False,
) -> dict[str, Any]:
    """Run a recipe, by its path or as a dict, and give the summary that `audiotok run --json` prints."""
    recompute = parse_step_names(recompute)
    check_options(load_recipe(recipe), recompute, limit)  # before the seconds that Prefect takes to start
    for name, value in NO_ANALYTICS.items():
        os.environ.setdefault(name, value)
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    from audiotok.flows.main import audiotok

    unset = set()
    if (api_url := get_current_settings().api.url) and not server_responds(api_url):
        if "PREFECT_API_URL" in os.environ or not is_local(api_url):
            raise unreachable_server_error(api_url)
        log.info("Prefect's profile names %s, which is not running, so this run starts a server of its own.", api_url)
        unset = {PREFECT_API_URL}
    with temporary_settings(_OWN_SERVER, restore_defaults=unset) as settings:
        api_url = settings.api.url or _temporary_server()
        with temporary_settings({PREFECT_API_URL: api_url}):
            given = to_yaml_types(recipe) if isinstance(recipe, Mapping) else files.absolute(recipe)
            return audiotok(given, list(recompute), limit, override_gates)
