"""These tests check deployments, the UI and retries against real servers, a real worker and a real browser."""

import json
import os
import re
import shlex
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise, product

import httpx
import numpy as np
import psutil
import pytest
from playwright.sync_api import expect
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.workers.process import ProcessWorker

import audiotok
from audiotok.io.database import open_database
from audiotok.pipeline.summary import summary_lines
from audiotok.runtime.workers.pool import WorkerPool
from tests.support import servers
from tests.support.corpus import DATA, DMEL, Corpus, cli, computed, needs_data, real_paths, real_rows, spoken
from tests.support.corpus import run as run_here
from tests.support.servers import ROOT, background, command, until
from tests.support.shared_server import serving

STAGES = DMEL | {"mel": {"x_res": 8}}
HOSTILE = "<img src=x onerror=alert(1)> **b** [a](x) {c} ` | & _d_"


def deployment_run(*arguments, env=None):
    watch = "--watch", "--watch-timeout", 150, "--watch-interval", 1
    return command("prefect", "deployment", "run", "audiotok/manual", *watch, *arguments, env=env)


def with_votes(corpus, gone=f"{HOSTILE}.wav", **keys):
    corpus.captioned(3)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "1.wav"], ["q", "2.wav", gone]])
    return corpus.recipe(
        **{"stages": STAGES, "pairs": {"table": "votes.csv"}, "exports": [{"format": "dpo", "to": "out"}]} | keys
    )


def test_graph_is_the_picture_and_reused_work_shows_as_such(corpus, server, tiny_clap):
    recipe = with_votes(corpus, "it's gone/a_1.wav", stages=STAGES | {"clap": {"model": tiny_clap}})

    def states():
        audiotok.run(recipe)
        return {name: run["state_name"] for name, run in server.tasks(server.last_run(), "export dpo").items()}

    assert set(states().values()) == {"Completed"}
    assert server.graph(server.last_run()) == {
        "prepare": set(),
        "ingest": {"prepare"},
        "probe": {"ingest"},
        "filter": {"probe"},
        **{name: {"filter"} for name in ("mel", "codec", "clap")},
        "merge": {"filter", "mel", "codec", "clap"},
        "pairs": {"merge"},
        "ledger": {"merge", "pairs"},
        "publish": {"ledger"},
        "export dpo": {"publish"},
    }
    reusable = ("ingest", "probe", "mel", "codec", "clap", "pairs", "publish", "export dpo")
    always = dict.fromkeys(["prepare", "filter", "merge", "ledger"], "Completed")
    assert states() == {f"{name} (reused)": "Cached" for name in reusable} | always
    artifacts = server.artifacts(server.last_run())
    assert artifacts["audiotok-summary"].startswith("## Nothing changed: version 1 is current.")
    assert "| codec | 0 computed, 3 cached |" in artifacts["audiotok-summary"]
    assert "filter → mel, codec, clap → merge" in artifacts["audiotok-summary"]
    assert artifacts["audiotok-progress"] == 100
    assert [list(row.values())[:4] for row in json.loads(artifacts["audiotok-rejects"])] == [
        ["votes", "2", "it's gone/a_1.wav", "missing_audio"]
    ]
    shutil.rmtree(corpus.store / "cache")
    shutil.rmtree(next(corpus.store.glob("results/mel-*")))
    (corpus.root / "out" / "data_tr.bin").unlink()
    assert {name for name, state in states().items() if state == "Cached"} == {
        f"{name} (reused)" for name in ("probe", "codec", "clap")
    }


def test_plug_in_from_a_dict_is_a_task_before_the_filter_that_reads_it(corpus, server, monkeypatch):
    corpus.captioned(3)
    (corpus.root / "own.py").write_text("import audiotok\naudiotok.register_stage('size')(lambda it: {'n': len(it)})")
    monkeypatch.chdir(corpus.root)
    recipe = {"store": corpus.store, "sources": [{"table": "clips.csv"}], "plugins": ["own.py"], "workers": 1}
    recipe |= {"stages": DMEL | {"size": {}}, "filters": {"where": {"n": {"min": 5000}}}}
    assert computed(audiotok.run(recipe)) == {"codec": 2, "size": 3}
    assert computed(audiotok.plan(recipe)) == {"codec": 0, "size": 0}
    server.tasks(server.last_run(), "publish")
    graph = server.graph(server.last_run())
    assert [graph[it] for it in ("size", "filter by size", "codec")] == [
        {"filter"},
        {"filter", "size"},
        {"filter by size"},
    ]


