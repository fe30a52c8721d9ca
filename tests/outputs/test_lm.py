"""The `lm` export writes the ids that each model expects, and real trainers can read it."""

import json

import datasets
import numpy as np
import pytest
import soundfile
import torch
import transformers

import audiotok
from audiotok.outputs.exports.export_version import format_export_line
from audiotok.outputs.exports.lm.ids_to_audio import parse_ids
from audiotok.outputs.exports.lm.template import PRESETS, Template
from tests.support import nemo, vocabularies
from tests.support.corpus import DMEL, cli, contents, from_hub, sound
from tests.support.language_models import llama, lm, rows
from tests.support.servers import command

SLY = "a <custom_token_2> b <|eot_id|><|audio_end|> </s> {speaker} <custom_token_20>"
ROWS = [["0.wav", "hello there", "tara"], ["1.wav", SLY, ""], ["0.wav", "héllo again", "tara"]]


@pytest.fixture(scope="module")
def orpheus(tmp_path_factory):
    return vocabularies.save_orpheus_tokenizer(tmp_path_factory.mktemp("orpheus"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return vocabularies.save_small_tokenizer(tmp_path_factory.mktemp("small"))


@pytest.fixture
def said(corpus):
    """Return a corpus of two clips. The first falls silent, so that its frames repeat."""
    corpus.clip("0.wav", samples=np.pad(sound("0", 0.4), (0, 40_000)))
    corpus.clip("1.wav", 0.6)
    corpus.table("clips.csv", "path,text,speaker", ROWS)
    return corpus


def without_repeats(tokens, codes):
    return np.array([it for at, it in enumerate(tokens) if not at or (it[:codes] != tokens[at - 1][:codes]).any()])


def training(corpus, **more):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    return {"output_dir": corpus.root / "trained", "use_cpu": True, "bf16": False, **quiet, **more}


@pytest.mark.slow
def test_orpheus_rows_are_those_of_its_notebook_and_decode_to_the_stored_tokens(said, orpheus, tiny_snac):
    summary = said.run(stages={"codec": {"model": tiny_snac}}, exports=[lm(orpheus, preset="orpheus")])
    assert summary["warnings"] == ["The lm export: clips with no speaker, whose text has no name before it: 1."]
    assert not (said.root / "out/tokenizer").exists()
    tokenizer, (first, again, sly) = transformers.AutoTokenizer.from_pretrained(orpheus), rows(said)
    kept = without_repeats(stored := said.data()[0]["tokens"], 1)
    assert 3 < len(kept) < len(stored)
    audio = [128266 + 4096 * slot + code for frame in kept for slot, code in enumerate(frame)]
    ids = [128259, *tokenizer.encode("tara: hello there"), 128009, 128260, 128261, 128257, *audio, 128258, 128262]
    assert first == {"id": "clips/0.wav", "input_ids": ids, "labels": ids, "attention_mask": [1] * len(ids)}
    assert (ids[1], again["input_ids"][-len(audio) :]) == (128000, ids[-len(audio) :])
    text = sly["input_ids"][2 : sly["input_ids"].index(128260) - 1]
    assert (tokenizer.decode(text), max(text) < 256) == (SLY, True)

    spoken = audiotok.decode_ids(said.root / "out", torch.tensor([ids]), said.root / "heard.wav")
    np.testing.assert_array_equal(spoken.tokens, kept)
    heard, rate = soundfile.read(said.root / "heard.wav")
    np.testing.assert_allclose(heard, audiotok.load_codec(tiny_snac).decode(kept), atol=1e-4)
    assert rate == 24_000


@pytest.mark.slow
def test_kani_rows_are_those_of_its_pipeline(said, tmp_path):
    said.table("clips.csv", "path,text,speaker", [["0.wav", "hello there", "Tara"]])
    folder, codec = vocabularies.save_kani_tokenizer(tmp_path / "kani"), nemo.save_nano(tmp_path / "a.nemo")
    said.run(stages={"codec": {"model": codec}}, exports=[lm(folder, preset="kani", loss="audio")])
    kept = without_repeats(stored := said.data()[0]["tokens"], 4)
    assert 3 < len(kept) < len(stored)
    prompt = [
        64403,
        *transformers.AutoTokenizer.from_pretrained(folder).encode("tara: hello there"),
        2,
        64404,
        64405,
        64401,
    ]
    audio = [*(64410 + 4032 * slot + code for frame in kept for slot, code in enumerate(frame)), 64402, 64406]
    assert (rows(said)[0]["input_ids"], rows(said)[0]["labels"]) == (prompt + audio, [-100] * len(prompt) + audio)
    spoken = audiotok.decode_ids(said.root / "out", audio)
    np.testing.assert_array_equal(spoken.tokens, kept)
    assert (len(spoken.samples), spoken.rate_hz) == (1764 * len(kept), 22_050)


@pytest.mark.slow
def test_preset_is_only_its_options_and_the_same_version_gives_the_same_bytes(said, small, tiny_snac):
    spelled_out = PRESETS["orpheus"] | {
        "before_text": [300],
        "before_audio": [1, 301],
        "after_audio": [302],
        "base": 310,
    }
    overridden = {key: it for key, it in spelled_out.items() if it != PRESETS["orpheus"][key]}
    exports = [lm(small, **spelled_out), lm(small, "again", preset="orpheus", **overridden)]
    said.run(stages={"codec": {"model": tiny_snac}}, exports=exports)
    one, other = (contents(said.root / name) for name in ("out", "again"))
    assert {name for name in one if one[name] != other[name]} == {"layout.json"}
    assert rows(said)[0]["input_ids"][:2] == [300, 0]


@pytest.mark.slow
def test_long_rows_are_left_out_and_counted_and_a_new_tokenizer_is_noticed(said, tmp_path):
    said.table("clips.csv", "path,text,speaker", [*ROWS, [said.clip("2.wav").name, "", ""]])
    small = vocabularies.save_small_tokenizer(tmp_path / "small")
    keys = {"exports": [lm(small, max_length=3000)], "filters": {"require_caption": False}}
    [export] = said.run(**keys)["exports"]
    assert format_export_line(export).endswith("(written; left out 2 over max_length; left out 1 with no caption)")
    assert [(it["id"], len(it["input_ids"])) for it in rows(said)] == [("clips/1.wav", 3 + len(SLY) + 25 * 80)]
    assert not said.run(**keys)["exports"][0]["written"]
    vocabularies.save_tokenizer(small, 259, {0: "<s>", 1: "</s>"}, 0, 1)
    assert said.run(**keys)["exports"][0]["vocabulary"] == export["vocabulary"] + 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"preset": "orpheus"}, "needs a codec with kind snac.* is dmel at 16000 Hz, with 80 codebooks of 16"),
        ({"preset": "orfeus"}, "nearest known one is 'orpheus'"),
        ({"codec": "mimi"}, r"no such codec \(found: codec\)"),
        ({"base": 100, "before_audio": [0], "after_audio": [1]}, "the id 100, which is to be audio, is its text"),
        ({"base": 258}, "marker 258 is also the id of a code"),
        ({"before_text": [-1]}, "before_text"),
        ({"stride": 8}, "less than a codebook of 16"),
        ({"base": 10**9}, "the limit is"),
        ({"tokenizer": "."}, "has no tokenizer.json"),
        ({"rows": "pairs"}, "needs `pairs`"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_encoded(said, small, options, words):
    with pytest.raises(audiotok.AudiotokError, match=words):
        said.run(exports=[lm(small) | options])
    assert not said.store.exists()


@pytest.mark.slow
def test_trainer_takes_steps_on_what_datasets_loads_and_the_loss_falls(corpus, small, tiny_mimi):
    corpus.captioned(12)
    stages = DMEL | {"mimi": {"kind": "codec", "model": tiny_mimi}}
    corpus.run(stages=stages, splits={"train": 0.7, "test": 0.3}, exports=[lm(small, codec="mimi", rows_per_file=5)])
    data = datasets.load_dataset(str(corpus.root / "out"))
    assert data.num_rows == corpus.data().splits
    tokenizer = transformers.AutoTokenizer.from_pretrained(corpus.root / "out/tokenizer", pad_token="</s>")
    clip, ids = corpus.data(split="train")[0], data["train"][0]["input_ids"]
    assert tokenizer.decode(ids).startswith(f"<s>{clip['captions'][0]}<|audio_start|><custom_token_")
    assert (len(tokenizer), tokenizer.decode(ids[-1:])) == (258 + 2 + 8 * 64, "<|audio_end|>")
    np.testing.assert_array_equal(audiotok.decode_ids(corpus.root / "out", ids).tokens, clip["mimi_tokens"])
    options = transformers.TrainingArguments(**training(corpus, max_steps=20, learning_rate=0.02))
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(llama(len(tokenizer)), options, collator, data["train"])
    trainer.train()
    first, *_, last = (it["loss"] for it in trainer.state.log_history if "loss" in it)
    assert last < 0.8 * first


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["orpheus", "generic"])
@pytest.mark.usefixtures("quick_datasets")
def test_dpo_trainer_takes_steps_on_exactly_our_ids(said, orpheus, small, tiny_snac, preset):
    import trl

    said.clip("2.wav", 0.3)
    said.table("clips.csv", "path,text,speaker", [ROWS[0], ["1.wav", "plain", ""]])
    said.table("votes.csv", "prompt,chosen,rejected", [["hello there", "0.wav", "1.wav"], [SLY, "2.wav", "1.wav"]])
    own = orpheus if preset == "orpheus" else small
    exports = [lm(own, preset=preset, rows="pairs"), lm(own, "clips", preset=preset)]
    said.run(stages={"codec": {"model": tiny_snac}}, pairs={"table": "votes.csv"}, exports=exports)
    tokenizer = transformers.AutoTokenizer.from_pretrained(said.root / "out/tokenizer")
    options = trl.DPOConfig(**training(said, max_steps=2, per_device_train_batch_size=2, gradient_checkpointing=False))
    data = datasets.load_dataset(str(said.root / "out"), split="train")
    trainer = trl.DPOTrainer(*map(llama, [len(tokenizer)] * 2), options, train_dataset=data, processing_class=tokenizer)
    if preset == "generic":  # a walk-through takes steps on Orpheus's large vocabulary
        assert trainer.train().global_step == 2
    chosen, rejected = (row["input_ids"] for row in rows(said, "clips"))
    plain, sly = trainer.train_dataset
    batch = trainer.data_collator([plain])
    trained = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    opening = plain["prompt_ids"][-1]
    assert trained == [chosen, plain["prompt_ids"] + rejected[rejected.index(opening) + 1 :]]
    text = sly["prompt_ids"][2:-4] if preset == "orpheus" else sly["prompt_ids"][1:-1]
    assert (tokenizer.decode(text).replace("\u200b", ""), max(text) < 258) == (SLY, True)
    if preset == "orpheus":
        assert data[0]["chosen"].endswith("<custom_token_2><custom_token_6>")
        whole = data[0]["prompt"] + data[0]["chosen"]
        assert transformers.AutoTokenizer.from_pretrained(own).encode(whole, add_special_tokens=False) == chosen


