"""Votes become preference pairs with the right winner and the right split."""

import json
import pickle
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import audiotok
from audiotok.io.database import open_database
from audiotok.recipe.splits import choose_split
from audiotok.steps.pairs.pair_splits import assign_pair_splits
from tests.support.corpus import DMEL, computed, plan, run
from tests.support.pairs import DPO, packed


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_packed_winner_is_always_the_voted_one(corpus, seed):
    rng = np.random.default_rng(seed)
    names = list(rng.permutation(corpus.captioned(60)))
    two_columns, a_b, by_clip, expected, reasons = [], [], [], set(), Counter()
    for contest, (first, second) in enumerate(zip(names[::2], names[1::2], strict=True)):
        prompt, votes = f"prompt {contest % 11}", rng.integers(2, size=rng.integers(1, 5))
        rows = 0
        for vote, first_wins in enumerate(votes):
            winner, loser = (first, second) if first_wins else (second, first)
            layout = rng.integers(3)
            if layout == 0:
                two_columns.append([loser, prompt, winner])
            elif layout == 1:
                a_b.append(
                    [[prompt, winner, loser, rng.choice(["a", "A"])], [prompt, loser, winner, " b"]][rng.integers(2)]
                )
            else:
                by_clip.append([f"{contest}-{vote}", prompt, winner, rng.choice(["TRUE", "1", "yes"])])
                by_clip.append([f"{contest}-{vote}", prompt, loser, rng.choice(["False", "0"])])
            rows += 2 if layout == 2 else 1
        if rng.random() < 0.15:
            (corpus.root / rng.choice([first, second])).unlink()
            reasons["missing_audio"] += rows
        elif votes.mean() == 0.5:
            reasons["contradiction"] += rows
        else:
            expected.add((prompt, first, second) if votes.mean() > 0.5 else (prompt, second, first))
    tables = {
        "rejected,prompt,chosen": two_columns,
        "prompt,audio_a,audio_b,preference": a_b,
        "pair_id,prompt,path,preference": by_clip,
    }
    pairs = [
        {"table": corpus.table(f"{at}.csv", header, rng.permutation(tables[header]))}
        for at, header in enumerate(tables)
    ]
    layout = ("padded", "ragged")[seed % 2]
    summary = corpus.run(
        sources=None, pairs=pairs, splits={"train": 0.5, "val": 0.5}, exports=[DPO[0] | {"layout": layout}]
    )
    assert sorted(packed(corpus)) == sorted(expected)
    assert (summary["rows"]["read"], summary["reasons"]) == (sum(map(len, tables.values())), reasons)
    train, val = ({prompt for prompt, *_ in packed(corpus, split)} for split in ("train", "val"))
    assert not train & val
    assert len(corpus.data()) == 0


def test_each_vote_that_is_not_kept_has_its_own_reason(corpus):
    corpus.captioned(4)
    (corpus.root / "copy.wav").write_bytes((corpus.root / "0.wav").read_bytes())
    votes = [
        ("1", "B"),
        ("1", "Tie"),
        ("1", "both bad"),
        ("1", "maybe"),
        ("copy", "A"),
        ("3", "A"),
        ("1", "B"),
        ("1", "A"),
    ]
    corpus.table("votes.csv", "q,left,right,pick", [["p", "0.wav", f"{other}.wav", vote] for other, vote in votes])
    columns = {"prompt": "q", "audio_a": "left", "audio_b": "right", "preference": "pick"}
    keys = {"sources": None, "filters": {"max_seconds": 0.42}, "stages": DMEL | {"mel": {}}, "exports": DPO}
    summary = corpus.run(pairs={"table": "votes.csv", "columns": columns}, **keys)
    assert corpus.reasons() == {2: "tie", 3: "tie", 4: "unknown_vote", 5: "identical_audio", 6: "too_long"}
    rejects = corpus.data().rejects().set_index("row")
    assert ("'maybe'" in rejects["detail"][4], rejects["audio"][6]) == (True, "3.wav")
    assert packed(corpus) == [("p", "1.wav", "0.wav")]
    assert computed(summary) == {"mel": 0, "codec": 2}
    [pair] = pq.read_table(next(corpus.store.glob("tables/*/pairs.parquet"))).to_pylist()
    assert (pair["votes_for"], pair["votes_against"]) == (2, 1)


def test_neighbours_pair_up_unless_the_table_breaks_its_alternation(corpus):
    names = corpus.captioned(5)
    corpus.table("votes.csv", "file,preference", zip(names, ["true", "false", "true", "false", "true"], strict=True))
    corpus.run(sources=None, pairs={"table": "votes.csv"}, exports=DPO)
    assert (packed(corpus), corpus.reasons()) == (
        [("", "0.wav", "1.wav"), ("", "2.wav", "3.wav")],
        {5: "incomplete_pair"},
    )
    corpus.table("votes.csv", "file,preference", zip(names, ["true", "false", "false", "true", "false"], strict=True))
    with pytest.raises(audiotok.AudiotokError, match=r"alternation .* at row 3"):
        plan(corpus.recipe_path)


