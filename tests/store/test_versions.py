"""Versions can be compared, rolled back, pinned, verified and collected."""

import json
import shutil
import subprocess
import sys
import threading
import time

import pytest

import audiotok
from audiotok import AudiotokError
from audiotok.io import files
from audiotok.steps.publish import publish_version as publish
from audiotok.store import leases
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support import servers
from tests.support.corpus import DMEL, Corpus, cli, computed, contents, plan, run, sound, whole

KEYS = {"pairs": {"table": "votes.csv"}, "exports": [{"format": "jsonl", "to": "out"}]}
NARROW = {"codec": {"model": "dmel", "codebooks": 4}}


@pytest.fixture(scope="module")
def _two_nights(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("nights"))
    corpus.captioned(6)
    rows = [[f"{at}.wav", "a", "train"] for at in range(6)]
    corpus.table("clips.csv", "file_name,text,split", rows[:5])
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "1.wav"]])
    corpus.run(**KEYS)
    shutil.copytree(corpus.root / "out" / "train", corpus.root / "first-export")
    rows[0][1], rows[1][2] = "b", "test"
    corpus.clip("2.wav", samples=sound("other"))
    corpus.table("clips.csv", "file_name,text,split", rows[:4] + rows[5:])
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "1.wav", "0.wav"], ["q", "3.wav", "5.wav"]])
    corpus.run(**KEYS, stages=NARROW)
    shutil.copytree(corpus.root, saved := corpus.root.with_name("nights-saved"))
    return corpus, saved


@pytest.fixture
def nights(_two_nights):
    corpus, saved = _two_nights
    shutil.rmtree(corpus.root)
    shutil.copytree(saved, corpus.root)
    return corpus


@pytest.mark.slow
def test_diff_names_what_was_added_removed_changed_and_moved(nights):
    found = json.loads(cli("diff", nights.store, "--json"))
    assert [tuple(it.values()) for it in found["clips"]["examples"]] == [
        ("added", "clips/5.wav", "train"),
        ("removed", "clips/4.wav", "train"),
        ("changed", "clips/0.wav", "captions"),
        ("changed", "clips/2.wav", "audio"),
        ("moved", "clips/1.wav", "train to test"),
    ]
    assert [found["pairs"][kind] for kind in ("added", "removed", "changed")] == [1, 0, 1]
    assert found["settings"] == [{"key": "stages.codec.codebooks", "from": None, "to": 4}]
    assert "clips: 1 added, 1 removed, 2 changed, 1 moved" in cli("diff", nights.store, 2, 1)
    assert "clips: 0 added, 0 removed, 0 changed, 0 moved" in cli("diff", nights.store, 2, 2)


@pytest.mark.slow
def test_rollback_holds_the_store_until_it_is_overridden(nights):
    cli("rollback", nights.store, 1)
    assert cli("versions", nights.store).splitlines()[-1].endswith("current, rollback to 1, held")
    held = run(nights.recipe_path)
    assert (held["version"], held["changed"], held["held"]) == (3, False, True)
    assert "--override-gates" in held["warnings"][0]
    assert contents(nights.root / "out" / "train") == contents(nights.root / "first-export")
    assert nights.data()[0]["tokens"].shape[1] == 80
    freed = run(nights.recipe_path, override_gates=True)
    assert (freed["version"], freed["held"], computed(freed)) == (4, False, {"codec": 0})
    assert nights.data()[0]["tokens"].shape[1] == 4


def test_verify_finds_a_flipped_bit_in_any_file_and_a_run_mends_it(nights):
    assert "as they were written" in cli("verify", nights.store)
    checked = [path for name in ("results", "tables", "versions") for path in (nights.store / name).rglob("*.*")]
    assert verify_store(Store(nights.store))["files"] == len(checked)
    for path in checked:
        good = path.read_bytes()
        at = good.index(b"created") + 12 if path.suffix == ".json" else len(good) // 2
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        assert [(it["file"], it["problem"]) for it in verify_store(Store(nights.store))["problems"]] == [
            (str(path), "damaged")
        ]
        path.write_bytes(good)
    shard = min(Store(nights.store).version(2).shards())
    files.remove(shard)
    assert verify_store(Store(nights.store))["problems"] == [{"file": shard, "problem": "missing", "versions": [2]}]
    for command in (["verify"], ["rollback", 2]):
        with pytest.raises(AudiotokError, match=r"missing or damaged|is gone"):
            cli(command[0], nights.store, *command[1:])
    assert run(nights.recipe_path)["version"] == 3
    assert verify_store(Store(nights.store), 3)["problems"] == []


