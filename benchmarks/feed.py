"""How fast clips reach an encoder that does nothing, against bare decoding and resampling on as many cores.

Usage: python -m benchmarks.feed FOLDER [FOLDER ...], with folders as for benchmarks.speed
The encoder has a worker of its own, as a GPU's would.
"""

import csv
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import soundfile
import soxr

import audiotok
from audiotok.ingest.partitions import PARTITIONS_IN_FLIGHT
from audiotok.pipeline.direct import each_partition
from audiotok.pipeline.run import Run
from audiotok.runtime.run_stage_group import run_stage_group
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.stages.base import ClipStage, StageSettings
from audiotok.steps.filter import filter_records
from audiotok.steps.probe.probe_records import probe_records
from benchmarks.serving import own_server

RATE_HZ = 24_000
HOURS, ROUNDS = 8, 3


class Nothing(ClipStage):
    kind = "nothing"
    revision = 1
    rate_hz = RATE_HZ
    has_model = True
    schema = pa.schema({"samples": pa.int64()})

    def process_clip(self, blocks):
        return {"samples": sum(map(len, blocks))}


class NothingSettings(StageSettings):
    def build(self, pins):
        return [Nothing()]


class WithOneCard(WorkerPool):
    """Its workers outlast a run, so that no start-up is timed."""

    def usable_gpus(self):
        return [0]

    def close(self):
        pass


def bare(paths, _device, _report):
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32")
        soxr.resample(samples if samples.ndim == 1 else samples.mean(axis=1), rate, RATE_HZ)


def write_corpus(folder, clips, hours):
    """FLAC files that all differ, so that none is computed for another. Gives their paths, and their seconds."""

    def write(at):
        samples, rate = clips[at % len(clips)]
        soundfile.write(path := folder / f"{at}.flac", np.roll(samples, at), rate)
        return path, len(samples) / rate

    count = int(hours * 3600 / np.mean([len(samples) / rate for samples, rate in clips]))
    with ThreadPoolExecutor() as threads:
        paths, seconds = zip(*threads.map(write, range(count)), strict=True)
    with (folder / "clips.csv").open("w", newline="") as table:
        csv.writer(table).writerows([["file_name", "text"], *([path.name, "words"] for path in paths)])
    return paths, sum(seconds)


def fed(recipe, pool, **options):
    """The steps from files to the encoder's results, a few partitions at a time as in the flow."""

    def through(clips):
        run_stage_group(
            filter_records(probe_records(clips, run.config.probe, run.runner), run.config.filters_after_probe),
            *run.config.main_groups,
            run.runner,
        )

    with Run(recipe, workers=pool, **options) as run, ThreadPoolExecutor(PARTITIONS_IN_FLIGHT) as threads:
        partitions = list(each_partition(run))
        started = time.perf_counter()
        list(threads.map(through, partitions))
        seconds = time.perf_counter() - started
        run.runner.save()
        return seconds, run.runner.rates.summary()["nothing"]


def main(folders, scratch):
    from benchmarks import feed  # by its own name, which workers can import
    from benchmarks.speed import real_clips

    audiotok.register_stage("nothing")(feed.NothingSettings)
    paths, seconds = write_corpus(scratch, [audiotok.read_audio(path) for path, _ in real_clips(folders)], HOURS)
    pool = feed.WithOneCard()
    cores = pool.cpu_workers

    def processor_seconds():
        return sum(sum(it.cpu_times()[:2]) for it in psutil.Process().children() if "cpu" in it.cmdline())

    def barely(_recipe):
        started = time.perf_counter()
        with ThreadPoolExecutor(cores) as threads:
            list(threads.map(pool._cpus.call, [partial(feed.bare, paths[nth::cores]) for nth in range(cores)]))
        return time.perf_counter() - started, None

    ways = {
        "bare": barely,
        "new files, with their digest and probe": partial(fed, pool=pool),
        "probed files": partial(fed, pool=pool, recompute=["nothing"]),
    }
    times = {name: np.zeros(2) for name in ways}  # on the clock, and of the processes that decode
    for at in range(ROUNDS + 1):  # the first is to warm up
        sources = {"table": str(scratch / "clips.csv")}
        for name, way in ways.items():
            before = processor_seconds()
            clock, rate = way({"store": str(scratch / f"store-{at}"), "sources": sources, "stages": {"nothing": {}}})
            times[name] += np.array([clock * cores, processor_seconds() - before]) * bool(at) / ROUNDS
    WorkerPool.close(pool)
    print(f"{len(paths):,} clips, {seconds / 3600:.1f} hours, {cores} cores.")
    for name, each in times.items():
        speeds, ratios = seconds / each, times["bare"] / each
        print(
            f"  {name}: a core that decodes gives {speeds[1]:,.0f}x real time, {ratios[1]:.0%} of bare. "
            f"With the flow and the encoder's worker on the same cores, {speeds[0]:,.0f}x and {ratios[0]:.0%}."
        )
    print(f"The encoder's worker alone takes in {rate['audio_hours_an_hour']:,.0f}x, limited by {rate['limit']}.")


def watch_card(samples, ended):
    while not ended.wait(0.5):
        query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        samples.append(int(subprocess.check_output(query)))


def whole_flow(scratch, codec, hours, device):
    """From files to a published version, less the start-up that a run of a few clips shows."""
    from benchmarks.gpu import mixed_clips

    _, seconds = write_corpus(scratch, [(clip.clip(-1, 1), 16_000) for clip in mixed_clips(200, 16_000)], hours)
    (scratch / "few.csv").write_text("file_name,text\n0.flac,words\n")

    def timed(table, store):
        recipe = {"store": str(scratch / store), "sources": {"table": str(scratch / table)}, "stages": {"codec": codec}}
        started = time.perf_counter()
        summary = audiotok.run(recipe | {"device": device.partition(":")[0]})
        return time.perf_counter() - started, summary

    with own_server():
        start_up = min(timed("few.csv", f"few-{at}")[0] for at in range(2))
        samples, ended = [], threading.Event()
        if device != "cpu":
            threading.Thread(target=watch_card, args=(samples, ended), daemon=True).start()
        total, summary = timed("clips.csv", "store")
        ended.set()
    after = samples[int(len(samples) * start_up / total) :]
    print(
        f"The whole flow, {seconds / 3600:.2f} hours: {total:.1f} s, of which start-up {start_up:.1f} s. After that, "
        f"{seconds / (total - start_up):,.0f}x real time, limited by {summary['rates']['codec']['limit']}."
        + (f" The card was {np.mean(after):.0f}% busy." if after else ""),
        *summary["warnings"],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main([Path(it).absolute() for it in sys.argv[1:]], Path(folder))
