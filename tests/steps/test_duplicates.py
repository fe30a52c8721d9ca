"""Exact and near copies of a clip are found, reported and dropped."""

import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import audiotok
from audiotok.io.database import open_database
from audiotok.pipeline.summary import summary_lines
from audiotok.steps.merge import near_duplicates
from audiotok.steps.merge.near_duplicates import group_near_duplicates, search_near_duplicates
from audiotok.store.versions import Store
from tests.support.copies import COPIES, copy
from tests.support.corpus import computed, needs_data, real_paths, sound, spoken


def copies_in(corpus):
    return {row["id"]: row for row in Store(corpus.store).version().rows("duplicates")}


@pytest.mark.slow
def test_copies_are_shown_then_gated_then_dropped_keeping_the_held_out_one(corpus):
    for name in "abc":
        corpus.clip(f"{name}.wav", 3)
    near = copy(corpus.root / "a.wav", corpus.root / "a", "64k.mp3").name
    shutil.copy(corpus.root / "b.wav", corpus.root / "b2.wav")
    rows = [["a.wav", "train"], ["b.wav", "train"], ["b2.wav", "train"], ["c.wav", "train"], [near, "test"]]
    corpus.table("clips.csv", "file_name,split,text", [[*row, "words"] for row in [*rows, rows[0]]])

    with pytest.raises(audiotok.AudiotokError, match=r"max_leaks.*clips/a\.wav in train.*--override-gates"):
        corpus.run(gates={"max_leaks": 0})
    shown = corpus.run()
    assert shown["duplicates"] == {"exact": 1, "near": 1, "dropped": 0, "leaks": 1}
    assert dict(summary_lines(shown))["warning"].startswith("Clips that are copies of one in another split: 1,")
    assert {name: row["copy_of"] for name, row in copies_in(corpus).items()} == {
        "clips/a.wav": f"clips/{near}",
        "clips/b2.wav": "clips/b.wav",
    }
    corpus.run(duplicates="drop_leaks", gates={"max_leaks": 0})
    assert corpus.reasons() == {1: "duplicate", 6: "duplicate"}
    dropped = corpus.run(duplicates="drop")
    assert [clip["name"] for clip in corpus.data()] == ["b.wav", "c.wav", near]
    assert (computed(dropped), dropped["files"]["probed"]) == ({"codec": 0}, 0)
    assert [warning.partition(",")[0] for warning in dropped["warnings"]] == [
        "Rows that repeat a caption of their clip"
    ]


def test_plain_sounds_that_differ_are_not_copies(corpus):
    time, rng = np.arange(16_000) / 16_000, np.random.default_rng(0)
    tones = [0.3 * np.sin(2 * np.pi * hz * time) for hz in (*range(200, 800, 20), 5000, 6000)]
    noises = [rng.normal(0, 0.1, size) for size in (16_000, 16_000, 800, 800, 30, 30, 1, 1)]
    clicks = [np.pad(sound(at, 0.05), (at, 15_200 - at)) for at in (1000, 9000)]
    same_start = [np.concatenate([sound("start", 61), sound(end, end)]) for end in (1, 3)]
    sounds = [*tones, *noises, *clicks, *same_start]
    corpus.name_clips([corpus.clip(f"{at}.wav", samples=samples).name for at, samples in enumerate(sounds)])
    assert (corpus.run(stages={})["clips"], copies_in(corpus)) == (len(sounds), {})


def test_near_prints_are_found_in_a_crowd_across_batches():
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(6000, 512), dtype=np.uint8)
    bits[5000:] = bits[:1000] ^ (rng.random((1000, 512)) < 0.1)
    rows = [
        {"content": f"{at:04d}", "seconds": 1.0, "soundprint": np.packbits(it).tobytes()} for at, it in enumerate(bits)
    ]
    with open_database() as db:
        db.load("given", (table := pa.Table.from_pylist(rows)).schema, table.to_batches())
        found = group_near_duplicates(db, "FROM given", search_near_duplicates(db, "FROM given")).to_pylist()
    assert len(found) >= 1990
    assert all(int(row["content"]) % 5000 == int(row["sound"]) for row in found)


