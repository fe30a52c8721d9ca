"""audiotok works when it is installed from a wheel or from git, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support.corpus import contents
from tests.support.servers import ROOT, command

pytestmark = pytest.mark.slow


def copy_source(folder):
    for name in ("audiotok", "flows", "tasks"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def site_packages(environment):
    [folder] = environment.glob("lib/*/site-packages")
    return folder


def install(package, environment):
    """Install audiotok alone into a new virtual environment, which borrows our dependencies."""
    venv.create(environment)
    site = site_packages(environment)
    # A .pth file's folder is not searched for further .pth files, so our own editable install stays out of sight.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"
    pip = environment / "bin/python", "-m", "pip"
    subprocess.run([*pip, "install", *options, package], check=True, capture_output=True)
    assert [path.name for path in site.iterdir() if path.is_dir() and path.suffix != ".dist-info"] == ["audiotok"]
    return environment


def installed_files(environment):
    files = contents(site_packages(environment) / "audiotok")
    return {name: content for name, content in files.items() if "__pycache__" not in name}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    """Return an environment that has a wheel which was built from the source archive."""
    source = copy_source(tmp_path_factory.mktemp("source"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    [wheel] = source.glob("dist/*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"audiotok"}
    environment = install(wheel, tmp_path_factory.mktemp("venv"))
    shutil.rmtree(source)
    return environment


def test_demo_runs_from_a_wheel_with_no_hub(tmp_path, server, from_wheel):
    env = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "hub", "PYTHONPATH": None}
    done = command(from_wheel / "bin/audiotok", "demo", env=env, cwd=tmp_path)
    assert "Published version 1" in done.stdout, done.stderr
    assert "has no text stage" in done.stderr


def test_install_from_git_gives_the_wheel_s_files_and_command(tmp_path, from_wheel):
    source = copy_source(tmp_path / "source")
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "."]):
        subprocess.run(["git", *arguments], cwd=source, check=True, capture_output=True)
    from_git = install(f"git+file://{source}", tmp_path / "venv")
    shutil.rmtree(source)
    assert installed_files(from_git) == installed_files(from_wheel)
    done = command(from_git / "bin/audiotok", "--help", env={"PYTHONPATH": None}, cwd=tmp_path)
    assert "demo" in done.stdout, done.stderr
