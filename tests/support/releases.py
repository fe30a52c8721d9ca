"""The code and docs of audiotok's earlier releases, which today's code must stay compatible with.

Each release is kept as an archive beside this file, so that its tests also run in a clone that has no history.
To add one, put its commit in `RELEASES` and run this from the repository's root:

    git archive COMMIT audiotok flows tasks deployments examples README.md 'docs/*.md' | xz -9e \\
        > tests/support/release-COMMIT.tar.xz
"""

import ast
import atexit
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

FIRST_RELEASE = "bb47286"
SECOND_RELEASE = "8147ff8"
RELEASES = (FIRST_RELEASE, SECOND_RELEASE)


@cache
def unpacked(release):
    """Return a folder that holds the release's files. It lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix=f"audiotok-{release}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.unpack_archive(Path(__file__).with_name(f"release-{release}.tar.xz"), folder, filter="data")
    return folder


@cache
def parsed_modules(release):
    """Return the syntax tree of each of the release's modules, by the name that imports it."""
    root = unpacked(release)
    modules = {}
    for package in ("audiotok", "flows", "tasks"):
        for path in (root / package).rglob("*.py"):
            dotted = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            name = dotted if package == "audiotok" else f"audiotok.{dotted}"
            modules[name] = ast.parse(path.read_text())
    del modules["audiotok.__main__"]  # importing it would run the command
    return modules


def code_blocks(release, page, language):
    """Return the blocks of code in one page of the release's docs."""
    text = (unpacked(release) / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
