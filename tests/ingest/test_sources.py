"""These tests run every kind of source and filter."""

import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import audiotok
from tests.support.corpus import computed, dmel_of, plan, sound


def test_sources_merge_each_with_its_own_columns_and_constants(corpus):
    for name in (
        "a.wav",
        "wavs/LJ1.wav",
        "bare/x/b.flac",
        "bare/c.wav",
        "bare/.hidden.wav",
        "loose/d.wav",
        "loose/e.ogg",
    ):
        corpus.clip(name)
    (corpus.root / "bare/x/b.txt").write_text("\ufeffbeside it\r\n")
    (corpus.root / "bare/cover.jpg").touch()
    (corpus.root / "lj.csv").write_text("LJ1|Mr. X|Mister X\n")
    rows = [["a", "said", "07", "dev", "0.50"], ["a", "again", "07", "", ""], ["a", "elsewhere", "07", "test", ""]]
    corpus.table("own.csv", "stem,words,who,split,rating", rows)
    summary = corpus.run(
        sources=[
            {"table": "own.csv", "columns": {"audio": "{stem}.wav", "text": "words", "speaker": "who"}},
            {"table": "lj.csv", "constants": {"lang": "en", "speaker": "reader"}, "split": "val"},
            {"audio": "bare"},
            {"audio": "loose/*.ogg"},
        ]
    )
    clips = list(corpus.data())
    assert [(clip["id"], clip["captions"], clip["speaker"], clip["split"]) for clip in clips] == [
        ("own/a.wav", ["said", "again"], "07", "dev"),
        ("lj/wavs/LJ1.wav", ["Mister X"], "reader", "val"),
        ("bare/c.wav", [], None, "train"),
        ("bare/x/b.flac", ["beside it"], None, "train"),
        ("loose/e.ogg", [], None, "train"),
    ]
    assert (clips[0]["rating"], clips[1]["lang"], corpus.reasons()) == ("0.50", "en", {3: "malformed_row"})
    assert "cover.jpg" in summary["notes"][-1]


def embedded(corpus, names):
    return [{"bytes": corpus.clip(f"{name}.flac").read_bytes(), "path": "same.flac"} for name in names]


def test_parquet_with_embedded_audio_in_several_files(corpus):
    corpus.clip("outside.wav")
    first = [*embedded(corpus, "abc"), {"bytes": None, "path": "outside.wav"}]
    second = [{"bytes": b"junk", "path": None}, *embedded(corpus, "d")]
    for number, cells in enumerate((first, second)):
        table = pa.table({"file": ["/maker/x.flac"] * len(cells), "audio": cells, "text": ["t"] * len(cells)})
        pq.write_table(table, corpus.root / f"train-{number}.parquet", row_group_size=2)
    corpus.run(sources=[{"table": "train-*.parquet"}])
    assert corpus.reasons() == {5: "undecodable"}
    for clip, name in zip(corpus.data(), ["a.flac", "b.flac", "c.flac", "outside.wav", "d.flac"], strict=True):
        assert np.array_equal(clip["tokens"], dmel_of(corpus.root / name))


def test_parquet_with_audio_as_arrays(corpus):
    cells = [{"array": sound("a").tolist(), "sampling_rate": rate} for rate in (16_000, 0)]
    pq.write_table(pa.table({"audio": cells}), corpus.root / "a.parquet")
    assert corpus.run(sources={"table": "a.parquet"})["reasons"] == {"undecodable": 1}
    assert np.array_equal(corpus.data()[0]["tokens"], audiotok.load_codec("dmel").encode([sound("a")])[0])


