"""Run a recipe on a Dask cluster of several hosts that share nothing but an S3 server."""

import json
import shutil

import pytest

from tests.support import s3
from tests.support.corpus import computed, whole
from tests.support.hosts import private_network
from tests.support.servers import until
from tests.support.shared_server import migrated_home

S3_PORT = 8333
# The stage waits for as long as its host has the file `hold`, so that the test can act in the middle of a job.
PLUGIN = """
import time
from pathlib import Path

import audiotok


@audiotok.register_stage("held", columns={"loudest": float})
def held(samples):
    while (Path.home() / "hold").exists():
        (Path.home() / "holding").touch()
        time.sleep(0.1)
    return {"loudest": float(samples.max())}
"""
UPLOAD = """
import time
import s3fs

files = s3fs.S3FileSystem()
for _ in range(200):  # SeaweedFS takes a few seconds before it accepts writes.
    try:
        files.makedirs("corpus", exist_ok=True)
        files.put("corpus/*", "corpus/")
        break
    except Exception as error:
        print(error)
        time.sleep(0.5)
"""
DOWNLOAD = "import s3fs; s3fs.S3FileSystem().get('corpus/store', 'downloaded', recursive=True)"
# By default, Dask waits five minutes before it gives up on a worker.
IMPATIENT_DASK = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "8s", "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "4s"}


@pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")
def test_version_equals_one_machine_s_though_one_host_is_cut_off_and_the_other_dies(
    corpus, tiny_mimi, server, tmp_path_factory
):
    corpus.captioned(12)
    (corpus.root / "own.py").write_text(PLUGIN)
    hidden_folder = tmp_path_factory.getbasetemp()
    with private_network(tmp_path_factory.mktemp("hosts"), hidden_folder) as network:
        head, storage, first, second = map(network.add_host, ["head", "storage", "first", "second"])
        env = s3.environment(S3_PORT, storage.address) | IMPATIENT_DASK | {"AWS_MAX_ATTEMPTS": None}
        cluster = f"tcp://{head.address}:8786"
        storage.start(*s3.seaweedfs_command("weed", storage.home, S3_PORT, storage.address))
        scheduler = head.start("dask", "scheduler", "--host", head.address, "--no-dashboard", env=env)
        for host in (head, first, second):
            shutil.copytree(tiny_mimi, host.folder / "mimi")
        for host in (first, second):
            (host.folder / "hold").touch()
            worker = f"dask worker {cluster} --host {host.address} --nthreads 1 --no-dashboard"
            host.start("sh", "-c", f"while true; do {worker}; done", env=env)  # as docs/deploying.md advises

        corpus.recipe(plugins="own.py", cluster=cluster, stages={"held": {}, "codec": {"model": head.home / "mimi"}})
        shutil.copytree(corpus.root, head.folder / "corpus")
        head.run("python", "-c", UPLOAD, env=env)
        shutil.rmtree(head.folder / "corpus")
        first.run("test", "!", "-e", corpus.root)
        until(lambda: scheduler.output().count("Register worker") == 2)

        migrated_home(head.folder / "prefect")
        run = head.start("sh", "-c", "audiotok run s3://corpus/recipe.yaml --json > summary.json", env=env)
        until(
            lambda: run.poll() is not None or all((host.folder / "holding").exists() for host in (first, second)), 240
        )
        assert run.poll() is None, run.output()

        first.set_link("down")
        (first.folder / "hold").unlink()  # It now computes results that it can neither store nor report.
        until(lambda: f"Remove worker addr: tcp://{first.address}" in scheduler.output())
        first.set_link("up")
        second.power_off()

        assert run.wait(300) == 0, run.output()
        assert f"Remove worker addr: tcp://{second.address}" in scheduler.output()
        head.run("python", "-c", DOWNLOAD, env=env)

    assert computed(json.loads((head.folder / "summary.json").read_text())) == {"held": 12, "codec": 12}
    corpus.run(plugins="own.py", stages={"held": {}, "codec": {"model": tiny_mimi}})
    assert whole(head.folder / "downloaded") == whole(corpus.store)
