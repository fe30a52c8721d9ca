"""`only` and `shard` compute a part of the work, and a later run publishes what one run would have."""

import json
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import audiotok
from audiotok import AudiotokError
from audiotok.ingest.corpus_shard import CorpusShard, file_hash
from audiotok.pipeline.direct import each_partition, process_partition
from audiotok.pipeline.part_totals import finish_part
from audiotok.pipeline.run import Run
from audiotok.pipeline.run_options import RunPart
from audiotok.pipeline.summary import headline, summary_lines
from audiotok.runtime.workers.base import InProcessWorkers
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.versions import Store
from tests.support.corpus import DMEL, Corpus, cli, computed, contents, run, spoken, whole
from tests.support.speaker_graphs import talk

MEL = {"mel": {"x_res": 8, "y_res": 8}}
PLUGIN = """
import os

import pyarrow as pa

import audiotok
from audiotok.stages.base import ClipStage, StageSettings


class Size(ClipStage):
    kind = "size"
    revision = 1
    rate_hz = 16_000
    has_model = True
    schema = pa.schema({"samples": pa.int64()})

    def load(self, device):
        assert not os.environ.get("HAS_NO_GPU")
        super().load(device)

    def process_clip(self, blocks):
        return {"samples": sum(map(len, blocks))}


@audiotok.register_stage("size")
class SizeSettings(StageSettings):
    def build(self, pins):
        return [Size()]
"""


def computed_nothing(summary):
    return not any([*computed(summary).values(), *summary["files"].values()])


def results_kinds(corpus):
    return {folder.name.partition("-")[0] for folder in corpus.store.glob("results/*")}


def measured_recipe(corpus, **keys):
    """Return a recipe in which a filter reads a stage that has a model. It keeps six of the nine clips."""
    corpus.captioned(9)
    (corpus.root / "own.py").write_text(PLUGIN)
    defaults = {"stages": DMEL | MEL | {"size": {}}, "filters": {"where": {"samples": {"min": 7000}}}}
    return corpus.recipe(plugins="own.py", loudness=-23, **defaults | keys)


def write_tars(corpus, count):
    for number in range(count):
        with tarfile.open(corpus.root / f"part-{number}.tar", "w") as tar:
            for key in ("a", "b"):
                tar.add(corpus.clip(f"loose/{number}{key}.wav"), f"{number}{key}.wav")
    return {"table": "part-*.tar"}


def write_parquets(corpus, count):
    for number in range(count):
        cells = [{"bytes": corpus.clip(f"loose/{number}{key}.flac").read_bytes(), "path": key} for key in ("a", "b")]
        pq.write_table(pa.table({"audio": cells, "text": ["one", "two"]}), corpus.root / f"part-{number}.parquet")
    return {"table": "part-*.parquet"}


def shard_of(corpus, path, count):
    return file_hash(str(path), str(corpus.root)) % count


def test_after_all_shards_a_run_computes_nothing_and_publishes_what_one_run_would(corpus):
    corpus.name_clips([*corpus.captioned(12), "lost.wav", ""])
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 1, 3.5))
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "1.wav"], ["q", "2.wav", "3.wav"]])
    sources = [{"table": "clips.csv"}, {"audio": "raw", "cut": {}}, write_tars(corpus, 3)]

    def recipe(name):
        exports = [{"format": export, "to": f"{name}-out/{export}"} for export in ("dpo", "jsonl")]
        return corpus.recipe(store=name, sources=sources, pairs={"table": "votes.csv"}, exports=exports)

    alone = run(recipe("alone"))
    shards = [run(recipe("store"), shard=f"{index}/3") for index in range(3)]
    assert all(computed(shard)["codec"] for shard in shards)
    assert sum(computed(shard)["codec"] for shard in shards) == computed(alone)["codec"] == 20
    assert sorted(shard.get("cut", {}).get("recordings", 0) for shard in shards) == [0, 0, 1]
    assert sum(shard["rows"]["rejected"] for shard in shards) == alone["rows"]["rejected"] == 2
    assert Store(corpus.store).current() is None
    assert not (corpus.root / "store-out").exists()

    assert computed_nothing(run(recipe("store")))
    assert whole(corpus.store) == whole(corpus.root / "alone")
    assert contents(corpus.root / "store-out/dpo") == contents(corpus.root / "alone-out/dpo")
    assert contents(corpus.root / "store-out/jsonl/train") == contents(corpus.root / "alone-out/jsonl/train") != {}


