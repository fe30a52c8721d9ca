"""Time several ways of doing the same work."""

import time


def race(groups, **ways):
    """Take turns on each group, so that a slow spell of the machine falls on all. Gives times and outputs by name."""
    seconds, outputs = dict.fromkeys(ways, 0.0), {name: [] for name in ways}
    for work in ways.values():
        work(groups[0][:2])  # to warm up
    for group in groups:
        for name, work in ways.items():
            started = time.perf_counter()
            outputs[name] += work(group)
            seconds[name] += time.perf_counter() - started
    return seconds, outputs


def in_groups(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]
