"""Inject real failures into runs, and check the store after each. The command fails if any data is lost.

A failure is SIGKILL, a full disk, a failed read or write, or an S3 outage. It happens at one of the run's own reads or
writes, chosen with a fixed seed. The steps run without Prefect, so that no retry hides a failure. The command must run
as root, because it mounts a small disk.

Usage: python -m benchmarks.faults [FAULTS [SEED]]
"""

import errno
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from audiotok.io import files
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.shards import list_shards
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support import s3
from tests.support.corpus import Corpus, computed, contents, run, whole
from tests.support.servers import free_port

FAILURES_PER_NIGHT = 10
FAILURES_PER_BATCH = 100  # each batch gets new stores, which keeps the checks quick
NEW_CLIPS_PER_NIGHT = 3
MAX_CALL_INDEX = 110  # a failure is injected into one of the run's first reads and writes, up to this many
GC_PROBABILITY = 0.1
STAGES = {"codec": {"model": "dmel", "codebooks": 4}, "mel": {"x_res": 4, "y_res": 8}}


@contextmanager
def inject_failure(call_index: int, fail: Callable[[], object]) -> Iterator[threading.Event]:
    """Call `fail` just before the read or write with this index. Yield an event that is set if that happens."""
    call_counter = itertools.count()
    injected = threading.Event()

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if next(call_counter) == call_index:
                injected.set()
                fail()
            return original(*arguments, **options)

        return call

    with patch.multiple(files, put_atomically=wrap(files.put_atomically), open_read=wrap(files.open_read)):
        yield injected


def run_until_killed(recipe: Path, call_index: int) -> None:
    with inject_failure(call_index, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        run(recipe)


def raise_io_error() -> None:
    raise OSError(errno.EIO, "Input/output error")


class FailureTrial:
    """Runs a growing corpus with injected failures, and counts them by kind and by when they happened."""

    def __init__(self, folder: Path, disk: Path, bucket: s3.Bucket, seed: int) -> None:
        self.corpus = Corpus(folder)
        self.disk = disk
        self.bucket = bucket
        self.rng = random.Random(seed)
        self.forkserver = multiprocessing.get_context("forkserver")
        self.forkserver.set_forkserver_preload(["tests.support.corpus", "tests.support.s3"])
        self.failure_counts: Counter[tuple[str, str]] = Counter()

    def run_with_failure(self, kind: str, recipe: Path) -> bool:
        """Run the recipe with one failure. Return False if the run ended before it reached the failure."""
        call_index = self.rng.randrange(MAX_CALL_INDEX)
        if kind == "kill":
            # The new process cannot import the function from `__main__`, so take it from the module's real name.
            from benchmarks.faults import run_until_killed

            process = self.forkserver.Process(target=run_until_killed, args=[recipe, call_index])
            process.start()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            return process.exitcode != 0

        filler = self.disk / "filler"
        failures: dict[str, Callable[[], object]] = {
            "full disk": lambda: filler.write_bytes(bytes(psutil.disk_usage(str(self.disk)).free)),
            "I/O error": raise_io_error,
            "S3 outage": self.bucket.door.shut,  # the door is a proxy in front of the S3 server
        }
        with inject_failure(call_index, failures[kind]) as injected, suppress(*files.storage_errors()):
            run(recipe)
        filler.unlink(missing_ok=True)
        self.bucket.door.open()
        return injected.is_set()

    def write_recipe(self, store: str, export_folder: str | Path) -> Path:
        return self.corpus.recipe(store=store, stages=STAGES, exports=[{"format": "jsonl", "to": export_folder}])

    def run_nights(self, name: str, store: str, kinds: list[str], failures: int) -> None:
        """Add clips night after night, and compare the store with one whose runs have no failures.

        Each night has several runs that fail, and then one that succeeds.
        """
        previous_dataset = None
        export_folder = self.disk / f"{name}-out"
        for night in range(1, failures // FAILURES_PER_NIGHT + 1):
            self.corpus.captioned(night * NEW_CLIPS_PER_NIGHT)
            run(self.write_recipe(f"{name}-clean", f"{name}-clean-out"))
            expected_dataset = whole(self.corpus.root / f"{name}-clean")

            failures_tonight = 0
            while failures_tonight < FAILURES_PER_NIGHT:
                kind = self.rng.choice(kinds)
                shards_before = set(list_shards(store))
                if not self.run_with_failure(kind, self.write_recipe(store, export_folder)):
                    continue
                dataset = whole(store) if Store(store).numbers() else None
                assert dataset in (previous_dataset, expected_dataset)
                assert shards_before <= set(list_shards(store))
                moment = "after publishing" if dataset == expected_dataset else "before publishing"
                self.failure_counts[kind, moment] += 1
                failures_tonight += 1
                if self.rng.random() < GC_PROBABILITY:
                    collect_garbage(Store(store), keep=1)

            summary = run(self.write_recipe(store, export_folder))
            assert max(computed(summary).values()) <= NEW_CLIPS_PER_NIGHT
            previous_dataset = whole(store)
            assert previous_dataset == expected_dataset
            assert contents(export_folder / "train") == contents(self.corpus.root / f"{name}-clean-out" / "train")
            assert verify_store(Store(store))["problems"] == []


def main(folder: Path, failures: int = 1000, seed: int = 0) -> None:
    port = free_port()
    os.environ.update(s3.environment(port), AUDIOTOK_CACHE=str(folder / "cache"))
    disk = folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    try:
        with s3.s3_server(port) as door:
            door.open()
            trial = FailureTrial(folder, disk, s3.Bucket(door), seed)
            local_kinds = ["kill", "full disk", "I/O error"]
            for start in range(0, failures, FAILURES_PER_BATCH):
                count = min(FAILURES_PER_BATCH, failures - start)
                trial.run_nights(f"local-{start}", str(disk / f"{start}"), local_kinds, count * 8 // 10)
                trial.run_nights(f"s3-{start}", f"{trial.bucket.uri}/{start}", ["S3 outage"], count * 2 // 10)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    print(f"{trial.failure_counts.total()} faults, and nothing lost:")
    for kind_and_moment, count in sorted(trial.failure_counts.items()):
        print(f"{kind_and_moment}: {count}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
