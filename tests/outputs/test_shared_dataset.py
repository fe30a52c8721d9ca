"""An export that is meant to be shared has the sound, a card with the user's fields, and no local path."""

import io
import json
import shutil

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from huggingface_hub import DatasetCard

import audiotok
from audiotok import AudiotokError
from audiotok.outputs.exports import parquet_export
from audiotok.pipeline.recipe import load_recipe
from tests.support.corpus import cli, contents, heard, sound
from tests.support.vocabularies import save_small_tokenizer

SHARED = {"format": "parquet", "to": "out", "embed_audio": True}
CARD = {
    "license": "cc-by-4.0",
    "language": ["en", "no"],
    "pretty_name": "Dogs: 🐕 #1\n---",
    "tags": ["speech, read", "audio"],
    "extra_gated_fields": {"Company": "text"},
    "null": True,
    "description": "# Dogs\n\nRecorded at home.",
}


def exported_rows(folder):
    return [row for path in sorted(folder.glob("*.parquet")) for row in pq.read_table(path).to_pylist()]


def samples_of(row):
    return soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")


@pytest.mark.usefixtures("quick_datasets")
def test_datasets_reads_each_clip_s_own_sound_after_the_corpus_is_gone(corpus, tmp_path_factory):
    corpus.clip("long.flac", 3, rate=22_050)
    corpus.clip("stereo.wav", samples=np.stack([sound("left"), sound("right")], 1))
    rows = [["long.flac", "one", 0.5, 1], ["stereo.wav", "two", "", ""], ["long.flac", "three", 2, 2.75]]
    corpus.table("clips.csv", "file_name,text,start,end", rows)
    corpus.run(exports=[SHARED])
    expected = [(heard(clip), clip["sample_rate"], clip["tokens"].tolist()) for clip in corpus.data()]
    copy = shutil.copytree(corpus.root / "out", tmp_path_factory.mktemp("elsewhere") / "out")
    shutil.rmtree(corpus.root)

    assert sorted(contents(copy)) == ["README.md", "layout.json", "train-00000.parquet"]
    data = datasets.load_dataset(str(copy), split="train")
    assert isinstance(data.features["audio"], datasets.Audio)
    assert not {"start_s", "end_s"} & set(data.features)
    undecoded = data.cast_column("audio", datasets.Audio(decode=False))
    for row, (samples, rate, tokens) in zip(undecoded, expected, strict=True):
        written, written_rate = samples_of(row)
        np.testing.assert_allclose(written, samples, atol=2**-15)
        assert (written_rate, row["tokens"]) == (rate, tokens)


def test_embedded_audio_has_the_recipe_s_loudness_and_reads_back_as_a_source(corpus):
    corpus.clip("a.wav", 1)
    corpus.table("clips.csv", "file_name,text,mood", [["a.wav", "a dog", "calm"]])
    source = {"table": "clips.csv", "constants": {"offset": 0.5, "path": "b.wav"}}
    corpus.run(sources=[source], loudness=-35, exports=[SHARED])
    [row] = exported_rows(corpus.root / "out")
    [clip] = corpus.data()
    assert clip["gain_db"] < -10
    np.testing.assert_allclose(samples_of(row)[0], heard(clip) * 10 ** (clip["gain_db"] / 20), atol=2**-15)

    corpus.run(sources=[{"table": "out/train-00000.parquet"}], store="again", stages={})
    [again] = audiotok.open_dataset(corpus.root / "again")
    assert (again["seconds"], again["captions"], again["mood"]) == (1, ["a dog"], "calm")


def test_no_local_path_is_left_in_a_shared_export(corpus, tiny_mimi, tiny_embedder):
    paths = [str(corpus.clip(f"{folder}/take.wav", 1)) for folder in ("a", "b")]
    cells = [
        {"raw": paths[0], "notes": {"stems": ["C:\\Users\\ann\\bass.wav"]}, "ipa": "/kæt/", "speaker": "~/ann.wav"},
        {"raw": "s3://private/x.mp3", "notes": None, "ipa": "/r/audio", "speaker": "bo"},
    ]
    lines = [
        json.dumps({"audio": path, "text": "hi", "reference": paths[0], **more})
        for path, more in zip(paths, cells, strict=True)
    ]
    (corpus.root / "clips.jsonl").write_text("\n".join(lines))
    stages = {"codec": {"model": tiny_mimi}, "speaker": {"model": tiny_embedder, "voices": {"ann": paths[0]}}}
    summary = corpus.run(sources=[{"table": "clips.jsonl"}], stages=stages, exports=[SHARED])

    rows = exported_rows(corpus.root / "out")
    everything = str(rows) + str(contents(corpus.root / "out"))
    for secret in (corpus.root.name, corpus.root.parent.name, "Users", "private", "~/ann"):
        assert secret not in everything
    assert len({row["id"] for row in rows}) == 2
    assert [(row["raw"], row["ipa"]) for row in rows] == [("take.wav", "/kæt/"), ("x.mp3", "/r/audio")]
    assert "reduced to file names: 2 in id, 1 in notes, 2 in raw" in summary["exports"][0]["warning"]


