"""What every task shares: when it is retried, when it shows as Cached, and how a flow calls it."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from itertools import chain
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

_started: ContextVar[list[PrefectFuture[Any]]] = ContextVar("started")

# The names of the flow run's tasks that have begun their work. A task's thread gets a copy of the flow's context.
begun_tasks: ContextVar[set[str]] = ContextVar("begun_tasks")

log = logging.getLogger("audiotok")


def _is_passing(_task: Any, task_run: TaskRun, state: State[Any]) -> bool:
    passing = not is_permanent(state.data)
    if passing and task_run.run_count <= len(RETRY_DELAYS_SECONDS):
        log.warning("%s failed and will be tried again: %s", task_run.name, state.data)
    return passing


class StepTask(Task[P, R]):
    """A task whose two ways of being called keep its types, so that mypy checks the DAG."""

    def run(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it in this thread, where Ctrl-C and Cancel reach it."""
        return cast(R, cast(Any, self)(*args, **kwargs, return_state=True).result())

    def start(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it beside the flow, inside `few_at_a_time`. It gives a future, good only for another task."""
        _started.get().append(future := cast(Any, self).submit(*args, **kwargs))
        return cast(R, future)


def limit_partitions_in_flight(partitions: Iterator[R]) -> Iterator[R]:
    """Take and give each partition once there is room for its tasks, and end when all of them have.

    Tasks are waited for in the order of their starts, so the fault that is raised is a cause and not a consequence.
    """
    in_flight: deque[list[PrefectFuture[Any]]] = deque()
    for partition in partitions:
        in_flight.append([])
        _started.set(in_flight[-1])
        yield partition
        for future in in_flight.popleft() if len(in_flight) == PARTITIONS_IN_FLIGHT else ():
            future.result()
    for future in chain.from_iterable(in_flight):
        future.result()


def step_task(
    label: Callable[..., str] | None = None, name: str | None = None
) -> Callable[[Callable[P, R]], StepTask[P, R]]:
    """`label` takes the task's arguments, and names its run in the graph.

    The store decides what can be reused, since Prefect's cache belongs to one machine and outlives the files. So a
    task always runs, and shows as Cached if its handle says `reused`.
    """

    def make(work: Callable[P, R]) -> StepTask[P, R]:
        @wraps(work)
        def reporting(*args: P.args, **kwargs: P.kwargs) -> Any:
            if context := TaskRunContext.get():
                begun_tasks.get(set()).add(context.task_run.name)
            try:
                handle = work(*args, **kwargs)
            except InterruptedError:
                return Cancelled(message="The run ended first.")
            if not getattr(handle, "reused", False):
                return handle
            if context:
                context.task_run.name += " (reused)"  # the graph draws Cached as it does Completed
            return Completed(name="Cached", data=handle)

        def run_name(parameters: dict[str, Any]) -> str:
            return label(**parameters) if label else own_name

        own_name = name or work.__name__
        return StepTask(
            reporting,
            name=own_name,
            task_run_name=cast(Any, run_name),
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
            retry_condition_fn=_is_passing,
            cache_policy=NO_CACHE,
            persist_result=False,
        )

    return make


def partition_task_name(name: str, number: int) -> str:
    """A later partition's task says which it is."""
    return f"{name} {number + 1}" if number else name
