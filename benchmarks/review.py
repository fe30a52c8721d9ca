"""Time the review page's answers for a million clips, beside a pandas script that does the same in memory.

The version is made by running a few clips, and then repeating the rows of its tables with other ids, captions, speakers
and scores. Each time is the median and the slowest of several HTTP requests to a real `audiotok review`.

Usage: python -m benchmarks.review [--clips N]
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
import httpx
import numpy as np
import pandas as pd
import psutil
import soundfile

from audiotok.pipeline.direct import run_directly
from audiotok.store.versions import Store, Version

REPEATS = 7
EDITS = 2000
REJECTED_SHARE = 0.1
PLUGIN = "import audiotok\naudiotok.register_stage('grade')(lambda samples: {'grade': len(samples) / 4000})"
# A caption has 16 words, from a vocabulary of 20,000.
_CAPTION_SQL = "array_to_string(list_transform(range(16), lambda n: 'w' || hash(number, n) % 20000), ' ')"


def publish_large_version(folder: Path, clip_count: int) -> Version:
    """Write recipe.yaml, its edits, and a version with this many accepted clips and a tenth as many rejected ones."""
    for name, samples in (("rejected", 4000), ("accepted", 8000)):
        soundfile.write(folder / f"{name}.wav", np.random.default_rng(0).normal(0, 0.1, samples), 16_000)
    (folder / "clips.csv").write_text("file_name,text\nrejected.wav,one\naccepted.wav,two\n")
    (folder / "own.py").write_text(PLUGIN)
    recipe = {
        "store": "store",
        "sources": [{"table": "clips.csv"}],
        "plugins": "own.py",
        "edits": "edits.csv",
        "stages": {"grade": {}},
        "filters": {"where": {"grade": {"min": 2}}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    run_directly(folder / "recipe.yaml")

    store = Store(folder / "store")
    version = store.version()
    # `grades` is the start of an SQL expression. It gives a grade from 2 to 5 if accepted, and under 2 if rejected.
    for table, count, grades in (("clips", clip_count, "2 + 3"), ("rejected", int(clip_count * REJECTED_SHARE), "2")):
        duckdb.execute(f"""
            CREATE OR REPLACE TABLE one_row AS FROM '{version.table(table)}';
            COPY (
                SELECT one_row.* REPLACE (
                    '{table}/' || number // 1000 || '/' || number || '.wav' AS id, [{_CAPTION_SQL}] AS captions,
                    'speaker ' || number % 5000 AS speaker, 2 + 10 * random() AS seconds, {grades} * random() AS grade
                )
                FROM one_row, range({count}) AS numbers(number)
            ) TO '{version.table(table)}'""")
    rows = "".join(f"clips/{number // 1000}/{number}.wav,corrected\n" for number in range(EDITS))
    (folder / "edits.csv").write_text("id,text\n" + rows)
    return store.commit(2, version.manifest | {"clips": {"train": clip_count}})


def time_each(action: Callable[[int], object]) -> list[float]:
    """Return the seconds of each repeat. The action gets the repeat's number, so that it can ask for something new."""
    seconds = []
    for repeat in range(REPEATS):
        started = time.perf_counter()
        action(repeat)
        seconds.append(time.perf_counter() - started)
    return seconds


def measure_requests(client: httpx.Client, clips: pd.DataFrame) -> None:
    def get(path: str, **parameters: str | int) -> httpx.Response:
        return client.get(f"api/{path}", params=parameters).raise_for_status()

    def drop_and_refresh(repeat: int) -> None:
        change = {"id": f"clips/0/{repeat}.wav", "field": "action", "old": None, "new": "drop"}
        client.post("api/edits", json=[change]).raise_for_status()
        client.get("api/clips", params={"version": 2, "position": list(range(50))}).raise_for_status()

    requests: dict[str, Callable[[int], object]] = {
        "first page": lambda _: (get("overview"), get("search")),
        "search": lambda repeat: get("search", search=f"w1234{repeat}"),
        "search for two common words": lambda repeat: get("search", search=f"w1 w{repeat + 2}"),
        "sort": lambda repeat: get("search", sort="grade", descending=repeat % 2),
        "histogram": lambda _: get("histogram", score="grade"),
        "edit": drop_and_refresh,
    }
    baselines: dict[str, Callable[[int], object]] = {
        "search": lambda repeat: clips[clips["captions"].str[0].str.contains(f"w1234{repeat}", case=False)].head(50),
        "sort": lambda repeat: clips.sort_values("grade", ascending=repeat % 2 == 0).head(50),
    }
    for name, request in requests.items():
        seconds = time_each(request)
        line = f"{name}: {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s"
        if name in baselines:
            ratio = statistics.median(time_each(baselines[name])) / statistics.median(seconds)
            line += f", {ratio:.1f} times as fast as pandas"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        version = publish_large_version(Path(folder), parser.parse_args().clips)
        clips = pd.read_parquet(version.table("clips"), columns=["id", "captions", "speaker", "seconds", "grade"])
        command = [sys.executable, "-m", "audiotok", "review", f"{folder}/recipe.yaml", "--port", "0", "--no-browser"]
        started = time.perf_counter()
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                first_line = server.stderr.readline()
                if not (url := re.search(r"http://\S+", first_line)):
                    sys.exit(first_line + server.stderr.read())
                print(f"start of the command: {time.perf_counter() - started:.1f} s", flush=True)
                with httpx.Client(base_url=url[0], timeout=60) as client:
                    measure_requests(client, clips)
                print(f"memory: {server.memory_info().rss / 1e6:.0f} MB")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
