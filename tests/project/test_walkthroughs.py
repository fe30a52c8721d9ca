"""Run the blocks of docs/walkthroughs.md as they stand, with a small model in a folder of each real one's name."""

import re
import shlex
from contextlib import ExitStack

import numpy as np
import pytest
import soundfile
import transformers

import audiotok
from audiotok.models.onnx_models import find_onnx_model
from audiotok.pipeline.recipe import load_recipe
from audiotok.steps.cut.turn_stages import DEFAULT_SEGMENTATION_MODEL
from tests.support import vocabularies
from tests.support.conversations import trimmed_sentences
from tests.support.corpus import DATA, cli, needs_data, voice
from tests.support.language_models import llama, lm, rows
from tests.support.releases import SECOND_RELEASE, unpacked
from tests.support.servers import ROOT, command
from tests.support.shared_server import serving
from tests.support.speaker_graphs import real_embedder, real_graph
from tests.support.spoiling import with_noise
from tests.support.transcription import transcriber


@pytest.fixture(scope="module")
def tiny_orpheus(tmp_path_factory):
    folder = vocabularies.save_orpheus_tokenizer(tmp_path_factory.mktemp("tiny-orpheus"))
    llama(156_939).save_pretrained(folder)
    return folder


@pytest.fixture
def walk(corpus, server, monkeypatch, request):
    def through(title, root=ROOT, **models):
        monkeypatch.chdir(corpus.root)
        for fixture, name in models.items():
            (corpus.root / name).parent.mkdir()
            (corpus.root / name).symlink_to(request.getfixturevalue(fixture))
        sections = (root / "docs/walkthroughs.md").read_text().split("\n## ")
        [section] = (text for text in sections if text.startswith(title))
        with ExitStack() as stack:
            for language, block in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
                if language == "yaml":
                    corpus.recipe_path.write_text(block)
                elif language == "python":
                    exec(block, {})
                for line in block.splitlines() if language == "sh" else ():
                    type_in(stack, *shlex.split(line, comments=True))

    def type_in(stack, program, *arguments):
        if arguments[0] == "serve":
            stack.enter_context(serving(server, *arguments[1:]))
        elif program == "audiotok":
            cli(*arguments)
        else:
            assert command(program, *arguments).returncode == 0

    return through


SPEECH_MODELS = {
    "tiny_whisper": "openai/whisper-large-v3-turbo",
    "tiny_snac": "hubertsiuzdak/snac_24khz",
    "tiny_orpheus": "unsloth/orpheus-3b-0.1-ft",
}


@needs_data
def test_from_a_podcast_to_an_orpheus_dataset_of_one_host(corpus, walk, monkeypatch):
    real_graph(DEFAULT_SEGMENTATION_MODEL)
    embedder = str(real_embedder())
    monkeypatch.setattr("audiotok.stages.speaker.find_onnx_model", lambda *_: find_onnx_model(embedder, None, ""))
    tara = audiotok.read_audio(DATA / "corpora/sonnet/sonnet001.mp3", 16_000)[0]
    [leo, *_] = trimmed_sentences(DATA / "speech", ["3005"])["3005"]
    corpus.clip("voices/tara.wav", samples=tara[20 * 16_000 : 30 * 16_000])
    corpus.clip("podcast/episode-1.flac", samples=np.concatenate([leo, tara[40_000 : 15 * 16_000]]))
    walk("From a podcast", **SPEECH_MODELS)
    assert {(clip["speaker"], clip["model_labelled"]) for clip in corpus.data()} == {("tara", True)}
    assert min(clip["start_s"] for clip in corpus.data()) > len(leo) / 16_000 - 0.3
    assert corpus.data().rejects()["detail"][0].startswith("speaker is 'voice-")
    assert 1 < soundfile.info(corpus.root / "heard.wav").duration <= corpus.data()[0]["seconds"] + 0.1
    assert list(corpus.root.glob("tuned/checkpoint-1/model.safetensors"))
    assert len({len(row["input_ids"]) for row in rows(corpus, "out/lm")}) == 2  # so that one batch needed padding


