"""A wrong recipe, table or model is one clear message before any work starts."""

import json
import shutil

import pytest

from audiotok import AudiotokError
from audiotok.ingest.open_sources import name_sources
from audiotok.models.checkpoints import ModelPins, find_checkpoint
from audiotok.pipeline.recipe import load_recipe
from audiotok.pipeline.run import Run
from audiotok.runtime.workers.base import InProcessWorkers
from tests.support.corpus import Corpus, from_hub, plan
from tests.support.servers import ROOT, command


@pytest.fixture
def corpus(tmp_path):
    corpus = Corpus(tmp_path)
    corpus.captioned(1)
    return corpus


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"filter": {}}, "unknown key 'filter'; the nearest known one is 'filters'"),
        ({"stages": {"codec": {"codebook": 8}}}, "stages.codec: unknown key 'codebook'.*'codebooks'"),
        ({"sources": [{"tabel": "a"}]}, r"sources\[0\]: unknown key 'tabel'.*'table'"),
        ({"sources": ["clips.csv"]}, r"sources\[0\]: should hold keys and values"),
        ({"filters": {"min_second": 1}}, "'min_second'.*'min_seconds'"),
        ({"filters": {"min_seconds": "long"}}, "min_seconds: Input should be a valid number"),
        ({"filters": {"min_seconds": 3, "max_seconds": 2}}, "min_seconds is over"),
        ({"filters": {"where": {"colour": "red"}}}, "no source has a column 'colour'"),
        ({"filters": {"min_clap_score": 0.3}}, "audio: true"),
        ({"pairs": {"mine": {}}}, "audio: true"),
        ({"pairs": {"mine": {"by": "colour"}}}, "no source has a column 'colour'"),
        ({"stages": {"codek": {}}}, "unknown key 'codek'.*'codec'.*needs a `kind`"),
        ({"stages": {"mine": {"kind": "codek"}}}, "unknown key 'codek'.*'codec'"),
        ({"stages": {"pairs": {"kind": "mel"}}}, "cannot be named 'pairs'"),
        ({"stages": {"a b": {"kind": "mel"}}}, "cannot be named 'a b'"),
        ({"stages": {"Mel": {"kind": "mel"}, "mel": {}}}, "Two stages would be named mel"),
        ({"exports": [{"format": "jsonl", "to": "a", "prefx": "b"}]}, r"exports\[0\]: unknown key 'prefx'"),
        ({"exports": [{"format": "tar", "to": "a"}]}, "should be one of audio, dpo, lm, npy"),
        ({"exports": [{"format": "dpo", "to": "a"}]}, "dpo export needs `pairs`"),
        ({"exports": [{"format": "jsonl", "to": "a"}, {"format": "parquet", "to": "a/"}]}, "same `to`"),
        ({"splits": {"train": 0.5, "val": 0.1}}, "add up to 0.6"),
        ({"store": None}, "store: this key is required"),
        ({"store": "clips.csv"}, "is a file"),
        ({"sources": None}, "give `sources`"),
        ({"plugins": "gone.py"}, r"gone\.py failed"),
        ({"sources": [{"table": "gone.csv"}]}, r"no table at .*gone\.csv"),
        ({"sources": [{"table": "clips.csv", "audio": "gone"}]}, "no folder of audio"),
        ({"sources": [{"table": "clips.csv", "encoding": "klingon"}]}, "no encoding 'klingon'"),
        ({"sources": [{"table": "clips.csv", "columns": {"text": "words"}}]}, r"'words' \(found: file_name, text\)"),
        ({"sources": [{"table": "clips.csv", "name": "a"}] * 2}, "Two sources are named 'a'"),
        ({"sources": [{"table": "clips.csv", "window_seconds": 5}]}, "has captions"),
        ({"pairs": {"table": "clips.csv"}}, "no chosen and rejected columns"),
        ({"stages": {"codec": {"model": "./gone"}}}, "gone is not a model's folder"),
        ({"stages": {"codec": {"model": "dmel", "codebooks": 81}}}, "has 1 to 80"),
    ],
)
def test_wrong_recipe_is_named_before_anything_is_written(corpus, keys, message):
    with pytest.raises(AudiotokError, match=message):
        Run(corpus.recipe(**keys))
    assert not corpus.store.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("store: a\nstore: b", "line 2.*duplicate"), ("store: a\n\tsources: []", "line 2"), ("- a", "keys and values")],
)
def test_wrong_yaml_is_named(corpus, text, message):
    corpus.recipe_path.write_text(text)
    with pytest.raises(AudiotokError, match=message):
        load_recipe(corpus.recipe_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipe_as_people_type_it(corpus, encoding):
    text = "store: store\nsources:\n  table: é.csv\n  split: 2024\n  constants: {lang: no}\nfilters:\nstages:\n  mel:\n"
    corpus.recipe_path.write_text(text, encoding, newline="\r\n")
    recipe = load_recipe(corpus.recipe_path)
    [source] = recipe.sources
    assert (source.table, source.split, source.constants) == (str(corpus.root / "é.csv"), "2024", {"lang": "no"})
    assert (recipe.stages.mel.x_res, recipe.stages.codec) == (384, None)


def test_later_sources_give_way_in_their_default_names(corpus):
    tables = ["speech/metadata.csv", "sounds/metadata.csv", "sounds/metadata.csv"]
    recipe = load_recipe(corpus.recipe(sources=[{"table": table} for table in tables]))
    assert list(name_sources(recipe.sources)) == ["metadata", "sounds-metadata", "metadata-2"]


def test_model_that_is_wrong_or_damaged_is_refused_before_any_work(corpus, tiny_mimi, tiny_clap):
    damaged = shutil.copytree(tiny_mimi, corpus.root / "damaged")
    (damaged / "model.safetensors").write_bytes((tiny_mimi / "model.safetensors").read_bytes()[:5000])
    for stages, message in (
        ({"codec": {"model": tiny_clap}}, "is a clap model"),
        ({"clap": {"model": tiny_mimi}}, "is a mimi model"),
        ({"codec": {"model": damaged}}, "damaged"),
    ):
        with pytest.raises(AudiotokError, match=message):
            Run(corpus.recipe(stages=stages), workers=InProcessWorkers())
    assert not corpus.store.exists()


def test_model_that_the_hub_cannot_give_never_falls_back(corpus, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(AudiotokError, match="does not serve audiotok/absent"):
        plan(corpus.recipe(stages={"codec": {"model": "audiotok/absent"}}))


@pytest.mark.download
def test_store_stays_on_its_first_commit_and_then_needs_no_hub(tmp_path, monkeypatch):
    name = "google-t5/t5-small"
    commit = from_hub(name).name
    pins = ModelPins(str(tmp_path))
    first = pins.find("clap", name, None, find_checkpoint)
    pins.save()
    assert [json.loads(pin.read_text())["commit"] for pin in tmp_path.glob("*.json")] == [commit]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, revision: 1 / 0)
    assert ModelPins(str(tmp_path)).find("clap", name, None, find_checkpoint) == first
    with pytest.raises(ZeroDivisionError):
        ModelPins(str(tmp_path)).find("clap", name, "another", find_checkpoint)


def test_changed_weights_in_a_folder_are_another_model(tiny_mimi, tmp_path):
    weights = shutil.copytree(tiny_mimi, tmp_path / "mimi") / "model.safetensors"
    digests = set()
    for last_byte in (b"\0", b"\1"):
        weights.write_bytes(weights.read_bytes()[:-1] + last_byte)
        pins = ModelPins(str(tmp_path / "pins"))
        digests.add(pins.find("codec", str(weights.parent), None, find_checkpoint).digest)
        pins.save()
    assert len(digests) == 2


def test_example_recipes_are_valid():
    examples = [path for path in ROOT.glob("deployments/**/*.yaml") if "\nstore:" in path.read_text()]
    assert len(examples) >= 5
    assert all(load_recipe(path).exports for path in examples)


def test_stage_s_own_filter_is_known_to_a_process_that_has_loaded_no_stage():
    recipe = {"store": "s", "sources": {"audio": "a"}, "filters": {"min_clap_score": 0}}
    done = command(
        "python", "-c", f"from audiotok.pipeline.recipe import load_recipe; print(load_recipe({recipe}).filters)"
    )
    assert done.stdout == "{'min_clap_score': 0.0}\n", done.stderr


def test_recipe_that_a_script_wrote_as_json_keeps_its_emoji_and_rare_letters(corpus):
    source = {"table": "𠮷野家.csv", "name": "clips", "constants": {"mood 🎭": "🐕"}}
    [loaded] = load_recipe(corpus.recipe(sources=[source])).sources
    assert (loaded.table, loaded.constants) == (str(corpus.root / source["table"]), source["constants"])
