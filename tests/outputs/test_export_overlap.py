"""An export never deletes what the run reads, and no source takes an export for new input."""

import pytest

from audiotok import AudiotokError
from tests.support.corpus import cli, contents, run
from tests.support.vocabularies import save_small_tokenizer

READS_IT = "Export to a folder that the recipe does not read"


def audio(to="out", **options):
    return {"format": "audio", "to": to, **options}


@pytest.fixture
def exported(corpus):
    corpus.captioned(2)
    corpus.run(stages={}, exports=[audio(), audio("tars", layout="webdataset")])
    clips = sorted(path.name for path in corpus.root.glob("out/train/*.wav"))
    corpus.table("copied.csv", "path,text", [[f"out/train/{name}", "a"] for name in clips])
    (corpus.root / "link").symlink_to("out")
    (corpus.root / "picked").mkdir()
    (corpus.root / "picked/best.wav").symlink_to(corpus.root / "out/train" / clips[0])
    return corpus


@pytest.mark.parametrize(
    ("source", "export"),
    [
        ({"table": "out/*/metadata.jsonl"}, audio()),
        ({"table": "out/train/metadata.jsonl"}, audio("link")),
        ({"table": "link/train/metadata.jsonl"}, audio()),
        ({"table": "tars/*.tar"}, audio("tars", layout="webdataset")),
        ({"audio": "out/train"}, audio()),
        ({"table": "copied.csv"}, audio()),
        ({"audio": "picked"}, audio()),
        ({"table": "copied.csv"}, {"format": "parquet", "to": "out/train"}),
    ],
)
@pytest.mark.slow
def test_export_whose_folder_holds_its_own_source_is_refused(exported, source, export):
    before = [contents(exported.root / folder) for folder in ("out", "tars")]
    with pytest.raises(AudiotokError, match=READS_IT):
        exported.run(store="again", stages={}, sources=[source], exports=[export])
    assert [contents(exported.root / folder) for folder in ("out", "tars")] == before


def test_export_command_spares_the_audio_of_the_version(exported):
    run(exported.recipe(store="again", stages={}, sources=[{"table": "copied.csv"}]))
    before = contents(exported.root / "out")
    with pytest.raises(AudiotokError, match=READS_IT):
        cli("export", exported.root / "again", "--format", "audio", "--to", exported.root / "out")
    assert contents(exported.root / "out") == before


@pytest.mark.parametrize(
    ("source", "export"),
    [
        ({"audio": "data/**/*.wav"}, audio("data/out")),
        ({"audio": "data"}, audio("data/v{version}", audio_format="flac")),
        ({"table": "data/**/*.csv"}, audio("data/out", layout="ljspeech")),
        ({"table": "data/**/*.parquet"}, {"format": "parquet", "to": "data/out"}),
    ],
)
def test_source_that_would_find_the_export_tomorrow_is_refused_today(corpus, source, export):
    corpus.clip("data/a.wav")
    with pytest.raises(AudiotokError, match="which is read as a source"):
        corpus.run(sources=[source], exports=[export])
    assert not corpus.store.exists()


def test_lm_export_spares_its_own_tokenizer_and_a_plug_in(corpus):
    corpus.captioned(1)
    save_small_tokenizer(corpus.root / "out/tokenizer")
    (corpus.root / "out/own.py").write_text("")
    with pytest.raises(AudiotokError, match=READS_IT):
        corpus.run(exports=[{"format": "lm", "tokenizer": "out/tokenizer", "to": "out"}])
    with pytest.raises(AudiotokError, match=READS_IT):
        corpus.run(plugins="out/own.py", exports=[{"format": "jsonl", "to": "out"}])


@pytest.mark.parametrize(
    ("source", "export"),
    [
        ({"audio": "data"}, {"format": "jsonl", "to": "data/out"}),
        ({"audio": "data/*.wav"}, audio("data/out")),
        ({"audio": "data"}, audio("data-out")),
        ({"audio": "data"}, audio(".")),
    ],
)
@pytest.mark.slow
def test_export_beside_a_source_that_cannot_find_it_is_written(corpus, source, export):
    corpus.clip("data/a.wav")
    (corpus.root / "data/a.txt").write_text("a")
    nights = [corpus.run(sources=[source], exports=[export]) for _ in range(2)]
    assert [(night["clips"], night["exports"][0]["written"]) for night in nights] == [(1, True), (1, False)]
