"""Worker processes load each model once, and a worker's death costs only its own job."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import joblib
import pytest
import soundfile
import torch

from audiotok import AudiotokError
from audiotok.runtime.rates import StageRates
from audiotok.runtime.workers.jobs import PickledStage
from audiotok.runtime.workers.pool import WorkerPool
from audiotok.runtime.workers.process import WorkerDied
from audiotok.steps.probe.probe_stages import Digest
from tests.support import stages
from tests.support.corpus import sound
from tests.support.jobs import job_on_a_caption, job_on_clips

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_workers")]


def rows(*done):
    return [row for it in done for row in it.index.to_pylist()]


def witnessed(pool, folder):
    jobs = [job_on_a_caption(folder / str(at), stages.Witness()) for at in range(8)]
    with closing(pool), ThreadPoolExecutor(8) as threads:
        return rows(*threads.map(pool.run, jobs))


def test_each_core_has_one_worker_of_one_thread_that_loads_its_model_once(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")  # or the workers would inherit the limit that they must set
    assert 1 <= WorkerPool().cpu_workers <= joblib.cpu_count()
    seen = witnessed(WorkerPool("cpu", 2), tmp_path)
    assert len({row["pid"] for row in seen}) == 2
    assert {(row["device"], row["loads"], row["threads"]) for row in seen} == {("cpu", 1, 1)}


def test_each_gpu_has_one_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("audiotok.runtime.workers.pool.check_gpus", stages.two_gpus)
    workers = {(row["device"], row["pid"], row["loads"]) for row in witnessed(WorkerPool(cpu_workers=4), tmp_path)}
    assert sorted((device, loads) for device, _, loads in workers) == [("cuda:0", 1), ("cuda:1", 1)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_is_an_error():
    with closing(WorkerPool("cuda")) as pool, pytest.raises(AudiotokError, match="no GPU"):
        pool.preload([PickledStage.from_stage(stages.Witness())])


def test_file_that_crashes_or_hangs_the_decoder_costs_that_clip_alone(tmp_path):
    with closing(WorkerPool("cpu", 1)) as pool:
        results = rows(pool.run(job_on_clips(tmp_path, stages.FragileProbe(), "a", "crash", "b", "hang", "c")))
    assert [(row["key"], row["seconds"], row["detail"]) for row in results] == [
        ("a", 0.5, None),
        ("crash", None, "the decoder crashed (SIGSEGV)"),
        ("b", 0.5, None),
        ("hang", None, "the decoder hung"),
        ("c", 0.5, None),
    ]


def test_killed_worker_is_never_the_clip_s_fault_and_is_replaced(tmp_path):
    with closing(WorkerPool("cpu", 1)) as pool:
        with pytest.raises(WorkerDied, match="signal 9"):
            pool.run(job_on_clips(tmp_path, stages.FragileProbe(), "a", "kill"))
        assert not list(tmp_path.glob("*.parquet"))
        assert len(rows(pool.run(job_on_clips(tmp_path, stages.FragileProbe(), "b")))) == 1


def test_second_attempt_goes_on_from_the_shards_of_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr("audiotok.store.shards.SHARD_SECONDS", 0)
    job = job_on_clips(tmp_path, Digest(), "a", "b", "c")
    with pytest.raises(ZeroDivisionError):
        job.run("cpu", lambda finished: 1 / (3 - finished))
    job.resume = True
    (tmp_path / "a.wav").unlink()  # so that doing it again would fail
    assert sorted(row["key"] for row in rows(job.run("cpu", print)) if row["digest"]) == ["a", "b", "c"]
    assert len(list(tmp_path.glob("*.parquet"))) == 3


def test_file_replaced_after_it_was_listed_is_not_stored_under_its_old_key(tmp_path):
    job = job_on_clips(tmp_path, Digest(), "a")
    soundfile.write(tmp_path / "a.wav", sound("other", 1), 16_000)
    assert [(row["digest"], row["reason"]) for row in rows(job.run("cpu", print))] == [(None, "still_changing")]


@pytest.mark.parametrize("slow", ["decoding", "model"])
def test_rates_name_the_limit_and_give_the_next_estimate(tmp_path, slow):
    stage, rates = stages.Slow(slow), StageRates(str(tmp_path))
    job = job_on_clips(tmp_path, stage, *"abcd")
    rates.add(stage, done := job.run("cpu", print), audio_seconds=2, workers=2)
    assert rates.summary()["slow"]["limit"] == slow
    assert rates.summary()["slow"]["audio_hours_an_hour"] == pytest.approx(2 / done.seconds, abs=0.06)
    rates.save()
    assert StageRates(str(tmp_path)).estimate({stage: (1, 200)})["seconds"] == pytest.approx(
        50 * done.seconds, abs=0.01
    )
