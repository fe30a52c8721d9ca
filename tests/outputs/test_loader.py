"""A trainer can index, stream and batch a published version."""

import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import audiotok
from audiotok import AudiotokError
from tests.support.corpus import DMEL, Corpus, dmel_of

CLIPS = 41


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("loader"))
    corpus.table(
        "clips.csv", "file_name,text,rating", [[name, "a", at] for at, name in enumerate(corpus.captioned(CLIPS))]
    )
    corpus.run(stages=DMEL | {"mel": {"x_res": 8}}, splits={"train": 0.8, "val": 0.2})
    return corpus


def rows(clips):
    return [clip["row"] for clip in clips]


def test_columns_give_just_those_and_tokens_need_no_mel(stored, tmp_path):
    everything = list(stored.data(split="train"))
    shutil.copytree(stored.store, tmp_path / "store", ignore=shutil.ignore_patterns("mel-*"))
    data = audiotok.open_dataset(tmp_path / "store", split="train", columns=["rating", "tokens", "id"])
    for at in (3, -1, 0, 3):
        assert list(data[at]) == ["rating", "tokens", "id"]
        assert all(np.array_equal(value, everything[at][name]) for name, value in data[at].items())
    with pytest.raises(IndexError):
        data[len(data)]
    with pytest.raises(AudiotokError, match=r"no column 'token' \(found: .*tokens, rating"):
        stored.data(columns=["token"])


@pytest.mark.parametrize("window", [4, 8192])
@pytest.mark.parametrize("world_size", [1, 3, 50])
def test_each_clip_comes_once_across_ranks_in_an_order_set_by_seed_and_epoch(stored, monkeypatch, world_size, window):
    monkeypatch.setattr("audiotok.outputs.dataset.loader.WINDOW_CLIPS", window)
    data = stored.data(columns=["row"])

    def epoch(**options):
        streams = [data.stream(rank=rank, world_size=world_size, **options) for rank in range(world_size)]
        ranks = list(map(rows, streams))
        assert list(map(len, streams)) == list(map(len, ranks))
        return ranks

    in_order = [row for rank in epoch(shuffle=False) for row in rank]
    assert sorted(row for rank in epoch() for row in rank) == in_order == list(range(1, CLIPS + 1))
    assert epoch(epoch=1) != epoch() == epoch() != epoch(seed=1)
    even = epoch(even=True)
    assert {len(rank) for rank in even} == {CLIPS // world_size}
    assert len({row for rank in even for row in rank}) == CLIPS - CLIPS % world_size


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_stream_resumes_where_it_stopped_with_any_number_of_workers(stored):
    def batches(workers, **options):
        stream = stored.data(columns=["row"]).stream(1, 2, batch_size=4, **options)
        return (batch["row"] for batch in DataLoader(stream, 4, num_workers=workers, collate_fn=audiotok.collate))

    assert [*islice(batches(2), 3), *batches(3, start=12)] == list(batches(0))
    plain = DataLoader(stored.data(columns=["row"]).stream(), None, num_workers=2)
    assert sorted(rows(plain)) == list(range(1, CLIPS + 1))
    with pytest.raises(AudiotokError, match="rank is 2"):
        stored.data().stream(2, 2)


def test_data_loader_pads_and_masks_clips_from_s3(stored, bucket):
    bucket.upload(stored.root)
    data = audiotok.open_dataset(f"{bucket.uri}/store", columns=["tokens", "audio"])
    data[0]  # so that the workers are forked with a connection open
    batches = list(DataLoader(data, 16, shuffle=True, num_workers=2, collate_fn=audiotok.collate, timeout=60))
    assert not [path for _, path in bucket.door.requests if "/mel-" in path]
    assert sum(len(batch["audio"]) for batch in batches) == CLIPS
    for tokens, mask, audio in zip(*map(batches[0].get, ("tokens", "tokens_mask", "audio")), strict=True):
        assert np.array_equal(tokens[mask], dmel_of(audio))
        assert (tokens.dtype, tokens[~mask].count_nonzero()) == (torch.int64, 0)
    batch = audiotok.collate([stored.data()[0], stored.data()[1]], pad=-100)
    assert (batch["mel"].shape, batch["captions"], batch["tokens"][0, -1, 0]) == ((2, 256, 8), [["a"]] * 2, -100)