@pytest.mark.parametrize(
    ("seconds", "bits", "near"), [(0.4, 111, False), (0.4, 80, True), (3, 120, True), (3, 121, False)]
)
def test_short_clip_needs_stronger_evidence(seconds, bits, near):
    prints = [np.packbits(np.arange(512) < count).tobytes() for count in (0, bits)]
    table = pa.table({"content": ["a", "b"], "seconds": [seconds * 1.0] * 2, "soundprint": prints})
    with open_database() as db:
        db.load("given", table.schema, table.to_batches())
        assert len(group_near_duplicates(db, "FROM given", search_near_duplicates(db, "FROM given"))) == 2 * near


@needs_data
def test_95_in_100_copies_of_real_clips_are_found_and_no_two_others_paired(corpus):
    paths = real_paths("speech") + real_paths("sounds")
    kinds = [*COPIES] * len(paths)
    made = {copy(path, corpus.root / str(at), kinds[at]).name: str(path) for at, path in enumerate(paths[::2])}
    corpus.name_clips([*map(str, paths), *made])
    corpus.run(stages={})
    found = {
        row["id"].removeprefix("clips/"): row["copy_of"].removeprefix("clips/") for row in copies_in(corpus).values()
    }
    assert found.items() <= made.items()
    assert len(found) >= 0.95 * len(made)