def test_hugging_face_datasets_saved_or_as_a_repository(corpus):
    def part(names):
        dataset = datasets.Dataset.from_dict({"audio": embedded(corpus, names), "label": [1] * len(names)})
        return dataset.cast(
            datasets.Features(audio=datasets.Audio(decode=False), label=datasets.ClassLabel(names=["cat", "dog"]))
        )

    datasets.DatasetDict(train=part("ab"), test=part("c")).save_to_disk(corpus.root / "saved")
    for split, names in (("train", "d"), ("test", "ef")):
        part(names).to_parquet(corpus.root / "repository" / "large" / f"{split}.parquet")
    card = {"configs": [{"config_name": "small", "data_dir": "small"}, {"config_name": "large", "data_dir": "large"}]}
    part("g").to_parquet(corpus.root / "repository" / "small" / "test.parquet")
    (corpus.root / "repository" / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    sources = [{"dataset": "saved"}, {"dataset": "repository", "configuration": "large", "split": "test"}]
    corpus.run(sources=sources)
    assert [clip["split"] for clip in corpus.data()] == ["train", "train", "test", "test", "test"]
    for clip, name in zip(corpus.data(), "abcef", strict=True):
        assert clip["captions"] == ["dog"]
        assert np.array_equal(clip["tokens"], dmel_of(corpus.root / f"{name}.flac"))
    assert plan(corpus.recipe_path)["files"]["digested"] == 0
    with pytest.raises(audiotok.AudiotokError, match=r"no split 'dev' \(found: train, test\)"):
        plan(corpus.recipe(sources=[{"dataset": "saved", "split": "dev"}]))


def test_spans_and_windows_are_clips_cut_from_a_recording(corpus):
    samples = sound("talk", 7)
    samples[32_000:64_000] = 0
    corpus.clip("long/talk.wav", samples=samples, subtype="FLOAT")
    (corpus.root / "long" / "broken.wav").write_text("x")
    lines = [
        {"audio_filepath": "/far/talk.wav", "offset": start, "duration": 1.25, "text": "t"} for start in (5, 0.5, 9)
    ]
    (corpus.root / "nemo.json").write_text("\n".join(map(json.dumps, lines)))
    sources = [{"table": "nemo.json", "audio": "long", "strip_prefix": "/far"}, {"audio": "long", "window_seconds": 2}]
    summary = corpus.run(sources=sources, splits={"a": 0.5, "b": 0.5})
    assert summary["reasons"] == {"bad_span": 1, "silent": 1, "undecodable": 1}
    clips = list(corpus.data())
    assert [(clip["start_s"], clip["end_s"]) for clip in clips] == [(5, 6.25), (0.5, 1.75), (0, 2), (4, 6), (6, 7)]
    assert (len({clip["id"] for clip in clips}), len({clip["split"] for clip in clips})) == (5, 1)
    for clip in clips:
        cut = samples[int(clip["start_s"] * 16_000) : int(clip["end_s"] * 16_000)]
        assert np.array_equal(clip["tokens"], audiotok.load_codec("dmel").encode([cut])[0])
    again = corpus.run(sources=sources, splits={"a": 0.5, "b": 0.5})
    assert (again["changed"], again["files"], computed(again)) == (False, {"digested": 0, "probed": 0}, {"codec": 0})


@pytest.mark.slow
def test_filters_are_counted_one_by_one_before_any_model_and_recompute_nothing(corpus):
    video = {
        "cap": "t",
        "fps": 25,
        "num_frames": 50,
        "resolution": {"width": 4, "height": 3},
        "lang": "en",
        "votes": "3",
    }
    cases = {
        "kept": ({}, {}),
        "no_caption": ({"cap": []}, {}),
        "where": ({"votes": "1"}, {}),
        "no_resolution": ({"resolution": {"width": None, "height": None}}, {}),
        "no_frames": ({"fps": 0}, {}),
        "video_too_long": ({"num_frames": 5000}, {}),
        "too_short": ({}, {"seconds": 0.1}),
        "too_long": ({}, {"seconds": 3}),
        "low_sample_rate": ({}, {"rate": 8000}),
        "too_quiet": ({}, {"samples": sound("q") / 1000}),
        "clipped": ({}, {"samples": (sound("c") * 20).clip(-1, 1)}),
        "stereo": ({}, {"samples": np.stack([sound("l"), sound("r")], 1)}),
    }
    for name, (_, audio) in cases.items():
        corpus.clip(f"videos/{name}.wav", **audio)
    table = [video | {"path": f"{name}.wav"} | row for name, (row, _) in cases.items()]
    (corpus.root / "videos2caption.json").write_text(json.dumps(table))
    (corpus.root / "own.py").write_text(
        "import audiotok\n"
        "@audiotok.register_filter('max_channels', int, reason='stereo')\n"
        "def check(clip, most):\n"
        "    return 'too wide' if clip['channels'] > most else None\n"
    )
    filters = {
        "where": {"Lang": ["en", "fr"], "votes": {"min": 2}, "cap": {"none_of": "x"}},
        **{"require_resolution": True, "require_frames": True, "max_video_seconds": 60, "min_seconds": 0.2},
        **{"max_seconds": 2, "min_sample_rate": 16_000, "min_rms_db": -50, "max_clipped": 0.01, "max_channels": 1},
    }
    keys = {"sources": [{"table": "videos2caption.json"}], "plugins": ["own.py"]}
    assert computed(corpus.run(**keys, filters=filters)) == {"codec": 1}
    assert corpus.reasons() == dict(list(enumerate(cases, 1))[1:])
    assert computed(corpus.run(**keys, filters={"require_caption": False})) == {"codec": 11}
    again = corpus.run(**keys, filters=filters)
    assert (computed(again), again["files"], again["clips"]) == ({"codec": 0}, {"digested": 0, "probed": 0}, 1)

    (corpus.root / "own.py").write_text(
        "import audiotok\naudiotok.register_filter('own')(lambda clip, _: clip['gone'])"
    )
    with pytest.raises(audiotok.AudiotokError, match=r"filter own failed on videos2caption/.*gone"):
        plan(corpus.recipe(**keys, filters={"own": True}))


@pytest.mark.slow
def test_share_of_short_clips_is_dropped_by_content(corpus):
    names = corpus.captioned(90)
    filters = {"drop_short": {"under_seconds": 0.52, "share": 0.5}}
    dropped = corpus.run(filters=filters, stages={})["reasons"]["dropped_short"]
    assert 15 <= dropped <= 35  # of 50 short ones
    kept = {clip["content"] for clip in corpus.data()}
    assert sum(clip["seconds"] > 0.52 for clip in corpus.data()) == 40
    corpus.name_clips([(corpus.root / name).rename(corpus.root / f"x{name}").name for name in reversed(names)])
    corpus.run(filters=filters, stages={})
    assert {clip["content"] for clip in corpus.data()} == kept
