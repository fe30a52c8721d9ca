"""The task runs that use a GPU carry the Prefect tag `gpu`, so that a concurrency limit can hold them."""

from datetime import datetime
from itertools import pairwise

import pytest
from prefect.client.orchestration import get_client

from audiotok.pipeline.gpu_guess import expects_gpu
from audiotok.pipeline.recipe import load_recipe
from audiotok.pipeline.run import Run
from audiotok.runtime.workers.base import InProcessWorkers
from tests.support import stages
from tests.support.corpus import DMEL, computed, run, sound, voice

PLUGIN = """
import time
import pyarrow as pa
import audiotok
from audiotok.stages.base import ClipStage, StageSettings

class Model(ClipStage):
    kind = "model"
    revision = 1
    rate_hz = 16_000
    has_model = True
    schema = pa.schema({"block_count": pa.int64()})

    def process_clip(self, blocks):
        time.sleep(0.5)
        return {"block_count": len(list(blocks))}

@audiotok.register_stage("model")
class ModelSettings(StageSettings):
    def build(self, pins):
        return [Model()]
"""


@pytest.fixture
def with_model(corpus):
    """Return recipe keys for a stage that has a model, beside a codec that has none."""
    (corpus.root / "own.py").write_text(PLUGIN)
    return {"plugins": ["own.py"], "stages": DMEL | {"model": {}}}


@pytest.fixture
def gpu_driver(tmp_path, monkeypatch):
    """Return the path of a file whose presence stands for a GPU driver on this machine."""
    path = tmp_path / "gpu-driver"
    monkeypatch.setattr("audiotok.pipeline.gpu_guess.GPU_DEVICE_FILES", [str(path)])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return path


@pytest.fixture
def one_gpu_task_at_a_time(server):
    with get_client(sync_client=True) as client:
        client.create_concurrency_limit(tag="gpu", concurrency_limit=1)
        yield
        client.delete_concurrency_limit_by_tag("gpu")


def test_limit_holds_only_gpu_tasks_and_partitions_that_share_clips_still_finish(
    corpus, server, monkeypatch, with_model, one_gpu_task_at_a_time
):
    monkeypatch.setattr("audiotok.runtime.workers.pool.check_gpus", stages.one_gpu)
    monkeypatch.setattr("audiotok.ingest.partitions.FIRST_RECORDS", 2)
    monkeypatch.setattr("audiotok.ingest.partitions.MAX_RECORDS", 2)
    # Each of the three partitions has one clip that the next one needs too.
    clips = [corpus.clip(f"{index}.wav", samples=sound(name)) for index, name in enumerate("abbcca")]
    corpus.name_clips([clip.name for clip in clips])

    assert computed(corpus.run(**with_model)) == {"codec": 3, "model": 3}

    tagged = [task for task in server.tasks(server.last_run(), "publish").values() if task["tags"] == ["gpu"]]
    assert sorted(task["name"].removesuffix(" (reused)") for task in tagged) == ["model", "model 2", "model 3"]
    times = sorted([datetime.fromisoformat(task[key]) for key in ("start_time", "end_time")] for task in tagged)
    assert all(end <= next_start for (_, end), (next_start, _) in pairwise(times))


def test_workers_decide_once_they_have_loaded_a_model(corpus, with_model, gpu_driver):
    corpus.captioned(1)
    gpu_driver.touch()
    with Run(corpus.recipe(**with_model), workers=InProcessWorkers()) as opened:
        assert opened.gpu_group_names == set()


@pytest.mark.slow
def test_no_cluster_is_started_to_tag_a_stage_that_has_stored_results(corpus, with_model, gpu_driver, monkeypatch):
    corpus.captioned(1)
    corpus.run(**with_model)
    monkeypatch.setattr("audiotok.runtime.workers.dask_cluster.DaskWorkers.is_on_gpu", None)

    def gpu_groups(**keys):
        with Run(corpus.recipe(**with_model, **keys)) as opened:
            return opened.gpu_group_names

    assert gpu_groups(cluster="local") == set()
    gpu_driver.touch()
    assert gpu_groups(cluster="local") == {"model"}
    assert gpu_groups(cluster="tcp://127.0.0.1:1") == set()  # the stage last ran on a CPU


@pytest.mark.parametrize(
    ("keys", "has_driver", "last_device", "expected"),
    [
        ({}, False, "cuda", False),
        ({}, True, "cpu", True),
        ({"device": "cpu"}, True, "cuda", False),
        ({"device": "cuda"}, False, "cpu", True),
        ({"cluster": "tcp://127.0.0.1:1"}, False, "cuda", True),
        ({"cluster": "tcp://127.0.0.1:1"}, False, None, True),
    ],
)
def test_gpu_is_guessed_from_the_recipe_and_the_machine(corpus, gpu_driver, keys, has_driver, last_device, expected):
    corpus.captioned(1)
    if has_driver:
        gpu_driver.touch()
    assert expects_gpu(load_recipe(corpus.recipe(**keys)), last_device) == expected


def test_cut_task_is_tagged_if_it_runs_whisper_on_a_gpu(corpus, server, tiny_whisper, monkeypatch):
    monkeypatch.setattr("audiotok.pipeline.run.expects_gpu", lambda *_: True)
    corpus.clip("raw/talk.wav", samples=voice("talk", 3.5))
    sources = [{"audio": "raw", "cut": {"sentences": True, "model": tiny_whisper}}]
    run(corpus.recipe(sources=sources))  # With stored results, the next run starts no worker, and has to guess.
    corpus.run(sources=sources)
    tasks = server.tasks(server.last_run(), "publish")
    assert [name.split()[0] for name, task in tasks.items() if "gpu" in task["tags"]] == ["cut"]
