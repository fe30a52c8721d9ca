"""The code keeps its layers, and its rules for names."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict

import audiotok
from tests.support.servers import ROOT

# Each part may import only those before it.
LAYERS = [
    *("version", "moved_names", "moved", "errors", "io", "recipe", "audio", "store", "models", "stages", "runtime"),
    *("ingest", "steps", "outputs", "pipeline", "tasks", "flows", "cli"),
]


def modules():
    paths = [path for folder in ("audiotok", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")]
    named = {".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("audiotok."): path for path in paths}
    return {name.removesuffix(".__init__"): path for name, path in named.items() if not name.startswith("__")}


def syntax_nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    for node in syntax_nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, among):
    return max((it for it in among if f"{name}.".startswith(f"{it}.")), key=len)


def test_imports_go_one_way_and_make_no_circle():
    known, graph = modules(), {}
    assert len(known) > 100
    for module, path in known.items():
        names = list(imports(path))
        graph[module] = {within(it.removeprefix("audiotok."), known) for it in names if it.startswith("audiotok.")}
        for imported in graph[module]:
            assert LAYERS.index(within(imported, LAYERS)) <= LAYERS.index(within(module, LAYERS)), (module, imported)
        packages = {name.split(".")[0] for name in names}
        assert not packages & {"diffusers", "librosa"}, module
        assert "prefect" not in packages or module.startswith(("tasks", "flows")), module
    graphlib.TopologicalSorter(graph).prepare()


def test_root_of_the_package_holds_next_to_nothing():
    assert sorted(path.stem for path in ROOT.glob("audiotok/*.py")) == [
        "__init__",
        "__main__",
        "errors",
        "moved",
        "moved_names",
        "version",
    ]


def test_no_module_imports_a_built_in_stage_but_for_its_functions():
    stages = {name for name, path in modules().items() if "\n@register_stage(" in path.read_text()}
    assert stages == {f"stages.{name}" for name in ("mel", "codec", "clap", "quality", "speaker", "transcribe")}
    users = {name for name, path in modules().items() for it in imports(path) if it[9:].rpartition(".")[0] in stages}
    assert users == {"outputs.report.samples"}  # which draws a picture of a clip


def test_no_class_name_is_defined_twice():
    defined_in = defaultdict(list)
    for module, path in modules().items():
        for node in syntax_nodes(path):
            if isinstance(node, ast.ClassDef):
                defined_in[node.name].append(module)
    assert {name: places for name, places in defined_in.items() if len(places) > 1} == {}


def test_no_variable_is_named_it():
    found = []
    for module, path in modules().items():
        for node in syntax_nodes(path):
            is_variable = isinstance(node, ast.Name) and node.id == "it"
            is_parameter = isinstance(node, ast.arg) and node.arg == "it"
            if is_variable or is_parameter:
                found.append(f"{module}:{node.lineno}")
    assert found == []


def test_no_file_is_named_step():
    assert [module for module, path in modules().items() if path.name == "step.py"] == []


def test_no_file_imports_a_test_file():
    paths = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    assert len(paths) > 50
    for path in paths:
        from_tests = [name for name in imports(path) if name.startswith("tests.")]
        assert all(name.startswith("tests.support.") for name in from_tests), path


def test_dir_lists_the_public_names():
    assert dir(audiotok) == sorted(audiotok.__all__)
    assert all(callable(getattr(audiotok, name)) for name in dir(audiotok))


def test_planning_and_reading_import_neither_torch_nor_prefect():
    script = (
        "import sys, audiotok; audiotok.plan, audiotok.open_dataset; print({'torch', 'prefect'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
