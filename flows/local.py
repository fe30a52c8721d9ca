"""Run the flow in this process. It uses the Prefect server that is configured, or else starts a temporary one.

Prefect and the pipeline are imported inside the functions, since that takes seconds, during which a server can start.
"""

import atexit
import logging
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from audiotok.errors import AudiotokError

if TYPE_CHECKING:
    from audiotok.flows.server_process import StartingServer
    from audiotok.pipeline.recipe import RecipeLike

NO_ANALYTICS = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
_TEMPORARY_SERVER_SETTINGS: dict[Any, Any] = {
    "server.ephemeral.enabled": True,
    "server.analytics_enabled": False,
}

log = logging.getLogger("audiotok")


def run(
    recipe: "RecipeLike",
    recompute: Sequence[str] = (),
    limit: int | None = None,
    override_gates: bool = False,
    only: Sequence[str] = (),
    shard: str | None = None,
) -> dict[str, Any]:
    """Run a recipe, given as a path or as a dict, and return the summary that `audiotok run --json` prints.

    `recompute` names the stages to compute again, even where their results are stored. With `limit`, the run is a
    trial that reads only that many rows of each table and publishes nothing. `override_gates` publishes even if the
    run trips a gate (a limit on a new version), or if a rollback holds the store at an older version.

    `only` limits the run to some stages and what they depend on. `shard`, such as "3/8", limits it to a part of the
    corpus. Such a run stores its results and publishes nothing.

    The flow runs on the Prefect server that is configured. If there is none, a temporary server is started.
    """
    # Prefect reads these variables when it is imported, so they are set first.
    for name, value in NO_ANALYTICS.items():
        os.environ.setdefault(name, value)
    from prefect.settings import get_current_settings

    with ExitStack() as stack:
        has_configured_server = bool(get_current_settings().api.url)
        server = None if has_configured_server else _use_a_server(stack)

        from audiotok.flows.main import audiotok
        from audiotok.io import files
        from audiotok.pipeline.recipe import load_recipe, to_yaml_types
        from audiotok.pipeline.run_options import check_options, parse_part, parse_step_names
        from audiotok.tasks.prepare import prepared_early

        recompute = parse_step_names(recompute)
        only = parse_step_names(only or ())
        part = parse_part(only, shard, override_gates)
        if has_configured_server:  # A typing mistake should not wait for that server, or show on it as a failed run.
            check_options(load_recipe(recipe), recompute, limit, part)
            server = _use_a_server(stack)
        if server:  # Check the recipe, its tables and its models while the temporary server starts.
            stack.enter_context(prepared_early(recipe, recompute, limit, part))
            server.wait_until_ready()
        recipe_parameter = to_yaml_types(recipe) if isinstance(recipe, Mapping) else files.absolute(recipe)
        return audiotok(recipe_parameter, recompute, limit, override_gates, only, shard)


def _use_a_server(stack: ExitStack) -> "StartingServer | None":
    """Point Prefect at a server until `stack` closes. Return the server if it is a temporary one."""
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    settings_to_reset = set()
    configured_url = get_current_settings().api.url
    if configured_url and not server_responds(configured_url):
        # Only a local address in Prefect's profile may be ignored, since `prefect server start` leaves one there.
        if "PREFECT_API_URL" in os.environ or not is_local(configured_url):
            raise unreachable_server_error(configured_url)
        log.info(
            "Prefect's profile names %s, which is not running, so this run starts a server of its own.", configured_url
        )
        settings_to_reset = {PREFECT_API_URL}

    settings = stack.enter_context(temporary_settings(_TEMPORARY_SERVER_SETTINGS, restore_defaults=settings_to_reset))
    if settings.api.url:
        return None
    server = _temporary_server()
    stack.enter_context(temporary_settings({PREFECT_API_URL: server.api_url}))
    return server


def is_local(api_url: str) -> bool:
    """Return True if the URL points at this machine."""
    return urlsplit(api_url).hostname in ("127.0.0.1", "localhost")


def server_responds(api_url: str) -> bool:
    """Return True if a server is listening at Prefect's API URL, whatever it answers."""
    import httpx

    try:
        httpx.get(f"{api_url.rstrip('/')}/health", timeout=10, trust_env=not is_local(api_url))
    except httpx.TransportError as error:
        # A certificate error means that the server is there. Prefect has its own settings for which ones to trust.
        return "CERTIFICATE" in str(error)
    return True


def unreachable_server_error(api_url: str) -> AudiotokError:
    return AudiotokError(f"Prefect is set to use {api_url}, which does not answer. Start it, or unset PREFECT_API_URL.")


@cache
def _temporary_server() -> "StartingServer":
    """Start, on the first call, a Prefect server that lasts as long as this process. Do not wait for it."""
    from prefect.settings import get_current_settings

    from audiotok.flows.server_database import database_environment
    from audiotok.flows.server_process import starting_server

    prefect_settings = get_current_settings().to_environment_variables(exclude_unset=True)
    environment = dict(os.environ) | prefect_settings | database_environment() | {"PREFECT_UI_ENABLED": "0"}
    listener = socket.create_server(("127.0.0.1", 0))  # port 0 picks any free port
    stack = ExitStack()  # this keeps the server running after the function returns, and stops it at exit
    server = stack.enter_context(starting_server(listener, environment, is_temporary=True))
    atexit.register(stack.close)
    return server
