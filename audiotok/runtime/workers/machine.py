"""What this process may really use of its machine."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from audiotok.runtime.workers.process import ReportProgress

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limit_bytes() -> int:
    """The machine's, or the lowest limit of a container or a Slurm job that this runs in."""
    limits = [psutil.virtual_memory().total]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        root, name = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        if not controllers or "memory" in controllers.split(","):
            for level in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # "max" for no limit
                    limits.append(int((root / level / name).read_text()))
    if (megabytes := os.environ.get("SLURM_MEM_PER_NODE", "")).isdecimal() and int(megabytes):
        limits.append(int(megabytes) << 20)
    return min(limits)


def check_gpus(_device: str, _report: ReportProgress) -> list[str | None]:
    """For each card that torch counts: None if it can compute there, or else why not. An old driver or card cannot."""
    import torch

    faults: list[str | None] = []
    for card in range(torch.cuda.device_count()):
        try:
            torch.ones(2, device=f"cuda:{card}").sum().item()
            faults.append(None)
        except (AssertionError, RuntimeError) as error:
            faults.append(str(error).strip().partition("\n")[0])
    return faults
