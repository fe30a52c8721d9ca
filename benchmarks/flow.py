"""The whole flow against the sum of its stages' bare compute, on the same real clips and cores.

Usage: python -m benchmarks.flow FOLDER [FOLDER ...], with folders as for benchmarks.speed
"""

import json
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import audiotok
from audiotok.audio.references import AudioRef
from audiotok.io import files
from audiotok.pipeline.run import Run
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.runtime.workers.process import WorkerProcess
from benchmarks.serving import own_server


def bare(stage, inputs, device, _report):
    """A plain loop in one process, with the model loaded and warm. Nothing is stored."""
    stage.load(device)
    deque(stage.process(inputs[:1]), maxlen=0)
    started = time.perf_counter()
    deque(stage.process(inputs), maxlen=0)
    return time.perf_counter() - started


def main(folders, scratch):
    from benchmarks import flow  # by its own name, which workers can import
    from benchmarks.speed import mimi_folder, real_clips, served

    rows = real_clips(folders)
    text = served("laion/clap-htsat-unfused") or served("FacebookAI/roberta-base")
    stages = {"mel": {}, "codec": {"model": mimi_folder(scratch), "codebooks": 8}, "clap": {"model": text}}

    def timed(name, rows):
        (scratch / f"{name}.json").write_text(json.dumps([{"path": str(path), "text": it} for path, it in rows]))
        recipe = {"store": name, "sources": {"table": f"{name}.json"}, "stages": stages, "device": "cpu"}
        (scratch / "recipe.yaml").write_text(json.dumps(recipe, default=str))
        started = time.perf_counter()
        summary = audiotok.run(scratch / "recipe.yaml")
        return time.perf_counter() - started, summary

    timed("warm-up", rows[:1])
    with Run(scratch / "recipe.yaml", dry=True) as run:
        loops = [*run.config.probe.stages, *run.config.publish.stages]
    count = WorkerPool().cpu_workers
    shortest = sorted(rows, key=lambda row: row[0].stat().st_size)[:count]
    start_up, _ = timed("start-up", shortest)
    seconds, summary = timed("all", rows)

    references = [AudioRef(str(path), files.stat(str(path))) for path, _ in rows]
    workers, times = [WorkerProcess("cpu") for _ in range(count)], {}
    with ThreadPoolExecutor(count) as threads:
        for stage in loops:
            inputs = sorted({caption for _, caption in rows}) if "caption" in stage.reads else references
            calls = [
                threads.submit(it.call, partial(flow.bare, stage, inputs[at::count]), print)
                for at, it in enumerate(workers)
            ]
            times[stage.name] = round(sum(call.result() for call in calls) / count, 1)
    for worker in workers:
        worker.stop()
    print(
        f"{summary['hours'] * 60:.0f} min of audio on {count} cores: the flow {seconds:.1f} s, of which start-up "
        f"{start_up:.1f} s; bare {times}: {(seconds - start_up) / sum(times.values()):.3f}x.\n{summary['rates']}"
    )


if __name__ == "__main__":
    with own_server(), tempfile.TemporaryDirectory() as folder:
        main([Path(it).absolute() for it in sys.argv[1:]], Path(folder))
