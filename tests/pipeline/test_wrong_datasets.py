"""These tests cover the ways in which a run could end well and yet publish the wrong thing."""

import errno
import json
import os
import shutil

import numpy as np
import pytest

import audiotok
from audiotok import AudiotokError
from audiotok.audio import decode as decoding
from audiotok.audio import references
from audiotok.errors import BadInput
from audiotok.pipeline import direct
from audiotok.runtime.workers.base import InProcessWorkers
from audiotok.stages.codec import CodecStage
from audiotok.steps.probe.probe_stages import Digest, Probe
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support.corpus import DMEL, Corpus, computed, contents, dmel_of, plan, run, sound, whole


def test_tables_in_two_folders_that_spell_their_files_alike_give_two_clips_and_two_pairs(corpus):
    for folder in "ab":
        for name in (f"{folder}/wavs/1.wav", f"{folder}/wavs/{folder}.wav"):
            corpus.clip(name)
        rows = [["wavs/1.wav", folder], [f"wavs/{folder}.wav", "own"], ["wavs/1.wav", "again"]]
        corpus.table(f"{folder}/metadata.csv", "file_name,text", rows)
        corpus.table(f"{folder}/votes.csv", "pair_id,file,preference", [[1, rows[0][0], True], [1, rows[1][0], False]])
    summary = corpus.run(sources=[{"table": "*/metadata.csv", "name": "all"}], pairs={"table": "*/votes.csv"})
    assert [(clip["id"], clip["captions"]) for clip in corpus.data()] == [
        ("all/wavs/1.wav", ["a", "again"]),
        ("all/wavs/a.wav", ["own"]),
        ("all/b/wavs/1.wav", ["b", "again"]),
        ("all/wavs/b.wav", ["own"]),
    ]
    assert np.array_equal(corpus.data()[2]["tokens"], dmel_of(corpus.root / "b/wavs/1.wav"))
    assert (summary["pairs"]["kept"], summary["reasons"]) == (2, {})


