"""Each release's own documented examples, scripts and built-in parts run on today's code, as they were written."""

import pkgutil
import re
import runpy
import sys

import numpy as np
import pytest
import torch

import audiotok
from audiotok.pipeline.recipe import load_recipe
from tests.support import vocabularies
from tests.support.corpus import computed, contents, run, voice
from tests.support.releases import FIRST_RELEASE, RELEASES, SECOND_RELEASE, code_blocks, unpacked
from tests.support.servers import ROOT


def execute(block, **given):
    """Run a block of the docs with the imports that the docs take for granted, and return its variables."""
    variables = {"audiotok": audiotok, "torch": torch, **given}
    exec(block, variables)
    return variables


def run_script(monkeypatch, path, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
    runpy.run_path(str(path), run_name="__main__")


@pytest.fixture
def here(corpus, monkeypatch):
    """Return a corpus whose folder is the current one, since the examples use relative paths."""
    monkeypatch.chdir(corpus.root)
    return corpus


@pytest.mark.parametrize("release", RELEASES)
def test_example_of_the_codec_functions(here, release, tiny_mimi, tiny_clap):
    for name, folder in {"kyutai/mimi": tiny_mimi, "laion/clap-htsat-unfused": tiny_clap}.items():
        (here.root / name).parent.mkdir()
        (here.root / name).symlink_to(folder)
    here.clip("a.mp3", 0.8)
    [block] = code_blocks(release, "codecs.md", "python")
    variables = execute(block)
    assert variables["tokens"].shape == (10, 8)
    assert variables["image"].shape == (256, 384)
    assert len(variables["sound"]) == len(variables["samples"])


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.slow
def test_examples_of_reading_a_version(here, release, tiny_clap):
    here.captioned(9)
    here.run(stages={"codec": {"model": "dmel"}, "clap": {"model": tiny_clap}}, splits={"train": 1})
    opening, streaming = code_blocks(release, "exports.md", "python")[:2]
    assert execute(opening)["clip"]["captions"] == ["caption of 0.wav"]
    assert execute(streaming)["batch"]["tokens"].dtype == torch.int64


@pytest.mark.parametrize("release", RELEASES)
def test_example_of_a_filter(corpus, release):
    [block] = code_blocks(release, "recipe.md", "python")
    (corpus.root / "my_filters.py").write_text(block)
    corpus.captioned(9)
    corpus.run(plugins=["my_filters.py"], filters={"max_letters_a_second": 50})
    assert list(corpus.reasons().values()) == ["max_letters_a_second"]


def test_examples_of_stages(corpus):
    for name, block in zip(("pitch", "words"), code_blocks(SECOND_RELEASE, "architecture.md", "python"), strict=True):
        (corpus.root / f"{name}.py").write_text(block)
    corpus.clip("tone.wav", samples=0.3 * np.sin(2 * np.pi * 220 * np.arange(16_000) / 16_000))
    corpus.name_clips(["tone.wav"])
    corpus.run(plugins=["pitch.py", "words.py"], stages={"pitch": {"floor_hz": 60}, "words": {}})
    [clip] = corpus.data()
    assert clip["pitch_hz"] == 220
    assert list(clip["words"]) == [3]


@pytest.mark.parametrize("release", RELEASES)
def test_recipes_are_valid_and_deployments_find_their_flow(tmp_path, release):
    root = unpacked(release)
    recipes = [path.read_text() for path in root.glob("deployments/**/*.yaml") if path.name != "prefect.yaml"]
    for page in (root / "README.md", *root.glob("docs/*.md")):
        recipes += re.findall(r"```yaml\n(store:.*?)```", page.read_text(), re.DOTALL)
    assert len(recipes) >= 5
    for recipe in recipes:
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert load_recipe(tmp_path / "recipe.yaml").stages

    entrypoints = re.findall(r"entrypoint: (\S+)", (root / "deployments" / "prefect.yaml").read_text())
    assert {pkgutil.resolve_name(entrypoint).name for entrypoint in entrypoints} == {"audiotok"}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.slow
def test_scripts_make_takes_and_train_on_the_mined_pairs(here, release, monkeypatch, capsys):
    root = unpacked(release)
    here.captioned(2)
    run_script(monkeypatch, root / "deployments/mining/degrade.py", "clips.csv", "takes")
    recipe = load_recipe(root / "deployments/mining/recipe.yaml")
    here.run(
        splits={"train": 1},
        pairs={"table": "takes/takes.csv", "mine": recipe.pairs[0].mine.model_dump(exclude_unset=True)},
        exports=[{"format": "dpo", "to": "dpo", "layout": "ragged"}],
    )
    run_script(monkeypatch, root / "examples/train_tiny.py", "store", "dpo")
    losses = [float(loss) for loss in re.findall(r"DPO, epoch \d+: loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0]


def test_example_of_decoding_a_model_s_ids(here):
    import pyarrow.parquet as pq

    tokenizer = vocabularies.save_small_tokenizer(here.root / "tokenizer")
    here.captioned(1)
    here.run(exports=[{"format": "lm", "tokenizer": tokenizer, "to": "out/lm"}])
    generated = pq.read_table("out/lm/train-00000.parquet")["input_ids"].to_pylist()
    spoken = execute(code_blocks(SECOND_RELEASE, "exports.md", "python")[2], generated=generated)["spoken"]
    np.testing.assert_array_equal(spoken.tokens, here.data()[0]["tokens"])
    assert (spoken.rate_hz, spoken.fault) == (16_000, None)
    assert len(spoken.samples) > 0


@pytest.mark.parametrize("language", ["python", "sh", "yaml"])
def test_released_walk_throughs_are_those_that_the_walk_through_tests_run(language):
    """Before you change a walk-through's code, make test_walkthroughs.py run the released text as well."""
    trailing_comment = re.compile(r" {2,}# .*")  # A comment does not run, so it may be reworded.
    current_page = trailing_comment.sub("", (ROOT / "docs/walkthroughs.md").read_text())
    released_blocks = [
        trailing_comment.sub("", block) for block in code_blocks(SECOND_RELEASE, "walkthroughs.md", language)
    ]
    assert len(released_blocks) >= 2
    if language in ("yaml", "python"):  # test_walkthroughs.py runs the first walk-through as it was released.
        released_blocks = released_blocks[1:]
    assert [block for block in released_blocks if block not in current_page] == []


EXPORT_FILES = {name: f"exports/{name}.py" for name in ("dpo", "jsonl", "npy", "parquet")}


@pytest.mark.parametrize(
    ("release", "export_files", "other_files"),
    [
        (FIRST_RELEASE, EXPORT_FILES, ["filters.py", "codecs/dmel.py", "codecs/pretrained.py"]),
        (
            SECOND_RELEASE,
            EXPORT_FILES | {"lm": "exports/lm/export.py"},
            ["filters/built_in.py", "codecs/pretrained.py"],
        ),
    ],
    ids=RELEASES,
)
@pytest.mark.slow
def test_release_s_own_exports_and_filters_work_as_plug_ins(corpus, tiny_clap, release, export_files, other_files):
    """The built-in parts were the examples that the author of a plug-in had, so they use all that a plug-in needs."""
    package = unpacked(release) / "audiotok"
    for name, path in export_files.items():
        registration = f"from audiotok.exports import EXPORTS\nEXPORTS['old_{name}'] = {name.title()}\n"
        (corpus.root / f"{name}.py").write_text((package / path).read_text() + registration)
    options = {"lm": {"tokenizer": vocabularies.save_small_tokenizer(corpus.root / "tokenizer")}}
    exports = [
        {"format": prefix + name, "to": f"{prefix}out/{name}", **options.get(name, {})}
        for name in export_files
        for prefix in ("", "old_")
    ]

    corpus.captioned(3)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "1.wav"]])
    corpus.run(
        plugins=[*(f"{name}.py" for name in export_files), *(package / path for path in other_files)],
        stages={"mel": {"x_res": 8}, "codec": {"model": "dmel"}, "clap": {"model": tiny_clap}},
        pairs={"table": "votes.csv"},
        exports=exports,
    )
    ours, theirs = contents(corpus.root / "out"), contents(corpus.root / "old_out")
    assert ours.keys() == theirs.keys()
    different = {name.rpartition("/")[2] for name in ours if ours[name] != theirs[name]}
    assert different <= {"layout.json", "README.md"}