def test_raw_recordings_go_through_cut_and_each_round_of_measures(corpus, server, tiny_whisper):
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 1, 3.5))
    stages = DMEL | {"transcribe": {"model": tiny_whisper}}
    summary = corpus.run(sources=[{"audio": "raw", "cut": {}}], loudness=-23, stages=stages)
    assert (summary["clips"], summary["cut"]["recordings"]) == (2, 1)
    server.tasks(server.last_run(), "publish")
    graph = server.graph(server.last_run())
    chain = ["probe", "cut", "filter", "loudness", "filter by loudness", "transcribe", "filter by transcribe", "codec"]
    assert all(before in graph[after] for before, after in pairwise(chain))


def test_passing_fault_is_retried_and_a_lasting_one_is_not(corpus, server, monkeypatch):
    corpus.captioned(1)
    faults, run = [OSError("the disk hiccuped")], WorkerPool.run

    def flaky(pool, job, advance):
        if job.stage.name == "codec" and faults:
            raise faults.pop()
        return run(pool, job, advance)

    monkeypatch.setattr(WorkerPool, "run", flaky)
    assert corpus.run()["rows"]["accepted"] == 1
    assert server.tasks(server.last_run(), "publish")["codec"]["run_count"] == 2
    with pytest.raises(audiotok.AudiotokError):
        corpus.run(stages={"codec": {"model": "./gone"}})
    prepare = server.tasks(server.last_run(), "prepare")["prepare"]
    assert (prepare["state_name"], prepare["run_count"]) == ("Failed", 1)
    summary = server.artifacts(server.last_run())["audiotok-summary"]
    assert summary.startswith("## Nothing was published. The run failed.")
    assert "gone is not a model's folder" in summary


@pytest.mark.server
def test_serve_starts_a_server_runs_its_deployments_and_leaves_nothing_behind(tmp_path):
    corpus, api = Corpus(tmp_path), servers.Api(port := servers.free_port())
    new_user = {"PREFECT_HOME": tmp_path / "home", "PREFECT_API_URL": None}
    schedule = "--cron", "30 3 1 1 *", "--timezone", "Asia/Seoul"
    recipe = with_votes(corpus, exports=[{"format": "dpo", "to": "out/[/b][red]"}])
    with background("audiotok", "serve", recipe, "--port", port, *schedule, env=new_user) as serve:
        until(lambda: "Serving" in serve.output() or serve.poll() is not None, 240)
        deployments = {deployment["name"]: deployment for deployment in api.find("deployments")}
        assert {name: it["parameters"] for name, it in deployments.items()} == {
            name: {"recipe": str(corpus.recipe_path)} for name in ("manual", "nightly")
        }
        [nightly] = deployments["nightly"]["schedules"]
        assert (nightly["schedule"]["cron"], nightly["schedule"]["timezone"]) == schedule[1::2]
        watched = deployment_run(env=new_user | {"COLUMNS": 500})
        assert watched.returncode == 0, serve.output()
        summary = watched.stdout.partition("Published version 1.")[2]
        assert "rows: 5 read, 4 accepted, 1 rejected" in summary
        assert f"dpo: {tmp_path}/out/[/b][red] (written" in summary
        assert "task-run" not in summary
        assert len(audiotok.open_pairs(tmp_path / "out/[/b][red]")) == 1

        # As the UI starts runs: with no retries of its own, and here many at once, so that the database is busy.
        later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2099-01-01T00:00:00Z"}}
        url = f"{api.url}/deployments/{deployments['manual']['id']}/create_flow_run"
        start = partial(httpx.post, json={"state": later, "parameters": {"limit": None}}, timeout=60)
        with ThreadPoolExecutor(2) as threads:
            assert {answer.status_code for answer in threads.map(start, [url] * 30)} == {201}
        assert len(api.find("flow_runs", deployments={"name": {"any_": ["manual"]}})) == 31

        # Interrupt it in the middle of a run.
        with_votes(corpus, plugins="slow.py")
        (tmp_path / "slow.py").write_text(f"import time; open({str(tmp_path / 'started')!r}, 'w'); time.sleep(600)")
        command("prefect", "deployment", "run", "audiotok/manual", env=new_user)
        until((tmp_path / "started").exists)
        family = psutil.Process(serve.pid).children(recursive=True)
        serve.send_signal(signal.SIGINT)
        assert serve.wait(120) == 0, serve.output()
    assert "PREFECT_API_URL" not in (tmp_path / "home" / "profiles.toml").read_text().split("[profiles.local]")[0]
    assert len(family) >= 2
    assert not [member for member in family if servers.is_alive(member)]


