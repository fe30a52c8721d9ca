"""The shape of the code, and of what gets installed."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.servers import ROOT

LAYERS = ["audiotok.cli", "audiotok.flows", "audiotok.tasks", "audiotok"]  # each may import only those after it


def layer(module):
    return next(at for at, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_from_cli_to_flows_to_tasks_to_the_library():
    paths = [path for folder in ("audiotok", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 50
    for path in paths:
        module = ".".join(("audiotok", *path.relative_to(ROOT).with_suffix("").parts)).replace(
            "audiotok.audiotok", "audiotok"
        )
        for imported in () if module in ("audiotok.__init__", "audiotok.__main__") else imports(path):
            top = imported.split(".")[0]
            assert top not in ("diffusers", "librosa"), module
            assert top != "prefect" or layer(module) in (1, 2), module
            assert top != "audiotok" or layer(imported) >= layer(module), f"{module} imports {imported}"


def test_planning_and_reading_import_neither_torch_nor_prefect():
    script = (
        "import sys, audiotok; audiotok.plan, audiotok.open_dataset; print({'torch', 'prefect'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_demo_runs_from_an_install_outside_the_checkout(tmp_path, server, origin):
    source = tmp_path / "source"
    for name in ("audiotok", "flows", "tasks"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":  # by way of the source archive
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
        [package] = source.glob("dist/*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()} == {"audiotok"}
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
        ):
            subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
        package = f"git+file://{source}"

    # The new environment borrows our dependencies. A .pth file's folder is not searched for further .pth files,
    # so our own editable install stays out of sight.
    venv.create(tmp_path / "venv")
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package
    subprocess.run([tmp_path / "venv/bin/python", *install], check=True, capture_output=True)
    shutil.rmtree(source)
    assert [path.name for path in site.iterdir() if path.is_dir() and path.suffix != ".dist-info"] == ["audiotok"]

    offline = ["env", "HF_HUB_OFFLINE=1", f"HF_HOME={tmp_path / 'hub'}"]
    done = subprocess.run(
        [*offline, tmp_path / "venv/bin/audiotok", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Published version 1" in done.stdout, done.stderr
    assert "has no text stage" in done.stderr
