"""Splitting a corpus into partitions changes no result and loses no row."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from audiotok import AudiotokError
from audiotok.ingest import partitions
from audiotok.ingest import read_sources as ingest_step
from audiotok.ingest.clip_reader import ClipReader
from audiotok.io import files
from audiotok.io.scratch_tables import Table
from audiotok.pipeline.direct import each_partition, process_partition
from audiotok.pipeline.run import Run
from audiotok.runtime import run_stage_group as compute_step
from audiotok.steps.merge import corpus_records
from audiotok.store.result_index import ResultIndex
from audiotok.store.shards import index_schema
from tests.support.corpus import DMEL, computed, contents, run, sound, whole


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(partitions, "FIRST_RECORDS", 2)
    monkeypatch.setattr(partitions, "MAX_RECORDS", 6)


def tangled(corpus):
    """Make a corpus with one clip's rows far apart, copies, scattered spans, windows, votes and broken rows."""
    names = corpus.captioned(8)
    corpus.clip("copy.wav", samples=sound("0.wav", 0.3))
    corpus.clip("long/talk.wav", 3)
    rows = [[name, "a", "", ""] for name in (*names, "gone.wav", "copy.wav", "1.wav")]
    for at in range(5):
        rows.insert(2 * at, ["long/talk.wav", "b", at / 2, at / 2 + 0.4])
    corpus.table("clips.csv", "file_name,text,start,end", rows)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "7.wav"], ["q", "gone.wav", "3.wav"]])
    sources = [{"table": "clips.csv"}, {"audio": "long", "window_seconds": 1}]
    return {"sources": sources, "pairs": {"table": "votes.csv"}, "duplicates": "drop", "splits": {"a": 0.5, "b": 0.5}}


@pytest.mark.slow
def test_dataset_does_not_depend_on_its_partitions(corpus, request):
    keys = tangled(corpus)
    one = corpus.run(**keys)
    request.getfixturevalue("small_partitions")
    with Run(corpus.recipe(**keys)) as opened:
        paths = [it.read(["path"])["path"].drop_null().to_pylist() for it in each_partition(opened)]
    assert len(paths) > 3
    assert sum(len(set(it)) for it in paths) == len(set().union(*paths))  # no file is in two
    assert not corpus.run(**keys)["changed"]
    many = run(corpus.recipe(**keys, store="many"))
    assert whole(corpus.root / "many") == whole(corpus.store)
    assert many | {"rates": 0} == one | {"rates": 0}
    assert many["rows"] == {"read": 21, "accepted": 18, "rejected": 3}


@pytest.mark.parametrize("at_a_time", [1, 4])
def test_records_sorted_a_few_at_a_time_are_as_those_sorted_at_once(corpus, monkeypatch, at_a_time):
    keys = tangled(corpus)
    with (corpus.root / "clips.csv").open("a") as table:
        table.write(",names no file,,\n0.wav,again,,\n")

    def ingested():
        with Run(corpus.recipe(**keys)) as opened:
            return [it.read().to_pylist() for it in each_partition(opened)]

    at_once = ingested()
    monkeypatch.setattr(ingest_step, "SORTED_ROWS", at_a_time)
    assert ingested() == at_once


def test_flow_gives_what_the_steps_give_alone(corpus, server, small_partitions):
    keys = tangled(corpus) | {"stages": DMEL | {"mel": {"x_res": 8}}, "workers": 2}
    by_flow = corpus.run(**keys, exports=[{"format": "dpo", "to": "out"}])
    alone = run(corpus.recipe(**keys, store="alone", exports=[{"format": "dpo", "to": "alone-out"}]))
    assert by_flow | {"rates": 0, "exports": 0} == alone | {"rates": 0, "exports": 0}
    assert (whole(corpus.store), contents(corpus.root / "out")) == (
        whole(corpus.root / "alone"),
        contents(corpus.root / "alone-out"),
    )
    tasks = server.tasks(server.last_run(), "export dpo")
    assert tasks["probe 4"]["start_time"] > tasks["codec"]["end_time"]  # only three are in flight


@pytest.mark.slow
def test_copies_in_partitions_that_are_in_flight_together_are_computed_once(corpus, small_partitions):
    corpus.name_clips([corpus.clip(f"{at}.wav", samples=sound(at % 5, 0.1)).name for at in range(30)])
    with Run(corpus.recipe(workers=2)) as opened, ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda clips: process_partition(opened, clips), each_partition(opened)))
    assert opened.runner.computed == {"digest": 30, "probe": 5, "codec": 5}


@pytest.mark.parametrize("seed", range(5))
def test_partitions_keep_every_record_and_their_bounds(small_partitions, seed):
    rng = np.random.default_rng(seed)
    firsts = np.repeat(np.arange(40), rng.choice([1, 1, 2, 5, 30], 40))
    sizes = rng.integers(1, 60, 40)[firsts]
    table = pa.table({"first": firsts, "size": sizes, "path": [f"s3://b/{it}" for it in firsts]})
    parts = list(partitions.cut_into_partitions(table.to_batches(int(rng.integers(1, 20))), max_remote_bytes=100))
    assert pa.concat_tables(parts) == table
    assert all(0 < len(part) <= 12 for part in parts)
    seen = set()
    for part in parts:
        new = {it["first"]: it["size"] for it in part.to_pylist() if it["first"] not in seen}
        assert sum(new.values()) <= 100
        seen |= new.keys()


