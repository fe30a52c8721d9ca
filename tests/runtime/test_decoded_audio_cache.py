"""A clip is read once and decoded once, and what passes through shared memory changes no result."""

import builtins
import hashlib
import os
import shutil
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import audiotok
from audiotok.audio import references
from audiotok.audio.blocks import AudioBlock, resample_to_mono
from audiotok.audio.decoded_cache import AudioSpec, DecodedAudioCache
from audiotok.pipeline import split_partitions
from audiotok.pipeline.direct import each_partition, process_partition, run_directly
from audiotok.pipeline.run import Run
from audiotok.runtime import audio_cache_space
from audiotok.runtime.workers.base import InProcessWorkers
from audiotok.stages import registry
from tests.support import stages
from tests.support.corpus import DMEL, run, sound, whole

STAGES = DMEL | {"mel": {"x_res": 8}, "again": {"kind": "codec", "model": "dmel", "codebooks": 3}}


def mixed(corpus):
    """Make clips of many kinds: stereo, other rates, MP3, a copy, spans, and one that a filter rejects."""
    corpus.clip("stereo.flac", samples=np.stack([sound(side, 1.5, 44_100) for side in "lr"], axis=1), rate=44_100)
    corpus.clip("a.mp3", 1, rate=22_050)
    corpus.clip("talk.wav", 3)
    corpus.clip("short.wav", 0.1)
    shutil.copy(corpus.clip("plain.wav", 2), corpus.root / "copy.wav")
    rows = [[name, "a", "", ""] for name in ("stereo.flac", "a.mp3", "short.wav", "plain.wav", "copy.wav")]
    corpus.table("clips.csv", "file_name,text,start,end", [*rows, *(["talk.wav", "b", at, at + 1] for at in range(3))])
    return {"stages": STAGES, "filters": {"min_seconds": 0.2}}


def test_new_clip_is_read_once_and_decoded_once_for_all_stages(corpus, monkeypatch):
    keys, opened, decoded = mixed(corpus), Counter(), []
    plain_open, decode = open, references.decode_file
    monkeypatch.setattr(builtins, "open", lambda it, *rest, **kw: opened.update([it]) or plain_open(it, *rest, **kw))
    monkeypatch.setattr(references, "decode_file", lambda *given: decoded.append(1) or decode(*given))
    assert corpus.run(**keys)["clips"] == 7
    assert [count for path, count in opened.items() if str(path).endswith((".wav", ".mp3", ".flac"))] == [1] * 6
    assert len(decoded) == 5


@pytest.mark.parametrize("room", [0, 150_000])
@pytest.mark.slow
def test_results_are_the_same_with_little_room_or_none(corpus, monkeypatch, room):
    keys = mixed(corpus)
    corpus.clip("long/windows.wav", 2.5, rate=8000)
    for name, sources in {"table": {"table": "clips.csv"}, "windows": {"audio": "long", "window_seconds": 1}}.items():
        run(corpus.recipe(**keys, sources=sources, store=name))
        with monkeypatch.context() as patch:
            patch.setattr(InProcessWorkers, "audio_cache_bytes", room)
            run(corpus.recipe(**keys, sources=sources, store=f"{name}-tight"))
        assert whole(corpus.root / name) == whole(corpus.root / f"{name}-tight")


@pytest.mark.parametrize("has_shared_memory", [True, False])
def test_stash_is_empty_after_a_partition_and_gone_after_the_run(corpus, monkeypatch, has_shared_memory):
    monkeypatch.setattr(audio_cache_space, "SPARE_FILE_SECONDS", -1)
    monkeypatch.setattr(audio_cache_space, "SHARED_MEMORY", str(corpus.root / "shared"))
    if has_shared_memory:
        (corpus.root / "shared").mkdir()
    with Run(corpus.recipe(**mixed(corpus)), workers=InProcessWorkers()) as opened:
        process_partition(opened, *each_partition(opened))
        folder = opened.runner.audio_cache_space.folder
        assert folder.startswith(str(corpus.root)) == has_shared_memory
        assert os.listdir(folder) == ["spare"]
        assert not [name for *_, names in os.walk(folder) for name in names]
    assert not os.path.exists(folder)


def test_clip_is_left_whole_or_not_at_all_and_is_taken_once(tmp_path):
    want, rng = AudioSpec("a", 24_000), np.random.default_rng(0)
    (tmp_path / "0" / want.subfolder).mkdir(parents=True)
    stash = DecodedAudioCache(str(tmp_path / "0"), (want,), 1 << 30)
    for at, length in enumerate(rng.integers(20_000, 24_000, 20)):  # each over the last one's spare file
        blocks = [AudioBlock(sound(at, 2)[:length, None], 16_000)]
        assert list(stash.tee(blocks, "clip")) == blocks
        samples = stash.take(want, "clip")
        assert stash.take(want, "clip") is None
        assert np.array_equal(*(np.concatenate(list(it)) for it in (samples, resample_to_mono(blocks, 24_000))))
    assert len(list(tmp_path.glob("spare/*/*"))) < 5
    next(stash.tee(blocks, "unfinished"))
    stash.free_bytes = 100_000
    assert list(stash.tee(blocks, "too long")) == blocks
    assert stash.list_entries(want.subfolder) == []


def test_new_files_come_in_partitions_that_fit_and_known_ones_in_one(corpus, monkeypatch):
    monkeypatch.setattr(split_partitions, "MIN_RECORDINGS", 2)
    monkeypatch.setattr(InProcessWorkers, "audio_cache_bytes", 200_000)
    corpus.name_clips([corpus.clip(f"{at}.wav").name for at in range(20)])

    def sizes():
        with Run(corpus.recipe(), workers=InProcessWorkers()) as opened:
            return [len(it.read(["path"])) for it in each_partition(opened)]

    assert sizes() == [5, 5, 5, 5]
    corpus.run()
    assert sizes() == [20]


@pytest.mark.slow
def test_cores_decode_for_a_gpu_and_the_summary_says_when_they_were_the_limit(corpus, monkeypatch):
    monkeypatch.setattr("audiotok.runtime.workers.pool.check_gpus", stages.one_gpu)
    monkeypatch.setattr("audiotok.runtime.stage_inputs.GPU_BATCH_SIZE", 1)
    monkeypatch.setitem(registry._KINDS, "listener", stages.ListenerSettings)
    names = corpus.name_clips([corpus.clip(f"{at}.ogg", 20).name for at in range(12)])
    sounds = [hashlib.md5(audiotok.read_audio(corpus.root / it, 24_000)[0]).hexdigest() for it in names]
    for recompute in ([], ["listener"]):  # with the probe's decoding, and then with none to share
        run_directly(corpus.recipe(stages={"listener": {}}), recompute)
        assert [(clip["sound"], clip["decoded_here"]) for clip in corpus.data()] == [(it, False) for it in sounds]
    # However busy the host is, the card now waits for each job's decoding, and that is slow by its clock.
    monkeypatch.setattr("audiotok.runtime.workers.pool.JOBS_PER_GPU", 1)
    monkeypatch.setattr(
        "audiotok.runtime.workers.stopwatch.time", SimpleNamespace(perf_counter=lambda: time.monotonic() * 1e3)
    )
    summary = run_directly(corpus.recipe(stages={"listener": {}}), ["listener"])
    assert [summary["rates"]["listener"][key] for key in ("device", "limit")] == ["cuda", "decoding"]
