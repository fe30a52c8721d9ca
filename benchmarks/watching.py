"""Run a command of ours, and note the most memory and scratch space that it takes."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Watched(NamedTuple):
    printed: str
    seconds: float
    memory_mb: float  # of its own process and its workers, without Prefect's server
    scratch_mb: float


def watched(*arguments):
    """The arguments are Python's."""
    started, peak, disk = time.perf_counter(), 0, 0
    env = {name: it for name, it in os.environ.items() if name != "ARROW_DEFAULT_MEMORY_POOL"}  # which our import set
    line = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, psutil.Popen(line, stdout=out, env=env) as command:
        while command.poll() is None:
            with suppress(psutil.Error, FileNotFoundError):
                workers = [it for it in command.children() if "audiotok.runtime.workers.process" in it.cmdline()]
                peak = max(peak, sum(process.memory_info().rss for process in (command, *workers)))
                spilled = Path(tempfile.gettempdir()).glob("audiotok-scratch-*/**/*")
                disk = max(disk, sum(path.stat().st_size for path in spilled))
            time.sleep(0.1)
        if command.returncode:
            raise subprocess.CalledProcessError(command.returncode, line)
        out.seek(0)
        return Watched(out.read(), time.perf_counter() - started, peak / 1e6, disk / 1e6)
