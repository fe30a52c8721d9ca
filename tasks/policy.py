"""When a task is retried, and when it is reused."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE, CachePolicy
from prefect.client.schemas.objects import State, TaskRun

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_of

T = TypeVar("T")

RETRY_DELAYS_SECONDS = [2.0, 8.0, 30.0]
_LASTING = (AudiotokError, InterruptedError, PermissionError, NotADirectoryError)

log = logging.getLogger("audiotok")


def _is_passing(_task: Any, task_run: TaskRun, state: State[Any]) -> bool:
    passing = not isinstance(state.data, _LASTING)
    if passing and task_run.run_count <= len(RETRY_DELAYS_SECONDS):
        log.warning("%s failed and will be tried again: %s", task_run.name, state.data)
    return passing


def patiently(look: Callable[[], T]) -> T:
    """Give a look at storage between two tasks the same retries that a task has."""
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return look()
        except _LASTING:
            raise
        except files.outages() as error:
            log.warning("Storage failed and will be tried again: %s", error)
            time.sleep(delay)
    return look()


def step(name: str, work: Callable[..., T], *, label: str | None = None) -> Task[..., T]:
    """A task that runs every time. `label` is this run's name in the UI."""
    return Task(
        work,
        name=name,
        task_run_name=lambda: label or name,  # a function, because Prefect would fill in any braces of a text
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_passing,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def cached_step(
    name: str, work: Callable[[], str], *, key: object, reusable: bool, label: str | None = None
) -> Task[..., str]:
    """A task that gives the URI of what it wrote, and shows as Cached while `key` holds.

    Prefect's cache outlives the files, so the caller says in `reusable` whether they are still there.
    """
    return step(name, work, label=label).with_options(
        cache_policy=CachePolicy.from_cache_key_fn(lambda *_: f"audiotok-{name}-{digest_of(key)}"),
        persist_result=True,
        result_serializer="json",
        refresh_cache=not reusable,
    )