def test_ui_shows_the_form_and_artifacts_and_retry_mends_a_failed_run(corpus, server, page):
    recipe = with_votes(corpus, exports=[{"format": "dpo", "to": HOSTILE}])
    with serving(server, recipe) as serve:
        assert server.url in serve.output()
        [manual] = server.find("deployments", deployments={"name": {"any_": ["manual"]}})
        page.goto(f"{server.ui}/deployments/deployment/{manual['id']}/run")
        for described in ("absolute path or URL", "Stages to compute again", "read only this many rows"):
            expect(page.get_by_text(described)).to_be_visible()

        (corpus.root / "clips.csv").rename(corpus.root / "away")
        assert deployment_run().returncode != 0
        failed = server.last_run()
        assert "There is no table at" in failed["state"]["message"]
        (corpus.root / "away").rename(corpus.root / "clips.csv")
        page.goto(f"{server.ui}/runs/flow-run/{failed['id']}")
        page.get_by_role("button", name="Retry").click()
        page.get_by_role("dialog").get_by_role("button", name="Retry").click()
        until(lambda: server.last_run()["state_name"] == "Completed")
        assert (server.last_run()["id"], len(corpus.data())) == (failed["id"], 3)

        ours = {"flow_run_id": {"any_": [failed["id"]]}, "key": {"any_": ["audiotok-summary", "audiotok-rejects"]}}
        artifacts = server.find("artifacts", artifacts=ours)
        assert len({artifact["key"] for artifact in artifacts}) == len(artifacts) == 2
        page.goto(f"{server.ui}/v2/runs/flow-run/{failed['id']}")
        page.get_by_role("tab", name="Artifacts").click()
        expect(page.get_by_text("Published version 1.").first).to_be_visible()
        assert page.get_by_text("The run failed").count() == 0
        for artifact, ui in product(artifacts, (server.ui, f"{server.ui}/v2")):
            page.goto(f"{ui}/artifacts/artifact/{artifact['id']}")
            for shown in (HOSTILE, "missing_audio"):
                expect(page.locator("td").get_by_text(shown).first).to_be_visible()
            assert page.locator("img[src=x]").count() == 0
        serve.send_signal(signal.SIGTERM)
        assert serve.wait(60) == 0
    assert server.is_up()


def test_form_starts_a_trial_whose_page_shows_its_progress_and_cancel_ends_it_as_cancelled(corpus, server, page):
    corpus.captioned(5)
    (corpus.root / "slow.py").write_text(
        "import time, audiotok\n"
        "@audiotok.register_stage('slow', columns={'seconds_slept': float})\n"
        "def slow(samples):\n"
        "    return {'seconds_slept': time.sleep(600 if len(samples) > 6000 else 0.3)}"
    )
    with serving(server, corpus.recipe(plugins="slow.py", stages={"slow": {}})) as serve:
        [manual] = server.find("deployments", deployments={"name": {"any_": ["manual"]}})
        page.goto(f"{server.ui}/v2/deployments/deployment/{manual['id']}/run")
        page.get_by_role("spinbutton").fill("4")
        page.get_by_role("button", name="Submit").click()
        until(
            lambda: server.find(
                "flow_runs",
                flow_runs={"state": {"type": {"any_": ["RUNNING"]}}},
                deployments={"id": {"any_": [manual["id"]]}},
            )
        )
        run = server.last_run()
        assert run["parameters"]["limit"] == 4
        until(lambda: "slow 2 of 4" in server.artifacts(run, "description").get("audiotok-progress", ""))
        assert 20 < server.artifacts(run)["audiotok-progress"] < 90
        page.goto(f"{server.ui}/v2/runs/flow-run/{run['id']}")
        page.get_by_role("tab", name="Artifacts").click()
        expect(page.get_by_text("slow 2 of 4").first).to_be_visible()

        httpx.post(f"{server.url}/flow_runs/{run['id']}/set_state", json={"state": {"type": "CANCELLING"}})
        assert until(lambda: (state := server.last_run()["state_type"]) != "CANCELLING" and state) == "CANCELLED"
        assert "The run was stopped." in until(lambda: server.artifacts(run).get("audiotok-summary"))
        serve.terminate()
        serve.wait(60)


