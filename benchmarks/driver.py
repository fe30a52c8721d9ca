"""Measure the CPU time per clip of the driver, which is the flow's main process without its workers.

It measures a first run, and nightly runs that each add one clip. The clips are spans of 50 ms, so that the workers
finish quickly. Runs of 100 clips give the start-up cost, which is subtracted. Small and large runs alternate because a
host's speed drifts, and the nightly figure is the median of several runs.

There are two corpora. In `noise` no two clips are alike. In `tones` most clips are near copies of others, as jingles
and repeated prompts are.

Usage: python -m benchmarks.driver [CLIPS ...] [--corpus noise tones] [--keep FOLDER]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from benchmarks.resource_usage import measure_python
from benchmarks.temporary_server import temporary_prefect_server

RATE_HZ = 16_000
CLIPS_PER_SECOND = 20
CLIPS_PER_RECORDING = 1000
SMALL_RUN_CLIPS = 100
NIGHTS = 5
MAX_TONE_NOISE = 0.06  # as a fraction of the tone's amplitude
CORPORA = ["noise", "tones"]
# Each run gets a new process, as a real nightly run does.
RUN_SCRIPT = """
import audiotok, sys, time
started = time.perf_counter()
summary = audiotok.run(sys.argv[1])
counts = summary["stages"]["codec"]["computed"], summary["duplicates"]["near"]
print(*counts, time.process_time(), time.perf_counter() - started)
"""


class RunCost(NamedTuple):
    cpu_seconds: float  # of the driver only
    wall_seconds: float
    memory_mb: float  # the peak of the driver and its workers together
    near_copies: int


def make_recording(corpus: str, seed: int) -> np.ndarray:
    """Return a recording of noise, or of a tone whose pitch and noise level change from clip to clip."""
    random = np.random.default_rng(seed)
    clip_samples = RATE_HZ // CLIPS_PER_SECOND
    noise = random.normal(0, 0.1, (CLIPS_PER_RECORDING, clip_samples))
    if corpus == "noise":
        return noise.ravel()
    pitches_hz = random.uniform(100, 2000, (CLIPS_PER_RECORDING, 1))
    tones = 0.1 * np.sin(2 * np.pi * pitches_hz * np.arange(clip_samples) / RATE_HZ)
    noise_levels = random.uniform(0, MAX_TONE_NOISE, (CLIPS_PER_RECORDING, 1))
    return (tones + noise_levels * noise).ravel()


def write_corpus(folder: Path, clips: int) -> None:
    """Write a table of this many clips, and any recordings that it lacks. `folder` is named after the corpus."""
    with (folder / "clips.csv").open("w") as table:
        table.write("file_name,text,start,end\n")
        for clip in range(clips):
            recording, index = divmod(clip, CLIPS_PER_RECORDING)
            path = folder / f"{recording}.wav"
            if not path.exists():
                soundfile.write(path, make_recording(folder.name, recording), RATE_HZ)
            start = index / CLIPS_PER_SECOND
            end = (index + 1) / CLIPS_PER_SECOND
            table.write(f"{path.name},the words of clip {clip},{start},{end}\n")


def measure_run(folder: Path, store: str, clips: int, new_clips: int) -> RunCost:
    """Run the flow on `clips` clips, and check that it computed exactly `new_clips` of them."""
    write_corpus(folder, clips)
    recipe = {"store": store, "sources": {"table": "clips.csv"}, "stages": {"codec": {"model": "dmel", "codebooks": 8}}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    usage = measure_python("-c", RUN_SCRIPT, folder / "recipe.yaml")
    computed, near_copies, cpu_seconds, wall_seconds = usage.stdout.split()
    assert int(computed) == new_clips
    return RunCost(float(cpu_seconds), float(wall_seconds), usage.memory_mb, int(near_copies))


def measure_first_run(folder: Path, clips: int) -> None:
    """Print the cost of a first run for a corpus of this many clips."""
    small_store = f"small-{clips}"
    large_store = f"large-{clips}"
    small_before = measure_run(folder, small_store, SMALL_RUN_CLIPS, SMALL_RUN_CLIPS)
    first = measure_run(folder, large_store, clips, clips)
    small_after = measure_run(folder, f"{small_store}-after", SMALL_RUN_CLIPS, SMALL_RUN_CLIPS)
    start_up_seconds = (small_before.cpu_seconds + small_after.cpu_seconds) / 2
    new_clip_us = (first.cpu_seconds - start_up_seconds) / clips * 1e6
    print(
        f"{folder.name}, {clips:,} clips with {first.near_copies:,} near copies: the first run takes "
        f"{first.wall_seconds:.0f} s and {first.memory_mb:.0f} MB, "
        f"and the flow spends {new_clip_us:.0f} µs on a new clip.",
        flush=True,
    )


def measure_nights(folder: Path, clips: int, nights: range) -> None:
    """Print the cost of runs that each add one clip to the stores of `measure_first_run`."""
    nightly_runs = []
    stored_clip_us = []
    for night in nights:
        small = measure_run(folder, f"small-{clips}", SMALL_RUN_CLIPS + night, new_clips=1)
        large = measure_run(folder, f"large-{clips}", clips + night, new_clips=1)
        nightly_runs.append(large)
        stored_clip_us.append((large.cpu_seconds - small.cpu_seconds) / clips * 1e6)
    nightly_seconds = np.median([run.wall_seconds for run in nightly_runs])
    nightly_mb = max(run.memory_mb for run in nightly_runs)
    print(
        f"  A night with one more takes {nightly_seconds:.1f} s and {nightly_mb:.0f} MB, and the flow spends "
        f"{np.median(stored_clip_us):.1f} µs on each stored clip "
        f"({min(stored_clip_us):.1f} to {max(stored_clip_us):.1f}).",
        flush=True,
    )


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[30_000, 300_000])
    parser.add_argument("--corpus", nargs="+", choices=CORPORA, default=CORPORA)
    parser.add_argument("--keep", type=Path, default=scratch, help="a new folder in which to leave the stores")
    args = parser.parse_args()
    for corpus in args.corpus:
        folder = args.keep.absolute() / corpus
        folder.mkdir(parents=True)
        measure_run(folder, "warm-up", SMALL_RUN_CLIPS, SMALL_RUN_CLIPS)
        for clips in args.sizes:
            measure_first_run(folder, clips)
            measure_nights(folder, clips, range(1, NIGHTS + 1))


if __name__ == "__main__":
    with temporary_prefect_server(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
