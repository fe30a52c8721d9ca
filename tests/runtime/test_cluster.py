"""These tests use real Dask clusters on the loopback address."""

import threading
from contextlib import ExitStack, closing, suppress

import numpy as np
import psutil
import pytest

import audiotok
from audiotok import AudiotokError
from audiotok.runtime.workers.dask_cluster import DaskWorkers
from tests.support import stages
from tests.support.corpus import computed, sound, whole
from tests.support.jobs import job_on_a_caption
from tests.support.servers import background, free_port, until


def test_two_workers_and_an_s3_store_give_one_machine_s_tokens_though_one_is_killed(corpus, bucket, server, tiny_mimi):
    for number in range(12):
        corpus.clip(f"{number}.wav", samples=np.tile(sound(number), 1 + number))
    corpus.captioned(12)
    bucket.upload(corpus.root)
    address, quiet = (
        f"tcp://127.0.0.1:{(port := free_port())}",
        ("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )
    keys = {"stages": {"codec": {"model": tiny_mimi}}, "sources": [{"table": f"{bucket.uri}/clips.csv"}]}
    with ExitStack() as stack:
        stack.enter_context(background("dask", "scheduler", "--host", "127.0.0.1", "--port", port, *quiet))
        line = "worker", address, "--host", "127.0.0.1", "--nworkers", 2, "--nthreads", 1, *quiet
        workers = stack.enter_context(background("dask", *line))
        until(lambda: workers.output().count("Registered to") == 2)
        killed, once = [], threading.Lock()

        def kill_the_writer(method, path):
            if method == "PUT" and "/results/codec" in path and once.acquire(blocking=False):
                for process in psutil.Process(workers.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        if "audiotok.runtime.workers.process" in process.cmdline():
                            killed.append(process.parent())
                for process in killed:
                    process.kill()
                raise ConnectionAbortedError  # so that its shard never arrives

        bucket.door.on_request = kill_the_writer
        summary = audiotok.run(corpus.recipe(store=f"{bucket.uri}/store", cluster=address, **keys))
    assert (computed(summary), len(killed)) == ({"codec": 12}, 2)
    assert server.tasks(server.last_run(), "publish")["codec"]["state_name"] == "Completed"
    corpus.run(**keys)
    assert whole(f"{bucket.uri}/store") == whole(corpus.store)


def test_local_cluster_is_one_setting_and_is_not_started_for_nothing(corpus, server, monkeypatch):
    corpus.captioned(4)
    before = set(psutil.Process().children(recursive=True))
    assert computed(corpus.run(cluster="local", device="cpu", workers=1)) == {"codec": 4}
    new = set(psutil.Process().children(recursive=True)) - before
    assert not [it for it in new if "resource_tracker" not in " ".join(it.cmdline())]
    monkeypatch.setattr("audiotok.runtime.workers.dask_cluster._local_cluster", None)
    assert not corpus.run(cluster="local")["changed"]


@pytest.mark.server
def test_one_worker_has_one_gpu_keeps_its_model_and_takes_no_cpu_stage(tmp_path, monkeypatch):
    monkeypatch.setattr("audiotok.runtime.workers.pool.check_gpus", stages.two_gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with closing(DaskWorkers("local", "auto", 1)) as cluster:
        cluster.client.run(stages.pretend_one_gpu)
        kinds = stages.Witness, stages.CpuWitness
        jobs = [job_on_a_caption(tmp_path / f"{it.kind}{at}", it()) for it in kinds for at in range(6)]
        assert (cluster.max_parallel_jobs(jobs[0].stage), cluster.max_parallel_jobs(jobs[-1].stage)) == (2, 1)
        futures = [cluster.submit(job, print) for job in jobs]
        seen = [future.result().index.to_pylist()[0] for future in futures]
    on_gpus = {(it["device"], it["visible"], it["loads"]) for it in seen[:6]}
    assert on_gpus == {("cuda:0", "3", 1), ("cuda:0", "5", 1)}
    assert {it["device"] for it in seen[6:]} == {"cpu"}
    assert len({it["pid"] for it in seen}) == 3


def test_cluster_that_is_no_address_is_refused(corpus):
    with pytest.raises(AudiotokError, match="cluster: should be `local`, or"):
        corpus.run(cluster="dask")
