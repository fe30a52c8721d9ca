"""Compare ingesting WebDataset tar shards with iterating over them in the `webdataset` package.

Each side runs in a new process. A sample is two tar members: a JSON file and an MP3 file.

Usage: python -m benchmarks.shards [MEMBERS ...]
"""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

SAMPLES_PER_SHARD = 5000
AUDIO_BYTES = 2000  # larger audio would slow down only the baseline, which reads it

SCRIPT_TEMPLATE = """
import resource, sys, time
{imports}
started = time.perf_counter()
{work}
print(count, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
BASELINE_SCRIPT = SCRIPT_TEMPLATE.format(
    imports="import glob, webdataset",
    work="count = sum(1 for _ in webdataset.WebDataset(sorted(glob.glob(sys.argv[1])), shardshuffle=False))",
)
AUDIOTOK_SCRIPT = SCRIPT_TEMPLATE.format(
    imports="from audiotok.pipeline.direct import each_partition; from audiotok.pipeline.run import Run",
    work="""
with Run({"store": sys.argv[2], "sources": {"table": sys.argv[1]}}) as run:
    count = list(each_partition(run))[-1].ingest_totals.records  # the last partition has the totals""",
)


class ScriptResult(NamedTuple):
    samples: int
    seconds: float
    memory_mb: float


def write_shard(path: Path) -> None:
    """Write a tar with the layout of the Emilia dataset's shards, but with tiny audio files."""
    with tarfile.open(path, "w") as shard:
        for index in range(SAMPLES_PER_SHARD):
            key = f"EN_B00000_S{index // 50:05d}_W{index:06d}"
            metadata = {
                "id": key,
                "wav": f"mp3/{key}.mp3",
                "text": f"a door slams somewhere down the long hall {index}",
                "duration": 6.2,
                "speaker": key[:16],
                "language": "en",
                "dnsmos": 3.2,
            }
            for suffix, content in (("json", json.dumps(metadata).encode()), ("mp3", bytes(AUDIO_BYTES))):
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


def run_script(script: str, *arguments: Path) -> ScriptResult:
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    samples, seconds, memory_mb = output.split()
    return ScriptResult(int(samples), float(seconds), float(memory_mb))


def main(folder: Path, sizes: list[int]) -> None:
    template_shard = folder / "first"
    write_shard(template_shard)
    for members in sizes:
        samples = members // 2
        shards = folder / str(members)
        shards.mkdir()
        for index in range(samples // SAMPLES_PER_SHARD):
            (shards / f"{index:04d}.tar").hardlink_to(template_shard)
        baseline = run_script(BASELINE_SCRIPT, shards / "*.tar")
        first = run_script(AUDIOTOK_SCRIPT, shards / "*.tar", shards / "store")
        rerun = run_script(AUDIOTOK_SCRIPT, shards / "*.tar", shards / "store")
        assert baseline.samples == first.samples == rerun.samples == samples
        print(
            f"{members:,} members: webdataset {baseline.seconds:.1f} s; ours {first.seconds:.1f} s, "
            f"{baseline.seconds / first.seconds:.2f} times as fast, in {first.memory_mb:.0f} MB; "
            f"with nothing new {rerun.seconds:.1f} s, in {rerun.memory_mb:.0f} MB.",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), [int(argument) for argument in sys.argv[1:]] or [100_000, 1_000_000, 3_000_000])