def test_pairs_embedded_in_parquet(corpus):
    cells = [{"bytes": (corpus.root / name).read_bytes(), "path": None} for name in corpus.captioned(4)]
    pq.write_table(
        pa.table({"captions": ["p", "q"], "chosen": cells[:2], "reject": cells[2:]}), corpus.root / "v.parquet"
    )
    corpus.run(sources=None, pairs={"table": "v.parquet"}, exports=DPO)
    assert packed(corpus) == [("p", "0.wav", "2.wav"), ("q", "1.wav", "3.wav")]


@pytest.mark.slow
def test_vote_that_links_two_splits_is_rejected_and_no_published_pair_moves(corpus):
    names = corpus.captioned(40)
    rows = [[f"prompt {at}", names[2 * at], names[2 * at + 1]] for at in range(10)]
    keys = {"sources": None, "pairs": {"table": "votes.csv"}, "splits": {"train": 0.5, "val": 0.5}, "exports": DPO}
    corpus.table("votes.csv", "prompt,chosen,rejected", rows)
    corpus.run(**keys)
    train, val = packed(corpus, "train"), packed(corpus, "val")
    # Prompts that sort first, so that on a fresh store they would decide their groups' splits.
    followers = [(f"a {at}", pair[1], names[20 + at]) for at, pair in enumerate(val)]
    corpus.table("votes.csv", "prompt,chosen,rejected", [["", train[0][1], val[0][1]], *followers, *rows])
    corpus.run(**keys)
    assert corpus.reasons() == {1: "links_splits"}
    assert (packed(corpus, "train"), packed(corpus, "val")) == (train, followers + val)
    assert not corpus.run(**keys)["changed"]


def linked(pairs):
    """Assign splits to pairs. Each pair is given as its fixed split or None, its prompt, and its two clips."""
    names = "number", "split", "chosen_prompt", "rejected_prompt", "chosen_content", "rejected_content"
    with open_database() as db:
        schema = pa.schema(dict.fromkeys(names, pa.string()) | {"number": pa.int64()})
        db.load_rows("standing", schema, ((at, it[0], it[1], *it[1:]) for at, it in enumerate(pairs)))
        assign_pair_splits(db, {"a": 0.5, "b": 0.5})
        return db.rows("SELECT split, linked_group, verdict.reason FROM linked ORDER BY number")


def test_blank_prompt_links_nothing_and_a_shared_clip_links():
    pairs = linked([(None, " \u3000", str(at), str(at + 1)) for at in (*range(0, 80, 2), 0, 1)])
    assert {split for split, *_ in pairs} == {"a", "b"}
    assert Counter(group for _, group, _ in pairs).most_common(2) == [(0, 4), (1, 1)]


@pytest.mark.parametrize("seed", range(4))
def test_linking_gives_what_plain_sets_would(seed):
    rng = random.Random(seed)
    pairs = [
        (rng.choice([*"ab", *[None] * 12]), f"p{rng.randrange(900)}", *map(str, rng.sample(range(500), 2)))
        for _ in range(300)
    ]
    groups, refused = {}, set()  # each node's: its nodes, and the splits that they are bound to
    for at, (split, prompt, *clips) in sorted(enumerate(pairs), key=lambda it: not it[1][0]):
        nodes = [(0, prompt), *((1, clip) for clip in clips)]
        touched = [groups.get(node, ({node}, set())) for node in nodes]
        members, bound = (set().union(*each) for each in zip(*touched, strict=True))
        if not split and len(bound) > 1:
            refused.add(at)
        else:
            groups |= dict.fromkeys(members, (members, bound | {split} - {None}))
    expected, numbers = [], {}
    for at, (split, prompt, *_) in enumerate(pairs):
        if at in refused:
            expected.append((None, None, "links_splits"))
            continue
        members, bound = groups[0, prompt]
        dealt = split or min(bound, default=None) or choose_split(min(members)[1], {"a": 0.5, "b": 0.5})
        expected.append((dealt, numbers.setdefault(min(members), len(numbers)), None))
    assert refused
    assert linked(pairs) == expected


def test_audit_warns_of_length_position_and_leaks(corpus):
    rows = [
        [f"p{at // 3}", corpus.clip(f"a{at}.wav", 0.5).name, corpus.clip(f"b{at}.wav", 0.25).name, "A"]
        for at in range(12)
    ]
    header = "prompt,audio_a,audio_b,preference"
    pairs = [
        {"table": corpus.table(f"{it}.csv", header, part), "split": it}
        for it, part in (("train", rows[:10]), ("test", rows[10:]))
    ]
    summary = corpus.run(sources=None, pairs=pairs)
    assert summary["pairs"] == {
        **{"kept": 12, "rejected": {}, "splits": {"test": 2, "train": 10}, "margins": None, "largest_group": 3},
        **{"chosen_hours": 0.001667, "rejected_hours": 0.000833, "longer_wins": 1, "a_wins": 1, "padding": 0.2381},
    }
    assert [warning.split()[0] for warning in summary["warnings"]] == ["Length", "Position", "Named"]
    assert "the longer clip wins 12 of 12" in summary["warnings"][0]
    corpus.table("fair.csv", header, [[*row[:3], "AB"[at % 2]] for at, row in enumerate(rows)])
    assert run(corpus.recipe(store="fair", sources=None, pairs={"table": "fair.csv"}))["warnings"] == []


