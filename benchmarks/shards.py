"""Ingest of WebDataset shards, beside `webdataset` going through them. Each side has a process of its own.

Usage: python -m benchmarks.shards [MEMBERS ...]
"""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

SAMPLES_A_SHARD = 5000
TIMED = """
import resource, sys, time
{imports}
started = time.perf_counter()
{work}
print(count, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
THEIRS = TIMED.format(
    imports="import glob, webdataset",
    work="count = sum(1 for _ in webdataset.WebDataset(sorted(glob.glob(sys.argv[1])), shardshuffle=False))",
)
OURS = TIMED.format(
    imports="from audiotok.pipeline.direct import each_partition; from audiotok.pipeline.run import Run",
    work="""
with Run({"store": sys.argv[2], "sources": {"table": sys.argv[1]}}) as run:
    count = [*each_partition(run)][-1].reading.records""",
)


def write_shard(path):
    """As Emilia's are, but for the audio, which is 2 KB: more would only slow the baseline, which reads it."""
    with tarfile.open(path, "w") as shard:
        for at in range(SAMPLES_A_SHARD):
            key = f"EN_B00000_S{at // 50:05d}_W{at:06d}"
            about = {"id": key, "wav": f"mp3/{key}.mp3", "text": f"a door slams somewhere down the long hall {at}"}
            about |= {"duration": 6.2, "speaker": key[:16], "language": "en", "dnsmos": 3.2}
            for suffix, content in (("json", json.dumps(about).encode()), ("mp3", bytes(2000))):
                (member := tarfile.TarInfo(f"{key}.{suffix}")).size = len(content)
                shard.addfile(member, io.BytesIO(content))


def timed(program, *arguments):
    return tuple(map(float, subprocess.check_output([sys.executable, "-c", program, *arguments], text=True).split()))


def main(folder, sizes):
    write_shard(first := folder / "first")
    for members in sizes:
        (shards := folder / str(members)).mkdir()
        for at in range(members // 2 // SAMPLES_A_SHARD):
            (shards / f"{at:04d}.tar").hardlink_to(first)
        theirs = timed(THEIRS, shards / "*.tar")
        ours, night = (timed(OURS, shards / "*.tar", shards / "store") for _ in range(2))
        assert theirs[0] == ours[0] == night[0] == members // 2
        print(
            f"{members:,} members: webdataset {theirs[1]:.1f} s; ours {ours[1]:.1f} s, {theirs[1] / ours[1]:.2f} times "
            f"as fast, in {ours[2]:.0f} MB; with nothing new {night[1]:.1f} s, in {night[2]:.0f} MB.",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), list(map(int, sys.argv[1:])) or [100_000, 1_000_000, 3_000_000])
