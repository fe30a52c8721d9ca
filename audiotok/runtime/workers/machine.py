"""Find out how much memory, and which GPUs, this process can really use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from audiotok.runtime.workers.process import ReportProgress

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")  # lists the control groups that this process is in


def memory_limit_bytes() -> int:
    """Return the machine's memory, or the limit of this process's container or Slurm job if that is lower."""
    limits = [psutil.virtual_memory().total, *_cgroup_memory_limits()]
    slurm_megabytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    if slurm_megabytes.isdecimal() and int(slurm_megabytes) > 0:
        limits.append(int(slurm_megabytes) << 20)  # megabytes to bytes
    return min(limits)


def _cgroup_memory_limits() -> Iterator[int]:
    """Yield the memory limit, in bytes, of each Linux control group that this process is in, and of their parents."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        # A line looks like "0::/user.slice" in version 2, or "4:memory:/docker/abc" in version 1.
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup version 2
            root = CGROUPS
            file_name = "memory.max"
        elif "memory" in controllers.split(","):  # cgroup version 1
            root = CGROUPS / "memory"
            file_name = "memory.limit_in_bytes"
        else:
            continue

        own_group = Path(group.lstrip("/"))
        for folder in (own_group, *own_group.parents):
            with suppress(OSError, ValueError):  # the file is missing, or it holds "max", which means no limit
                yield int((root / folder / file_name).read_text())


def check_gpus(_device: str, _report: ReportProgress) -> list[str | None]:
    """Try a small computation on each GPU that torch sees. Return None for each that works, or else its error message.

    torch also sees a GPU that it cannot use, such as one with an old driver. This function runs in a worker process,
    which passes the two unused arguments.
    """
    import torch

    errors: list[str | None] = []
    for gpu in range(torch.cuda.device_count()):
        try:
            torch.ones(2, device=f"cuda:{gpu}").sum().item()
            errors.append(None)
        except (AssertionError, RuntimeError) as error:
            first_line = str(error).strip().partition("\n")[0]
            errors.append(first_line)
    return errors
