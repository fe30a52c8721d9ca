"""Nothing that audiotok did not write is replaced or removed, and `gc` takes nothing that is needed."""

import os
import shutil

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from audiotok import AudiotokError
from audiotok.io import files
from audiotok.outputs.exports.output_folder import OutputFolder
from audiotok.store import leases
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.history import roll_back
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support.corpus import DMEL, cli, computed, contents, run, whole

MEL = {"mel": {"x_res": 8}}


@pytest.mark.parametrize(
    ("format", "to", "mine"),
    [
        ("parquet", ".", "README.md"),
        ("parquet", "out", "out/train-00000.parquet"),
        ("jsonl", "out", "out/train"),
        ("jsonl", "out", "out/train/clips-worker00-00000.jsonl.gz"),
        ("npy", "out", "out/train_meta.json"),
        ("report", "out", "out/report.html"),
        ("report", "index.html", "index.html"),
    ],
)
@pytest.mark.slow
def test_export_refuses_to_replace_a_file_that_it_did_not_write(corpus, format, to, mine):
    corpus.captioned(2)
    corpus.run(stages=DMEL | MEL)
    (corpus.root / mine).parent.mkdir(parents=True, exist_ok=True)
    (corpus.root / mine).write_text("mine")
    corpus.recipe(stages=DMEL | MEL, exports=[{"format": format, "to": to}])
    before = contents(corpus.root)
    with pytest.raises(AudiotokError, match=f"would replace {corpus.root / mine},"):
        run(corpus.recipe_path)
    assert contents(corpus.root) == before


@pytest.mark.parametrize("table", ["train-00000.parquet", "train-*.parquet", "*"])
def test_export_among_a_source_s_tables_is_refused_before_any_work(corpus, table):
    (corpus.root / "data").mkdir()
    rows = pa.table({"path": [str(corpus.clip("a.wav"))], "text": ["a"]})
    pq.write_table(rows, corpus.root / "data" / table.replace("*", "0"))
    with pytest.raises(AudiotokError, match=r"data/train-00000\.parquet, which is read as a source"):
        corpus.run(sources=[{"table": f"data/{table}"}], exports=[{"format": "parquet", "to": "data"}])
    assert not corpus.store.exists()


def test_second_export_into_a_folder_and_one_over_an_edited_card_are_refused(corpus):
    corpus.captioned(2)
    corpus.run(exports=[{"format": "parquet", "to": "out"}])
    (corpus.root / "out" / "README.md").write_text("my own words")
    before = contents(corpus.root / "out")
    for format, message in (("jsonl", r"layout\.json is that of a parquet export"), ("parquet", r"README\.md, which")):
        with pytest.raises(AudiotokError, match=message):
            cli("export", corpus.store, "--format", format, "--to", corpus.root / "out")
    assert contents(corpus.root / "out") == before


@pytest.mark.slow
def test_gc_spares_the_work_of_a_long_run_that_stopped_after_a_short_one_published(corpus, monkeypatch):
    corpus.captioned(3)
    long_ago = leases.new_run_id()
    corpus.run()
    monkeypatch.setattr("audiotok.pipeline.run.order_after_stored_runs", lambda *_: long_ago)
    run(corpus.recipe(stages=MEL), limit=9)
    monkeypatch.undo()
    collect_garbage(Store(corpus.store), keep=1)
    assert computed(corpus.run(stages=MEL)) == {"mel": 0}


@pytest.mark.parametrize("stopped_by", ["gate", "rollback"])
@pytest.mark.slow
def test_gc_spares_old_results_that_an_unpublished_run_needs(corpus, stopped_by):
    names = corpus.captioned(5)
    corpus.run(stages=MEL)
    corpus.run(stages=DMEL)
    if stopped_by == "gate":
        corpus.name_clips(names[:2])
        with pytest.raises(AudiotokError, match="max_shrink"):
            corpus.run(stages=MEL)
    else:
        roll_back(Store(corpus.store), 2)
        assert run(corpus.recipe(stages=MEL))["held"]
    assert 1 in collect_garbage(Store(corpus.store), keep=1)["versions"]
    assert computed(run(corpus.recipe_path, override_gates=True)) == {"mel": 0}


def test_gc_removes_nothing_if_it_cannot_tell_what_a_version_needs(corpus):
    corpus.captioned(2)
    corpus.run()
    table = Store(corpus.store).version().table("shards")
    pq.write_table(pq.read_table(table).slice(0, 0), table)
    before = contents(corpus.store)
    with pytest.raises(AudiotokError, match="not known what version 1 needs"):
        collect_garbage(Store(corpus.store), keep=1)
    assert contents(corpus.store) == before


def test_gc_leaves_a_user_s_files_in_the_store_and_a_sleeping_run_s(corpus, monkeypatch):
    corpus.captioned(1)
    corpus.run()
    for name in ("cache/index-of-mine.txt", "cache/pairs-2024.parquet", "results/notes/a.parquet"):
        files.write_json(str(corpus.store / name), "mine")
    assert collect_garbage(Store(corpus.store), keep=1)["files"] == []
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0)
    with leases.hold_lease(str(corpus.store), leases.new_run_id()):
        assert collect_garbage(Store(corpus.store), keep=1)["busy"]


def test_gc_runs_on_a_full_disk_and_says_what_it_did(corpus, small_disk):
    corpus.captioned(3)
    store = small_disk / "store"
    for stages in (MEL, DMEL):
        run(corpus.recipe(store=store, stages=stages))
    before = whole(store)
    assert "as with --keep" in cli("gc", store)
    (small_disk / "filler").write_bytes(bytes(psutil.disk_usage(small_disk).free))
    assert "without --dry-run" in cli("gc", store, "--keep", 1, "--dry-run")
    said = cli("gc", store, "--keep", 1)
    assert all(it in said for it in ("1 manifests", "1 shards", "Versions removed: 1. Kept: 2."))
    assert (shutil.disk_usage(small_disk).free > 0, os.listdir(store / "leases")) == (True, [])
    assert (whole(store), verify_store(Store(store))["problems"]) == (before, [])


@pytest.mark.parametrize("has_ended", [True, False])
def test_file_that_another_run_has_just_exported_is_ours(tmp_path, monkeypatch, has_ended):
    """This happens on S3, where two runs cannot take turns."""
    slow, quick = (OutputFolder(str(tmp_path / "out"), "jsonl", tmp_path / name) for name in ("slow", "quick"))
    quick.draft("a").write_text("quick")
    with monkeypatch.context() as patch:
        write = files.write_json
        patch.setattr(files, "write_json", lambda uri, it: (has_ended or "layout" not in uri) and write(uri, it))
        patch.setattr(files, "remove", files.remove if has_ended else lambda _uri: None)
        quick.commit({"checksum": ""})
    slow.draft("a").write_text("slow")
    slow.commit({"checksum": ""})
    assert contents(tmp_path / "out").keys() == {"a", "layout.json"}
    assert (tmp_path / "out/a").read_text() == "slow"