@pytest.mark.parametrize(
    ("splits", "leak"),
    [
        (["val", "validation"], None),
        (["validation", "val", "validation"], None),
        (["train", "validation"], "train and validation"),
        (["val", "validation", "test"], "test and validation"),
        (["val", "valid", "validation"], "val and valid"),
    ],
)
@pytest.mark.slow
def test_val_and_validation_are_one_split_in_the_leak_warning(corpus, splits, leak):
    rows = [
        ["one prompt", corpus.clip(f"a{index}.wav", 0.2).name, corpus.clip(f"b{index}.wav", 0.2).name, split]
        for index, split in enumerate(splits)
    ]
    corpus.table("votes.csv", "prompt,chosen,rejected,split", rows)
    warnings = corpus.run(sources=None, pairs={"table": "votes.csv"})["warnings"]
    assert len(warnings) == (1 if leak else 0)
    if leak:
        assert f"lie in both {leak}." in warnings[0]


def test_ready_made_tokens_give_the_6016_by_13_layout_byte_for_byte(corpus):
    sizes, rng = [4000, *[2048] * 12], np.random.default_rng(0)
    tokens = {
        name: rng.integers(sizes, size=(frames, 13)) for name, frames in zip("abcd", (6016, 30, 75, 1), strict=True)
    }
    bad = {
        "shape": tokens["b"].T,
        "type": tokens["b"] * 1.0,
        "high": tokens["b"] + 2049,
        "low": tokens["b"] - 9999,
        "code": np.array([{}]),
    }
    for folder in ("v3", "7b"):
        (corpus.root / folder).mkdir()
    for name, array in (tokens | bad).items():
        np.savez(
            corpus.root / ("v3" if name in "ab" else "7b") / name,
            **{"v3.0_raw" if name in "ab" else "v2_raw": array, "other": [0]},
        )
    np.savez(corpus.root / "7b" / "key", other=tokens["b"])
    (corpus.root / "7b" / "junk.npz").write_text("junk")
    rows = [
        ["a", False, True, 0, 240.5, "pop, 노래", "la"],
        ["b", True, "TRUE", -1, "", "", "la"],
        ["c", 0, 0, "", "", "", ""],
        ["d", 1, 0, "", "", "", ""],
    ]
    rows += [
        [it, won, False, "", "", "", ""] for name in (*bad, "key", "junk") for it, won in ((name, False), ("c", True))
    ]
    corpus.table("votes.csv", "s3_id,preference,is_7b,total_start_s,total_clip_s,tags,prompt", rows)
    files = [
        {"where": {"is_7b": True}, "path": "v3/{s3_id}.npz", "key": "v3.0_raw"},
        {"path": "7b/{s3_id}.npz", "key": "v2_raw"},
    ]
    pairs = {"table": "votes.csv", "tokens": {"frame_rate": 25, "codebook_sizes": sizes, "files": files}}
    summary = corpus.run(
        sources=None, stages={}, pairs=pairs, filters={"min_seconds": 9}, exports=[DPO[0] | {"frames": 6016}]
    )
    assert summary["reasons"] == {"bad_tokens": 14}

    expected = np.empty((4, 6016, 13), "<u2")
    expected[:] = sizes
    for row, array in enumerate(tokens.values()):
        expected[row, : len(array)] = array
    out = corpus.root / "out"
    assert (out / "data_tr.bin").read_bytes() == expected.tobytes()
    assert json.loads((out / "info_tr.json").read_text()) == {
        "perference_0": {"idx_list": [0, 2]},
        "perference_1": {"idx_list": [1, 3]},
    }
    keys = ["dataset", "id", "start_s", "end_s", "original_duration_s", "vocal_start_s", "vocal_end_s", "tags", "text"]
    assert [list(json.loads(line).items()) for line in (out / "meta_tr.jsonl").read_text().splitlines()[:2]] == [
        list(zip(keys, ["perference_0", "a", 0, 240.5, 240.64, None, None, ["pop, 노래"], "la"], strict=True)),
        list(zip(keys, ["perference_1", "b", None, None, 1.2, None, None, [""], "la"], strict=True)),
    ]
    assert np.array_equal(pickle.loads(pickle.dumps(audiotok.open_pairs(out)))[-1]["rejected"], tokens["c"])
