"""Use several CPU cores in such a way that the results do not depend on the number of cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def map_with_one_thread_each(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `work(item)` for each item. The items run in parallel, and torch uses a single thread for each.

    If torch split one sum over several threads, the sum would round differently for each number of threads.
    """
    num_threads = torch.get_num_threads()
    if num_threads == 1:
        return [work(item) for item in items]
    try:
        with ThreadPoolExecutor(num_threads, initializer=_limit_torch_to_one_thread) as pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(num_threads)


def _limit_torch_to_one_thread() -> None:
    # A thread's first call into torch resets its thread count to the process's count, so make that call first.
    torch.get_num_threads()
    torch.set_num_threads(1)
