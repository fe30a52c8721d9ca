"""Measure how fast the CPU cores can supply audio to an encoder that does nothing.

The encoder has its own worker process, as a GPU encoder would. The baseline only decodes and resamples, on the same
number of cores. This module also holds the `--flow` part of benchmarks.gpu, which uses the same kind of corpus.

Usage: python -m benchmarks.feed FOLDER [FOLDER ...], with the same folders as for benchmarks.speed
"""

import csv
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import soundfile
import soxr

import audiotok
from audiotok.ingest.partitions import PARTITIONS_IN_FLIGHT
from audiotok.ingest.read_sources import IngestedPartition
from audiotok.pipeline.direct import each_partition
from audiotok.pipeline.run import Run
from audiotok.runtime.run_stage_group import run_stage_group
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.stages.base import ClipStage, Stage, StageSettings
from audiotok.steps.filter import filter_records
from audiotok.steps.probe.probe_records import probe_records
from benchmarks.temporary_server import temporary_prefect_server

RATE_HZ = 24_000
HOURS = 8
ROUNDS = 3
GPU_POLL_SECONDS = 0.5


class NoOpEncoder(ClipStage):
    """A stage that only counts samples. It claims to have a model, so that it gets the GPU's worker."""

    kind = "nothing"
    revision = 1
    rate_hz = RATE_HZ
    has_model = True
    schema = pa.schema({"samples": pa.int64()})

    def process_clip(self, blocks: Iterator[np.ndarray]) -> dict[str, Any]:
        return {"samples": sum(map(len, blocks))}


class NoOpSettings(StageSettings):
    def build(self, pins: object) -> list[Stage[Any]]:
        return [NoOpEncoder()]


class FakeGpuPool(WorkerPool):
    """A pool that pretends to have one GPU. Its workers stay alive after a run, so that their start-up is not timed."""

    def usable_gpus(self) -> list[int]:
        return [0]

    def close(self) -> None:
        pass


def decode_and_resample(paths: Sequence[Path], _device: str, _report: object) -> None:
    """Do the baseline's work. This runs in a worker process."""
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32")
        mono = samples if samples.ndim == 1 else samples.mean(axis=1)
        soxr.resample(mono, rate, RATE_HZ)


def write_corpus(folder: Path, clips: list[tuple[np.ndarray, int]], hours: float) -> tuple[Sequence[Path], float]:
    """Repeat the clips (samples and rate) to fill `hours` of FLAC files. Return their paths and total seconds.

    Each file's samples are rotated by a different amount, so that audiotok cannot reuse another file's result.
    """

    def write_clip(index: int) -> tuple[Path, float]:
        samples, rate = clips[index % len(clips)]
        path = folder / f"{index}.flac"
        soundfile.write(path, np.roll(samples, index), rate)
        return path, len(samples) / rate

    mean_seconds = np.mean([len(samples) / rate for samples, rate in clips])
    count = int(hours * 3600 / mean_seconds)
    with ThreadPoolExecutor() as threads:
        paths, seconds = zip(*threads.map(write_clip, range(count)), strict=True)
    with (folder / "clips.csv").open("w", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["file_name", "text"])
        writer.writerows([path.name, "words"] for path in paths)
    return paths, sum(seconds)


def time_feed(recipe: dict[str, Any], pool: WorkerPool, recompute: Sequence[str] = ()) -> tuple[float, Any]:
    """Run the steps from the files to the encoder's results. Return the seconds taken and the encoder's rates.

    A few partitions are processed at a time, as in the flow.
    """

    def process(partition: IngestedPartition) -> None:
        probed = probe_records(partition, run.config.probe, run.runner)
        filtered = filter_records(probed, run.config.filters_after_probe)
        [group] = run.config.main_groups
        run_stage_group(filtered, group, run.runner)

    with Run(recipe, recompute, workers=pool) as run, ThreadPoolExecutor(PARTITIONS_IN_FLIGHT) as threads:
        partitions = list(each_partition(run))
        started = time.perf_counter()
        list(threads.map(process, partitions))
        seconds = time.perf_counter() - started
        run.runner.save()
        return seconds, run.runner.rates.summary()["nothing"]


def decoding_cpu_seconds() -> float:
    """Return the CPU time that the CPU workers have used so far. The encoder's worker is not included."""
    times = [child.cpu_times() for child in psutil.Process().children() if "cpu" in child.cmdline()]
    return sum(worker.user + worker.system for worker in times)


