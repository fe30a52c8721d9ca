"""A damaged shard, or a wrong clock, costs no more than it must."""

import time
from pathlib import Path

import pytest

from audiotok import AudiotokError
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.history import pin, roll_back
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support.corpus import computed, run, whole


def readable(data):
    count = 0
    for index in range(len(data)):
        try:
            data[index]
        except AudiotokError:
            continue
        count += 1
    return count


def flip_a_bit(shard):
    content = bytearray(shard.read_bytes())
    content[len(content) // 4] ^= 1
    shard.write_bytes(content)


@pytest.fixture
def shard(corpus, monkeypatch):
    """Return the one shard of six clips' tokens, which has a row group for each clip."""
    monkeypatch.setattr("audiotok.store.shards.ROW_GROUP_BYTES", 1)
    corpus.captioned(6)
    corpus.run()
    [path] = corpus.store.glob("results/codec-*/*")
    return path


@pytest.mark.slow
def test_one_damaged_bit_costs_a_pinned_version_one_clip(corpus, shard):
    store, before = Store(corpus.store), whole(corpus.store)
    pin(store, 1)
    flip_a_bit(shard)
    healing, next_night = corpus.run(), corpus.run()
    collect_garbage(store, keep=1)
    assert readable(corpus.data(version=1)) == 5
    assert (healing["version"], computed(healing), len(healing["warnings"])) == (2, {"codec": 6}, 1)
    assert (next_night["version"], computed(next_night), next_night["warnings"]) == (2, {"codec": 0}, [])
    assert (whole(corpus.store), verify_store(store, 2)["problems"]) == (before, [])
    with pytest.raises(AudiotokError, match="is damaged"):
        roll_back(store, 1)


def test_damaged_shard_goes_with_the_last_version_that_needs_it(corpus, shard):
    flip_a_bit(shard)
    corpus.run()
    collect_garbage(Store(corpus.store), keep=1)
    assert (shard.exists(), verify_store(Store(corpus.store))["problems"]) == (False, [])


@pytest.mark.slow
def test_shard_from_a_backup_makes_its_version_whole_again(corpus, shard):
    backup = shard.read_bytes()
    flip_a_bit(shard)
    corpus.run()
    shard.write_bytes(backup)
    assert corpus.run()["warnings"] == []
    assert readable(corpus.data(version=roll_back(Store(corpus.store), 1).number)) == 6


@pytest.mark.parametrize("limit", [None, 9])
@pytest.mark.slow
def test_recompute_computes_after_a_run_whose_clock_was_ahead(corpus, monkeypatch, limit):
    corpus.captioned(2)
    with monkeypatch.context() as patch:
        now = time.time_ns
        patch.setattr(time, "time_ns", lambda: now() + 3600 * 10**9)
        run(corpus.recipe(), limit=limit)
    for _ in range(2):
        before = set(corpus.store.glob("results/codec-*/*.parquet"))
        assert computed(run(corpus.recipe_path, recompute=["codec"])) == {"codec": 2}
        new = set(corpus.store.glob("results/codec-*/*.parquet")) - before
        assert Store(corpus.store).version().shards() == set(map(str, new))


@pytest.mark.parametrize("lose", [flip_a_bit, Path.unlink])
@pytest.mark.slow
def test_losing_a_recomputed_shard_does_not_bring_back_the_results_that_it_replaced(corpus, shard, lose):
    run(corpus.recipe(), recompute=["codec"])
    [newer] = set(shard.parent.glob("*.parquet")) - {shard}
    assert computed(corpus.run()) == {"codec": 0}
    lose(newer)
    assert [computed(corpus.run()) for _ in range(2)] == [{"codec": 6}, {"codec": 0}]
    assert not any(uri.endswith(shard.name) for uri in Store(corpus.store).version().shards())


@pytest.mark.slow
def test_a_recomputed_shard_that_gc_removes_costs_no_other_result(corpus, shard):
    run(corpus.recipe(), recompute=["codec"], limit=1)
    header, _first_row, *other_rows = (corpus.root / "clips.csv").read_text().splitlines()
    (corpus.root / "clips.csv").write_text("\n".join([header, *other_rows]))
    run(corpus.recipe(), override_gates=True)
    collect_garbage(Store(corpus.store), keep=1)
    assert list(shard.parent.iterdir()) == [shard]
    assert computed(corpus.run()) == {"codec": 0}