def test_run_computes_what_a_lost_shard_left_and_gc_keeps_what_the_others_stored(corpus):
    corpus.captioned(1)
    corpus.run()
    corpus.captioned(12)
    done = computed(run(corpus.recipe(), shard="1/2"))["codec"]
    collect_garbage(Store(corpus.store), keep=1)
    assert 0 < done < 11
    assert computed(corpus.run())["codec"] == 11 - done


def test_file_stays_in_its_shard_when_the_table_grows_is_reordered_or_moves(tmp_path):
    def names_in_shard(corpus):
        with Run(corpus.recipe(), workers=InProcessWorkers(), part=RunPart(shard=CorpusShard(1, 3))) as opened:
            return {name for partition in each_partition(opened) for name in partition.read()["audio"].to_pylist()}

    here = Corpus(tmp_path / "here")
    here.captioned(10)
    before = names_in_shard(here)
    assert before == {f"{number}.wav" for number in range(10) if shard_of(here, f"{number}.wav", 3) == 1} != set()
    there = Corpus(here.root.rename(tmp_path / "there"))
    there.name_clips(there.captioned(20)[::-1])
    assert {name for name in names_in_shard(there) if len(name) == len("0.wav")} == before


def test_hash_of_a_path_is_the_same_in_every_release():
    assert file_hash("/data/project/a", "/data/project") == 0x550D7456  # XXH32 of "a", from its reference tests


@pytest.mark.parametrize("write_source", [write_tars, write_parquets])
def test_shard_does_not_open_the_archives_of_other_shards(corpus, write_source):
    recipe = corpus.recipe(sources=[write_source(corpus, 6)])
    _, *later_files = sorted(corpus.root.glob("part-*"))  # Every run reads the columns of the first file.
    others = [path for path in later_files if shard_of(corpus, path, 2) == 1]
    assert others
    for path in others:
        path.write_bytes(b"A reader would fail on this, or reject a row.")
    own_count = sum(shard_of(corpus, path, 2) == 0 for path in corpus.root.glob("part-*"))
    assert run(recipe, shard="0/2")["rows"] == {"read": 2 * own_count, "accepted": 2 * own_count, "rejected": 0}


def test_shards_apply_edits_to_clips_whose_ids_count_rows(corpus):
    keys = {"sources": [write_parquets(corpus, 4)]}
    corpus.run(**keys)
    corpus.table("edits.csv", "id,action", [[clip["id"], "drop"] for clip in list(corpus.data())[1::2]])
    shutil.rmtree(corpus.store)
    recipe = corpus.recipe(edits="edits.csv", **keys)
    assert sum(computed(run(recipe, shard=f"{index}/2"))["codec"] for index in range(2)) == 4
    assert computed(run(recipe)) == {"codec": 0}


def test_shard_downloads_only_its_own_audio(corpus, bucket):
    names = corpus.captioned(12)
    corpus.recipe()
    bucket.upload(corpus.root)
    run(f"{bucket.uri}/recipe.yaml", shard="2/3")
    downloaded = {path.rpartition("/")[2] for _, path in bucket.door.requests if path.endswith(".wav")}
    assert downloaded == {name for name in names if shard_of(corpus, name, 3) == 2} != set()