@pytest.mark.parametrize("write", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
@pytest.mark.slow
def test_key_that_first_appears_late_counts(corpus, write):
    corpus.captioned(2)
    rows = [*[{"path": "0.wav", "text": "a"}] * 1500, {"path": "1.wav", "text": "b", "split": "test", "rating": 3}]
    (corpus.root / "clips.json").write_text(write(rows))
    corpus.run(sources=[{"table": "clips.json"}])
    assert [(clip["split"], clip["rating"]) for clip in corpus.data()] == [("train", None), ("test", 3)]


@pytest.mark.parametrize("later_run", ["publishes", "finds nothing changed"])
@pytest.mark.slow
def test_run_that_read_the_older_table_never_becomes_current(corpus, monkeypatch, later_run):
    exports = [{"format": "jsonl", "to": "out"}]
    corpus.captioned(5)
    corpus.run(exports=exports)
    corpus.captioned(6)
    publish, clips = direct.publish_version, 7 if later_run == "publishes" else 5

    def overtaken(*arguments):
        monkeypatch.undo()
        corpus.captioned(clips)
        corpus.run(exports=exports)
        return publish(*arguments)

    monkeypatch.setattr(direct, "publish_version", overtaken)
    slower = run(corpus.recipe_path)
    assert (slower["changed"], len(corpus.data()), slower["exports"][0]["lines"]) == (False, clips, clips)
    assert "Another run read the sources after this one" in slower["warnings"][0]
    corpus.captioned(8)
    assert corpus.run()["changed"]


@pytest.mark.slow
def test_slower_run_does_not_leave_its_older_export(corpus, monkeypatch):
    corpus.captioned(2)
    export = direct.export_current

    def overtaken(*arguments):
        monkeypatch.undo()
        corpus.captioned(3)
        run(corpus.recipe_path)
        return export(*arguments)

    monkeypatch.setattr(direct, "export_current", overtaken)
    corpus.run(exports=[{"format": "jsonl", "to": "out"}])
    assert json.loads((corpus.root / "out" / "layout.json").read_text())["version"] == 2


def test_unreadable_folder_is_a_reject_and_links_repeat_no_clip(corpus, monkeypatch):
    for name in ("all/a/1.wav", "all/b/2.wav", "all/locked/3.wav", "elsewhere/4.wav"):
        corpus.clip(name)
    for link, target in (("a/up", ".."), ("a/to-b", "../b"), ("b/to-a", "../a"), ("more", "../elsewhere"), ("x", "x")):
        (corpus.root / "all" / link).symlink_to(target)
    scandir, access = os.scandir, os.access

    def refusing(folder):  # as for any user but root
        if str(folder).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    summary = corpus.run(sources=[{"audio": "all"}])
    assert [clip["name"] for clip in corpus.data()] == ["a/1.wav", "b/2.wav", "more/4.wav"]
    assert corpus.data().rejects()[["audio", "reason"]].to_numpy().tolist() == [["locked", "unreadable_folder"]]
    assert "3 links to folders" in summary["notes"][-1]
    monkeypatch.setattr(os, "access", lambda path, mode: "locked" not in path and access(path, mode))
    with pytest.raises(AudiotokError, match=r"no permission to read .*locked"):
        corpus.run(sources=[{"table": "all/*/metadata.csv"}])


def spoil(path, how):
    content, status = path.read_bytes(), path.stat()
    at = len(content) // 2
    path.write_bytes(content[:at] if how == "cut" else content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    if how == "rot":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("how", ["cut", "flip", "rot", "rot in a large store"])
@pytest.mark.slow
def test_damaged_shard_is_healed(corpus, monkeypatch, how):
    corpus.captioned(3)
    corpus.run()
    before, [shard] = whole(corpus.store), corpus.store.glob("results/codec-*/*")
    spoil(shard, how.split()[0])
    if how != "rot":
        monkeypatch.setattr("audiotok.store.damage.SAMPLE_BYTES", 0)
    with pytest.raises(AudiotokError, match="is damaged"):
        whole(corpus.store)
    if "large" in how:
        assert len(verify_store(Store(corpus.store))["problems"]) == 1
    assert (computed(plan(corpus.recipe_path)), shard.exists()) == ({"codec": 3}, True)
    summary = corpus.run()
    assert (summary["version"], computed(summary), whole(corpus.store)) == (2, {"codec": 3}, before)
    assert shard.name in summary["warnings"][0]
    assert verify_store(Store(corpus.store), 2)["problems"] == []


@pytest.mark.parametrize("how", ["cut", "flip"])
@pytest.mark.slow
def test_next_run_mends_any_one_damaged_file_of_the_store(corpus, how):
    corpus.captioned(2)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "1.wav"]])
    corpus.run(pairs={"table": "votes.csv"})
    before = whole(corpus.store)
    saved = shutil.copytree(corpus.store, corpus.root / "saved")
    by_folder = {}
    for name in contents(saved):
        by_folder.setdefault("" if name.startswith("cache") or "/" not in name else name.split("/")[0], []).append(name)
    for names in [*([it] for it in by_folder.pop("tables")[::3]), *by_folder.values()]:
        shutil.rmtree(corpus.store)
        shutil.copytree(saved, corpus.store)
        for name in names:
            spoil(corpus.store / name, how)
        version = run(corpus.recipe_path)["version"]
        assert (whole(corpus.store), verify_store(Store(corpus.store), version)["problems"]) == (before, []), names


@pytest.mark.parametrize("step", ["codec", "probe", "ingest"])
@pytest.mark.slow
def test_recompute_sees_a_file_that_was_replaced_with_the_same_size_and_time(corpus, step):
    corpus.captioned(2)
    corpus.run()
    status, content = (corpus.root / "0.wav").stat(), corpus.data()[0]["content"]
    os.utime(corpus.clip("0.wav", samples=sound("other", 0.3)), ns=(status.st_atime_ns, status.st_mtime_ns))
    run(corpus.recipe_path, recompute=[step])
    assert not corpus.run()["changed"]
    assert corpus.data()[0]["content"] != content
    assert np.array_equal(corpus.data()[0]["tokens"], dmel_of(corpus.root / "0.wav"))


@pytest.mark.slow
def test_number_is_never_used_twice(corpus):
    for clips in (1, 2):
        corpus.captioned(clips)
        corpus.run()
    collect_garbage(Store(corpus.store), keep=1)
    (corpus.store / "versions" / "000002.json").unlink()
    assert corpus.run()["version"] == 3


@pytest.mark.parametrize("without", ["", "last-run.json"])
@pytest.mark.slow
def test_max_shrink_holds_in_a_copy_of_the_project(tmp_path, without):
    (corpus := Corpus(tmp_path / "first")).root.mkdir()
    names = corpus.captioned(5)
    corpus.run(sources=[{"table": "clips.csv", "audio": "."}])
    copy = Corpus(shutil.copytree(corpus.root, tmp_path / "second", ignore=shutil.ignore_patterns(without)))
    copy.name_clips(names[:2])
    with pytest.raises(AudiotokError, match="max_shrink"):
        run(copy.recipe_path)