def groups_of_all_neighbours(table, sort_passes):
    """Return the groups by the search's definition: compare all the neighbours of every pass, and keep every pair."""
    with open_database() as db:
        db.load("given", table.schema, table.to_batches())
        ordered = db.rows("SELECT content, soundprint FROM given ORDER BY hash(content)")
    bits = np.unpackbits(np.array([list(fingerprint) for _, fingerprint in ordered], np.uint8), axis=1)
    group = {content: {content} for content, _ in ordered}
    for sort_pass in range(sort_passes):
        start = sort_pass * 60 // (sort_passes - 1)
        order = sorted(range(len(ordered)), key=lambda row, start=start: ordered[row][1][start : start + 4])
        for gap in range(1, 9):
            differing = (bits[order[:-gap]] != bits[order[gap:]]).reshape(-1, 8, 64).sum(axis=2)
            screened = differing[:, start // 8 - 2] + differing[:, start // 8 - 3] <= 49
            for rank in np.flatnonzero(screened & (differing.sum(axis=1) <= 120)):
                joined = group[ordered[order[rank]][0]] | group[ordered[order[rank + gap]][0]]
                group |= dict.fromkeys(joined, joined)
    return {content: min(members) for content, members in group.items() if len(members) > 1}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", [0.03, 0.145])
def test_search_that_builds_on_an_earlier_one_finds_the_groups_of_all_neighbours(monkeypatch, seed, noise):
    monkeypatch.setattr(near_duplicates, "SORT_PASSES", 3)  # so that new fingerprints do push pairs out of reach
    monkeypatch.setattr(near_duplicates, "MAX_NEW_SHARE", 0.4)
    monkeypatch.setattr(near_duplicates, "CHUNK_FINGERPRINTS", 200)
    rng = np.random.default_rng(seed)
    prints = np.packbits((rng.random((12, 512)) < 0.5).repeat(40, axis=0) ^ (rng.random((480, 512)) < noise), axis=1)
    rows = [{"content": str(at), "seconds": 5.0, "soundprint": it.tobytes()} for at, it in enumerate(prints)]
    table, earlier, lost = pa.Table.from_pylist(rows).take(rng.permutation(480)), None, 0
    with open_database() as db:
        for start, end in ((0, 300), (0, 301), (0, 340), (0, 340), (0, 400), (0, 440), (5, 450), (5, 480)):
            db.load("given", table.schema, table[start:end].to_batches())
            found = search_near_duplicates(db, "FROM given", earlier)
            groups = {
                row["content"]: row["sound"] for row in group_near_duplicates(db, "FROM given", found).to_pylist()
            }
            assert groups == groups_of_all_neighbours(table[start:end], 3)
            assert found.pairs.shape[1] == len(groups) - len(set(groups.values()))  # No pair is kept needlessly.
            lost += bool(earlier and set(zip(*earlier.pairs, strict=True)) - set(zip(*found.pairs, strict=True)))
            earlier = found
    assert lost > 1 or noise < 0.1


def test_one_new_clip_among_many_alike_is_compared_only_with_its_neighbours(monkeypatch):
    rng = np.random.default_rng(0)
    prints = np.packbits(rng.random((3000, 512)) < 0.03, axis=1)
    table = pa.table({"content": map(str, range(3000)), "seconds": [5.0] * 3000, "soundprint": map(bytes, prints)})
    compared = []
    distances = near_duplicates._hamming_distances
    with open_database() as db:
        db.load("given", table.schema, table.to_batches())
        earlier = search_near_duplicates(db, "FROM given WHERE content <> '0'")
        monkeypatch.setattr(
            near_duplicates,
            "_hamming_distances",
            lambda paths, pairs: compared.append(pairs.shape[1]) or distances(paths, pairs),
        )
        assert search_near_duplicates(db, "FROM given", earlier).pairs.shape == (2, 2999)
    assert 0 < sum(compared) <= 2 * 32 * 16


def test_search_takes_few_bytes_for_each_print_and_does_not_depend_on_its_chunks(monkeypatch):
    monkeypatch.setattr("audiotok.steps.merge.near_duplicates.SORT_PASSES", 4)
    prints = np.random.default_rng(0).integers(256, size=(count := 100_000, 64), dtype=np.uint8)
    prints[:500, 1:] = prints[-500:, 1:]
    table = pa.table({"content": map(str, range(count)), "seconds": [5.0] * count, "soundprint": map(bytes, prints)})
    with open_database() as db:
        db.load("given", table.schema, table.to_batches())
        expected = search_near_duplicates(db, "FROM given")
        monkeypatch.setattr("audiotok.steps.merge.near_duplicates.CHUNK_FINGERPRINTS", 1000)
        tracemalloc.start()
        try:
            found = search_near_duplicates(
                db, "FROM given", search_near_duplicates(db, "FROM given WHERE content <> '0'")
            )
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert expected.pairs.shape == (2, 500)
    assert set(map(frozenset, found.pairs.T)) == set(map(frozenset, expected.pairs.T))
    assert peak < 40 * count


@pytest.mark.parametrize(
    ("train_spans", "partial"),
    [
        ([(0, 2.05), (3, 4)], 0),
        ([(0, 2.5), (2.5, 4), (4, 5)], 2),
        ([("", "")], 1),
        ([(2.2, 2.6)], 1),
    ],
)
@pytest.mark.slow
def test_span_that_overlaps_a_held_out_span_of_the_same_bytes_is_a_leak(corpus, train_spans, partial):
    shutil.copy(corpus.clip("a.wav", 5), corpus.root / "b.wav")
    rows = [["a.wav", "words", start, end, "train"] for start, end in train_spans]
    corpus.table("clips.csv", "path,text,start,end,split", [*rows, ["b.wav", "words", 2, 3, "test"]])
    counts = corpus.run(stages={}, exports=[{"format": "report", "to": "page.html"}])["duplicates"]
    assert (counts["leaks"], counts.get("partial", 0)) == (partial, partial)
    assert ("is a partial copy of" in (corpus.root / "page.html").read_text()) == bool(partial)
    assert corpus.run(stages={}, duplicates="drop_leaks", gates={"max_leaks": 0})["clips"] == len(rows) + 1 - partial
    assert len(corpus.data(split="test")) == 1


@pytest.mark.slow
def test_recording_that_is_cut_differently_in_two_splits_trips_the_gate(corpus):
    corpus.clip("train/a.wav", samples=spoken(4, 1, 4))
    shutil.copytree(corpus.root / "train", corpus.root / "test")
    sources = [
        {"audio": "train", "split": "train", "cut": True},
        {"audio": "test", "split": "test", "window_seconds": 2},
    ]
    with pytest.raises(audiotok.AudiotokError, match="max_leaks"):
        corpus.run(sources=sources, stages={}, gates={"max_leaks": 0})
    corpus.run(sources=sources, stages={}, gates={"max_leaks": 0}, duplicates="drop_leaks")
    assert corpus.data().splits == {"test": 5}


def test_two_channels_of_one_recording_do_not_overlap(corpus):
    corpus.clip("a.wav", samples=np.stack([sound("left", 2), sound("right", 2)], axis=1))
    corpus.table(
        "clips.csv",
        "path,text,start,end,channel,split",
        [["a.wav", "a", 0, 2, 0, "train"], ["a.wav", "b", 0, 1, 1, "test"]],
    )
    assert corpus.run(stages={})["duplicates"]["leaks"] == 0