def test_stop_in_the_middle_of_a_query_is_a_stop_and_not_a_fault():
    class Stop(BaseException):
        pass

    def stop(*_):
        raise Stop

    usual = signal.signal(signal.SIGTERM, stop)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
    try:
        with pytest.raises(Stop), open_database() as db:
            db.value("SELECT sum(hash(range)) FROM range(3_000_000_000)")
    finally:
        signal.signal(signal.SIGTERM, usual)


def test_work_pool_runs_the_deployments_of_prefect_yaml(corpus, stock_server):
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name="audiotok", type="process", base_job_template=template))
        try:
            deploy = "--no-prompt", "deploy", "--all", "--prefect-file", ROOT / "deployments" / "prefect.yaml"
            done = command("prefect", *deploy, env={"AUDIOTOK_RECIPE": with_votes(corpus)}, cwd=corpus.root)
            assert done.returncode == 0, done.stdout
            pooled = {it["name"]: it for it in stock_server.find("deployments") if it["work_pool_name"] == "audiotok"}
            assert [schedule["schedule"]["cron"] for schedule in pooled["nightly"]["schedules"]] == ["0 2 * * *"]
            start = "worker", "start", "--pool", "audiotok", "--type", "process", "--install-policy", "never"
            with background("prefect", *start, env={"PREFECT_WORKER_QUERY_SECONDS": 1}) as worker:
                assert (
                    deployment_run("--params", '{"recompute": [" codec, mel", ""], "limit": null}').returncode == 0
                ), worker.output()
            assert len(corpus.data()) == 3
        finally:
            stock_server.delete_deployments()


@needs_data
def test_real_corpus_runs_through_all_five_stages_by_deployment(corpus, server, tiny_mimi, tiny_clap):
    for name in ("speech", "sounds"):
        for path in real_paths(name):
            link = corpus.root / path.relative_to(DATA)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        corpus.table_of_dicts(f"{name}/metadata.csv", real_rows(name))
    paths = sorted(str(path.relative_to(corpus.root)) for path in corpus.root.glob("sounds/esc10/*/*.ogg"))
    corpus.table(
        "votes.csv",
        "prompt,chosen,rejected",
        [[a.split("/")[2], a, b] for a, b in zip(paths[::2], paths[1::2], strict=True)],
    )
    recipe = corpus.recipe(
        sources=[{"table": "speech/metadata.csv"}, {"table": "sounds/metadata.csv"}],
        stages={"mel": {}, "codec": {"model": tiny_mimi}, "clap": {"model": tiny_clap}},
        pairs={"table": "votes.csv"},
        exports=[{"format": name, "to": f"out/{name}"} for name in ("dpo", "npy", "jsonl")],
    )
    with serving(server, recipe) as serve:
        assert deployment_run().returncode == 0, serve.output()
    assert "282 read, 282 accepted" in server.artifacts(server.last_run())["audiotok-summary"]
    assert np.load(corpus.root / "out/npy/train_mel.npy", mmap_mode="r").shape == (242, 256, 384)
    assert len(audiotok.open_pairs(corpus.root / "out/dpo")) == 40

    table = corpus.root / "sounds" / "metadata.csv"
    (corpus.root / "sounds/librosa/glacier-bay-humpback.ogg").rename(corpus.root / "sounds/librosa/whale.ogg")
    table.write_text(table.read_text().replace("glacier-bay-humpback", "whale"))
    assert computed(run_here(recipe)) == {"mel": 0, "codec": 0, "clap": 0}
    corpus.clip("sounds/new.wav")
    table.write_text(table.read_text() + "new.wav,A new sound,,\n")
    summary = run_here(recipe)
    assert computed(summary) == {"mel": 1, "codec": 1, "clap": 1}
    assert dict(summary_lines(summary))["codec"].startswith("1 computed, 242 cached;")


