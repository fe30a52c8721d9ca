"""Serve the flow as two Prefect deployments, `manual` and `nightly`. This is the command `audiotok serve`.

If Prefect is not configured with a server that is running, a local one is started.
"""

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
POLL_SECONDS = 2  # how often the runner asks the server for new runs
_STOP_WAIT_SECONDS = 10
# The user's own environment variables override these.
_SERVER_DEFAULTS = {
    # Prefect frees a run's concurrency slot when the run's lease on it expires. If leases were kept in memory, the
    # slot would stay taken for ever after the server restarts.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    # Without these two, `prefect deployment run --watch` shows no log lines, and so no summary.
    "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
    "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}

log = logging.getLogger("audiotok")


def serve(recipe: str, port: int | None, cron: str, timezone: str, announce: Callable[[str, str], None]) -> None:
    """Create the two deployments for a recipe, and execute their runs until the process is interrupted.

    `port` is for the local server, if one has to be started. `cron` and `timezone` give the nightly schedule.
    `announce` is called with the URLs of the API and of the UI once the deployments exist.
    """
    load_recipe(recipe)  # report a mistake in the recipe now, and not at the first run
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValidationError as error:
        raise AudiotokError(format_validation_error(error)) from None

    with _existing_or_new_server(port) as api_url:
        runner = Runner(query_seconds=POLL_SECONDS, pause_on_shutdown=True)
        _add_deployment(runner, "manual", recipe, schedules=[], when_busy=ConcurrencyLimitStrategy.ENQUEUE)
        # A nightly run is cancelled if another is still going, so that missed nights do not pile up.
        _add_deployment(runner, "nightly", recipe, schedules=[schedule], when_busy=ConcurrencyLimitStrategy.CANCEL_NEW)

        ui_url = get_current_settings().ui_url or api_url.removesuffix("/api")
        announce(api_url, ui_url)
        with suppress(KeyboardInterrupt, TerminationSignal):
            asyncio.run(runner.start())


def _add_deployment(
    runner: Runner, name: str, recipe: str, schedules: list[CronSchedule], when_busy: ConcurrencyLimitStrategy
) -> None:
    """Add a deployment that executes one run at a time. `when_busy` says what happens to a second run."""
    deployment = audiotok.to_deployment(
        name,
        schedules=list(schedules),
        parameters={"recipe": files.absolute(recipe)},
        concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=when_busy),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    runner.add_deployment(deployment)  # type: ignore[arg-type]


@contextmanager
def _existing_or_new_server(port: int | None) -> Iterator[str]:
    """Yield the API URL of Prefect's configured server if it responds. Otherwise start a local server and use that.

    A configured server on another machine that does not respond is an error. While a new server runs, Prefect's
    settings point at it, and so does the user's Prefect profile unless PREFECT_API_URL was already set.
    """
    configured_url = get_current_settings().api.url
    if configured_url and server_responds(configured_url):
        yield configured_url
        return
    if configured_url and not is_local(configured_url):
        raise unreachable_server_error(configured_url)

    with ExitStack() as stack:
        port = port or urlsplit(configured_url or "").port or DEFAULT_PORT
        api_url = stack.enter_context(_local_server(port))
        if "PREFECT_API_URL" not in os.environ:
            stack.enter_context(_profile_pointing_at(api_url, configured_url))
        os.environ["PREFECT_API_URL"] = api_url  # the runs are subprocesses, and inherit this
        stack.enter_context(temporary_settings({PREFECT_API_URL: api_url}))
        yield api_url


@contextmanager
def _local_server(port: int) -> Iterator[str]:
    """Run a Prefect server with its UI on this port, and yield its API URL.

    When the block ends, stop this process's other subprocesses, which are the flow runs, and then the server.
    """
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise AudiotokError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port, or set "
            "PREFECT_API_URL if a Prefect server is running there."
        ) from error

    api_url = api_url_of(listener)
    environment = {
        **_SERVER_DEFAULTS,
        **os.environ,
        **NO_ANALYTICS,
        **database_environment(),
        "PREFECT_API_URL": api_url,
    }
    with running_server(listener, environment, is_temporary=False) as server:
        try:
            yield api_url
        finally:
            # The runs must stop before the server does, because they report to it as they stop.
            descendants = psutil.Process().children(recursive=True)
            _stop_processes([process for process in descendants if process.pid != server.pid])


def _stop_processes(processes: list[psutil.Process]) -> None:
    """Ask the processes to terminate, wait for them, and kill any that are still alive."""
    alive = processes
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                send_signal(process)
        _, alive = psutil.wait_procs(alive, timeout=_STOP_WAIT_SECONDS)


@contextmanager
def _profile_pointing_at(api_url: str, previous_url: str | None) -> Iterator[None]:
    """Save our server's URL in the user's Prefect profile, and restore `previous_url` when the block ends.

    Without this, `prefect deployment run --watch` in another shell would start its own temporary server and watch that
    for ever.
    """
    update_current_profile({PREFECT_API_URL: api_url})
    log.info("Prefect's current profile points at %s until this command ends.", api_url)
    try:
        yield
    finally:
        update_current_profile({PREFECT_API_URL: previous_url})
