"""A store that an earlier release wrote is taken over with nothing computed again."""

import json
import re

import numpy as np
import pytest

import audiotok
from tests.support import vocabularies
from tests.support.copies import copy
from tests.support.corpus import computed, contents, spoken, voice, whole
from tests.support.releases import FIRST_RELEASE, SECOND_RELEASE, code_blocks, unpacked
from tests.support.servers import command

FORMATS = ("dpo", "npy", "jsonl", "parquet", "report")


def with_models(corpus, mimi, clap):
    names = corpus.captioned(8)
    near = copy(corpus.clip("long.wav", 3), corpus.root / "long", "64k.mp3").name
    rows = [[name, "rain", f"wind {at}" * (at % 2), at % 3, at] for at, name in enumerate([*names, "long.wav", near])]
    rows += [["gone.wav", "a", "", "", ""], ["2.wav", "again", "", "", ""], ["3.wav", "", "", "", ""]]
    corpus.table("clips.csv", "file_name,caption_1,caption_2,speaker,rating", rows)
    votes = [
        ["p", "0.wav", "1.wav", "A"],
        ["q", "2.wav", corpus.clip("own.wav").name, "B"],
        ["r", "3.wav", "4.wav", "TIE"],
    ]
    corpus.table("votes.csv", "prompt,audio_a,audio_b,preference", votes)
    return {
        "stages": {"clap": {"model": clap, "audio": True}, "codec": {"model": mimi, "codebooks": 4}, "mel": {}},
        "filters": {"min_seconds": 0.32, "where": {"rating": {"none_of": 5}}, "min_clap_score": -1},
        "splits": {"train": 0.6, "val": 0.4},
        "pairs": [{"table": "votes.csv"}, {"mine": {}}],
    }


def with_windows_and_ready_made_pairs(corpus, *_models):
    corpus.clip("long/talk.wav", 3.3)
    corpus.table(
        "clips.csv", "file_name,text,start,end", [["long/talk.wav", "a", at / 3, at / 3 + 1] for at in range(4)]
    )
    for at in range(2):
        np.save(corpus.root / f"{at}.npy", np.arange(20).reshape(10, 2) % (5 + at))
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.npy", "1.npy"]])
    return {
        "sources": [{"audio": "long", "window_seconds": 0.7}, {"table": "clips.csv"}],
        "stages": {"mel": {"x_res": 8}, "codec": {"model": "dmel"}},
        "pairs": {"table": "votes.csv", "tokens": {"frame_rate": 25, "codebook_sizes": [9, 9]}},
    }


def with_all_that_the_second_release_added(corpus, mimi, clap):
    corpus.clip("recordings/talk.wav", samples=spoken(1.5, 1, 1.4))
    corpus.clip("recordings/read.wav", samples=spoken(1.3, name="read"))
    (corpus.root / "recordings/read.srt").write_text("1\n00:00:00,000 --> 00:00:01,200\nHello there.\n")
    for name, block in zip(("pitch", "words"), code_blocks(SECOND_RELEASE, "architecture.md", "python"), strict=True):
        (corpus.root / f"{name}.py").write_text(block)
    tokenizer = vocabularies.save_small_tokenizer(corpus.root / "tokenizer")
    recipe = with_models(corpus, mimi, clap)
    recipe["stages"] |= {"quality": {}, "pitch": {}, "words": {}}
    return recipe | {
        "plugins": ["pitch.py", "words.py"],
        "sources": [{"table": "clips.csv"}, {"audio": "recordings", "cut": {"min_seconds": 1, "max_seconds": 2}}],
        "exports": [{"format": "lm", "tokenizer": tokenizer, "to": "out/lm"}, {"format": "audio", "to": "out/audio"}],
    }


def run_with_release(release, corpus, recipe):
    """Run a recipe with a release's own code, and return the summary."""
    code = unpacked(release)
    done = command("python", "-m", "audiotok", "run", recipe, "--json", cwd=code, env={"PYTHONPATH": code})
    assert done.returncode == 0, done.stderr
    manifest = (corpus.store / "versions" / "000001.json").read_text()
    assert "audiotok_version" not in manifest  # so the release's code ran, and not ours
    return json.loads(done.stdout)