def test_shard_with_no_file_says_so(corpus):
    corpus.captioned(1)
    summary = run(corpus.recipe(), shard=f"{1 - shard_of(corpus, '0.wav', 2)}/2")
    assert summary["rows"]["read"] == 0
    assert dict(summary_lines(summary))["warning"] == "No file of the corpus belongs to this shard."


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("probe", {}),
        ("loudness", {"loudness": 9}),
        ("size", {"loudness": 9, "size": 9}),
        ("gpu", {"loudness": 9, "size": 9}),
        ("mel", {"loudness": 9, "size": 9, "mel": 6}),
        ("mel, codec", {"loudness": 9, "size": 9, "mel": 6, "codec": 6}),
    ],
)
def test_only_computes_its_stage_and_what_that_depends_on(corpus, only, expected):
    summary = run(measured_recipe(corpus), only=[only])
    assert {name: count for name, count in computed(summary).items() if name != "loudness_gain"} == expected
    assert results_kinds(corpus) & {"size", "mel", "codec"} == expected.keys() - {"loudness"}
    assert (summary["version"], summary["files"]["probed"]) == (None, 9)
    assert computed(run(corpus.recipe_path))["codec"] == 6 - expected.get("codec", 0)


def test_only_probe_does_not_cut_and_only_cut_does_not_encode(corpus):
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 1, 3.5))
    recipe = corpus.recipe(sources=[{"audio": "raw", "cut": {}}], filters={"max_seconds": 5})
    assert run(recipe, only=["probe"])["rows"] == {"read": 1, "accepted": 1, "rejected": 0}
    assert run(recipe, only=["cut"])["rows"] == {"read": 2, "accepted": 2, "rejected": 0}
    assert "codec" not in results_kinds(corpus)


def test_only_cpu_loads_no_model_and_computes_nothing_that_a_model_s_score_might_reject(corpus, monkeypatch):
    recipe = measured_recipe(corpus)
    with monkeypatch.context() as patch:
        patch.setenv("HAS_NO_GPU", "yes")
        patch.setattr("audiotok.runtime.workers.jobs._loaded_stages", {})
        first = run(recipe, only=["cpu"])
    assert first["rows"] == {"read": 9, "accepted": 0, "rejected": 0, "waiting": 9}
    assert dict(summary_lines(first))["waiting"] == "9 for size"
    assert first["stages"]["size"] == first["stages"]["mel"] == {"computed": 0, "cached": 0}

    run(recipe, only=["gpu"])
    second = run(recipe, only=["cpu"])
    assert (second["part"]["waiting"], second["rows"]["rejected"], computed(second)["mel"]) == ({}, 3, 6)
    assert computed_nothing(run(recipe))


def test_only_cpu_says_which_shards_have_work_for_a_gpu(corpus, tiny_mimi):
    corpus.captioned(4)
    corpus.run(stages=MEL | {"codec": {"model": tiny_mimi}})
    corpus.captioned(5)
    fewer_codebooks = corpus.recipe(stages=MEL | {"codec": {"model": tiny_mimi, "codebooks": 2}})
    with Run(fewer_codebooks, workers=InProcessWorkers(), part=RunPart(["cpu"], gpu_runs=7)) as opened:
        totals = finish_part(opened, [process_partition(opened, partition) for partition in each_partition(opened)])
        assert opened.runner.computed["mel"] == 1
    assert (totals.waiting_counts, totals.waiting_shards) == ({"codec": 1}, [shard_of(corpus, "4.wav", 7)])


@pytest.mark.slow
def test_only_cpu_leaves_a_recording_whole_until_its_speaker_turns_are_stored(corpus, tiny_segmenter, tiny_embedder):
    corpus.clip("calls/call.wav", samples=talk(("ann", 0, 1), ("bob", 1.2, 2.4)))
    cut = {"speakers": True, "min_seconds": 0.3, "segmentation_model": tiny_segmenter}
    recipe = corpus.recipe(
        sources=[{"audio": "calls", "cut": cut}], stages=DMEL | {"speaker": {"model": tiny_embedder}}
    )
    first = run(recipe, only=["cpu"])
    assert (first["part"]["waiting"], first["files"]["probed"]) == ({"cut": 1}, 1)
    run(recipe, only=["cut"])
    assert run(recipe, only=["cpu"])["part"]["waiting"] == {"speaker": 2}
    run(recipe, only=["gpu"])
    assert computed(run(recipe, only=["cpu"]))["codec"] == 2
    assert computed_nothing(run(recipe))


