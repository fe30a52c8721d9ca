"""A run counts the captions that `max_tokens` cuts."""

import shutil

from audiotok.stages.clap import CaptionLengthStage
from tests.support.corpus import computed, plan, run


def cut_warnings(summary):
    return [warning for warning in summary["warnings"] if "max_tokens" in warning]


def test_cut_captions_are_counted_in_every_run_and_one_that_fits_exactly_is_not(corpus, tiny_clap, monkeypatch):
    corpus.captioned(4)
    # The tokenizer gives one token for each letter, and one at each end.
    captions = [("0", "short"), ("1", "exactly8"), ("2", "ninechars"), ("2", "x" * 900), ("3", "ninechars")]
    rows = [[f"{name}.wav", text] for name, text in [*captions, ("gone", "of a rejected row")]]
    corpus.table("clips.csv", "file_name,text", rows)
    stages = {
        "clap": {"model": tiny_clap, "max_tokens": 10},
        "wide": {"kind": "clap", "model": tiny_clap, "max_tokens": 11},
    }
    expected = [
        "Captions that clap cuts at max_tokens (10): 2, such as one of clips/2.wav. The longest has 902 tokens.",
        "Captions that wide cuts at max_tokens (11): 1, such as one of clips/2.wav. The longest has 902 tokens.",
    ]
    assert cut_warnings(plan(corpus.recipe(stages=stages))) == []
    assert cut_warnings(corpus.run(stages=stages)) == expected

    # A store of an earlier release has the embeddings, and no lengths.
    [lengths] = corpus.store.glob("results/caption_length-*")
    shutil.rmtree(lengths)
    for index in range(2):
        run(corpus.recipe(stages=stages), shard=f"{index}/2")
    monkeypatch.setattr(CaptionLengthStage, "process", None)
    summary = corpus.run(stages=stages)
    assert (cut_warnings(summary), computed(summary), summary["changed"]) == (expected, {"clap": 0, "wide": 0}, False)


def test_no_tokenizer_is_loaded_for_short_captions(corpus, tiny_clap, monkeypatch):
    monkeypatch.setattr(CaptionLengthStage, "load", None)
    corpus.captioned(2)
    assert cut_warnings(corpus.run(stages={"clap": {"model": tiny_clap}})) == []
