"""A store that the first release wrote, taken over by this one."""

import io
import json
import re
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import audiotok
from tests.support.copies import copy
from tests.support.corpus import computed, contents
from tests.support.servers import ROOT, command

FIRST_RELEASE = "bb47286"
FORMATS = ("dpo", "npy", "jsonl", "parquet", "report")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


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


@pytest.mark.parametrize("make", [with_models, with_windows_and_ready_made_pairs])
def test_first_run_encodes_nothing_and_exports_the_same_bytes(corpus, server, release, tiny_mimi, tiny_clap, make):
    exports = [{"format": name, "to": f"out/{name}"} for name in FORMATS]
    recipe = corpus.recipe(**make(corpus, tiny_mimi, tiny_clap), exports=exports)
    done = command("python", "-m", "audiotok", "run", recipe, "--json", cwd=release, env={"PYTHONPATH": release})
    assert done.returncode == 0, done.stderr
    assert "stage_columns" not in (corpus.store / "versions" / "000001.json").read_text()  # so it was the release
    before, exported = json.loads(done.stdout), contents(corpus.root / "out")
    shutil.rmtree(corpus.root / "out")

    summary = audiotok.run(recipe)
    assert (summary["version"], summary["changed"], summary["files"]["digested"]) == (1, False, 0)
    assert computed(summary) == dict.fromkeys(before["stages"], 0)
    assert {name: it["cached"] for name, it in summary["stages"].items()} == {
        name: sum(it.values()) for name, it in before["stages"].items()
    }
    assert summary.keys() == before.keys()
    assert all(summary[key] == before[key] for key in summary.keys() - {"changed", "files", "stages", "rates"})
    # The card has gained one key, without which `datasets` gives the rows that it had cached.
    now, card, layout = contents(corpus.root / "out"), "parquet/README.md", "parquet/layout.json"
    for name in (f"{format}/layout.json" for format in FORMATS):  # each file's digest is new, too
        now[name] = re.sub(rb',\n "xxh3": {[^}]*}', b"", now[name])
    now[layout] = now[layout].replace(b'"bytes": %d\n' % len(now[card]), b'"bytes": %d\n' % len(exported[card]))
    now[card] = re.sub(rb', "description": "Rows \w+"', b"", now[card])
    assert now == exported


def test_first_release_s_own_exports_filters_and_codec_work_as_plug_ins(corpus, release, tiny_clap):
    """They use all that the authors of plug-ins had for an example."""
    names = ("dpo", "jsonl", "npy", "parquet")
    for name in names:
        source = (release / "audiotok" / "exports" / f"{name}.py").read_text()
        registered = f"from audiotok.exports import EXPORTS\nEXPORTS['old_{name}'] = {name.title()}\n"
        (corpus.root / f"{name}.py").write_text(source + registered)
    others = [release / "audiotok" / name for name in ("filters.py", "codecs/dmel.py", "codecs/pretrained.py")]

    corpus.captioned(3)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "1.wav"]])
    corpus.run(
        plugins=[*(f"{name}.py" for name in names), *others],
        stages={"mel": {"x_res": 8}, "codec": {"model": "dmel"}, "clap": {"model": tiny_clap}},
        pairs={"table": "votes.csv"},
        exports=[{"format": prefix + name, "to": f"{prefix}out/{name}"} for name in names for prefix in ("", "old_")],
    )
    ours, theirs = (contents(corpus.root / folder) for folder in ("out", "old_out"))
    assert ours.keys() == theirs.keys()
    assert {name.rpartition("/")[2] for name in ours if ours[name] != theirs[name]} <= {"layout.json", "README.md"}
