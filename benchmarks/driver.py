"""What the flow's own process spends on a clip, apart from its workers: on a first run, and on a night with one more.

The clips are spans of 50 ms, so that the workers are quick. A run of 100 clips gives the cost of starting up.

Usage: python -m benchmarks.driver [CLIPS ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.serving import own_server

SPANS_A_RECORDING = 1000
# Each run has a process of its own, as a night's has.
RUN = """
import audiotok, sys, time
started = time.perf_counter()
computed = audiotok.run(sys.argv[1])["stages"]["codec"]["computed"]
print(computed, time.process_time(), time.perf_counter() - started)
"""


def timed(folder, store, clips, new):
    """The flow's processor time, and the time on the clock."""
    with (folder / "clips.csv").open("w") as table:
        table.write("file_name,text,start,end\n")
        for clip in range(clips):
            recording, nth = divmod(clip, SPANS_A_RECORDING)
            if not (path := folder / f"{recording}.wav").exists():
                soundfile.write(path, np.random.default_rng(recording).normal(0, 0.1, 800 * SPANS_A_RECORDING), 16_000)
            table.write(f"{path.name},the words of clip {clip},{nth / 20},{(nth + 1) / 20}\n")
    recipe = {"store": store, "sources": {"table": "clips.csv"}, "stages": {"codec": {"model": "dmel", "codebooks": 8}}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    computed, *seconds = subprocess.check_output([sys.executable, "-c", RUN, folder / "recipe.yaml"], text=True).split()
    assert int(computed) == new
    return np.array(seconds, float)


def main(folder, sizes):
    timed(folder, "warm-up", 100, 100)
    first_start = np.median([timed(folder, f"small-{at}", 100, 100) for at in range(3)], axis=0)
    night_start = np.median([timed(folder, f"small-{at}", 101, 1) for at in range(3)], axis=0)
    for clips in sizes:
        first = (timed(folder, f"store-{clips}", clips, clips) - first_start) / clips * 1e6
        night = (timed(folder, f"store-{clips}", clips + 1, 1) - night_start) / clips * 1e6
        print(
            f"{clips:,} clips: the flow spends {first[0]:.0f} µs on a new clip ({first[1]:.0f} on the clock), and on "
            f"a night with one more, {night[0]:.1f} µs on each stored clip ({night[1]:.1f} on the clock).",
            flush=True,
        )


if __name__ == "__main__":
    with own_server(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), list(map(int, sys.argv[1:])) or [30_000, 300_000])
