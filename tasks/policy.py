"""The rules that all tasks share: when a task is retried, when it shows as Cached, and how the flow calls it.

A partition is a slice of the corpus that fits in memory. The store is the folder that holds the stages' results and the
published datasets. A transient error is one that may not happen again, such as a lost connection. Any other error is
permanent.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import TaskRunContext
from prefect.futures import PrefectFuture
from prefect.states import Cancelled, Completed

from audiotok.errors import is_permanent
from audiotok.ingest.partitions import PARTITIONS_IN_FLIGHT

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS_SECONDS = [2.0, 8.0, 30.0]

# These are the tasks that have been submitted for the partition that the flow is working on now.
_partition_futures: ContextVar[list[PrefectFuture[Any]]] = ContextVar("partition_futures")

# These are the names of the task runs that have begun work. A task's thread gets a copy of the flow's context.
begun_tasks: ContextVar[set[str]] = ContextVar("begun_tasks")

log = logging.getLogger("audiotok")


class StepTask(Task[P, R]):
    """A Prefect task with two ways to call it that keep its type hints, so that mypy can check the flow."""

    def run(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the task in this thread, where Ctrl-C and Prefect's Cancel button reach it, and return its result."""
        state = cast(Any, self)(*args, **kwargs, return_state=True)
        return cast(R, state.result())

    def start(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Start the task in another thread. Call this only inside a loop over `limit_partitions_in_flight`.

        The return value is really a future, so it can only be passed to another task.
        """
        future = cast(Any, self).submit(*args, **kwargs)
        _partition_futures.get().append(future)
        return cast(R, future)


def limit_partitions_in_flight(partitions: Iterator[R]) -> Iterator[R]:
    """Yield each partition once fewer than PARTITIONS_IN_FLIGHT are unfinished. At the end, wait for all of them.

    A partition is finished when all the tasks that were started for it are. Tasks are awaited in the order in which
    they were started, so the error that is raised is the original one, and not that of a task downstream.
    """
    in_flight: deque[list[PrefectFuture[Any]]] = deque()
    for partition in partitions:
        futures: list[PrefectFuture[Any]] = []
        in_flight.append(futures)
        # While the caller's loop body runs, `StepTask.start` adds each task that it starts to this list.
        _partition_futures.set(futures)
        yield partition
        if len(in_flight) == PARTITIONS_IN_FLIGHT:
            _wait_for(in_flight.popleft())
    for futures in in_flight:
        _wait_for(futures)


def _wait_for(futures: list[PrefectFuture[Any]]) -> None:
    """Wait for each task in turn, and raise the error of the first one that failed."""
    for future in futures:
        future.result()


def step_task(
    run_name: Callable[..., str] | None = None, name: str | None = None
) -> Callable[[Callable[P, R]], StepTask[P, R]]:
    """Return a decorator that turns a function into a task that retries transient errors.

    `name` is the task's name, which by default is the function's. `run_name` gets the task's arguments as keywords,
    and returns the name of that one task run in the graph.

    Prefect's own cache is off, since it belongs to one machine and would outlive the files that it points at. The
    store decides what can be reused.
    """

    def decorate(function: Callable[P, R]) -> StepTask[P, R]:
        task_name = name or function.__name__

        def task_run_name(parameters: dict[str, Any]) -> str:
            return run_name(**parameters) if run_name else task_name

        return StepTask(
            _with_prefect_states(function),
            name=task_name,
            task_run_name=cast(Any, task_run_name),
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
            retry_condition_fn=_should_retry,
            cache_policy=NO_CACHE,
            persist_result=False,
        )

    return decorate


def _with_prefect_states(function: Callable[P, R]) -> Callable[P, Any]:
    """Wrap a task's function so that Prefect's UI shows how it ended.

    The task ends as Cached if its result's `reused` is True, which means that nothing had to be computed. It ends as
    Cancelled on InterruptedError, which means that the run ended first. The wrapper also adds the task run's name to
    `begun_tasks`.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        context = TaskRunContext.get()
        if context:
            begun_tasks.get(set()).add(context.task_run.name)
        try:
            result = function(*args, **kwargs)
        except InterruptedError:
            return Cancelled(message="The run ended first.")
        if not getattr(result, "reused", False):
            return result
        if context:
            context.task_run.name += " (reused)"  # the graph draws Cached and Completed alike
        return Completed(name="Cached", data=result)

    return wrapper


def _should_retry(_task: Any, task_run: TaskRun, state: State[Any]) -> bool:
    """Return True if a task's error is transient, and log a warning if the task has retries left."""
    error = state.data  # the data of a failed state is the exception
    if is_permanent(error):
        return False
    if task_run.run_count <= len(RETRY_DELAYS_SECONDS):
        log.warning("%s failed and will be tried again: %s", task_run.name, error)
    return True


def partition_task_name(name: str, partition_number: int) -> str:
    """Return a task run's name, such as "probe" for partition 0 and "probe 2" for partition 1."""
    return f"{name} {partition_number + 1}" if partition_number else name
