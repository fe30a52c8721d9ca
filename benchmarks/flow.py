"""Measure the flow's overhead: compare the whole flow with its stages in plain loops, on the same clips and cores.

Usage: python -m benchmarks.flow FOLDER [FOLDER ...], with the same folders as for benchmarks.speed
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import audiotok
from audiotok.audio.references import AudioRef
from audiotok.io import files
from audiotok.pipeline.run import Run
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.runtime.workers.process import WorkerProcess
from audiotok.stages.base import Stage
from benchmarks.temporary_server import temporary_prefect_server


def time_plain_loop(stage: Stage[Any], inputs: list[Any], device: str, _report: object) -> float:
    """Return the seconds that a loaded, warmed-up stage takes for the inputs. This runs in a worker process."""
    stage.load(device)
    for _ in stage.process(inputs[:1]):
        pass
    started = time.perf_counter()
    for _ in stage.process(inputs):
        pass
    return time.perf_counter() - started


def time_stages(stages: list[Stage[Any]], rows: list[tuple[Path, str]], cores: int) -> dict[str, float]:
    """Divide each stage's inputs among one worker per core. Return the workers' mean seconds, by stage name."""
    from benchmarks import flow  # workers cannot import from `__main__`, so use this module's real name

    audio = [AudioRef(str(path), files.stat(str(path))) for path, _ in rows]
    captions = sorted({caption for _, caption in rows})
    workers = [WorkerProcess("cpu") for _ in range(cores)]
    seconds = {}
    with ThreadPoolExecutor(cores) as threads:
        for stage in stages:
            inputs: list[Any] = captions if "caption" in stage.reads else audio
            futures = []
            for index, worker in enumerate(workers):
                job = partial(flow.time_plain_loop, stage, inputs[index::cores])
                futures.append(threads.submit(worker.call, job, print))
            seconds[stage.name] = round(sum(future.result() for future in futures) / cores, 1)
    for worker in workers:
        worker.stop()
    return seconds


def main(folders: list[Path], scratch: Path) -> None:
    # This import loads torch, so it must not run when a worker imports this module.
    from benchmarks.speed import mimi_folder, read_metadata, try_download

    all_rows = read_metadata(folders)
    text_model = try_download("laion/clap-htsat-unfused") or try_download("FacebookAI/roberta-base")
    settings = {"mel": {}, "codec": {"model": mimi_folder(scratch), "codebooks": 8}, "clap": {"model": text_model}}

    def time_flow(name: str, rows: list[tuple[Path, str]]) -> tuple[float, Any]:
        """Run the flow on these rows with a new store. Return the seconds taken and the run's summary."""
        table = [{"path": str(path), "text": caption} for path, caption in rows]
        (scratch / f"{name}.json").write_text(json.dumps(table))
        recipe = {"store": name, "sources": {"table": f"{name}.json"}, "stages": settings, "device": "cpu"}
        (scratch / "recipe.yaml").write_text(json.dumps(recipe, default=str))
        started = time.perf_counter()
        summary = audiotok.run(scratch / "recipe.yaml")
        return time.perf_counter() - started, summary

    time_flow("warm-up", all_rows[:1])
    with Run(scratch / "recipe.yaml", dry=True) as run:
        stages = [*run.config.probe.stages, *run.config.publish.stages]
    cores = WorkerPool().cpu_workers
    smallest_files = sorted(all_rows, key=lambda row: row[0].stat().st_size)[:cores]
    start_up_seconds, _ = time_flow("start-up", smallest_files)
    flow_seconds, summary = time_flow("all", all_rows)
    stage_seconds = time_stages(stages, all_rows, cores)
    ratio = (flow_seconds - start_up_seconds) / sum(stage_seconds.values())
    print(
        f"{summary['hours'] * 60:.0f} min of audio on {cores} cores: the flow {flow_seconds:.1f} s, of which start-up "
        f"{start_up_seconds:.1f} s; bare {stage_seconds}: {ratio:.3f}x.\n{summary['rates']}"
    )


if __name__ == "__main__":
    with temporary_prefect_server(), tempfile.TemporaryDirectory() as folder:
        main([Path(argument).absolute() for argument in sys.argv[1:]], Path(folder))