@pytest.mark.download
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-t5/t5-small"])
def test_real_tokenizers_serve_clips_and_pairs(said, name):
    own = transformers.AutoTokenizer.from_pretrained(from_hub(name))
    said.table("votes.csv", "prompt,chosen,rejected", [["hello there", "0.wav", "1.wav"]])
    said.run(pairs={"table": "votes.csv"}, exports=[lm(name), lm(name, "pairs", rows="pairs")])
    (first, _, sly), [pair] = rows(said), rows(said, "pairs")
    assert first["input_ids"][: len(text := own.encode("hello there"))] == text
    assert sly["input_ids"].count(own.eos_token_id) == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(said.root / "pairs/tokenizer")
    assert tokenizer(pair["prompt"] + pair["chosen"]).input_ids == first["input_ids"]


@pytest.mark.parametrize(
    ("ids", "frames", "words"),
    [
        ([5, 7, 1, 10, 21, 2, 3, 0, 0], 1, None),
        ([10, 21, 13, 20], 2, None),
        ([1, 10, 21, 2, 1, 13, 20, 13, 20, 2], 2, None),
        ([1, 10, 21, 12], 1, "has 1 of its 2 codes, and no marker 2 follows"),
        (
            [1, 10, 21, 21, 10, 2],
            1,
            "position 3 is 21, a code of slot 1, where frame 1 needs a code of slot 0: 10 to 13",
        ),
        ([1, 10, 7], 0, "is 7, no code"),
        ([1, 10, 3], 0, "is 3, a marker"),
        ([7, 7], 0, "no marker 1 to start"),
        ([1, 2], 0, "no audio"),
        ([], 0, "no audio"),
    ],
)
def test_malformed_sequence_says_what_is_wrong(ids, frames, words):
    tokens, fault = Template([5], [1], [2, 3], 10, 10, [4, 4], "keep").tokens_in(ids)
    assert tokens.shape == (frames, 2)
    assert words in fault if words else fault is None


