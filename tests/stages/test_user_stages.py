"""Users can add their own stages, or several of one kind, and stages run in the order that their inputs need."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import audiotok
from audiotok import AudiotokError
from audiotok.pipeline.direct import run_directly
from audiotok.steps.merge.merge_partitions import CLIP_FIELDS
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.versions import Store
from tests.support.corpus import DMEL, computed, dmel_of, plan, run
from tests.support.servers import ROOT

PITCH = """
import numpy as np
import audiotok

@audiotok.register_stage("pitch", rate_hz=8000)
def pitch(samples, floor_hz: float = 50):
    spectrum = np.abs(np.fft.rfft(samples, 8000))
    hz = int(floor_hz) + spectrum[int(floor_hz) :].argmax()
    return {"pitch_hz": hz, "voice": "high" if hz > 250 else "low", "bands": samples.reshape(-1, 100).T[:3]}
"""
KEYS = {"plugins": "own.py", "stages": DMEL | {"pitch": {}}}
HZ = (100, 200, 300, 400)


def plug_in(corpus, source):
    (corpus.root / "own.py").write_text(source)


@pytest.fixture
def tones(corpus):
    for at, hz in enumerate(HZ):
        corpus.clip(f"{hz}.wav", samples=0.5 * np.sin(2 * np.pi * hz * np.arange(4000 * (at + 2)) / 16_000))
    corpus.table("clips.csv", "file_name,text", [[f"{hz}.wav", "hum"] for hz in HZ])
    plug_in(corpus, PITCH)
    return corpus


def test_plug_in_s_columns_reach_the_reader_the_exports_and_the_report(tones):
    exports = [{"format": "parquet", "to": "out"}, {"format": "report", "to": "page.html"}]
    assert computed(tones.run(**KEYS, exports=exports)) == {"codec": 4, "pitch": 4}
    clips = list(tones.data())
    assert [(it["pitch_hz"], it["voice"]) for it in clips] == [(100, "low"), (200, "low"), (300, "high"), (400, "high")]
    for clip, row in zip(clips, pq.read_table(tones.root / "out" / "train-00000.parquet").to_pylist(), strict=True):
        expected = audiotok.read_audio(clip["audio"], 8000)[0].reshape(-1, 100).T[:3]
        np.testing.assert_array_equal(clip["bands"], expected, strict=True)
        assert (row["pitch_hz"], row["voice"], row["bands"]) == (clip["pitch_hz"], clip["voice"], expected.tolist())
    assert tones.data(columns=["voice"])[3] == {"voice": "high"}
    page = (tones.root / "page.html").read_text()
    assert "Histogram: pitch_hz" in page
    assert "<bdi>high</bdi>" in page


@pytest.mark.slow
def test_stage_s_column_may_be_named_as_any_word_in_our_own_queries(tones):
    code = "".join(path.read_text() for path in (ROOT / "audiotok").rglob("*.py"))
    words = {it.lower() for it in re.findall(r"(?:AS|FROM|JOIN|BY|USING \(|WHERE|SELECT) ?([a-z]+)\b", code)}
    names = sorted(words - set(CLIP_FIELDS) - {"key", "reason", "detail", "shard"} | {"sound", "select", "hash"})
    plug_in(
        tones,
        f"import audiotok\n@audiotok.register_stage('own', rate_hz=8000)\ndef own(samples):\n"
        f"    return dict.fromkeys({names}, len(samples))",
    )
    shutil.copy(tones.root / "100.wav", tones.root / "400.wav")
    exports = [{"format": "parquet", "to": "out"}, {"format": "report", "to": "page.html"}]
    tones.run(plugins="own.py", stages={"own": {}}, exports=exports, duplicates="drop")
    assert list(tones.data(columns=names)) == [dict.fromkeys(names, count) for count in (4000, 6000, 8000)]


@pytest.mark.slow
def test_plug_in_is_computed_again_only_for_its_own_source_settings_or_revision(tones):
    def pitches(source=PITCH, **settings):
        plug_in(tones, source)
        return computed(tones.run(plugins="own.py", stages={"pitch": settings}))["pitch"]

    assert [pitches(), pitches(), pitches(floor_hz=50), pitches(f"# a remark\n{PITCH}")] == [4, 0, 0, 0]
    assert (pitches(floor_hz=150), tones.data()[0]["pitch_hz"] >= 150) == (4, True)
    assert [pitches(PITCH.replace("250", "350")), pitches(PITCH.replace("8000)\ndef", "8000, revision=2)\ndef"))] == [
        4,
        4,
    ]
    tones.name_clips([*(f"{hz}.wav" for hz in HZ), tones.clip("new.wav").name])
    assert pitches() == 1
    assert computed(run(tones.recipe_path, recompute=["pitch"])) == {"pitch": 5}


@pytest.mark.parametrize(
    ("filters", "registered"),
    [
        ({"where": {"Pitch_Hz": {"max": 250}}}, ""),
        ({"where": {"voice": "low"}}, ""),
        ({"own": 250}, "('own')(lambda clip, most: 'high' if clip['pitch_hz'] > most else None)"),
        ({"own": "pitch_hz"}, "('own', after='pitch')(lambda clip, key: 'high' if clip[key] > 250 else None)"),
        ({"own": "pitch_hz"}, "('own', reads=['pitch_hz'])(lambda clip, key: 'high' if clip[key] > 250 else None)"),
    ],
)
@pytest.mark.slow
def test_stage_that_a_filter_reads_runs_first_so_a_rejected_clip_is_not_encoded(tones, filters, registered):
    plug_in(tones, f"{PITCH}audiotok.register_filter{registered}")
    filters = filters | {"min_seconds": 0.6}
    assert computed(plan(tones.recipe(**KEYS, filters=filters))) == {"codec": 3, "pitch": 3}  # at most
    assert computed(tones.run(**KEYS, filters=filters)) == {"codec": 1, "pitch": 3}
    assert [clip["name"] for clip in tones.data()] == ["200.wav"]
    assert plan(tones.recipe_path)["rows"] == {"read": 4, "accepted": 1, "rejected": 3}
    collect_garbage(Store(tones.store), keep=1)
    assert computed(tones.run(**KEYS)) == {"codec": 3, "pitch": 1}


def test_table_s_own_column_is_read_for_its_rows_and_the_stage_s_for_the_others(tones):
    tones.table("rated.csv", "file_name,text,pitch_hz", [["400.wav", "a", 1], ["100.wav", "b", 999]])
    sources = [{"table": "clips.csv"}, {"table": "rated.csv"}]
    summary = tones.run(**KEYS, sources=sources, filters={"where": {"pitch_hz": {"max": 150}}})
    assert [clip["id"] for clip in tones.data()] == ["clips/100.wav", "rated/400.wav"]
    assert "rated has its own column pitch_hz" in summary["notes"][0]


@pytest.mark.parametrize("origin", [{}, {"table": "clips.csv"}])
@pytest.mark.slow
def test_pairs_are_mined_by_a_plug_in_s_column(tones, origin):
    pairs = {"mine": {"by": "pitch_hz", "better": "lower"}, **origin}
    sources = {"sources": None} if origin else {}
    summary = tones.run(**KEYS, **sources, pairs=pairs, exports=[{"format": "dpo", "to": "out"}])
    [pair] = audiotok.open_pairs(tones.root / "out")
    assert np.array_equal(pair["chosen"], dmel_of(tones.root / "100.wav"))
    assert summary["pairs"]["margins"]["least"] == 300


def test_plug_in_can_reject_a_clip_and_leave_a_value_out(tones):
    plug_in(
        tones,
        "import audiotok\n"
        "@audiotok.register_stage('size', columns={'order': int, 'share': float})\n"
        "def size(samples, **more):\n"
        "    if len(samples) == more['bad']:\n"
        "        raise audiotok.BadInput('odd_size', 'just so')\n"
        "    return {'order': len(samples), 'share': float('nan') if len(samples) > 16_000 else 1}\n",
    )
    tones.run(plugins="own.py", stages={"size": {"bad": 12_000}})
    assert [repr((it["order"], it["share"])) for it in tones.data()] == ["(8000, 1.0)", "(16000, 1.0)", "(20000, None)"]
    assert tones.reasons() == {2: "odd_size"}


@pytest.mark.parametrize(
    ("name", "gives", "keys", "message"),
    [
        ("own", "{'a': 1}", {"flor": 1}, "stages.own: unknown key 'flor'.*'floor'"),
        ("own", "{'a': 1}", {"floor": "low"}, "stages.own.floor: Input should be a valid integer"),
        ("own", "1.5", {}, "gave 1.5. It should give a dict"),
        ("own", "{'a': object()}", {}, "not a number, text or an array"),
        ("own", "{'Speaker': 1}", {}, "as does every clip.*my_Speaker"),
        ("own", "{'key': 'C minor'}", {}, "Rename it, as in own_key"),
        ("own", "{'a; DROP': 1}", {}, "Name it with letters"),
        ("own", "{'tokens': [1]}", {}, "own_tokens"),
        ("own", "{'a': 1 / (len(samples) - 8000)}", {}, r"failed on .*100\.wav: ZeroDivisionError"),
        ("own", "{'a': 'x' if len(samples) == 8000 else 1}", {}, r"gave 'x' as a for .*100\.wav, where float"),
        ("own", "{'b' if len(samples) == 8000 else 'a': 1}", {}, "gave b for .* its columns are a"),
        ("codec", "{'a': 1}", {}, "There is a built-in stage named 'codec'"),
    ],
)
def test_plug_in_s_mistake_is_one_message_and_is_never_stored_as_a_clip_s(tones, name, gives, keys, message):
    source = f"@audiotok.register_stage('{name}')\ndef own(samples, floor: int = 0):\n    return {gives}"
    plug_in(tones, f"import audiotok\n{source}")
    with pytest.raises(AudiotokError, match=message):
        tones.run(plugins="own.py", stages={name: keys})
    assert not list(tones.store.glob("results/own-*/*"))


def test_workers_run_a_plug_in_whose_file_is_gone_and_a_stage_that_has_none(tones, monkeypatch):
    @audiotok.register_stage("loudest")
    def loudest(samples):
        return {"most": samples.max()}

    plug_in(
        tones, f"{PITCH}import os, threading\nLOCK = threading.Lock()\nos.path.exists(__file__) and os.remove(__file__)"
    )
    monkeypatch.chdir(tones.root)
    stages = {"pitch": None, "loudest": {}}
    recipe = {"store": Path("store"), "sources": ({"table": "clips.csv"},), "plugins": "own.py", "stages": stages}
    run_directly(recipe | {"workers": 1})
    assert [(it["pitch_hz"], round(it["most"], 2)) for it in tones.data()] == [(hz, 0.5) for hz in HZ]


def test_stages_in_the_docs_run_as_they_stand(tones):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    plug_in(tones, "\n".join(blocks))
    stages = {"pitch": {"floor_hz": 60}, "words": {}}
    tones.run(plugins="own.py", stages=stages, filters={"where": {"pitch_hz": {"max": 250}, "words": {"min": 1}}})
    assert [(round(it["pitch_hz"]), it["words"]) for it in tones.data()] == [(100, [1]), (200, [1])]


@pytest.mark.slow
def test_two_codecs_in_one_recipe(tones, tiny_mimi):
    tones.table("votes.csv", "prompt,chosen,rejected", [["p", "100.wav", tones.clip("other.wav").name]])
    keys = {
        "pairs": {"table": "votes.csv"},
        "exports": [{"format": it, "to": it} for it in ("parquet", "dpo", "jsonl")],
    }
    mimi = {"kind": "codec", "model": tiny_mimi, "codebooks": 2}
    assert computed(tones.run(**keys, stages={"mimi": mimi, **DMEL})) == {"codec": 5, "mimi": 4}
    clip = tones.data()[0]
    [expected] = audiotok.load_codec(tiny_mimi, 2).encode([audiotok.read_audio(clip["audio"], 24_000)[0]])
    np.testing.assert_array_equal(clip["mimi_tokens"], expected, strict=True)
    assert np.array_equal(clip["tokens"], dmel_of(clip["audio"]))
    assert pq.read_table(tones.root / "parquet/train-00000.parquet")["mimi_tokens"][0].as_py() == expected.tolist()
    assert audiotok.collate(list(tones.data()))["mimi_tokens_mask"].sum(dim=1).tolist() == [7, 10, 13, 16]
    assert audiotok.open_pairs(tones.root / "dpo")[0]["chosen"].shape[1] == 80

    # A name is no part of a fingerprint, and with none named codec, trainers' formats take the first.
    assert computed(tones.run(**keys, stages={"other": mimi})) == {"other": 1}
    assert np.array_equal(audiotok.open_pairs(tones.root / "dpo")[0]["chosen"], expected)
    line = gzip.decompress(next(tones.root.glob("jsonl/train/*")).read_bytes()).splitlines()[0]
    assert json.loads(line)["nano_layer_2"] == expected[:, 1].tolist()
    assert (tones.run(**keys, stages={"again": mimi})["changed"], "again_tokens" in tones.data()[0]) == (True, True)


@pytest.mark.slow
def test_fewer_codebooks_than_are_stored_encode_nothing(tones, tiny_mimi, monkeypatch):
    def night(codebooks, **keys):
        return computed(tones.run(stages={"codec": {"model": tiny_mimi, "codebooks": codebooks}}, **keys))["codec"]

    assert night(4) == 4
    wide = [clip["tokens"] for clip in tones.data()]
    with monkeypatch.context() as patch:
        patch.setattr("audiotok.stages.codec.CodecStage.load", None)
        patch.setattr("audiotok.stages.codec.CodecStage.process", None)
        assert computed(plan(tones.recipe(stages={"codec": {"model": tiny_mimi, "codebooks": 2}}))) == {"codec": 0}
        assert night(2) == 0
    collect_garbage(Store(tones.store), keep=1)
    cut = [clip["tokens"] for clip in tones.data()]
    assert all(np.array_equal(it, whole[:, :2]) for it, whole in zip(cut, wide, strict=True))
    tones.name_clips([*(f"{hz}.wav" for hz in HZ), tones.clip("new.wav").name])
    assert [night(1), night(3)] == [1, 5]
    shutil.rmtree(tones.store)
    assert night(2) == 5
    assert all(np.array_equal(it, clip["tokens"]) for it, clip in zip(cut, tones.data(), strict=False))


def test_caption_that_an_earlier_row_gave_counts_once_in_every_column_of_its_clip(tones, tiny_clap):
    rows = [["100.wav", "a", "b c"], ["100.wav", "b c", "d e f"], ["100.wav", "a", ""]]
    tones.table("clips.csv", "path,caption_1,caption_2", rows)
    tones.run(stages={"clap": {"model": tiny_clap}})
    [clip] = tones.data()
    assert clip["captions"] == ["a", "b c", "d e f"]
    assert (len(clip["text_pool"]), clip["text_tokens"]) == (3, sorted(set(clip["text_tokens"])))


def test_clip_that_was_filtered_out_during_a_recompute_does_not_keep_the_old_code_s_result(corpus):
    plugin = "import audiotok\nSTEP = {}\naudiotok.register_stage('size')(lambda audio: {{'n': len(audio) // STEP}})"
    keys = {"plugins": "own.py", "stages": {"size": {}}}
    corpus.captioned(2)
    (corpus.root / "own.py").write_text(plugin.format(100))
    corpus.run(**keys)
    (corpus.root / "own.py").write_text(plugin.format(800))
    run(corpus.recipe(filters={"min_seconds": 0.32}, **keys), recompute=["size"])
    assert computed(corpus.run(**keys)) == {"size": 1}
    assert [clip["n"] for clip in corpus.data()] == [6, 7]
