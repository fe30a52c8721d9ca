"""Each export holds exactly what its version does."""

import gzip
import json

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

import audiotok
from audiotok.outputs.exports import EXPORTS
from audiotok.store.versions import Store
from tests.support import vocabularies
from tests.support.corpus import DMEL, Corpus, contents, dmel_of

ODD_SPLIT = "../up"


@pytest.fixture(scope="module")
def stored(tmp_path_factory, tiny_clap):
    corpus = Corpus(tmp_path_factory.mktemp("stored"))
    corpus.captioned(6)
    rows = [
        ["./0.wav", "rain", "비", "ann", "train", "1"],
        ["1.wav", "", "wind", "", "validation", "x"],
        ["2.wav", "a dog\u2028barks", "", "bo", "train", ""],
        ["3.wav", "", "", "", "train", ""],
        ["4.wav", "up", "", "", ODD_SPLIT, ""],
    ]
    corpus.table("clips.csv", "file_name,caption_1,caption_2,speaker,split,id", rows)
    votes = [["p", "0.wav", "5.wav", "train"], ["", "2.wav", "1.wav", "validation"], ["q", "3.wav", "4.wav", "val"]]
    corpus.table("votes.csv", "prompt,chosen,rejected,split", votes)
    corpus.run(
        sources=[{"table": "clips.csv", "constants": {"lang": "en", "year": 2020}}],
        filters={"require_caption": False},
        stages={"mel": {}, "codec": {"model": "dmel", "codebooks": 3}, "clap": {"model": tiny_clap, "audio": True}},
        pairs={"table": "votes.csv"},
    )
    return corpus


def export(corpus, format, to, **options):
    EXPORTS[format](format=format, to=str(to), **options).run(Store(corpus.store).version())
    return to


def lines_of(folder):
    parts = sorted(folder.glob("*.gz"))
    return {part.name: list(map(json.loads, gzip.decompress(part.read_bytes()).splitlines())) for part in parts}


def test_dpo(stored, tmp_path):
    export(stored, "dpo", tmp_path)
    tokens = [dmel_of(stored.root / f"{number}.wav")[:, :3] for number in range(6)]
    for name, order in (("tr", [5, 0]), ("val", [1, 2, 4, 3])):
        expected = [np.pad(tokens[at], ((0, 23 - len(tokens[at])), (0, 0)), constant_values=16) for at in order]
        assert (tmp_path / f"data_{name}.bin").read_bytes() == np.array(expected, "<u2").tobytes()
        meta = [json.loads(line) for line in (tmp_path / f"meta_{name}.jsonl").read_text().splitlines()]
        assert [(row["id"], row["original_duration_s"]) for row in meta] == [
            (f"{at}.wav", len(tokens[at]) / 40) for at in order
        ]
    layout = json.loads((tmp_path / "layout.json").read_text())
    assert layout["files"]["data_val.bin"] == {"dtype": "uint16", "shape": [4, 23, 3], "bytes": 552}
    assert (layout["version"], layout["models"]["codec"]["model"], layout["summary"]["padding"]) == (1, "dmel", 0.2174)


@pytest.mark.parametrize("layout", ["padded", "ragged"])
def test_dpo_cuts_a_clip_only_when_told_to(stored, tmp_path, layout):
    with pytest.raises(audiotok.AudiotokError, match=r"5\.wav has 23 frames"):
        export(stored, "dpo", tmp_path, frames=22, layout=layout)
    [pair] = audiotok.open_pairs(
        export(stored, "dpo", tmp_path, frames=15, truncate=True, drop_last_frame=True, layout=layout), "train"
    )
    assert np.array_equal(pair["chosen"], dmel_of(stored.root / "0.wav")[:-1, :3])
    assert np.array_equal(pair["rejected"], dmel_of(stored.root / "5.wav")[:15, :3])
    assert (tmp_path / "data_tr.bin").stat().st_size == 6 * (30 if layout == "padded" else 27)


def test_npy(stored, tmp_path):
    export(stored, "npy", tmp_path)
    data = stored.data(split="train")
    assert json.loads((tmp_path / "train_meta.json").read_text()) == {
        **{"pair_clip_idx": [0, 0, 1], "captions": ["rain", "비", "a dog\u2028barks"]},
        **{"clip_files": ["0.wav", "2.wav", "3.wav"], "n_clips": 3, "seq_dim": 32, "pool_dim": 24, "x_res": 384},
        **{"y_res": 256, "hop_length": 1024, "n_fft": 2048, "sample_rate": 22_050, "top_db": 80, "max_tokens": 32},
    }
    expected = {
        "train_mel": np.stack([audiotok.mel_image(clip["audio"]) for clip in data]),
        **{f"train_{name}": np.concatenate([clip[name] for clip in data]) for name in ("text_seq", "text_pool")},
        **dict(zip(("null_seq", "null_pool"), data.empty_caption(), strict=True)),
    }
    for name, array in expected.items():
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), array, strict=True)
    assert (expected["train_text_seq"].dtype, expected["train_text_seq"].shape) == (np.float16, (3, 32, 32))


