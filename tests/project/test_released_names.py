"""The modules, names and signatures of earlier releases still work."""

import ast
import importlib
import importlib.util
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import audiotok
from audiotok.audio.references import AudioRef
from audiotok.models.codecs.base import CodecSettings
from audiotok.moved_names import MOVED_MODULES, RENAMED
from tests.support.corpus import sound
from tests.support.releases import RELEASES, SECOND_RELEASE, parsed_modules

# These served only audiotok's own internals, which now work another way. No doc, example or plug-in used them.
REMOVED = {
    "audiotok.flows.local.end_with_us",
    "audiotok.ingest.step.each_partition",
    "audiotok.ingest.step.each_round",
    "audiotok.probe.slicing.in_slices",
}
# A module's logger and its type variables are no part of any interface.
INCIDENTAL_NAMES = {"log", "app", "P", "R", "T"}

# The classes that a plug-in derives from or is handed, or that a public function returns, by their released paths.
PUBLIC_CLASSES = {
    "audio.blocks": ["Block"],
    "audio.references": ["AudioRef"],
    "codecs.base": ["Codec", "ClipByClip", "CodecSettings", "Geometry"],
    "dataset.loader": ["Stream"],
    "dataset.reader": ["Dataset"],
    "embedders": ["Embedder"],
    "errors": ["BadInput"],
    "exports.base": ["Export"],
    "exports.dpo_reader": ["Pairs"],
    "exports.folder": ["Folder"],
    "exports.lm.speaking": ["Spoken"],
    "exports.tokens": ["TokenExport"],
    "models.checkpoints": ["Checkpoint", "Pins"],
    "stages.base": ["Stage", "AudioStage", "ClipStage", "StageSettings"],
    "store.arrays": ["Arrays"],
    "store.columns": ["Column"],
    "store.shards": ["RowReader"],
    "store.versions": ["Version"],
}


def can_import_here(module_name):
    """Return False for the GPU kernels where Triton, which is built only for Linux, is not installed."""
    return ".kernels." not in module_name or importlib.util.find_spec("triton") is not None


def public_definitions(body):
    """Return the statements of a module or class that define a public name, by that name."""
    definitions = {}
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                definitions |= {part.id: node for part in ast.walk(target) if isinstance(part, ast.Name)}
    return {name: node for name, node in definitions.items() if not name.startswith("_")}


def assert_takes_released_arguments(released, current):
    """Check that every call which fitted the released function's signature also fits the current one."""
    positional = [argument.arg for argument in released.args.args if argument.arg not in ("self", "cls")]
    keyword_only = [argument.arg for argument in released.args.kwonlyargs]
    parameters = {
        name: parameter for name, parameter in inspect.signature(current).parameters.items() if name != "self"
    }
    assert list(parameters)[: len(positional)] == positional, released.name
    assert set(keyword_only) <= set(parameters), released.name

    required = set(positional[: len(positional) - len(released.args.defaults)]) | set(keyword_only)
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        assert is_variadic or name in required or parameter.default is not parameter.empty, (released.name, name)


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_module_imports(release):
    names = [name for name in parsed_modules(release) if can_import_here(name)]
    assert len(names) > 100
    for name in names:
        assert importlib.import_module(name).__name__ == name


def test_every_public_name_of_the_latest_release_is_still_in_its_module():
    missing = set()
    for module_name, tree in parsed_modules(SECOND_RELEASE).items():
        if can_import_here(module_name) and module_name != "audiotok.moved":
            module = importlib.import_module(module_name)
            names = public_definitions(tree.body).keys() - INCIDENTAL_NAMES
            missing |= {f"{module_name}.{name}" for name in names if not hasattr(module, name)}
    assert missing == REMOVED


def test_every_line_of_the_forwarding_tables_leads_somewhere():
    for released_path in filter(can_import_here, {*MOVED_MODULES, *RENAMED}):
        module = importlib.import_module(f"audiotok.{released_path}")
        for name in RENAMED.get(released_path, {}):
            assert hasattr(module, name), (released_path, name)


@pytest.mark.parametrize("release", RELEASES)
def test_public_functions_take_their_released_arguments(release):
    modules = parsed_modules(release)
    imports = [node for node in ast.walk(modules["audiotok"]) if isinstance(node, ast.ImportFrom)]
    checked = 0
    for node in imports:
        for name in {alias.name for alias in node.names} & set(audiotok.__all__):
            released = public_definitions(modules[node.module].body).get(name)
            assert getattr(importlib.import_module(node.module), name) is getattr(audiotok, name)
            if isinstance(released, ast.FunctionDef):
                assert_takes_released_arguments(released, getattr(audiotok, name))
                checked += 1
    assert checked >= 10


@pytest.mark.parametrize("module_path", PUBLIC_CLASSES)
def test_classes_that_plug_ins_use_keep_their_members(module_path):
    module_name = f"audiotok.{module_path}"
    released_classes = public_definitions(parsed_modules(SECOND_RELEASE)[module_name].body)
    for class_name in PUBLIC_CLASSES[module_path]:
        current = getattr(importlib.import_module(module_name), class_name)
        annotated = {name for base in current.__mro__ for name in vars(base).get("__annotations__", {})}
        for name, released in public_definitions(released_classes[class_name].body).items():
            assert name in annotated or hasattr(current, name), (class_name, name)
            if isinstance(released, ast.FunctionDef) and inspect.isfunction(getattr(current, name, None)):
                assert_takes_released_arguments(released, getattr(current, name))


def test_released_path_gives_the_same_object_as_the_new_one():
    from audiotok.codecs import BY_MODEL_TYPE
    from audiotok.compute.computer import Computer

    from audiotok.models import codecs
    from audiotok.runtime.stage_runner import StageRunner

    assert Computer is StageRunner
    assert BY_MODEL_TYPE is codecs.BY_MODEL_TYPE
    assert pickle.loads(b"caudiotok.compute.computer\nComputer\n.") is StageRunner


def test_patch_through_a_released_path_takes_effect_and_is_undone(monkeypatch):
    from audiotok.runtime import stage_inputs

    usual = stage_inputs.MIN_BATCH_SIZE
    with monkeypatch.context() as patch:
        patch.setattr("audiotok.compute.inputs.SMALL_BATCH", usual + 1)
        assert usual + 1 == stage_inputs.MIN_BATCH_SIZE
    assert usual == stage_inputs.MIN_BATCH_SIZE


def test_renamed_attribute_answers_to_its_released_name():
    reference = AudioRef("/a.wav", (44, "etag"))
    assert reference.stamp == reference.stat == (44, "etag")


def test_name_that_no_release_had_is_an_error():
    with pytest.raises(ImportError):
        from audiotok.compute.computer import Abacus  # noqa: F401
    with pytest.raises(ImportError):
        from audiotok.io.files import abacus  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import audiotok.compute.abacus  # noqa: F401


def test_released_packages_are_attributes_of_audiotok_and_allow_a_star_import():
    script = """
import audiotok
assert "dpo" in audiotok.exports.EXPORTS and audiotok.exports.base.Export
from audiotok.files import *
assert read_note and read_json
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_codec_that_overrides_the_first_release_s_hear_gets_its_own_resampling():
    class Quieter(type(audiotok.load_codec("dmel"))):
        def hear(self, blocks):
            return (samples / 2 for samples in super().hear(blocks))

    samples = sound("loud", rate=8000)
    quieter = Quieter(CodecSettings(model="dmel"))
    assert not quieter.resamples_plainly
    expected = audiotok.load_codec("dmel").encode([samples / 2], rate=8000)
    np.testing.assert_array_equal(quieter.encode([samples], rate=8000), expected)
