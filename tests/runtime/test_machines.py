"""Runs work on machines and services that are set up differently from ours."""

import logging
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

import audiotok
from audiotok.models.checkpoints import find_checkpoint
from audiotok.pipeline.direct import run_directly
from audiotok.runtime.workers import machine
from audiotok.runtime.workers.pool import WorkerPool
from tests.support import graphs, stages
from tests.support.corpus import Corpus, dmel_of, run
from tests.support.jobs import job_on_a_caption
from tests.support.servers import command, free_port


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_card_that_torch_counts_and_cannot_use_is_found_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    [fault] = machine.check_gpus("cpu", print)
    assert fault


@pytest.mark.slow
def test_unusable_card_is_left_out_with_a_warning_and_an_error_on_a_card_gets_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setattr("audiotok.runtime.workers.pool.check_gpus", stages.one_of_two_gpus)
    with closing(WorkerPool("auto", 1)) as pool:
        [before] = pool.run(job_on_a_caption(tmp_path / "a", stages.Witness())).index.to_pylist()
        with pytest.raises(RuntimeError, match="CUDA error"):
            pool.run(job_on_a_caption(tmp_path / "b", stages.Stumbling()))
        [after] = pool.run(job_on_a_caption(tmp_path / "c", stages.Witness())).index.to_pylist()
    assert (before["device"], after["device"], before["pid"] == after["pid"]) == ("cuda:1", "cuda:1", False)
    assert pool.warnings == ["torch cannot use GPU 0, so it is left out: no kernel image"]
    assert not list(tmp_path.glob("b*"))


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": 3 << 30}),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 3 << 30, "slurm/job/step/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 3 << 30}),
    ],
)
def test_container_s_memory_limit_bounds_the_workers(tmp_path, monkeypatch, own, limits):
    for name, text in {"own": own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    assert WorkerPool().cpu_workers == 2


@pytest.mark.slow
def test_onnx_that_falls_back_to_the_cpu_says_so(corpus, monkeypatch, caplog):
    graph = graphs.save_graph(corpus.root / "speech_tokenizer_v2.onnx")
    with caplog.at_level(logging.WARNING):
        audiotok.load_codec(graph, device="cuda:0")
    assert "onnxruntime cannot use cuda:0" in caplog.text
    corpus.captioned(1)
    monkeypatch.setattr("audiotok.runtime.workers.pool.check_gpus", stages.one_gpu)
    summary = run_directly(corpus.recipe(stages={"codec": {"model": graph}}))
    assert "onnxruntime cannot use cuda:0" in summary["warnings"][0]


def test_cached_model_is_found_at_once_with_no_network(tmp_path, tiny_mimi, monkeypatch):
    repository, commit = tmp_path / "models--some--mimi", "a" * 40
    shutil.copytree(tiny_mimi, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    dead = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", dead)
    monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda model, name: f"{dead}/{model}/{name}")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)  # which would wait for each file that is not there
    found = find_checkpoint("some/mimi")
    assert (found.commit, found.digest) == (commit, find_checkpoint(str(tiny_mimi)).digest)


def test_policy_that_is_limited_to_a_prefix(corpus, bucket):
    corpus.clip("team/clips/a.wav")
    corpus.table("team/clips.csv", "file_name,text", [["a.wav", "a"], ["gone.wav", "b"]])
    bucket.upload(corpus.root)
    bucket.door.refuses = limited_to(bucket, "team/")
    team = f"{bucket.uri}/team"
    sources = [{"table": f"{team}/clips.csv", "audio": f"{team}/clips"}, {"audio": team}]
    recipe = corpus.recipe(store=team, sources=sources, exports=[{"format": "jsonl", "to": f"{team}/out"}])
    assert [(it["clips"], it["changed"]) for it in (run(recipe), run(recipe))] == [(2, True), (2, False)]
    assert len(audiotok.open_dataset(team)) == 2
    with pytest.raises(PermissionError):
        audiotok.open_dataset(f"{bucket.uri}/other")


def limited_to(bucket, prefix):
    """Return a rule that refuses requests outside the prefix. As on AWS, it also refuses a key that is not there."""
    name = bucket.uri.removeprefix("s3:/")
    written = {f"/{it}" for it in bucket.fs.find(bucket.uri)}

    def refuses(method, path):
        if method in ("PUT", "DELETE"):
            (written.add if method == "PUT" else written.discard)(path)
        if "list-type" in path:
            return f"prefix={prefix}" not in path
        return not path.startswith(f"{name}/{prefix}") or (method == "HEAD" and path not in written)

    return refuses


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("split", "names"), [(None, "abc"), ("train[:2]", "ab"), ("train[2:]", "c")])
@pytest.mark.slow
def test_audio_folder_of_datasets_loose_or_zipped_whole_or_sliced(corpus, packed, split, names):
    for name in "abc":
        corpus.clip(f"loose/{name}.wav")
    corpus.table("loose/metadata.csv", "file_name,text", [[f"{name}.wav", name] for name in "abc"])
    if packed:
        shutil.make_archive(corpus.root / "zipped" / "data", "zip", corpus.root / "loose")
    corpus.run(sources=[{"dataset": "zipped" if packed else "loose", "split": split}])
    assert [(clip["captions"], clip["split"]) for clip in corpus.data()] == [([name], "train") for name in names]
    assert np.array_equal(corpus.data()[-1]["tokens"], dmel_of(corpus.root / "loose" / f"{names[-1]}.wav"))


@pytest.mark.server
def test_prefect_s_database_leaves_a_network_home(tmp_path):
    corpus = Corpus(tmp_path)
    corpus.captioned(1)
    (tmp_path / "tmp").mkdir()
    script = (
        "import sys, types, psutil, audiotok\n"
        "psutil.disk_partitions = lambda all: [types.SimpleNamespace(mountpoint=sys.argv[2], fstype='nfs4')]\n"
        "audiotok.run(sys.argv[1])"
    )
    env = {"PREFECT_HOME": tmp_path / "home", "PREFECT_API_URL": None, "TMPDIR": tmp_path / "tmp"}
    done = command("python", "-c", script, corpus.recipe(), tmp_path / "home", env=env)
    assert done.returncode == 0, done.stderr
    assert [it.relative_to(tmp_path).parts[0] for it in tmp_path.rglob("prefect.db")] == ["tmp"]
