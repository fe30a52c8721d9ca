"""Time several methods of doing the same work."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def time_methods(
    batches: Sequence[Sequence[Any]], /, **methods: Callable[[Any], list[Any]]
) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """Run every method on every batch. Return each method's total seconds and its outputs, both by the method's name.

    The methods take turns on each batch, so that a period in which the machine is slow affects all of them.
    """
    seconds = dict.fromkeys(methods, 0.0)
    outputs: dict[str, list[Any]] = {name: [] for name in methods}
    for method in methods.values():
        method(batches[0][:2])  # warm up
    for batch in batches:
        for name, method in methods.items():
            started = time.perf_counter()
            outputs[name] += method(batch)
            seconds[name] += time.perf_counter() - started
    return seconds, outputs


def split_into_batches(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
