"""Meet runs with a seeded mix of real faults, and check the store after each. It fails if anything is lost.

A fault is SIGKILL, a full disk, a failed read or write, or an outage of S3, at a random one of the run's own reads and
writes. The steps run with no Prefect, so that no fault is tried again and hidden. Mounting a small disk takes root.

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
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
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

FAULTS_A_NIGHT = 10
NEW_CLIPS = 3
STAGES = {"codec": {"model": "dmel", "codebooks": 4}, "mel": {"x_res": 4, "y_res": 8}}


@contextmanager
def at_call(nth, fault, names=("place", "reading")):
    """Yields a list that is filled if the fault came about."""
    calls, met = itertools.count(), []

    def stand_in(usual):
        def call(*arguments, **options):
            if next(calls) == nth:
                met.append(True)
                fault()
            return usual(*arguments, **options)

        return call

    with patch.multiple(files, **{name: stand_in(getattr(files, name)) for name in names}):
        yield met


def killed(recipe, nth):
    with at_call(nth, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        run(recipe)


def io_error():
    raise OSError(errno.EIO, "Input/output error")


class Trial:
    def __init__(self, folder, disk, bucket, seed):
        self.corpus, self.disk, self.bucket, self.chance = Corpus(folder), disk, bucket, random.Random(seed)
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["tests.support.corpus", "tests.support.s3"])
        self.met = Counter()

    def meet(self, kind, recipe):
        """Whether the fault came about before the run's end."""
        nth = self.chance.randrange(110)
        if kind == "kill":
            from benchmarks.faults import killed  # by its own name, which the new process can import

            (process := self.processes.Process(target=killed, args=[recipe, nth])).start()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            return bool(process.exitcode)
        filler = self.disk / "filler"
        faults = {
            "full disk": lambda: filler.write_bytes(bytes(psutil.disk_usage(self.disk).free)),
            "I/O error": io_error,
            "S3 outage": self.bucket.door.shut,
        }
        with at_call(nth, faults[kind]) as met, suppress(*files.storage_errors()):
            run(recipe)
        filler.unlink(missing_ok=True)
        self.bucket.door.open()
        return bool(met)

    def nights(self, name, store, kinds, faults):
        def recipe(store, out):
            return self.corpus.recipe(store=store, stages=STAGES, exports=[{"format": "jsonl", "to": out}])

        before, out = None, self.disk / f"{name}-out"
        for night in range(1, faults // FAULTS_A_NIGHT + 1):
            self.corpus.captioned(night * NEW_CLIPS)
            run(recipe(f"{name}-clean", f"{name}-clean-out"))
            expected, met = whole(self.corpus.root / f"{name}-clean"), 0
            while met < FAULTS_A_NIGHT:
                kind, shards = self.chance.choice(kinds), set(list_shards(store))
                if not self.meet(kind, recipe(store, out)):
                    continue
                now = whole(store) if Store(store).numbers() else None
                assert now in (before, expected)
                assert shards <= set(list_shards(store))
                self.met[kind, "after publishing" if now == expected else "before publishing"] += 1
                met += 1
                if self.chance.random() < 0.1:
                    collect_garbage(Store(store), keep=1)
            assert max(computed(run(recipe(store, out))).values()) <= NEW_CLIPS
            assert (before := whole(store)) == expected
            assert contents(out / "train") == contents(self.corpus.root / f"{name}-clean-out" / "train")
            assert verify_store(Store(store))["problems"] == []


def main(folder, faults=1000, seed=0):
    port = free_port()
    os.environ.update(s3.environment(port), AUDIOTOK_CACHE=str(folder / "cache"))
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    try:
        with s3.s3_server(port) as door:
            door.open()
            trial = Trial(folder, disk, s3.Bucket(door), seed)
            for batch in range(0, faults, 100):  # a fresh store for each hundred, to keep the checks quick
                count = min(100, faults - batch)
                trial.nights(
                    f"local-{batch}", str(disk / f"{batch}"), ["kill", "full disk", "I/O error"], count * 8 // 10
                )
                trial.nights(f"s3-{batch}", f"{trial.bucket.uri}/{batch}", ["S3 outage"], count * 2 // 10)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    print(
        f"{trial.met.total()} faults, and nothing lost:",
        *(f"{it}: {n}" for it, n in sorted(trial.met.items())),
        sep="\n",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