@pytest.mark.slow
def test_gc_removes_leftovers_and_only_when_asked_what_no_kept_version_needs(nights):
    now = whole(nights.store)
    [codec] = {uri.rpartition("/")[0] for uri in Store(nights.store).version(2).shards()}
    leftovers = [f"{codec}/.draft-1", f"{nights.store}/tables/{leases.new_run_id()}/clips.parquet"]
    for uri in (*leftovers, mine := f"{nights.store}/tables/notes.txt"):
        files.write_json(uri, 0)
    before = contents(nights.store)
    assert set(leftovers) < set(cli("gc", nights.store, "--keep", 1, "--dry-run").splitlines())
    assert contents(nights.store) == before
    assert {uri for uri in collect_garbage(Store(nights.store))["files"] if "/cache/" not in uri} == set(leftovers)

    cli("pin", nights.store, 1)
    assert collect_garbage(Store(nights.store), keep=1)["files"] == []
    cli("pin", nights.store, 1, "--remove")
    nights.clip("3.wav", samples=sound("work towards the next version"))
    assert computed(run(nights.recipe_path, limit=9)) == {"codec": 1}
    assert "Versions removed: 1." in cli("gc", nights.store, "--keep", 1)
    assert {str(path.parent) for path in nights.store.glob("results/codec-*/*")} == {codec}
    assert (whole(nights.store), verify_store(Store(nights.store))["problems"], files.path_type(mine)) == (
        now,
        [],
        "file",
    )
    summary = run(nights.recipe_path)
    assert (summary["version"], computed(summary), summary["files"]["digested"]) == (3, {"codec": 0}, 0)


def test_gc_beside_a_run_takes_nothing_that_the_run_is_about_to_publish(nights, monkeypatch):
    write_tables, seen = publish.write_tables, []

    def collect_meanwhile(*arguments):
        write_tables(*arguments)
        seen.append(collect_garbage(Store(nights.store), keep=1))

    monkeypatch.setattr(publish, "write_tables", collect_meanwhile)
    assert nights.run(**KEYS, stages=DMEL)["stages"]["codec"]["cached"] > 0  # from shards that only version 1 needs
    assert [(it["busy"], it["versions"]) for it in seen] == [(True, [])]
    assert verify_store(Store(nights.store))["problems"] == []


@pytest.mark.slow
def test_run_waits_for_a_gc_but_not_for_a_dead_or_lapsed_one(tmp_path):
    store, started = str(tmp_path), threading.Event()
    script = (
        "import os, sys; from audiotok.store.leases import *; lease = hold_lease(sys.argv[1], 'a', collecting=True)"
    )
    subprocess.run([sys.executable, "-c", f"{script}; lease.__enter__(); os._exit(0)", store], check=True)
    lease = files.read_json(f"{store}/leases/a") | {"machine": "another"}
    files.write_json(f"{store}/leases/b", lease | {"renewed": time.time() - leases.EXPIRY_SECONDS})
    assert leases.live_leases(store) == {}
    files.write_json(f"{store}/leases/b", lease)

    def start():
        with leases.hold_lease(store, "run"):
            started.set()

    threading.Thread(target=start, daemon=True).start()
    assert not started.wait(1)
    files.remove(f"{store}/leases/b")
    assert started.wait(30)


@pytest.mark.slow
def test_a_year_of_versions_opens_no_more_files(nights, monkeypatch):
    def opened():
        uris, reading = [], files.open_read
        with monkeypatch.context() as patch:
            patch.setattr(files, "open_read", lambda uri: uris.append(uri) or reading(uri))
            nights.data()[0], plan(nights.recipe_path)
        return len(uris)

    before, store = opened(), Store(nights.store)
    for number in range(3, 366):
        store.commit(number, store.version(2).manifest)
    assert opened() == before


def test_store_of_format_1_opens_whole(tmp_path):
    shutil.unpack_archive(servers.ROOT / "tests" / "support" / "format-1.tar.xz", tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    data = audiotok.open_dataset(tmp_path / "store")
    plain = [{key: getattr(clip[key], "tolist", lambda it=clip[key]: it)() for key in expected[0]} for clip in data]
    assert (data.version, plain, list(data.rejects()["reason"])) == (2, expected, ["missing_audio"])
    assert verify_store(Store(tmp_path / "store"))["problems"] == []
    assert "1 added" in cli("diff", tmp_path / "store")
    for name in ("dpo", "npy", "jsonl", "parquet", "report"):
        assert "written" in cli("export", tmp_path / "store", "--format", name, "--to", tmp_path / name)