def test_gate_s_message_reaches_a_webhook(corpus, stock_server):
    posts = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Listener) as webhook, get_client(sync_client=True) as client:
        webhook.timeout = 60
        done = command("python", ROOT / "deployments" / "notify.py", f"http://127.0.0.1:{webhook.server_port}/")
        assert done.returncode == 0, done.stderr
        try:
            corpus.name_clips([*corpus.captioned(1), *(f"lost{at}.wav" for at in range(20))])
            with pytest.raises(audiotok.AudiotokError):
                corpus.run()
            webhook.handle_request()
        finally:
            for automation in client.read_automations():
                client.delete_automation(automation.id)
    assert "Gate max_rejected: 20 of 21" in posts[0]


def test_page_of_a_run_that_published_nothing_leads_to_its_own_rejects_and_names_what_ran(corpus, server):
    def listed_and_order():
        run = server.last_run()
        command = server.artifacts(run, "description")["audiotok-rejects"].partition("them all: ")[2].strip("` ")
        order = re.search(r"\| order \| (.*) \|", server.artifacts(run)["audiotok-summary"])[1]
        return len(cli(*shlex.split(command)[1:]).splitlines()) - 1, order

    steps, keys = (
        "ingest → probe → filter → codec → merge → pairs → ledger",
        {"exports": {"format": "jsonl", "to": "out"}},
    )
    corpus.name_clips([*corpus.captioned(1), "lost.wav"])
    corpus.run(**keys)
    assert listed_and_order() == (1, f"{steps} → publish → export jsonl")
    corpus.name_clips(["0.wav", *(f"lost{number}.wav" for number in range(250))])
    with pytest.raises(audiotok.AudiotokError, match=r"Gate max_rejected.*audiotok rejects .* --run \d"):
        corpus.run(**keys)
    assert listed_and_order() == (250, f"{steps} → publish")
    audiotok.run(corpus.recipe_path, limit=4)
    assert listed_and_order() == (3, steps)


@pytest.mark.usefixtures("fresh_workers")
def test_sigterm_to_every_process_of_a_run_with_no_server_ends_it_at_once(tmp_path, no_server):
    (corpus := Corpus(tmp_path)).captioned(1)
    (tmp_path / "slow.py").write_text(
        "import time, audiotok\n"
        "@audiotok.register_stage('slow', columns={'slept': float})\n"
        "def slow(samples):\n"
        f"    open({str(tmp_path / 'started')!r}, 'w')\n"
        "    time.sleep(600)"
    )
    with background("audiotok", "run", corpus.recipe(plugins="slow.py", stages={"slow": {}}), env=no_server) as run:
        until((tmp_path / "started").exists, 240)
        family = psutil.Process(run.pid).children(recursive=True)
        for member in (run, *family):
            member.terminate()
        assert run.wait(45) != 0
    assert len(family) >= 2
    assert not [member for member in family if servers.is_alive(member)]
    assert not list(corpus.store.glob("leases/*"))


def test_models_are_checked_once_while_the_temporary_server_starts_and_shards_can_start_together(tmp_path, server):
    (corpus := Corpus(tmp_path)).captioned(4)
    (tmp_path / "own.py").write_text(
        "import os, sys\n"
        "from prefect.context import FlowRunContext\n"
        "print('in the flow' if FlowRunContext.get() else 'before the flow', file=sys.stderr)"
    )
    recipe = corpus.recipe(plugins="own.py")
    new_user = {"PREFECT_HOME": tmp_path / "home", "PREFECT_API_URL": None}
    with ThreadPoolExecutor(2) as threads:
        runs = list(
            threads.map(
                lambda shard: command("audiotok", "run", recipe, "--shard", shard, env=new_user), ["0/2", "1/2"]
            )
        )
    for done in runs:
        assert done.returncode == 0, done.stderr
        assert done.stderr.splitlines() == ["Checking the recipe, its tables and its models.", "before the flow"]
    assert computed(run_here(recipe)) == {"codec": 0}


@pytest.mark.slow
def test_run_speaks_before_it_imports_anything_slow(tmp_path):
    run = "-m", "audiotok", "run", tmp_path / "absent.yaml"
    stderr = command("python", "-X", "importtime", *run, env={"PREFECT_API_URL": "http://127.0.0.1:1/api"}).stderr
    before, after = stderr.split("Checking the recipe")
    imported = re.findall(r"\| +(\w+)$", before, re.MULTILINE)
    assert "typer" in imported
    assert not {"prefect", "pyarrow", "numpy", "torch", "fsspec"} & set(imported)
    assert re.search(r"\| +prefect$", after, re.MULTILINE)