@pytest.mark.slow
@pytest.mark.usefixtures("quick_datasets")
def test_trainer_code_also_takes_the_generic_preset_and_rows_of_many_lengths(corpus, monkeypatch):
    monkeypatch.chdir(corpus.root)
    base_model = corpus.root / SPEECH_MODELS["tiny_orpheus"]
    llama(258).save_pretrained(vocabularies.save_small_tokenizer(base_model))
    corpus.captioned(6)
    corpus.run(stages={"codec": {"model": "dmel", "codebooks": 2}}, exports=[lm(base_model, "out/lm")])
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/walkthroughs.md").read_text(), re.DOTALL)
    exec(blocks[0], variables := {})

    batch = variables["collator"]([variables["data"].remove_columns("id")[index] for index in (0, 5)])
    is_padding = batch["attention_mask"] == 0
    assert is_padding.any()
    assert ((batch["labels"] == -100) == is_padding).all()
    tuned = transformers.AutoModelForCausalLM.from_pretrained("tuned/checkpoint-2")
    assert tuned(**batch).loss.isfinite()
    assert len(transformers.AutoTokenizer.from_pretrained("tuned/checkpoint-2")) == tuned.config.vocab_size > 258


@needs_data
def test_released_walk_through_from_raw_recordings_to_an_orpheus_dataset(corpus, walk):
    samples, rate = audiotok.read_audio(DATA / "corpora/sonnet/sonnet001.mp3")
    corpus.clip("recordings/tara/episode-1.flac", samples=samples[round(2.5 * rate) : 15 * rate], rate=rate)
    walk("From raw recordings", unpacked(SECOND_RELEASE), **SPEECH_MODELS)
    assert [(clip["speaker"], clip["model_labelled"]) for clip in corpus.data()] == [("tara", True)] * 2
    assert 1 < soundfile.info(corpus.root / "heard.wav").duration <= corpus.data()[0]["seconds"] + 0.1
    assert list(corpus.root.glob("tuned/checkpoint-2/model.safetensors"))


def test_from_a_downloaded_corpus_to_tokens_every_night(corpus, walk, capsys):
    for split, speaker in (("train-clean-100", 19), ("test-clean", 26)):
        path = corpus.clip(f"LibriSpeech/{split}/{speaker}/198/{speaker}-198-0000.flac", 1.2)
        path.with_name(f"{speaker}-198.trans.txt").write_text(f"{speaker}-198-0000 CHAPTER ONE\n")
    walk("From a downloaded corpus", tiny_mimi="kyutai/mimi")
    assert capsys.readouterr().out.endswith("1 (15, 8)\n")
    assert sorted(it.name for it in corpus.root.glob("out/tokens/*.parquet")) == [
        "test-00000.parquet",
        "train-00000.parquet",
    ]


@pytest.mark.usefixtures("quick_datasets")
def test_from_a_model_s_takes_to_dpo_pairs(corpus, walk, tiny_whisper):
    clean = audiotok.read_audio(corpus.clip("clean.wav", samples=voice("take", 1.2)))[0]
    corpus.clip("noisy.wav", samples=with_noise(clean))
    [said] = transcriber(tiny_whisper, "en").transcribe([[clean]])
    corpus.table("takes.csv", "audio,prompt", [["noisy.wav", said.text], ["clean.wav", said.text]])
    walk("From a model's takes", **SPEECH_MODELS)
    [pair] = corpus.data()._version.rows("pairs")
    assert pair["chosen"]["name"] == "clean.wav"
    assert list(corpus.root.glob("tuned/checkpoint-1/model.safetensors"))


def test_every_whole_recipe_in_the_docs_is_valid(tmp_path):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    recipes = [it for page in pages for it in re.findall(r"```yaml\n(store:.*?)```", page.read_text(), re.DOTALL)]
    assert len(recipes) >= 5
    for recipe in recipes:
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert load_recipe(tmp_path / "recipe.yaml").stages
