"""Serve the `manual` and `nightly` deployments, with a local server if Prefect is not set to a running one."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import psutil
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import TerminationSignal
from prefect.runner import Runner
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings, update_current_profile
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from audiotok.errors import AudiotokError, format_validation_error
from audiotok.flows.local import NO_ANALYTICS, is_local, server_responds, unreachable_server_error
from audiotok.flows.main import audiotok
from audiotok.flows.server_database import database_environment
from audiotok.flows.server_process import api_url_of, running_server
from audiotok.io import files
from audiotok.pipeline.recipe import load_recipe

DEFAULT_PORT = 4200
POLL_SECONDS = 2
_SERVER_DEFAULTS = {
    # Kept in memory, a run's concurrency slot would stay taken for good after a restart of the server.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}

log = logging.getLogger("audiotok")


def _end(processes: list[psutil.Process]) -> None:
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                stop(process)
        _, processes = psutil.wait_procs(processes, timeout=10)


@contextmanager
def _local_server(port: int) -> Iterator[str]:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise AudiotokError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port, or set "
            "PREFECT_API_URL if a Prefect server is running there."
        ) from error
    api_url = api_url_of(listener)
    environment = (
        _SERVER_DEFAULTS | dict(os.environ) | NO_ANALYTICS | database_environment() | {"PREFECT_API_URL": api_url}
    )
    with running_server(listener, environment, is_temporary=False) as server:
        try:
            yield api_url
        finally:  # the runs first, since they report to the server as they stop
            _end([child for child in psutil.Process().children(recursive=True) if child.pid != server.pid])


@contextmanager
def _in_profile(api_url: str, before: str | None) -> Iterator[None]:
    """Point Prefect's profile at our server while it runs.

    Otherwise `prefect deployment run --watch` in another shell would watch a temporary server of its own, for ever.
    """
    update_current_profile({PREFECT_API_URL: api_url})
    log.info("Prefect's current profile points at %s until this command ends.", api_url)
    try:
        yield
    finally:
        update_current_profile({PREFECT_API_URL: before})


def serve(recipe: str, port: int | None, cron: str, timezone: str, announce: Callable[[str, str], None]) -> None:
    """Serve until interrupted. `announce` gets the URLs of the API and the UI once the deployments exist."""
    load_recipe(recipe)
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValidationError as error:
        raise AudiotokError(format_validation_error(error)) from None
    with ExitStack() as stack:
        api_url = get_current_settings().api.url
        if not (api_url and server_responds(api_url)):
            before = api_url
            if before and not is_local(before):
                raise unreachable_server_error(before)
            api_url = stack.enter_context(_local_server(port or urlsplit(before or "").port or DEFAULT_PORT))
            if "PREFECT_API_URL" not in os.environ:
                stack.enter_context(_in_profile(api_url, before))
            os.environ["PREFECT_API_URL"] = api_url  # for the runs
            stack.enter_context(temporary_settings({PREFECT_API_URL: api_url}))
        runner = Runner(query_seconds=POLL_SECONDS, pause_on_shutdown=True)
        for name, schedules, when_busy in (
            ("manual", [], ConcurrencyLimitStrategy.ENQUEUE),
            ("nightly", [schedule], ConcurrencyLimitStrategy.CANCEL_NEW),  # so that missed nights do not pile up
        ):
            deployment = audiotok.to_deployment(
                name,
                schedules=schedules,
                parameters={"recipe": files.absolute(recipe)},
                concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=when_busy),
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            runner.add_deployment(deployment)  # type: ignore[arg-type]
        announce(api_url, get_current_settings().ui_url or api_url.removesuffix("/api"))
        with suppress(KeyboardInterrupt, TerminationSignal):
            asyncio.run(runner.start())