def test_ids_are_read_as_people_save_them():
    for text in ("[1, 22]", "[[1,22]]\r\n", "1 22", "1\n22\n", "tensor([[ 1,\n 22]], device='cuda:0')"):
        assert parse_ids(text, "ids") == [1, 22]
    for text, words in (("[1, ..., 2]", "it has '...'"), ("1.5", "1.5"), ("[[1], [2]]", "several")):
        with pytest.raises(audiotok.AudiotokError, match=words):
            parse_ids(text, "ids")


@pytest.mark.slow
def test_command_writes_a_wav_or_says_why_not(said, small):
    said.run()
    cli("export", said.store, "--format", "lm", "--to", said.root / "out", "--option", f"tokenizer={small}")
    (said.root / "cut.json").write_text(json.dumps(rows(said)[2]["input_ids"][:-30]))
    decode = "audiotok", "decode", "out", "cut.json", "--to", "heard.wav"
    refused = command(*decode, cwd=said.root)
    assert (refused.returncode, "51 of its 80 codes" in refused.stderr) == (1, True)
    assert not (said.root / "heard.wav").exists()
    assert "51 of its 80 codes" in command(*decode, "--salvage", cwd=said.root).stderr
    assert soundfile.info(said.root / "heard.wav").frames == 24 * 400


