"""What the flow's own process spends on a clip, apart from its workers: on a first run, and on a night with one more.

The clips are spans of 50 ms, so that the workers are quick. Runs of 100 clips give the cost of starting up. They
take turns with the large ones, since a host's speed drifts, and a night's figure is the median of several.

Usage: python -m benchmarks.driver [CLIPS ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.serving import own_server
from benchmarks.watching import watched

SPANS_A_RECORDING = 1000
SMALL, NIGHTS = 100, 5
# Each run has a process of its own, as a night's has.
RUN = """
import audiotok, sys, time
started = time.perf_counter()
computed = audiotok.run(sys.argv[1])["stages"]["codec"]["computed"]
print(computed, time.process_time(), time.perf_counter() - started)
"""


def timed(folder, store, clips, new):
    """The flow's processor time, the time on the clock, and the peak of its and its workers' memory."""
    with (folder / "clips.csv").open("w") as table:
        table.write("file_name,text,start,end\n")
        for clip in range(clips):
            recording, nth = divmod(clip, SPANS_A_RECORDING)
            if not (path := folder / f"{recording}.wav").exists():
                soundfile.write(path, np.random.default_rng(recording).normal(0, 0.1, 800 * SPANS_A_RECORDING), 16_000)
            table.write(f"{path.name},the words of clip {clip},{nth / 20},{(nth + 1) / 20}\n")
    recipe = {"store": store, "sources": {"table": "clips.csv"}, "stages": {"codec": {"model": "dmel", "codebooks": 8}}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    run = watched("-c", RUN, folder / "recipe.yaml")
    computed, *seconds = run.printed.split()
    assert int(computed) == new
    return np.array([*seconds, run.memory_mb], float)


def main(folder, sizes):
    timed(folder, "warm-up", SMALL, SMALL)
    for clips in sizes:
        small, large = f"small-{clips}", f"large-{clips}"
        before, first = timed(folder, small, SMALL, SMALL), timed(folder, large, clips, clips)
        new = (first - (before + timed(folder, f"{small}-after", SMALL, SMALL)) / 2) / clips * 1e6
        nights = np.array(
            [
                [timed(folder, small, SMALL + night, 1), timed(folder, large, clips + night, 1)]
                for night in range(1, NIGHTS + 1)
            ]
        )
        stored = (nights[:, 1, 0] - nights[:, 0, 0]) / clips * 1e6
        print(
            f"{clips:,} clips: the first run takes {first[1]:.0f} s and {first[2]:.0f} MB, and the flow spends "
            f"{new[0]:.0f} µs on a new clip. A night with one more takes {np.median(nights[:, 1, 1]):.1f} s and "
            f"{nights[:, 1, 2].max():.0f} MB, and the flow spends {np.median(stored):.1f} µs on each stored clip "
            f"({stored.min():.1f} to {stored.max():.1f}).",
            flush=True,
        )


if __name__ == "__main__":
    with own_server(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), list(map(int, sys.argv[1:])) or [30_000, 300_000])