@pytest.mark.slow
def test_corrected_caption_is_scored_again_without_a_gpu(corpus, tiny_whisper):
    corpus.clip("0.wav", samples=spoken(1))
    corpus.name_clips(["0.wav"])
    corpus.run(stages={"transcribe": {"model": tiny_whisper}})
    corpus.table("clips.csv", "file_name,text", [["0.wav", "other words"]])
    summary = run(corpus.recipe_path, only=["cpu"])
    assert (summary["rows"]["waiting"], sum(computed(summary).values())) == (0, 1)


def test_with_device_cpu_no_stage_is_left_for_a_gpu(corpus):
    recipe = measured_recipe(corpus, device="cpu")
    assert "`only: gpu` has no effect" in run(recipe, only=["gpu"])["warnings"][0]
    assert run(recipe, only=["cpu"])["part"]["waiting"] == {}
    assert computed_nothing(run(recipe))


def test_stage_that_is_named_gpu_is_that_stage(corpus):
    recipe = measured_recipe(corpus, stages={"gpu": {"kind": "mel", **MEL["mel"]}, "size": {}}, filters={})
    assert {"gpu", "size"} & computed(run(recipe, only=["gpu"])).keys() == {"gpu"}


@pytest.mark.parametrize("part", [{"only": ["codec"]}, {"shard": "0/1"}, {"limit": 2}])
def test_results_that_a_part_recomputed_are_published_by_the_next_run(corpus, part):
    corpus.captioned(2)
    corpus.run()
    old_shards = Store(corpus.store).current().shards()
    run(corpus.recipe_path, recompute=["codec"], **part)
    summary = corpus.run()
    assert (summary["version"], computed(summary)) == (2, {"codec": 0})
    assert not Store(corpus.store).current().shards() & old_shards
    assert not corpus.run()["changed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "8/8"}, "count from 0, so the last one is 7/8"),
        ({"shard": "0/0"}, "must be 1 to 1,000,000 shards"),
        *(
            ({"shard": text}, "Write it as I/N")
            for text in ("3", 3, "-1/8", "/8", "1.5/8", "3 of 8", "1/" + "9" * 5000)
        ),
        ({"only": ["clap"]}, "Cannot run only 'clap': the choices are probe, .*mel.*, cpu and gpu"),
        ({"only": ["ingest"]}, "Cannot run only 'ingest'"),
        ({"only": ["cpu", "codec"]}, "Give no other name with it"),
        ({"only": ["codec"], "recompute": ["mel"]}, "Cannot recompute 'mel': this part of the run computes"),
        ({"only": ["cpu"], "recompute": ["size"]}, "Cannot recompute 'size'"),
        ({"shard": "0/2", "override_gates": True}, "has no gates to override"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_wrong_part_is_refused_before_anything_is_stored(corpus, options, message):
    with pytest.raises(AudiotokError, match=message):
        run(measured_recipe(corpus), **options)
    assert not corpus.store.exists()


def test_flags_and_flow_parameters_give_a_page_that_says_what_ran(corpus, server):
    corpus.captioned(6)
    recipe = corpus.recipe(stages=DMEL | MEL)
    summary = json.loads(cli("run", recipe, "--only", "codec", "--shard", " 1 / 2", "--json"))
    assert (summary["part"], list(summary["stages"])) == ({"only": ["codec"], "shard": "1/2"}, ["codec"])
    assert headline(summary).startswith("Ran only codec for shard 1/2.")
    assert set(server.tasks(server.last_run(), "count")) == {"prepare", "ingest", "probe", "filter", "codec", "count"}
    assert server.artifacts(server.last_run())["audiotok-summary"].startswith(f"## {headline(summary)}\n")
    assert audiotok.run(recipe, only=[""], shard="")["version"] == 1  # as Prefect's form sends its empty boxes