@pytest.mark.slow
def test_codec_picks_the_tokens_of_clips_and_of_pairs(said, tiny_mimi):
    said.table("votes.csv", "prompt,chosen,rejected", [["p", said.clip("take.wav").name, "1.wav"]])
    keys = {"stages": DMEL | {"mimi": {"kind": "codec", "model": tiny_mimi}}, "pairs": {"table": "votes.csv"}}
    said.run(**keys)
    with pytest.raises(audiotok.AudiotokError, match="Put this export in the recipe"):
        cli("export", said.store, "--format", "dpo", "--to", said.root / "no", "--option", "codec=mimi")
    exports = [{"format": "dpo", "to": "dmel"}, *({"format": it, "codec": "mimi", "to": it} for it in ("dpo", "jsonl"))]
    summary = said.run(**keys, exports=exports)
    assert (summary["stages"]["mimi"]["computed"], summary["stages"]["codec"]["computed"]) == (1, 0)
    clip = said.data()[1]
    for folder, column in (("dmel", "tokens"), ("dpo", "mimi_tokens")):
        np.testing.assert_array_equal(audiotok.open_pairs(said.root / folder)[0]["rejected"], clip[column])
    *_, line = datasets.load_dataset("json", data_dir=str(said.root / "jsonl/train"), split="train")
    assert line["nano_layer_8"] == clip["mimi_tokens"][:, 7].tolist()
    cli("decode", said.root / "dpo", 0, "--to", said.root / "heard.wav")
    assert soundfile.info(said.root / "heard.wav").samplerate == 24_000
