"""Preference pairs are mined from ranked takes."""

import runpy
from collections import Counter
from dataclasses import replace

import pytest

import audiotok
from audiotok.recipe.pair_settings import MiningSettings
from audiotok.steps.pairs.mining import mine_pairs
from audiotok.steps.pairs.pair_types import PairSide
from tests.support.corpus import DATA, DMEL, computed, dmel_of, needs_data, run
from tests.support.pairs import DPO, packed
from tests.support.servers import ROOT


def side(name, score=None, prompt="p"):
    return PairSide(ord(name), "votes", None, None, name, name, prompt, None, [score], None)


@pytest.mark.parametrize(
    ("settings", "kept", "reasons"),
    [
        ({}, ["ae"], {"unpaired": 3}),
        ({"better": "lower"}, ["eb"], {"unpaired": 3}),
        ({"against": "each"}, ["ac", "ad", "ae"], {"tie": 1}),
        (
            {"against": "each", "min_margin": 0.05, "max_margin": 0.35},
            ["ad"],
            {"tie": 1, "small_margin": 1, "large_margin": 1},
        ),
        ({"against": "each", "rejected_no_worse_than": 0.4}, ["ac", "ad"], {"tie": 1, "poor_rejected": 1}),
        ({"chosen_no_worse_than": 0.46}, [], {"unpaired": 3, "poor_chosen": 1}),
        ({"better": "lower", "chosen_no_worse_than": -0.1}, [], {"unpaired": 3, "poor_chosen": 1}),
    ],
)
def test_mining_follows_its_thresholds_in_any_order_of_rows(settings, kept, reasons):
    takes = [side(*take) for take in zip("abcde", (0.45, 0.45, 0.44, 0.40, 0.0), strict=True)]
    for order in (takes, takes[::-1]):
        pairs = list(mine_pairs(order, MiningSettings(**settings)))
        assert sorted(pair.chosen.audio + pair.rejected.audio for pair in pairs if not pair.verdict) == kept
        assert Counter(pair.verdict.reason for pair in pairs if pair.verdict) == reasons
        assert {position for pair in pairs for position in pair.positions} == {take.position for take in takes}


@pytest.mark.parametrize(
    ("settings", "kept", "reasons"),
    [
        ({}, ["ae"], {"unpaired": 3}),
        ({"against": "each"}, ["ad", "ae"], {"mixed_scores": 2}),
        ({"chosen_no_worse_than": {"dnsmos": 3.1}}, ["be"], {"unpaired": 3}),
        ({"chosen_no_worse_than": {"cer": 0.02, "dnsmos": 3.3}}, [], {"unpaired": 3, "poor_chosen": 1}),
        ({"against": "each", "min_margin": {"cer": 0.2}}, ["ae"], {"mixed_scores": 2, "small_margin": 1}),
    ],
)
def test_take_that_is_chosen_by_two_scores_is_worse_in_neither(settings, kept, reasons):
    scores = [[0, 3.0], [0.01, 3.2], [0.4, 3.5], [0.1, 2.9], [0.3, 2.0]]
    takes = [replace(side(name, 0), scores=it) for name, it in zip("abcde", scores, strict=True)]
    for order in (takes, takes[::-1]):
        pairs = list(mine_pairs(order, MiningSettings(by=["cer", "dnsmos"], better={"cer": "lower"}, **settings)))
        assert sorted(pair.chosen.audio + pair.rejected.audio for pair in pairs if not pair.verdict) == kept
        assert Counter(pair.verdict.reason for pair in pairs if pair.verdict) == reasons
        assert {position for pair in pairs for position in pair.positions} == {take.position for take in takes}


@pytest.mark.slow
def test_table_s_own_scores_are_mined_together_though_stages_give_such_columns(corpus):
    rows = zip(corpus.captioned(3), "ppp", (0.3, 0.1, 0.1), (2, 3, 3.5), strict=True)
    corpus.table("clips.csv", "file_name,text,CER,dnsmos", rows)
    mine = {"by": ["cer", "dnsmos"], "better": {"cer": "lower"}}
    for keys in ({"pairs": {"mine": mine}}, {"sources": None, "pairs": {"table": "clips.csv", "mine": mine}}):
        corpus.run(exports=DPO, **keys)
        assert packed(corpus) == [("p", "2.wav", "0.wav")]
    with pytest.raises(audiotok.AudiotokError, match="say which score chosen_no_worse_than is of"):
        corpus.run(pairs={"mine": mine | {"chosen_no_worse_than": 0.02}})


@pytest.mark.slow
def test_mining_from_clips_or_takes_and_a_new_threshold_encodes_nothing(corpus, tiny_clap):
    names = corpus.captioned(6)
    corpus.table(
        "clips.csv", "file_name,text,WER", zip(names, "pppqqr", ["0.3", "0.1", "0.2", "0.5", "", "1"], strict=True)
    )
    keys = {"stages": DMEL | {"clap": {"model": tiny_clap, "audio": True}}, "exports": DPO}
    summary = corpus.run(pairs={"mine": {"by": "wer", "better": "lower"}}, **keys)
    assert (packed(corpus), summary["rows"]["rejected"]) == ([("p", "1.wav", "0.wav")], 0)
    assert summary["pairs"]["margins"] == pytest.approx({"least": 0.2, "median": 0.2, "greatest": 0.2})

    scores = {clip["name"]: clip["clap_score"][0] for clip in corpus.data()}
    p, q = (sorted(takes, key=scores.get) for takes in (names[:3], names[3:5]))
    by_clap = {("p", p[2], p[0]), ("q", q[1], q[0])}
    assert not any(computed(corpus.run(pairs={"mine": {}}, **keys)).values())
    assert set(packed(corpus)) == by_clap
    summary = corpus.run(sources=None, pairs={"table": "clips.csv", "mine": {"against": "each"}}, **keys)
    assert set(packed(corpus)) == by_clap | {("p", p[2], p[1])}
    assert (any(computed(summary).values()), corpus.reasons()) == (False, {6: "unpaired"})


@needs_data
def test_mining_example_prefers_real_clips_to_their_degraded_copies(corpus):
    example = ROOT / "deployments" / "mining"
    paths = sorted(DATA.glob("speech/ljspeech/**/*.*"))[:4]
    table = corpus.table("real.csv", "file_name,text", [[path, path.stem] for path in paths])
    runpy.run_path(str(example / "degrade.py"))["degrade"](str(table), corpus.root / "takes")
    corpus.recipe_path.write_text((example / "recipe.yaml").read_text().replace("kyutai/mimi", "dmel"))
    assert run(corpus.recipe_path)["pairs"]["kept"] == 8
    for pair in audiotok.open_pairs(corpus.root / "out" / "dpo"):
        original = dmel_of(next(path for path in paths if path.stem == pair["prompt"]))[:, :8]
        assert (pair["chosen"] == original).mean() > 0.99 > (pair["rejected"] == original).mean()