def without_new_keys(layout):
    """Return a layout.json as releases wrote it, before it gained the files' digests and two keys of its settings."""
    layout = re.sub(rb',\n "xxh3": {[^}]*}', b"", layout)
    return re.sub(rb'\n +"(format_revision|tokenizer_commit)": \w+,', b"", layout)


def without_new_wording(report):
    """Return a report with no style, footer or line breaks, and with its counts worded as releases had them."""
    report = re.sub(
        rb'<style>.*?</style>|<footer.*</footer>|<\w+ class="dim">And \d+ more \w+\.</\w+>',
        b"",
        report,
        flags=re.DOTALL,
    )
    report = re.sub(rb"\b(1(</b>| )(clip|pair))\b", rb"\1s", report)
    report = re.sub(rb"Copies: (\d+ exact and \d+ near)", rb"\1 copies", report)
    return report.replace(b"\n", b"")


def undo_correction(now, exported, name, as_released):
    """Replace a file that today's code corrects with `as_released`, and its size in the export's layout.json too."""
    layout = name.split("/")[0] + "/layout.json"
    now[layout] = now[layout].replace(b'"bytes": %d\n' % len(now[name]), b'"bytes": %d\n' % len(exported[name]))
    now[name] = as_released


@pytest.mark.parametrize(
    ("release", "make_recipe"),
    [
        (FIRST_RELEASE, with_models),
        (FIRST_RELEASE, with_windows_and_ready_made_pairs),
        (SECOND_RELEASE, with_all_that_the_second_release_added),
    ],
)
def test_first_run_encodes_nothing_and_exports_the_same_bytes(
    corpus, server, tiny_mimi, tiny_clap, release, make_recipe
):
    keys = make_recipe(corpus, tiny_mimi, tiny_clap)
    keys["exports"] = [*keys.get("exports", []), *({"format": name, "to": f"out/{name}"} for name in FORMATS)]
    recipe = corpus.recipe(**keys)
    before = run_with_release(release, corpus, recipe)
    exported = contents(corpus.root / "out")
    (corpus.root / "out").rename(corpus.root / "out-of-the-release")

    summary = audiotok.run(recipe)
    assert (summary["version"], summary["changed"], summary["files"]["digested"]) == (1, False, 0)
    assert computed(summary) == dict.fromkeys(before["stages"], 0)
    for name in before["stages"]:
        assert summary["stages"][name]["cached"] == sum(before["stages"][name].values()), name
    assert summary.keys() == before.keys()
    for key in summary.keys() - {"changed", "files", "stages", "rates"}:
        assert summary[key] == before[key], key

    now = contents(corpus.root / "out")
    now |= {name: without_new_keys(data) for name, data in now.items() if name.endswith("layout.json")}
    if release == FIRST_RELEASE:
        # The card has gained one key, without which `datasets` gives the rows that it had cached.
        card = "parquet/README.md"
        undo_correction(now, exported, card, re.sub(rb', "description": "Rows \w+"', b"", now[card]))
    else:
        # The tokenizer's config has gained one key and changed another, without which transformers 4 cannot load it.
        config = "lm/tokenizer/tokenizer_config.json"
        as_released = re.sub(rb'  "model_input_names": \[[^\]]*],\n', b"", now[config])
        undo_correction(now, exported, config, as_released.replace(b"PreTrainedTokenizerFast", b"TokenizersBackend"))
    report = "report/report.html"
    assert without_new_wording(now[report]) == without_new_wording(exported[report])
    undo_correction(now, exported, report, exported[report])
    assert now.keys() == exported.keys()
    assert [name for name in now if now[name] != exported[name]] == []


def test_corrected_stages_keep_the_transcripts_and_tokens_that_were_right(corpus, server, tiny_whisper):
    """Error rates and loudness are now measured differently, so this run publishes a version, with the same clips."""
    names = [corpus.clip(f"{index}.wav", samples=voice(index, 1 + index)).name for index in range(3)]
    corpus.table("clips.csv", "path,text", zip(names, ["", "some words", "other words"], strict=True))
    stages = {"codec": {"model": "dmel"}, "transcribe": {"model": tiny_whisper, "language": "English"}}
    recipe = corpus.recipe(stages=stages, loudness=-23)
    run_with_release(SECOND_RELEASE, corpus, recipe)
    as_released = whole(corpus.store)

    work = computed(audiotok.run(recipe))
    assert {name: count for name, count in work.items() if count} == {"transcribe_errors": 3}
    assert whole(corpus.store) == as_released
