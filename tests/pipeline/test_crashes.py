"""A killed process, a full disk or a changing input loses no work and publishes nothing wrong."""

import os
import signal
import tempfile
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import psutil
import pytest
from prefect.client.orchestration import get_client
from prefect.states import Scheduled

import audiotok
from audiotok.ingest.clip_reader import ClipReader
from audiotok.io.scratch import scratch_folder
from tests.support.corpus import computed, sound, whole
from tests.support.kills import kill_runs
from tests.support.servers import until
from tests.support.shared_server import serving


def test_runs_killed_at_random_moments_lose_nothing(corpus, server):
    assert kill_runs(corpus, 3).total() == 3


def test_killed_worker_costs_only_its_open_shard(corpus, server):
    for number in range(24):
        corpus.clip(f"{number}.wav", samples=np.tile(sound(number), 120))
    corpus.captioned(24)

    def kill_a_worker():
        until(lambda: list(corpus.store.glob("results/codec-*/.draft-*")))
        [worker] = [it for it in psutil.Process().children() if "audiotok.runtime.workers.process" in it.cmdline()]
        worker.kill()
        killed.append(worker)

    killed = []
    threading.Thread(target=kill_a_worker, daemon=True).start()
    assert (corpus.run(workers=1)["reasons"], len(killed)) == ({}, 1)
    audiotok.run(corpus.recipe(store="clean"))
    assert whole(corpus.store) == whole(corpus.root / "clean")


def test_full_disk_fails_the_run_and_loses_nothing(corpus, small_disk, quick_retries):
    store = small_disk / "store"
    recipe = corpus.recipe(store=store, workers=1, exports=[{"format": "jsonl", "to": small_disk / "out"}])
    corpus.captioned(2)
    audiotok.run(recipe)
    before = whole(store)
    corpus.captioned(70)
    lacking = []
    for free in (0, 150_000, 250_000):
        (small_disk / "filler").write_bytes(bytes(psutil.disk_usage(small_disk).free - free))
        with pytest.raises(OSError, match="No space left"):
            audiotok.run(recipe)
        (small_disk / "filler").unlink()
        assert whole(store) == before
        lacking.append(computed(audiotok.plan(recipe))["codec"])
        if lacking[-1] < 68:
            break
    assert lacking[0] == 68 > lacking[-1] == computed(audiotok.run(recipe))["codec"]
    audiotok.run(corpus.recipe())
    assert whole(store) == whole(corpus.store)


def test_table_that_grows_while_it_is_read_is_read_again(corpus, server, quick_retries, monkeypatch):
    corpus.captioned(2)
    records = ClipReader._records

    def still_uploading(table, rows):
        yield from records(table, rows)
        if table.rows_read < 3:
            corpus.captioned(3)

    monkeypatch.setattr(ClipReader, "_records", still_uploading)
    assert corpus.run()["clips"] == 3


def test_killed_run_s_scratch_goes_and_a_live_one_s_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (dead := tmp_path / "audiotok-scratch-dead").mkdir()
    with scratch_folder() as live:
        for folder in (live, dead):
            os.utime(folder, (0, 0))
        with scratch_folder():
            assert (Path(live).exists(), dead.exists()) == (True, False)


def test_missed_nights_do_not_pile_up_and_the_night_after_a_killed_run_starts(corpus, server):
    corpus.captioned(1)
    pid_file = corpus.root / "pid"
    stall = f"open({str(pid_file)!r}, 'w').write(str(os.getpid())), time.sleep(600)"
    (corpus.root / "slow.py").write_text(
        f"import os, time, audiotok; audiotok.register_filter('slow')(lambda *_: ({stall}))"
    )
    recipe = corpus.recipe(plugins="slow.py", filters={"slow": True})
    with serving(server, recipe) as serve, get_client(sync_client=True) as client:
        nightly = client.read_deployment_by_name("audiotok/nightly").id

        def night(days_ago):
            due = Scheduled(scheduled_time=datetime.now(UTC) - timedelta(days_ago))
            return client.create_flow_run_from_deployment(nightly, state=due).id

        def states(*runs):
            return sorted(client.read_flow_run(run).state_name for run in runs)

        missed = [night(days_ago) for days_ago in (3, 2, 1)]
        pid = int(until(lambda: pid_file.exists() and pid_file.read_text()))
        until(lambda: states(*missed) == ["Cancelled", "Cancelled", "Running"], 30)
        os.kill(pid, signal.SIGKILL)
        until(lambda: "Crashed" in states(*missed), 30)
        corpus.recipe()
        tonight = night(0)
        until(lambda: states(tonight) == ["Completed"], 90)
        serve.terminate()
        serve.wait(60)
    assert len(corpus.data()) == 1
