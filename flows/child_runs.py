"""Start the child runs of a flow, wait for them, and retry those that fail.

Each attempt is a flow run of its own, so the parent's page shows why the earlier ones failed. An attempt continues from
the results that the earlier ones stored.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

from audiotok.errors import AudiotokError, is_permanent
from audiotok.tasks.run_log import log_text

T = TypeVar("T")

ATTEMPTS = 3
POLL_SECONDS = 3


def check_deployment_exists(deployment: str) -> None:
    """Raise AudiotokError unless the server has this deployment, which is given as FLOW/NAME."""
    try:
        with get_client(sync_client=True) as client:
            client.read_deployment_by_name(deployment)
    except (ObjectNotFound, ValueError):
        raise AudiotokError(
            f"There is no deployment {deployment}. Create it with `prefect deploy`, or name another as FLOW/NAME."
        ) from None


def run_subflow(call_flow: Callable[[], T]) -> T:
    """Call a flow in this process, and call it again after a transient error."""
    for _ in range(ATTEMPTS - 1):
        try:
            return call_flow()
        except Exception as error:
            if is_permanent(error):
                raise
            log_text(logging.WARNING, f"A child run failed, and is started again: {error}")
    return call_flow()


@dataclass(frozen=True)
class _Attempt:
    name: str  # the same for all the attempts at one piece of work
    number: int  # from 1
    flow_run_id: UUID
    started_at: float  # on the monotonic clock


def run_deployment_children(
    deployment: str, parameters_by_run_name: Mapping[str, dict[str, Any]], timeout_minutes: float | None
) -> None:
    """Start runs of a deployment side by side, and return when each has succeeded.

    A run that fails, crashes or exceeds the timeout is started again, whatever its error: the next machine may not have
    the same problem. A run that a person cancelled is not. If one never succeeds, the others still finish, and then
    AudiotokError is raised.
    """

    def start(name: str, number: int) -> _Attempt:
        run_name = name if number == 1 else f"{name}, attempt {number}"
        run = run_deployment(deployment, parameters=parameters_by_run_name[name], flow_run_name=run_name, timeout=0)
        return _Attempt(name, number, cast(FlowRun, run).id, time.monotonic())

    running: dict[str, _Attempt] = {}
    failures = []
    with get_client(sync_client=True) as client:
        try:
            for name in parameters_by_run_name:
                running[name] = start(name, 1)
            while running:
                time.sleep(POLL_SECONDS)
                for attempt in list(running.values()):
                    ending = _read_ending(client, attempt, timeout_minutes)
                    if ending is None:
                        continue
                    del running[attempt.name]
                    if ending.error and ending.may_retry and attempt.number < ATTEMPTS:
                        log_text(logging.WARNING, f"{attempt.name} is started again, since it {ending.error}")
                        running[attempt.name] = start(attempt.name, attempt.number + 1)
                    elif ending.error:
                        failures.append(f"Attempt {attempt.number} at {attempt.name} {ending.error}")
        finally:
            for attempt in running.values():  # The parent was stopped, and its children must not hold GPUs for ever.
                _cancel(client, attempt)
    if failures:
        raise AudiotokError(
            f"Child runs that did not succeed: {len(failures):,}. Nothing was published, and the finished results are "
            f"kept. {failures[0]}"
        )


@dataclass(frozen=True)
class _Ending:
    error: str | None = None  # a phrase such as "crashed: ...", or None after a success
    may_retry: bool = False


def _read_ending(client: SyncPrefectClient, attempt: _Attempt, timeout_minutes: float | None) -> _Ending | None:
    """Return how an attempt ended, or None if it is not known to have ended. Cancel it if it has taken too long."""
    try:
        state = client.read_flow_run(attempt.flow_run_id).state
    except ObjectNotFound:
        return _Ending("was deleted.")
    except httpx.HTTPError:  # The server may be restarting. That is no reason to give up hours of work.
        return None
    assert state
    if state.is_completed():
        return _Ending()
    if state.is_cancelled():
        return _Ending("was cancelled.")
    if state.is_final():
        return _Ending(f"{str(state.name).lower()}: {state.message}", may_retry=True)
    if timeout_minutes and time.monotonic() - attempt.started_at > 60 * timeout_minutes:
        _cancel(client, attempt)
        return _Ending(f"was still {state.name} after {timeout_minutes:g} minutes.", may_retry=True)
    return None


def _cancel(client: SyncPrefectClient, attempt: _Attempt) -> None:
    """Ask the attempt's worker to stop it. If no worker has taken it yet, cancel it directly."""
    with suppress(httpx.HTTPError, ObjectNotFound):
        state = client.read_flow_run(attempt.flow_run_id).state
        if state and not state.is_final():
            client.set_flow_run_state(attempt.flow_run_id, Cancelled() if state.is_scheduled() else Cancelling())
