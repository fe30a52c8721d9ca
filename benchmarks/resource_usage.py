"""Run Python in a new process, and measure its time, its peak memory and its peak use of scratch disk space."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

POLL_SECONDS = 0.1
WORKER_MODULE = "audiotok.runtime.workers.process"


class ResourceUsage(NamedTuple):
    stdout: str
    seconds: float  # wall-clock time
    memory_mb: float  # the peak of the process and its workers together, without Prefect's server
    scratch_mb: float  # the peak size of audiotok's scratch folders


def _memory_bytes(process: psutil.Process) -> int:
    """Return the resident memory of a process and its audiotok workers."""
    workers = [child for child in process.children() if WORKER_MODULE in child.cmdline()]
    return process.memory_info().rss + sum(worker.memory_info().rss for worker in workers)


def _scratch_bytes() -> int:
    paths = Path(tempfile.gettempdir()).glob("audiotok-scratch-*/**/*")
    return sum(path.stat().st_size for path in paths)


def measure_python(*arguments: str | Path) -> ResourceUsage:
    """Run `python` with these arguments, and return what it printed and used. Raise CalledProcessError if it fails."""
    started = time.perf_counter()
    peak_memory_bytes = 0
    peak_scratch_bytes = 0
    environment = dict(os.environ)
    # Importing audiotok's flows has set this variable here. A user's new process would not inherit it.
    environment.pop("ARROW_DEFAULT_MEMORY_POOL", None)
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, psutil.Popen(command, stdout=stdout, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error, FileNotFoundError):  # a process or a file may disappear at any time
                peak_memory_bytes = max(peak_memory_bytes, _memory_bytes(process))
                peak_scratch_bytes = max(peak_scratch_bytes, _scratch_bytes())
            time.sleep(POLL_SECONDS)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        stdout.seek(0)
        printed = stdout.read()
        return ResourceUsage(printed, time.perf_counter() - started, peak_memory_bytes / 1e6, peak_scratch_bytes / 1e6)