def test_ties_count_against_a_winner(corpus):
    contests = {
        "A" + " BOTH_BAD" * 9: False,
        "A TIE": False,
        "A A A TIE TIE BOTH_BAD BOTH_BAD": False,
        "A A TIE": True,
        "A A A B TIE TIE BOTH_BAD": True,
    }
    names = corpus.captioned(2 * len(contests))
    rows = [[it, *names[2 * at : 2 * at + 2], vote] for at, it in enumerate(contests) for vote in it.split()]
    corpus.table("votes.csv", "prompt,audio_a,audio_b,preference", rows)
    corpus.run(sources=None, pairs={"table": "votes.csv"}, exports=[{"format": "dpo", "to": "out"}])
    assert [pair["prompt"] for pair in audiotok.open_pairs(corpus.root / "out")] == list(filter(contests.get, contests))
    assert corpus.data().rejects()["detail"][0] == "0.wav has 1 of 10 votes, and 9 say that neither wins"


def failing_decodes(monkeypatch, *turns):
    """The decoder takes a failed read for a broken file, on these calls."""
    decode, calls = references.decode_file, iter(range(1, 1000))

    def flaky(*arguments):
        if next(calls) in turns:
            raise BadInput("undecodable", "Invalid data found when processing input")
        return decode(*arguments)

    monkeypatch.setattr(references, "decode_file", flaky)


def test_failed_read_is_never_stored_as_the_clip_s_fault(corpus, monkeypatch):
    corpus.captioned(1)
    monkeypatch.setattr(InProcessWorkers, "audio_cache_bytes", 0)
    failing_decodes(monkeypatch, 1, 3)  # in the probe, which tries again, and then in the codec
    with pytest.raises(OSError, match=r"Reading .*0\.wav failed"):
        corpus.run()
    assert corpus.run()["reasons"] == {}


def test_read_that_the_system_fails_is_an_os_error_and_not_a_broken_file(corpus, monkeypatch):
    path = corpus.clip("a.wav")
    opened = decoding._open_with_libsndfile

    def failing_once_open(file):
        sound = opened(file)
        os.dup2(write_only.fileno(), sound.name)
        return sound

    monkeypatch.setattr(decoding, "_open_with_libsndfile", failing_once_open)
    with path.open("ab") as write_only, pytest.raises(OSError, match="failed a read"):
        audiotok.read_audio(path)


@pytest.mark.parametrize(("stage", "fault"), [(Probe, "System error."), (CodecStage, "Invalid data")])
@pytest.mark.slow
def test_failed_read_that_the_first_release_stored_is_tried_again(corpus, monkeypatch, stage, fault):
    corpus.captioned(1)

    def refusing(*_):
        yield BadInput("undecodable", fault)

    monkeypatch.setattr(stage, "process", refusing)
    with pytest.raises(AudiotokError, match="Every row was rejected"):
        corpus.run()
    monkeypatch.undo()
    assert corpus.run()["reasons"] == {}


@pytest.mark.parametrize("stage", [Digest, Probe, CodecStage])
@pytest.mark.slow
def test_file_that_is_still_being_written_costs_its_row_for_one_run(corpus, monkeypatch, stage):
    corpus.captioned(3)
    monkeypatch.setattr(InProcessWorkers, "audio_cache_bytes", 0)  # so that each stage reads the file itself
    process = stage.process
    monkeypatch.setattr(stage, "process", lambda *it: corpus.clip("1.wav", 2) and process(*it))
    assert (corpus.run()["clips"], corpus.reasons()) == (2, {2: "still_changing"})
    monkeypatch.undo()
    corpus.clip("1.wav", 0.35)  # as it was at first, so under the content that the fault was for
    assert (computed(corpus.run()), corpus.reasons()) == ({"codec": 1}, {})


def test_store_with_no_hard_links_publishes_and_gives_a_number_once(corpus, monkeypatch):
    def no_links(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", no_links)
    monkeypatch.setattr("audiotok.io.files.LOCK_SECONDS", 0.1)
    (corpus.store / "versions" / ".lock-000001.json").mkdir(parents=True)  # a killed run's
    corpus.captioned(1)
    assert corpus.run()["version"] == 1
    with pytest.raises(FileExistsError):
        Store(corpus.store).commit(1, {})
    assert os.listdir(corpus.store / "versions") == ["000001.json"]


def test_empty_export_and_empty_split_are_said_to_be(corpus):
    corpus.clip("bare/a.wav")
    keys = {"sources": [{"audio": "bare", "split": "train"}], "splits": {"train": 0.9, "val": 0.1}, "stages": DMEL}
    for _ in range(2):
        summary = corpus.run(**keys, exports=[{"format": "jsonl", "to": "out"}])
        assert not summary["exports"][0]["written"]
        assert summary["warnings"] == [
            "These splits came out empty: val.",
            "The jsonl export is empty: it has a line for each caption, and no clip has one.",
        ]