def main(folders: list[Path], scratch: Path) -> None:
    from benchmarks import feed  # workers cannot import from `__main__`, so use this module's real name
    from benchmarks.speed import read_metadata

    audiotok.register_stage("nothing")(feed.NoOpSettings)
    clips = [audiotok.read_audio(path) for path, _ in read_metadata(folders)]
    paths, audio_seconds = write_corpus(scratch, clips, HOURS)
    del clips
    pool = feed.FakeGpuPool()
    cores = pool.cpu_workers

    def time_baseline(_recipe: dict[str, Any]) -> tuple[float, None]:
        started = time.perf_counter()
        jobs = [partial(feed.decode_and_resample, paths[core::cores]) for core in range(cores)]
        with ThreadPoolExecutor(cores) as threads:
            list(threads.map(pool._cpus.call, jobs))
        return time.perf_counter() - started, None

    methods: dict[str, Callable[[dict[str, Any]], tuple[float, Any]]] = {
        "bare": time_baseline,
        "new files, with their digest and probe": partial(time_feed, pool=pool),
        "probed files": partial(time_feed, pool=pool, recompute=["nothing"]),
    }
    # Both are means over the rounds, by method.
    core_seconds = dict.fromkeys(methods, 0.0)  # wall-clock time, multiplied by the number of cores
    decoding_seconds = dict.fromkeys(methods, 0.0)  # CPU time of the workers that decode
    for round_index in range(ROUNDS + 1):
        recipe = {
            "store": str(scratch / f"store-{round_index}"),
            "sources": {"table": str(scratch / "clips.csv")},
            "stages": {"nothing": {}},
        }
        for name, method in methods.items():
            cpu_seconds_before = decoding_cpu_seconds()
            wall_seconds, encoder_rates = method(recipe)
            if round_index > 0:  # the first round only warms up
                core_seconds[name] += wall_seconds * cores / ROUNDS
                decoding_seconds[name] += (decoding_cpu_seconds() - cpu_seconds_before) / ROUNDS
    WorkerPool.close(pool)

    print(f"{len(paths):,} clips, {audio_seconds / 3600:.1f} hours, {cores} cores.")
    for name in methods:
        print(
            f"  {name}: a core that decodes gives {audio_seconds / decoding_seconds[name]:,.0f}x real time, "
            f"{decoding_seconds['bare'] / decoding_seconds[name]:.0%} of bare. "
            f"With the flow and the encoder's worker on the same cores, {audio_seconds / core_seconds[name]:,.0f}x "
            f"and {core_seconds['bare'] / core_seconds[name]:.0%}."
        )
    print(
        f"The encoder's worker alone takes in {encoder_rates['audio_hours_an_hour']:,.0f}x, "
        f"limited by {encoder_rates['limit']}."
    )


def sample_gpu_utilization(percentages: list[int], stop: threading.Event) -> None:
    """Append the first GPU's utilization to `percentages` at regular intervals, until `stop` is set."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    while not stop.wait(GPU_POLL_SECONDS):
        percentages.append(int(subprocess.check_output(command)))


def measure_whole_flow(scratch: Path, codec: dict[str, Any], hours: float, device: str) -> None:
    """Print the flow's speed from files to a published version. A run of one clip gives the start-up time."""
    from benchmarks.gpu import make_clips

    clips = [(samples.clip(-1, 1), 16_000) for samples in make_clips(200, 16_000)]
    _, audio_seconds = write_corpus(scratch, clips, hours)
    (scratch / "few.csv").write_text("file_name,text\n0.flac,words\n")

    def time_run(table: str, store: str) -> tuple[float, Any]:
        recipe = {
            "store": str(scratch / store),
            "sources": {"table": str(scratch / table)},
            "stages": {"codec": codec},
            "device": device.partition(":")[0],
        }
        started = time.perf_counter()
        summary = audiotok.run(recipe)
        return time.perf_counter() - started, summary

    with temporary_prefect_server():
        start_up_seconds = min(time_run("few.csv", f"few-{attempt}")[0] for attempt in range(2))
        utilization: list[int] = []
        stop = threading.Event()
        if device != "cpu":
            threading.Thread(target=sample_gpu_utilization, args=(utilization, stop), daemon=True).start()
        total_seconds, summary = time_run("clips.csv", "store")
        stop.set()

    speed = audio_seconds / (total_seconds - start_up_seconds)
    message = (
        f"The whole flow, {audio_seconds / 3600:.2f} hours: {total_seconds:.1f} s, of which start-up "
        f"{start_up_seconds:.1f} s. After that, {speed:,.0f}x real time, "
        f"limited by {summary['rates']['codec']['limit']}."
    )
    start_up_samples = int(len(utilization) * start_up_seconds / total_seconds)
    if after_start_up := utilization[start_up_samples:]:
        message += f" The card was {np.mean(after_start_up):.0f}% busy."
    print(message, *summary["warnings"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main([Path(argument).absolute() for argument in sys.argv[1:]], Path(folder))
