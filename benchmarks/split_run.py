"""Measure what `--shard` costs: compare the processor time of 8 shards and the publishing run with that of one run.

Each run is a new `audiotok run` process. Its start-up is measured with the same commands on clips of 0.1 s.

Usage: python -m benchmarks.split_run FOLDER, where FOLDER has real speech and a metadata.csv
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import audiotok
from benchmarks.speed import mimi_folder, read_metadata
from benchmarks.temporary_server import temporary_prefect_server

SHARDS = 8
START_UP_CLIPS = 64  # enough for every shard to start its workers and load the model


def run_command(recipe: Path, *options: str) -> tuple[float, dict[str, Any]]:
    """Return the processor seconds of one run and its workers, and the run's summary."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "audiotok", "run", str(recipe), "--json", *options]
    summary = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, summary


def time_both_ways(folder: Path, paths: list[Path], model: Path) -> tuple[float, float, float]:
    """Return the processor seconds of one run, those of the shards and the publishing run, and the hours of audio."""
    folder.mkdir()
    (folder / "clips.json").write_text(json.dumps([{"path": str(path), "text": path.stem} for path in paths]))
    for name in ("whole", "split"):
        stages = {"codec": {"model": str(model), "codebooks": 8}}
        recipe = {"store": name, "sources": {"table": "clips.json"}, "stages": stages, "device": "cpu"}
        (folder / f"{name}.yaml").write_text(json.dumps(recipe))

    whole_seconds, _ = run_command(folder / "whole.yaml")
    shard_seconds = [run_command(folder / "split.yaml", "--shard", f"{index}/{SHARDS}")[0] for index in range(SHARDS)]
    publish_seconds, summary = run_command(folder / "split.yaml")

    assert summary["stages"]["codec"]["computed"] == 0
    whole, split = (audiotok.open_dataset(folder / name) for name in ("whole", "split"))
    assert all(np.array_equal(one["tokens"], other["tokens"]) for one, other in zip(whole, split, strict=True))
    return whole_seconds, sum(shard_seconds) + publish_seconds, summary["hours"]


def main(speech: Path, scratch: Path) -> None:
    model = mimi_folder(scratch)
    short_paths = [scratch / f"{index}.wav" for index in range(START_UP_CLIPS)]
    for index, path in enumerate(short_paths):
        soundfile.write(path, np.random.default_rng(index).normal(0, 0.1, 2400), 24_000)

    whole_start_up, split_start_up, _ = time_both_ways(scratch / "start-up", short_paths, model)
    whole, split, hours = time_both_ways(scratch / "speech", [path for path, _ in read_metadata([speech])], model)
    ratio = (split - split_start_up) / (whole - whole_start_up)
    print(
        f"{hours * 60:.0f} min of speech, in processor time: one run {whole:.1f} s, of which start-up "
        f"{whole_start_up:.1f} s; {SHARDS} shards and the publishing run {split:.1f} s, of which start-up "
        f"{split_start_up:.1f} s: {ratio:.2f}x."
    )


if __name__ == "__main__":
    with temporary_prefect_server(), tempfile.TemporaryDirectory() as temporary_folder:
        main(Path(sys.argv[1]).absolute(), Path(temporary_folder))
