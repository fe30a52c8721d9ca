"""Every argument and result of a Prefect task is plain data that can be pickled."""

import io
import json
import pickle
import tarfile
from collections import Counter
from functools import wraps

import pytest
from prefect.client.schemas.objects import State

import audiotok
from audiotok.flows import main
from audiotok.pipeline.read_round import read_round
from audiotok.pipeline.run import Run, get_open_run
from audiotok.runtime.workers.base import InProcessWorkers
from audiotok.tasks.ingest import ingest
from audiotok.tasks.policy import StepTask
from tests.support.corpus import DMEL, contents, run, spoken, whole

TASKS = [ingest, *(task for task in vars(main).values() if isinstance(task, StepTask))]

PLUGIN = """
import audiotok

@audiotok.register_stage("length")
def length(samples):
    return {"sample_count": len(samples)}

@audiotok.register_filter("long_enough", reads=["sample_count"])
def long_enough(clip, minimum):
    clip.get("late_typo")
    return None if clip["sample_count"] >= minimum else "too few samples"

@audiotok.register_filter("curious", after="ingest")
def curious(clip, setting):
    clip.get("early_typo")
"""


def pickled_copy(value):
    return pickle.loads(pickle.dumps(value))


def copy_all_task_data(monkeypatch):
    """Make each task get a pickled copy of every argument, and return a pickled copy. Count the calls by task name."""
    calls = Counter()

    def copying(name, function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            calls[name] += 1
            result = function(*map(pickled_copy, args), **{key: pickled_copy(value) for key, value in kwargs.items()})
            if isinstance(result, State):
                result.data = pickled_copy(result.data)
                return result
            return pickled_copy(result)

        return wrapper

    for task in TASKS:
        monkeypatch.setattr(task, "fn", copying(task.name, task.fn))
    return calls


def write_shard(corpus, name):
    """Write a WebDataset tar of two captioned clips."""
    with tarfile.open(corpus.root / f"{name}.tar", "w") as shard:
        for key in (f"{name}-a", f"{name}-b"):
            audio = corpus.clip(f"loose/{key}.wav").read_bytes()
            for member_name, content in {f"{key}.wav": audio, f"{key}.txt": key.encode()}.items():
                member = tarfile.TarInfo(member_name)
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


def sources_in_several_rounds(corpus, monkeypatch):
    """Return recipe keys with every kind of reader. Shards come first, so the others wait for a later round."""
    monkeypatch.setattr("audiotok.ingest.read_sources.ROUND_ROWS", 1)
    write_shard(corpus, "shard-0")
    write_shard(corpus, "shard-1")
    corpus.captioned(4)
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 1, 3.5))
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "2.wav", "3.wav"], ["q", "1.wav", "gone.wav"]])
    return {
        "sources": [{"table": "shard-*.tar"}, {"table": "clips.csv"}, {"audio": "raw", "cut": {}}],
        "pairs": {"table": "votes.csv"},
    }


def cached_tables(store):
    """Return the tables in the store's cache that the last run told `gc` to keep, and those that it did not."""
    kept = set(json.loads((store / "last-run.json").read_text())["cache"])
    present = {path.name for path in store.glob("cache/*.parquet")}
    return present & kept, present - kept


def test_flow_gives_the_same_results_when_all_task_data_is_pickled(
    corpus, server, monkeypatch, tiny_clap, tiny_embedder
):
    (corpus.root / "own.py").write_text(PLUGIN)
    keys = sources_in_several_rounds(corpus, monkeypatch) | {
        "edits": corpus.table("edits.csv", "id,text", [["clips/3.wav", "corrected"]]),
        "plugins": ["own.py"],
        "loudness": -23,
        "stages": DMEL
        | {"mel": {"x_res": 8}, "clap": {"model": tiny_clap}, "length": {}, "speaker": {"model": tiny_embedder}},
        "filters": {"require_caption": False, "curious": True, "long_enough": 5000},
        "device": "cpu",
    }

    def recipe(name):
        exports = [{"format": export, "to": f"{name}-exports/{export}"} for export in ("dpo", "jsonl")]
        return corpus.recipe(**keys, store=name, exports=exports)

    plain = run(recipe("plain"))
    calls = copy_all_task_data(monkeypatch)
    copied = audiotok.run(recipe("copied"))
    assert audiotok.run(recipe("copied"), only=["cpu"], shard="0/1")["part"]["waiting"] == {}

    assert set(calls) == {task.name for task in TASKS}
    assert calls["ingest"] > 1
    assert plain["reasons"]["long_enough"] == plain["pairs"]["kept"] == 1
    assert copied | {"rates": 0, "exports": 0} == plain | {"rates": 0, "exports": 0}
    assert whole(corpus.root / "copied") == whole(corpus.root / "plain")
    assert contents(corpus.root / "copied-exports/dpo") == contents(corpus.root / "plain-exports/dpo")
    assert [export["written"] for export in copied["exports"]] == [True, True]

    # These are the things that several tasks add to: warnings of absent columns, the tables in use, and speeds.
    assert all(any(column in warning for warning in copied["warnings"]) for column in ("early_typo", "late_typo"))
    kept, forgotten = cached_tables(corpus.root / "copied")
    assert {name.partition("-")[0] for name in kept} >= {"ingest", "near", "pairs", "index"}
    assert not forgotten
    saved_rates = json.loads((corpus.root / "copied/rates.json").read_text()).values()
    items_by_stage = {rate["stage"]: rate["items"] for rate in saved_rates}
    assert items_by_stage["codec"] == copied["stages"]["codec"]["computed"]

    # Results that show as Cached are plain data too.
    assert not audiotok.run(corpus.recipe_path)["changed"]


def test_every_round_of_ingest_can_go_on_from_pickled_copies(corpus, monkeypatch):
    recipe = corpus.recipe(**sources_in_several_rounds(corpus, monkeypatch))
    with Run(recipe, workers=InProcessWorkers()) as opened:
        ingested = read_round(opened, pickled_copy(opened.config), None)
        assert len(ingested.unread) == 4
        ingested = read_round(opened, pickled_copy(opened.config), pickled_copy(ingested))
        assert not ingested.unread
        assert sorted(ingested.ingest_totals.rows.values()) == [1, 2, 4, 4]


def test_task_cannot_find_a_run_that_has_ended(corpus):
    corpus.captioned(1)
    with Run(corpus.recipe(), workers=InProcessWorkers()) as opened:
        assert get_open_run(opened.config.run_id) is opened
    with pytest.raises(InterruptedError):
        get_open_run(opened.config.run_id)