def test_jsonl(stored, tmp_path):
    parts = lines_of(export(stored, "jsonl", tmp_path, lines_per_file=2) / "train")
    assert {name: len(lines) for name, lines in parts.items()} == {
        "clips-worker00-00000.jsonl.gz": 2,
        "clips-worker00-00001.jsonl.gz": 1,
    }
    layers = [(f"nano_layer_{at + 1}", dmel_of(stored.root / "0.wav")[:, at].tolist()) for at in range(3)]
    rest = [("encoded_len", 13), ("speaker", "ann"), ("lang", "en"), ("year", 2020)]
    assert list(parts["clips-worker00-00000.jsonl.gz"][1].items()) == [("text", "비"), *layers, *rest]
    assert "speaker" not in lines_of(tmp_path / "validation")["clips-worker00-00000.jsonl.gz"][0]
    assert (tmp_path / "train" / "clips-worker00-00000.jsonl.gz").read_bytes()[4:8] == bytes(4)


def test_datasets_does_not_give_last_night_s_rows_from_its_cache(corpus):
    for count in (1, 2):
        corpus.captioned(count)
        corpus.run(exports=[{"format": "parquet", "to": "out"}])
        assert len(datasets.load_dataset(str(corpus.root / "out"), split="train")) == count


def test_parquet_loads_with_datasets(stored, tmp_path):
    loaded = datasets.load_dataset(str(export(stored, "parquet", tmp_path, rows_per_file=2)))
    assert sorted(map(len, loaded.values())) == [1, 1, 3]
    for row, clip in zip(loaded["train"], stored.data(split="train"), strict=True):
        assert all(
            row[name] == clip[name]
            for name in ("id", "audio", "captions", "speaker", "seconds", "lang", "year", "clap_score")
        )
        assert all(row[name] == clip[name].tolist() for name in ("mel", "tokens", "text_pool", "audio_embedding"))
        real = [len(caption.encode()) + 2 for caption in clip["captions"]]
        assert row["text_seq"] == [
            sequence[:count].tolist() for sequence, count in zip(clip["text_seq"], real, strict=True)
        ]
    assert loaded["validation"][0]["table_id"] == "x"


def test_parquet_with_tensors_as_bytes(stored, tmp_path):
    [row] = pq.read_table(export(stored, "parquet", tmp_path, tensors="bytes") / "validation-00000.parquet").to_pylist()
    [clip] = stored.data(split="validation")
    expected = {"mel": clip["mel"], "tokens": clip["tokens"], "text_seq": clip["text_seq"][0, :6].astype("float32")}
    for name, array in expected.items():
        read = np.frombuffer(row[f"{name}_bytes"], row[f"{name}_dtype"]).reshape(row[f"{name}_shape"])
        np.testing.assert_array_equal(read, array, strict=True)


@pytest.mark.parametrize("format", EXPORTS)
@pytest.mark.slow
def test_same_version_gives_the_same_bytes_and_a_split_s_name_stays_in_the_folder(stored, tmp_path, format):
    options = {"tokenizer": str(vocabularies.save_small_tokenizer(stored.root / "words"))} if format == "lm" else {}
    first, second = (contents(export(stored, format, tmp_path / name, **options)) for name in "ab")
    assert first == second
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    assert {*json.loads(first["layout.json"])["files"], "layout.json"} == first.keys()


def test_export_removes_only_its_own_stale_files(stored, tmp_path):
    export(stored, "jsonl", tmp_path, lines_per_file=1)
    (tmp_path / "train" / "mine-worker00-00000.jsonl.gz").write_text("mine")
    export(stored, "jsonl", tmp_path, prefix="new")
    assert sorted(path.name.split("-")[0] for path in tmp_path.glob("train/*")) == ["mine", "new"]
    (tmp_path / "layout.json").write_text('{"mine": true}')
    with pytest.raises(audiotok.AudiotokError, match="not written by audiotok"):
        export(stored, "dpo", tmp_path)


def test_failed_export_leaves_the_previous_one_whole(stored, tmp_path, monkeypatch):
    before = contents(export(stored, "npy", tmp_path))
    monkeypatch.setattr("audiotok.outputs.exports.npy_export._write_meta", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        export(stored, "npy", tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_appended_rows_cost_only_the_last_parts_and_an_unchanged_export_nothing(corpus):
    exports = [
        {"format": "jsonl", "to": "out/jsonl", "lines_per_file": 2, "prefix": "tts"},
        {"format": "parquet", "to": "out/parquet", "rows_per_file": 2},
        {"format": "jsonl", "to": "v{version}"},
    ]

    def night(clips):
        corpus.captioned(clips)
        written = [it["written"] for it in corpus.run(stages=DMEL, exports=exports)["exports"]]
        return written, {path.name: path.stat().st_mtime_ns for path in corpus.root.glob("out/**/*-0000*")}

    (_, before), (written, after) = night(3), night(5)
    assert [name for name in sorted(after) if after[name] == before.get(name)] == [
        "train-00000.parquet",
        "tts-worker00-00000.jsonl.gz",
    ]
    assert (written, night(5)) == ([True] * 3, ([False] * 3, after))
    assert [sum(map(len, lines_of(corpus.root / to / "train").values())) for to in ("v1", "v2", "out/jsonl")] == [
        3,
        5,
        5,
    ]
