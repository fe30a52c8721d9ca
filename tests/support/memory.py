"""Measure the memory that one piece of work takes, whatever its process did before."""

import re
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

SAMPLE_SECONDS = 0.002


@contextmanager
def _peak_from_kernel(measured):
    Path("/proc/self/clear_refs").write_text("5")  # Linux then counts the peak afresh
    yield
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    measured.peak_bytes = int(kilobytes) * 1024


@contextmanager
def _peak_from_samples(measured):
    process, finished = psutil.Process(), threading.Event()

    def sample():
        while not finished.wait(SAMPLE_SECONDS):
            measured.peak_bytes = max(measured.peak_bytes, process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        finished.set()
        sampler.join()


@contextmanager
def memory_growth():
    """Yield an object whose `bytes`, after the block, is how far resident memory rose above its level at the start.

    `ru_maxrss` cannot tell this. It is the peak of the process's whole life, which an earlier test may have set.
    """
    before = psutil.Process().memory_info().rss
    measured = SimpleNamespace(peak_bytes=before, bytes=None)
    watch_peak = _peak_from_kernel if Path("/proc/self/clear_refs").exists() else _peak_from_samples
    with watch_peak(measured):
        yield measured
    measured.bytes = measured.peak_bytes - before