def test_files_with_audio_are_limited_in_size_and_only_changed_ones_are_written(corpus, monkeypatch):
    monkeypatch.setattr(parquet_export, "MAX_FILE_AUDIO_BYTES", 30_000)
    corpus.captioned(5)
    corpus.run(exports=[SHARED])
    parts = sorted(corpus.root.glob("out/*.parquet"))
    assert [pq.read_metadata(part).num_rows for part in parts] == [2, 2, 1]
    before = parts[0].stat().st_mtime_ns
    corpus.clip("4.wav", samples=sound("another"))
    corpus.run(exports=[SHARED | {"card": {"license": "mit"}}])
    assert parts[0].stat().st_mtime_ns == before
    np.testing.assert_allclose(samples_of(exported_rows(corpus.root / "out")[4])[0], sound("another"), atol=2**-14)

    (corpus.root / "0.wav").unlink()
    with pytest.raises(AudiotokError, match=r"0\.wav has gone"):
        cli("export", corpus.store, "--format", "parquet", "--to", corpus.root / "b", "--option", "embed_audio=true")


@pytest.mark.usefixtures("quick_datasets")
@pytest.mark.parametrize(
    "export",
    [{"format": "parquet"}, {"format": "lm"}, {"format": "audio"}, {"format": "audio", "layout": "webdataset"}],
    ids=str,
)
def test_hub_s_client_reads_the_card_s_fields_and_datasets_still_finds_the_rows(corpus, export):
    corpus.captioned(2)
    if export["format"] == "lm":
        export = export | {"tokenizer": save_small_tokenizer(corpus.root / "words")}
    corpus.run(exports=[export | {"to": "out", "card": CARD}])
    card = DatasetCard.load(corpus.root / "out/README.md")
    fields = card.data.to_dict()
    expected = {key: CARD[key] for key in CARD if key != "description"} | {
        "tags": ["audio", "audiotok", "speech, read"]
    }
    assert {key: fields[key] for key in expected} == expected
    assert card.text.strip().startswith(CARD["description"])
    builder = datasets.load_dataset_builder(str(corpus.root / "out"))
    assert list(builder.config.data_files) == ["train"]


def test_licence_that_was_added_by_hand_is_kept_and_the_error_names_the_option(corpus):
    corpus.captioned(2)
    export = {"format": "parquet", "to": "out"}
    corpus.run(exports=[export])
    readme = corpus.root / "out/README.md"
    readme.write_text(edited := readme.read_text().replace("tags:", "license: mit\ntags:"))
    with pytest.raises(AudiotokError, match="set the export's `card`"):
        corpus.run(exports=[export])
    assert readme.read_text() == edited

    readme.unlink()
    cli("export", corpus.store, "--format", "parquet", "--to", readme.parent, "--option", "card={license: mit}")
    assert not corpus.run(exports=[export | {"card": {"license": "mit"}}])["exports"][0]["written"]
    assert DatasetCard.load(readme).data.license == "mit"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"card": {"licence": "mit"}}, "ignores 'licence'; write 'license'"),
        ({"card": {"Languages": ["en"]}}, "write 'language'"),
        ({"card": {"license": "CC BY 4.0"}}, "would refuse 'CC BY 4.0'"),
        ({"card": {"language": "en, fr"}}, "would refuse 'en, fr'"),
        ({"card": {"configs": []}}, "the export writes it"),
        ({"card": {}}, "give a field"),
        ({"card": "mit"}, "card"),
        ({"format": "audio", "layout": "piper", "card": {"license": "mit"}}, "of no use in the piper layout"),
        ({"format": "jsonl", "card": {"license": "mit"}}, "unknown key 'card'"),
    ],
)
def test_card_that_would_have_no_effect_is_refused(corpus, options, message):
    with pytest.raises(AudiotokError, match=message):
        load_recipe(corpus.recipe(exports=[{"format": "parquet", "to": "out"} | options]))
