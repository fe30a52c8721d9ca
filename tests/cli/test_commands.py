"""These tests run the commands as a user's shell does."""

import csv
import json
import os
import pty
import runpy
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import psutil
import pytest

import audiotok
from audiotok.cli import demo
from audiotok.models.model_files import ModelUnavailable
from audiotok.pipeline.recipe import load_recipe
from tests.support.corpus import Corpus, cli, computed, succeed
from tests.support.servers import BIN, ROOT, background, command, free_port, is_alive, until


def output(*arguments, **options):
    done = command("audiotok", *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "audiotok", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"duckdb", "fsspec", "numpy", "prefect", "pyarrow", "pydantic", "torch"}
    assert "serve" in done.stdout


def test_from_a_table_to_an_export_with_no_server(tmp_path, no_server, monkeypatch):
    corpus = Corpus(tmp_path)
    names = corpus.name_clips([*corpus.captioned(2), "=1+1\x1b[2J.wav"])
    peeked = map(json.loads, cli("peek", tmp_path / "clips.csv").splitlines())
    assert list(peeked) == [
        {"row": row, "audio": name, "captions": [f"caption of {name}"]} for row, name in enumerate(names, 1)
    ]
    monkeypatch.chdir(tmp_path)
    succeed("init", ".", "--to", "folder.yaml")
    assert load_recipe(tmp_path / "folder.yaml").sources[0].table == str(tmp_path / "clips.csv")
    succeed("init", "clips.csv")
    corpus.recipe_path.write_text(corpus.recipe_path.read_text().replace("kyutai/mimi", "dmel"))
    assert "already exists" in command("audiotok", "init", "clips.csv", cwd=tmp_path).stderr
    assert "2 to compute" in cli("plan", corpus.recipe_path)

    stale = command("prefect", "config", "set", f"PREFECT_API_URL=http://127.0.0.1:{free_port()}/api", env=no_server)
    assert stale.returncode == 0  # as a killed `audiotok serve` would leave it
    summary = json.loads(output("run", "recipe.yaml", "--json", env=no_server, cwd=tmp_path))
    assert {key: summary[key] for key in ("version", "changed", "rows", "reasons", "stages")} == {
        "version": 1,
        "changed": True,
        "rows": {"read": 3, "accepted": 2, "rejected": 1},
        "reasons": {"missing_audio": 1},
        "stages": {"codec": {"computed": 2, "cached": 0}},
    }

    assert cli("rejects", corpus.store).splitlines()[1].startswith("clips\t3\t=1+1\\x1b[2J.wav\tmissing_audio\t")
    assert len(cli("rejects", corpus.store, "--reason", "silent").splitlines()) == 1
    cli("rejects", corpus.store, "--to", tmp_path / "rejects.csv")
    with (tmp_path / "rejects.csv").open(encoding="utf-8-sig") as file:
        assert [row["audio"] for row in csv.DictReader(file)] == [f"'{names[2]}"]

    export = "export", corpus.store, "--format", "jsonl", "--to", tmp_path / "lines", "--option", "lines_per_file=1"
    assert ["written" in cli(*export), "unchanged" in cli(*export)] == [True, True]
    assert len(list(tmp_path.glob("lines/train/*.gz"))) == 2


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["run", "gone.yaml"], {}, "There is no recipe at"),
        (["run", "recipe.yaml", "--json"], {}, "There is no table at"),
        (["run", "recipe.yaml", "--recompute", "mel"], {}, "Cannot recompute 'mel'"),
        (["run", "recipe.yaml"], {"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"}, "does not answer"),
        (["serve", "recipe.yaml", "--timezone", "Mars/Base"], {}, "timezone"),
        (["rejects", "."], {}, "is not an audiotok store"),
    ],
)
def test_failure_is_one_line_and_no_traceback(corpus, server, arguments, env, message):
    corpus.recipe()
    done = command("audiotok", *arguments, cwd=corpus.root, env=env)
    assert (done.returncode, done.stdout) == (1, "")
    *earlier_lines, line = done.stderr.splitlines()
    assert earlier_lines == (["Checking the recipe, its tables and its models."] if arguments[0] == "run" else [])
    assert message in line


