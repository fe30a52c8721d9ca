"""A run keeps the promises that the README makes."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import audiotok
from audiotok import AudiotokError
from tests.support import servers
from tests.support.corpus import DMEL, computed, contents, dmel_of, plan, run, sound

BOTH = DMEL | {"mel": {"x_res": 16, "y_res": 32}}


@pytest.mark.slow
def test_nothing_is_computed_twice(corpus):
    names = corpus.captioned(5)
    first = corpus.run(stages=BOTH)
    assert (first["version"], first["changed"], computed(first)) == (1, True, {"mel": 5, "codec": 5})

    stored = contents(corpus.store)
    again = corpus.run(stages=BOTH)
    assert (again["version"], again["changed"], again["files"]) == (1, False, {"digested": 0, "probed": 0})
    assert again["stages"] == {"mel": {"computed": 0, "cached": 5}, "codec": {"computed": 0, "cached": 5}}
    assert contents(corpus.store) == stored

    (corpus.root / "0.wav").rename(corpus.root / "renamed.wav")
    shutil.copy(corpus.root / "1.wav", corpus.root / "copy.wav")
    names = corpus.name_clips([*reversed(names[1:]), "renamed.wav", "copy.wav"])
    moved = corpus.run(stages=BOTH)
    assert (moved["version"], computed(moved)) == (2, {"mel": 0, "codec": 0})
    assert moved["files"] == {"digested": 2, "probed": 0}

    corpus.clip("new.wav")
    names = corpus.name_clips([*names, "new.wav"])
    assert computed(corpus.run(stages=BOTH)) == {"mel": 1, "codec": 1}
    corpus.clip("new.wav", samples=sound("replaced under the same name"))
    assert computed(corpus.run(stages=DMEL | {"mel": {"x_res": 8}})) == {"mel": 6, "codec": 1}

    for clip, name in zip(corpus.data(), names, strict=True):
        assert (clip["id"], clip["audio"]) == (f"clips/{name}", str(corpus.root / name))
        assert clip["captions"] == [f"caption of {name}"]
        assert np.array_equal(clip["tokens"], dmel_of(clip["audio"]))
        assert np.array_equal(clip["mel"], audiotok.mel_image(clip["audio"], x_res=8))
    assert [clip["mel"].shape for clip in corpus.data(version=1)] == [(32, 16)] * 5
    now, rewritten = contents(corpus.store), ("cache/index", "cache/near", "last-run.json", "rates.json")
    assert all(now[name] == content for name, content in stored.items() if not name.startswith(rewritten))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_every_row_is_accounted_for_and_captions_stay_with_their_clips(corpus, seed):
    rng = np.random.default_rng(seed)
    spoil = {
        "missing_audio": lambda path: path.unlink(),
        "undecodable": lambda path: path.write_text(f"not audio: {path}"),
        "truncated": lambda path: path.write_bytes(path.read_bytes()[:999]),
        "silent": lambda path: corpus.clip(path.name, samples=np.zeros(900)),
        "not_finite": lambda path: corpus.clip(path.name, samples=np.full(900, np.nan), subtype="FLOAT"),
        "too_short": lambda path: corpus.clip(path.name, 0.05),
    }
    rows, expected, captions = [], {}, {}
    for row in range(1, 91):
        fate = rng.choice([*spoil, "no_caption", "malformed_row", "again", *["good"] * 12])
        name = rng.choice(list(captions)) if fate == "again" and captions else corpus.clip(f"{row} é,#.wav", 0.2).name
        rows.append({"no_caption": [name, " "], "malformed_row": [name, "a", "b"]}.get(fate, [name, f'"{row}",\nsaid']))
        if fate in ("again", "good"):
            captions.setdefault(name, []).append(rows[-1][1])
        else:
            expected[row] = fate
            spoil.get(fate, lambda _: None)(corpus.root / name)
    corpus.table("clips.csv", "file_name,text", rows)
    assert corpus.run(filters={"min_seconds": 0.1})["rows"]["read"] == 90
    assert corpus.reasons() == expected
    assert corpus.data().rejects()["detail"].str.len().min() > 0
    assert [(clip["name"], clip["captions"]) for clip in corpus.data()] == list(captions.items())
    assert all(np.array_equal(clip["tokens"], dmel_of(clip["audio"])) for clip in corpus.data())
    assert plan(corpus.recipe_path)["files"] == {"digested": 0, "probed": 0}  # faults are stored too


@pytest.mark.slow
def test_models_give_the_same_results_in_a_run_as_alone(corpus, tiny_mimi, tiny_clap):
    for name, seconds in (("a.wav", 0.4), ("b.flac", 11), ("c.wav", 2)):
        corpus.clip(name, seconds)
    rows = [["a.wav", "rain", "a drizzle"], ["b.flac", "", "rain"], ["c.wav", "wind", "gusts"]]
    corpus.table("clips.csv", "file_name,caption_1,caption_2", rows)
    mimi, clap = (shutil.copytree(model, corpus.root / model.name) for model in (tiny_mimi, tiny_clap))
    stages = {"codec": {"model": mimi.name, "codebooks": 4}, "clap": {"model": clap, "audio": True}}
    assert computed(corpus.run(stages=stages, workers=2)) == {"codec": 3, "clap": 5, "clap_audio": 3, "clap_score": 5}

    codec, embedder, data = audiotok.load_codec(mimi, 4), audiotok.load_embedder(clap), corpus.data()
    for clip in pickle.loads(pickle.dumps(data)):
        sequences, pooled = embedder.encode_text(clip["captions"])
        [heard] = embedder.encode_audio([audiotok.read_audio(clip["audio"], 48_000)[0]])
        assert np.array_equal(clip["tokens"], codec.encode([audiotok.read_audio(clip["audio"], 24_000)[0]])[0])
        for name, alone in (("text_seq", sequences), ("text_pool", pooled), ("audio_embedding", heard)):
            np.testing.assert_allclose(clip[name], alone, rtol=1e-3, atol=1e-5)
        pooled = pooled.astype(float)
        np.testing.assert_allclose(clip["clap_score"], pooled @ heard / np.linalg.norm(pooled, axis=1), atol=1e-3)
    np.testing.assert_allclose(data.empty_caption()[0], embedder.encode_text([""])[0][0], rtol=1e-3, atol=1e-5)

    # The same weights elsewhere are the same model, and a threshold on the score computes nothing.
    stages["codec"]["model"] = tiny_mimi
    best = [max(clip["clap_score"]) for clip in data]
    summary = corpus.run(stages=stages, filters={"min_clap_score": sorted(best)[1]})
    assert not any(computed(summary).values())
    assert corpus.reasons() == {best.index(min(best)) + 1: "low_clap_score"}

    run(corpus.recipe(stages=stages, store="other", workers=1, filters={"max_seconds": 1}))
    for name in ("tokens", "text_seq", "text_pool", "audio_embedding", "clap_score"):
        assert np.array_equal(audiotok.open_dataset(corpus.root / "other")[0][name], data[0][name])


@pytest.mark.slow
def test_plan_counts_what_a_run_would_compute_and_writes_nothing(corpus):
    names = corpus.captioned(3)
    first = plan(corpus.recipe())
    assert (computed(first), first["estimate"]["seconds"]) == ({"codec": 3}, None)
    assert not corpus.store.exists()
    corpus.run()
    (corpus.root / "0.wav").rename(corpus.root / "renamed.wav")
    corpus.name_clips([*names[1:], "renamed.wav", corpus.clip("new.wav").name, "gone.wav"])
    before = contents(corpus.root)
    planned = plan(corpus.recipe())
    assert contents(corpus.root) == before
    assert planned["stages"] == {"codec": {"computed": 1, "cached": 3}}
    assert 0 < planned["estimate"]["stages"]["codec"] <= planned["estimate"]["seconds"]
    summary = corpus.run()
    assert all(planned[key] == summary[key] for key in ("rows", "reasons", "stages", "files"))


def test_trial_publishes_nothing_and_keeps_its_work(corpus):
    corpus.captioned(5)
    trial = run(corpus.recipe(exports=[{"format": "jsonl", "to": "out"}]), limit=2)
    assert (trial["version"], trial["changed"], trial["rows"]["read"]) == (None, False, 2)
    assert not (corpus.root / "out").exists()
    with pytest.raises(AudiotokError, match="no published version"):
        corpus.data()
    assert corpus.run()["stages"]["codec"] == {"computed": 3, "cached": 2}


@pytest.mark.slow
def test_recompute_writes_new_shards_and_the_newest_wins(corpus):
    corpus.captioned(3)
    corpus.run(stages=BOTH)
    old = list(corpus.store.glob("results/codec-*/*"))
    summary = run(corpus.recipe_path, recompute=["codec", "probe"])
    assert (summary["version"], computed(summary), summary["files"]["probed"]) == (2, {"mel": 0, "codec": 3}, 3)
    for shard in old:
        shard.unlink()
    assert np.array_equal(corpus.data()[0]["tokens"], dmel_of(corpus.root / "0.wav"))
    assert not corpus.run(stages=BOTH)["changed"]


@pytest.mark.slow
def test_files_that_are_gone_are_made_again(corpus):
    corpus.captioned(3)
    exports = [{"format": "jsonl", "to": "out"}]
    corpus.run(exports=exports)
    exported = contents(corpus.root / "out" / "train")
    for folder in (corpus.store / "cache", *corpus.store.glob("results/codec-*"), corpus.root / "out" / "train"):
        shutil.rmtree(folder)
    with pytest.raises(AudiotokError, match="is gone from the store"):
        corpus.data()[0]
    assert computed(corpus.run(exports=exports)) == {"codec": 3}
    assert contents(corpus.root / "out" / "train") == exported
    shutil.rmtree(corpus.store)
    assert computed(corpus.run(exports=exports)) == {"codec": 3}


@pytest.mark.slow
def test_moved_corpus_keeps_ids_splits_and_results_as_it_grows(corpus):
    corpus.captioned(30)
    splits = {"train": 0.6, "val": 0.4}
    corpus.run(splits=splits)
    before = {clip["id"]: clip["split"] for clip in corpus.data()}
    assert 5 < len(corpus.data(split="val")) < 20
    assert [clip["id"] for clip in corpus.data(split="val")] == [it for it in before if before[it] == "val"]
    moved = type(corpus)(corpus.root.rename(corpus.root.with_name("it's [moved] {here}*")))
    moved.captioned(40)
    assert computed(moved.run(splits=dict(reversed(splits.items())))) == {"codec": 10}
    assert before.items() < {clip["id"]: clip["split"] for clip in moved.data()}.items()


@pytest.mark.slow
def test_gates_hold_back_a_bad_night_and_can_be_overridden(corpus):
    names = corpus.captioned(10)
    corpus.run()
    corpus.name_clips([*names, corpus.clip("new.wav").name, *(f"lost{number}.wav" for number in range(19))])
    with pytest.raises(AudiotokError, match=r"max_rejected: 19 of 20 .* missing_audio .* --override-gates"):
        corpus.run()
    assert corpus.data().version == 1
    overridden = run(corpus.recipe_path, override_gates=True)
    assert (overridden["version"], computed(overridden)) == (2, {"codec": 0})

    # Rows that a published version already rejected are not new.
    corpus.name_clips([*names[:8], *(f"lost{number}.wav" for number in range(20))])
    with pytest.raises(AudiotokError, match="max_shrink: the dataset would go from 11 clips to 8"):
        corpus.run()
    assert corpus.run(filters={"min_seconds": 0.5})["clips"] == 4  # a changed recipe may shrink it


def test_empty_dataset_is_never_published(corpus):
    corpus.name_clips(["gone.wav"])
    with pytest.raises(AudiotokError, match=r"Every row was rejected.*missing_audio"):
        run(corpus.recipe(), override_gates=True)
    assert not (corpus.store / "versions").exists()


@pytest.mark.usefixtures("fresh_workers")
def test_killed_run_leaves_no_worker_and_the_next_goes_on_from_its_shards(corpus, server):
    corpus.captioned(2)
    corpus.run()
    for number in range(2, 200):
        corpus.clip(f"{number}.wav", samples=np.tile(sound(number, 0.5), 40))
    corpus.captioned(200)
    shards = len(list(corpus.store.glob("results/codec-*/*.parquet")))
    with servers.background("audiotok", "run", corpus.recipe(workers=1)) as process:
        servers.until(lambda: len(list(corpus.store.glob("results/codec-*/*.parquet"))) > shards)
        workers = psutil.Process(process.pid).children(recursive=True)
        held = map(os.path.realpath, Path(f"/proc/{process.pid}/fd").glob("*"))
        stashes = [it for it in held if it.startswith("/dev/shm/audiotok")]
        os.kill(process.pid, signal.SIGKILL)
        process.wait()  # or the block's end would kill its workers too
    assert workers
    # Both at once: a worker looks dead for a moment as it turns into the program that clears the stash.
    servers.until(lambda: not any(map(os.path.exists, stashes)) and not any(map(servers.is_alive, workers)), 20)
    assert [len(clip["tokens"]) for clip in corpus.data()] == [13, 15]
    assert 0 < computed(corpus.run())["codec"] < 198
    assert all(np.array_equal(clip["tokens"], dmel_of(clip["audio"])) for clip in list(corpus.data())[::20])


def test_two_runs_at_once_publish_one_version(corpus, server):
    corpus.captioned(40)
    line = [sys.executable, "-m", "audiotok", "run", corpus.recipe(exports=[{"format": "jsonl", "to": "out"}])]
    runs = [subprocess.Popen(line) for _ in range(2)]
    assert [it.wait() for it in runs] == [0, 0]
    assert (corpus.data().version, len(corpus.data())) == (1, 40)


def test_store_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "audiotok.json").write_text('{"format": 2}')
    with pytest.raises(AudiotokError, match="format 2"):
        audiotok.open_dataset(tmp_path)
