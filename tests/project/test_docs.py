"""The docs agree with the code: docs/api.md lists the real interface, and every link leads somewhere."""

import importlib
import inspect
import pkgutil
import re

import pytest
import typer

import audiotok
from audiotok.cli import app
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def api_section(title):
    [section] = [part for part in (ROOT / "docs/api.md").read_text().split("\n## ") if part.startswith(title)]
    return section


def table_rows(title):
    """Return the rows of a section's table. Each cell is the list of the names that it has in backticks."""
    lines = [line for line in api_section(title).splitlines() if line.startswith("| ")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.split("|")[1:-1]] for line in lines[1:]]


def signature_without_types(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_api_page_lists_every_public_name_with_its_real_signature():
    entries = [first_cell[0] for first_cell, _ in table_rows("Functions and errors")]
    assert sorted(entry.partition("(")[0] for entry in entries) == sorted(audiotok.__all__)
    for entry in entries:
        name = entry.partition("(")[0]
        if name != "AudiotokError":  # it takes a message, as every exception does
            assert entry == name + signature_without_types(getattr(audiotok, name))


@pytest.mark.parametrize("title", ["Objects that the functions return", "Classes for plug-ins"])
def test_api_page_lists_real_classes_and_members(title):
    rows = table_rows(title)
    assert len(rows) >= 5
    for [class_name], [module_name], members, _ in rows:
        module = importlib.import_module(module_name)
        listed_class = vars(module)[class_name]  # `vars` leaves out the old names that are only forwarded
        annotated = {name for base in listed_class.__mro__ for name in vars(base).get("__annotations__", {})}
        assert set(members) <= annotated | set(dir(listed_class)), class_name
    for dotted_name in re.findall(r"`(audiotok\.[\w.]+)`", api_section(title)):
        assert pkgutil.resolve_name(dotted_name)


def test_api_page_lists_every_command_and_flow_parameter():
    listed_commands = [command for _, commands in table_rows("Commands") for command in commands]
    assert sorted(listed_commands) == sorted(typer.main.get_command(app).commands)
    flows = table_rows("The flows")
    assert flows
    for [flow_name], parameters, _ in flows:
        assert parameters == list(inspect.signature(pkgutil.resolve_name(flow_name).fn).parameters)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_github_workflow_runs_the_readme_s_test_command():
    [test_command] = re.findall(r"^make test\b", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert f"run: {test_command}\n" in (ROOT / ".github/workflows/test.yml").read_text()