def test_partition_looks_up_a_stage_twice_at_most_however_many_batches_it_has(corpus, monkeypatch):
    corpus.name_clips([corpus.clip(f"{at}.wav", 0.05).name for at in range(40)])
    monkeypatch.setattr("audiotok.runtime.stage_inputs.MIN_BATCH_SIZE", 2)
    lookups, listings, find, names = [], [], ResultIndex.find, files.list_names
    monkeypatch.setattr(ResultIndex, "find", lambda index, keys: lookups.append(index.folder) or find(index, keys))
    monkeypatch.setattr(files, "list_names", lambda folder: listings.append(folder) or names(folder))
    corpus.run()
    [folder] = map(str, corpus.store.glob("results/codec-*"))
    assert len(names(folder)) > 4
    assert (lookups.count(folder), listings.count(folder)) == (2, 3)  # to open the index, to save it, and to publish


def test_index_gives_what_a_dict_would(tmp_path, monkeypatch):
    monkeypatch.setattr("audiotok.store.result_index.SORTED_ROWS", 200)
    rng, schema, plain = np.random.default_rng(0), pa.schema({"value": pa.int64()}), {}
    keys = [hashlib.md5(bytes(at)).hexdigest() for at in range(500)]
    index = ResultIndex(str(tmp_path / "results"), str(tmp_path / "saved"), schema, str(tmp_path))
    for shard in rng.permutation(40):
        rows = [
            {"key": it, "value": int(shard), "shard": f"{shard:02d}"} for it in rng.choice(keys, rng.integers(1, 40))
        ]
        index.add([pa.Table.from_pylist(rows, index_schema(schema))])
        plain |= {it["key"]: max(plain.get(it["key"], 0), it["value"]) for it in rows}
        asked = [*map(str, rng.choice(keys, rng.integers(60))), None]
        found = index.find(pa.chunked_array([asked[:3], asked[3:]], pa.string()))
        assert found["value"].to_pylist() == list(map(plain.get, asked))


@pytest.mark.parametrize("row", [2, 4])
@pytest.mark.parametrize("where", ["reader", "merge"])
@pytest.mark.slow
def test_lost_row_stops_publishing(corpus, monkeypatch, where, row):
    corpus.captioned(4)
    read, write = ClipReader._records, Table.write
    if where == "reader":
        monkeypatch.setattr(ClipReader, "_records", lambda *given: (it for it in read(*given) if it.row != row))
    else:
        losing = pc.field("row") != row
        monkeypatch.setattr(
            corpus_records.Table, "write", lambda at, parts: write(at, (it.filter(losing) for it in parts))
        )
    with pytest.raises(AudiotokError, match="4 rows were read from clips, but 3 were accepted or rejected"):
        run(corpus.recipe(), override_gates=True)
    assert not (corpus.store / "versions").exists()
    monkeypatch.undo()
    summary = run(corpus.recipe_path, recompute=["ingest"])
    assert (summary["clips"], computed(summary)) == (4, {"codec": int(where == "reader")})


def test_accepted_clip_with_no_result_stops_publishing(corpus, monkeypatch):
    corpus.captioned(2)
    places = compute_step.result_locations
    monkeypatch.setattr(compute_step, "result_locations", lambda found: places(found).take([0, None]))
    with pytest.raises(AudiotokError, match=r"clips/1\.wav was accepted, but has no result of codec"):
        corpus.run()


@pytest.mark.parametrize("after", ["ingest", "probe"])
@pytest.mark.slow
def test_filter_is_asked_once_about_each_row(corpus, small_partitions, after):
    corpus.captioned(9)
    (corpus.root / "own.py").write_text(
        "import audiotok, itertools\nturns = itertools.count()\n"
        f"audiotok.register_filter('third', after='{after}')(lambda *_: 'not its turn' if next(turns) % 3 else None)"
    )
    assert computed(corpus.run(plugins="own.py", filters={"third": True})) == {"codec": 3}
    assert [(clip["row"], clip["tokens"].shape[1]) for clip in corpus.data()] == [(1, 80), (4, 80), (7, 80)]


def test_work_that_is_left_is_told_in_a_stages_own_inputs(corpus, small_partitions):
    names = corpus.captioned(5)
    corpus.table("clips.csv", "file_name,text,start,end", [[it, "a", at, at + 0.1] for it in names for at in (0, 0.1)])
    with Run(corpus.recipe()) as opened:
        process_partition(opened, next(each_partition(opened)))
        told = [it.partition(" at ")[0] for it in opened.progress.describe().split("; ")]
    assert told == ["digest 1 of 5", "probe 2 of 10", "codec 2 of 10"]