@pytest.mark.usefixtures("fresh_workers")
def test_ctrl_c_ends_a_run_and_its_temporary_server(tmp_path, no_server):
    corpus = Corpus(tmp_path)
    corpus.captioned(1)
    stall = f"lambda *_: (open({str(tmp_path / 'started')!r}, 'w'), time.sleep(3))"
    (tmp_path / "slow.py").write_text(f"import time, audiotok; audiotok.register_filter('slow')({stall})")
    recipe = corpus.recipe(plugins="slow.py", filters={"slow": True})
    with background("audiotok", "run", recipe, env=no_server) as run:
        until((tmp_path / "started").exists)
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(60) != 0
        assert "Traceback" not in run.output()
    assert len(family) >= 2
    assert not list(filter(is_alive, family))


def test_terminal_shows_bars_with_a_rate(corpus, server):
    corpus.captioned(3)
    ours, theirs = pty.openpty()
    line = [BIN / "audiotok", "run", corpus.recipe(), "--json", "--limit", "2"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(theirs)
        screen = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout.decode()
        assert json.load(run.stdout)["rows"]["read"] == 2
    assert all(shown in screen for shown in ("codec", "2/2", "/s"))


@pytest.mark.parametrize(
    ("served", "codec", "clap"),
    [
        ({demo.MIMI, demo.CLAP, demo.ROBERTA}, demo.MIMI, (demo.CLAP, True)),
        ({demo.MIMI, demo.ROBERTA}, demo.MIMI, (demo.ROBERTA, False)),
        (set(), "dmel", None),
    ],
)
@pytest.mark.slow
def test_demo_writes_a_recipe_for_the_models_that_the_hub_serves(tmp_path, monkeypatch, caplog, served, codec, clap):
    def find(model, *_):
        if model not in served:
            raise ModelUnavailable(model)

    monkeypatch.setattr(demo, "find_checkpoint", find)
    stages = load_recipe(demo.make_demo(tmp_path)).stages
    assert (stages.codec.model, stages.clap and (stages.clap.model, stages.clap.audio)) == (codec, clap)
    assert {
        model for model in (demo.MIMI, demo.CLAP, demo.ROBERTA) if f"not serve {model}" not in caplog.text
    } == served


def test_demo_runs_all_five_stages_and_keeps_the_user_s_edits(tmp_path, server, capsys):
    assert "Try next" in output("demo", tmp_path)
    data = audiotok.open_dataset(tmp_path / "store")
    assert len(data) == len(np.unique([clip["mel"] for clip in data], axis=0)) == 24
    assert len(audiotok.open_pairs(tmp_path / "out" / "dpo")) == 16
    script = str(ROOT / "examples" / "train_tiny.py")
    with patch.object(sys, "argv", [script, str(tmp_path / "store"), str(tmp_path / "out" / "dpo")]):
        runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    for part in ("tokens", "DPO"):
        losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith(part)]
        assert losses[-1] < 0.8 * losses[0], printed
    _comment, *lines = (tmp_path / "recipe.yaml").read_text().replace("max_seconds: 30", "max_seconds: 3").splitlines()
    edited = "\n".join(line for line in lines if "format: report" not in line)  # decoding its samples again is slow
    (tmp_path / "recipe.yaml").write_text(edited)
    assert demo.make_demo(tmp_path).read_text() == edited
    summary = audiotok.run(tmp_path / "recipe.yaml")
    assert (summary["version"], any(computed(summary).values())) == (2, False)


def test_demo_never_replaces_a_user_s_files(tmp_path):
    (tmp_path / "captions.csv").write_text("mine")
    with pytest.raises(audiotok.AudiotokError, match=r"already has captions\.csv"):
        demo.make_demo(tmp_path)
