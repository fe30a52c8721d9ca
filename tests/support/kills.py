"""Kill runs at seeded random moments, and hold the store to its promises after each."""

import logging
import multiprocessing
import random
import time
from collections import Counter
from contextlib import suppress

import psutil

import audiotok
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support.corpus import DMEL, computed, contents, whole
from tests.support.servers import is_alive, until

STAGES = DMEL | {"mel": {"x_res": 16, "y_res": 32}}
NEW_CLIPS = 40


def _run(recipe):
    logging.disable()
    audiotok.run(recipe)


def kill_runs(corpus, kills, seed=0):
    """Add clips each night, and kill its runs until one gets to the end. Return a count of what was interrupted."""
    processes = multiprocessing.get_context("forkserver")  # so that each run does not import Prefect again
    processes.set_forkserver_preload(["audiotok.flows.main", __name__])
    chance, met = random.Random(seed), Counter()

    def recipe(store):
        return corpus.recipe(store=store, workers=2, stages=STAGES, exports=[{"format": "jsonl", "to": f"{store}-out"}])

    def start(store):
        (run := processes.Process(target=_run, args=[recipe(store)])).start()
        return run

    def finish(store):
        run, started = start(store), time.monotonic()
        run.join()
        assert run.exitcode == 0
        return time.monotonic() - started

    clips, before = 0, None
    while met.total() < kills:
        corpus.captioned(clips := clips + NEW_CLIPS)
        seconds, expected = finish("clean"), whole(corpus.root / "clean")
        lacking = NEW_CLIPS * len(STAGES)
        for _ in range(min(4, kills - met.total())):
            run = start("store")
            run.join(chance.uniform(0.15, 1) * seconds)
            family = []
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(run.pid).children(recursive=True)
            run.kill()
            run.join()
            until(lambda family=family: not any(map(is_alive, family)), 30)
            if run.exitcode == 0:
                break
            now = whole(corpus.store) if list(corpus.store.glob("versions/*.json")) else None
            assert now in (before, expected)
            left = sum(computed(audiotok.plan(corpus.recipe_path)).values())
            assert left <= lacking
            lacking = left
            met["after publishing" if now == expected else "with work to do" if left else "before publishing"] += 1
            if now and chance.random() < 0.3:
                collect_garbage(Store(corpus.store), keep=1)
        assert sum(computed(audiotok.run(recipe("store"))).values()) <= lacking
        before = whole(corpus.store)
        assert before == expected
        assert contents(corpus.root / "store-out/train") == contents(corpus.root / "clean-out/train")
        assert verify_store(Store(corpus.store))["problems"] == []
    return met