@pytest.mark.slow
def test_release_s_own_stages_work_as_plug_ins(corpus, tiny_clap, tiny_whisper):
    settings = {
        "mel": {"x_res": 8},
        "codec": {"model": "dmel"},
        "clap": {"model": tiny_clap, "audio": True},
        "quality": {},
        "transcribe": {"model": tiny_whisper, "language": "en"},
    }
    for name in settings:
        source = (unpacked(SECOND_RELEASE) / "audiotok" / "stages" / f"{name}.py").read_text()
        (corpus.root / f"{name}.py").write_text(
            source.replace(f'register_stage("{name}"', f'register_stage("old_{name}"')
        )
    corpus.clip("0.wav", samples=voice("plug-in", 1.2))
    corpus.name_clips(["0.wav"])

    corpus.run(stages=settings)
    old_settings = {f"old_{name}": options for name, options in settings.items()}
    summary = run(corpus.recipe(store="old_store", plugins=[f"{name}.py" for name in settings], stages=old_settings))
    assert all(computed(summary).values())
    [ours], [theirs] = corpus.data(), audiotok.open_dataset(corpus.root / "old_store")
    np.testing.assert_equal(dict(theirs), dict(ours))


@pytest.mark.parametrize("release", RELEASES)
def test_release_s_own_codec_works_as_a_plug_in(corpus, release, monkeypatch):
    old_codec = runpy.run_path(str(unpacked(release) / "audiotok/codecs/dmel.py"))["DMel"]
    registry = pkgutil.resolve_name("audiotok.codecs:BY_MODEL_TYPE")
    monkeypatch.setitem(registry, "old_dmel", lambda checkpoint, settings: old_codec(settings))
    (model := corpus.root / "model").mkdir()
    (model / "config.json").write_text('{"model_type": "old_dmel"}')
    (model / "model.safetensors").write_bytes(b"")

    samples = [voice("codec", 0.5)]
    np.testing.assert_array_equal(
        audiotok.load_codec(model).encode(samples), audiotok.load_codec("dmel").encode(samples)
    )
