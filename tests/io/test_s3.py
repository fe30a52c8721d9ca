"""Sources, stores and exports work on S3 as they do in a folder, even through an outage."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from botocore.exceptions import BotoCoreError

import audiotok
from audiotok import AudiotokError
from audiotok.io import downloads, files
from audiotok.outputs.exports.output_folder import LOOKUPS_BEFORE_LISTING
from audiotok.store.diff import diff_versions
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.history import roll_back
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store
from tests.support.corpus import DMEL, computed, contents, sound, whole

STAGES = DMEL | {"mel": {"x_res": 8}}


def test_everything_on_s3_equals_a_folder_and_each_file_is_fetched_once(corpus, bucket, server):
    names = [f"clips/{at}/é [{at}] #+%20?.wav" for at in range(12)]
    for name in names:
        corpus.clip(name)
    corpus.name_clips([*names, "clips/gone.wav"])
    for at in range(3):
        corpus.clip(f"loose/{at}.flac").with_suffix(".txt").write_text(f"caption {at}")
    embedded = [{"bytes": corpus.clip(f"{at}.wav").read_bytes(), "path": f"{at}.wav"} for at in range(3)]
    pq.write_table(pa.table({"audio": embedded, "text": list("abc")}), corpus.root / "embedded.parquet", 2)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", *names[:2]]])
    corpus.recipe(
        sources=[{"table": "clips.csv"}, {"audio": "loose"}, {"table": "embed*.parquet", "name": "embedded"}],
        stages=STAGES,
        pairs={"table": "votes.csv"},
        exports=[{"format": name, "to": f"out/{name}"} for name in ("dpo", "npy", "jsonl")],
    )
    bucket.upload(corpus.root)
    first = audiotok.run(f"{bucket.uri}/recipe.yaml")
    inputs = (".wav", ".flac", ".txt", ".csv", "embedded.parquet")
    fetched = Counter(path for method, path in bucket.door.requests if method == "GET" and path.endswith(inputs))
    assert (len(fetched), set(fetched.values())) == (12 + 3 + 3 + 3, {1})
    assert (first["clips"], first["reasons"]) == (18, {"missing_audio": 1})

    bucket.door.requests.clear()
    again = audiotok.run(f"{bucket.uri}/recipe.yaml")
    assert (again["changed"], [it["written"] for it in again["exports"]]) == (False, [False] * 3)
    assert not [path for _, path in bucket.door.requests if path.endswith(inputs[:3]) or "clips/7" in path]

    stored = b"".join(bucket.contents("store").values())
    run = server.last_run()
    told = json.dumps([server.artifacts(run), run, server.find("logs", logs={"flow_run_id": {"any_": [run["id"]]}})])
    for secret in (os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]):
        assert secret.encode() not in stored + told.encode()

    audiotok.run(corpus.recipe_path)
    assert whole(f"{bucket.uri}/store") == whole(corpus.store)
    here, there = contents(corpus.root / "out"), bucket.contents("out")
    assert here.keys() == there.keys()
    assert all(here[name] == there[name] for name in here if not name.endswith("layout.json"))


def test_replaced_file_rollback_gc_and_verify_on_s3(corpus, bucket, server):
    corpus.captioned(2)
    corpus.recipe()
    bucket.upload(corpus.root)
    audiotok.run(f"{bucket.uri}/recipe.yaml")
    before, store = whole(f"{bucket.uri}/store"), Store(f"{bucket.uri}/store")
    bucket.fs.pipe_file(f"{bucket.uri}/0.wav", corpus.clip("0.wav", samples=sound("other", 0.3)).read_bytes())
    assert computed(audiotok.run(f"{bucket.uri}/recipe.yaml")) == {"codec": 1}
    assert diff_versions(store.version(1), store.version(2))["clips"]["changed"] == 1
    roll_back(store, 1)
    removed = collect_garbage(store, keep=1)
    assert (removed["versions"], sum("results/codec" in uri for uri in removed["files"])) == ([1, 2], 1)
    assert (whole(store.uri), verify_store(store)["problems"]) == (before, [])


@pytest.mark.parametrize("moment", ["list-type=2&prefix=clips/", "3.wav", "results/codec", "versions/000002"])
def test_outage_fails_the_run_and_never_looks_like_missing_audio(corpus, bucket, quick_retries, moment):
    names = [f"clips/{at}.wav" for at in range(4)]
    for name in names:
        corpus.clip(name)
    corpus.name_clips(names)
    bucket.upload(corpus.root)
    store = f"{bucket.uri}/store"
    recipe = corpus.recipe(store=store, sources=[{"table": "clips.csv", "audio": bucket.uri}], workers=1)
    corpus.name_clips(names[:2])
    audiotok.run(recipe)
    before = whole(store)
    corpus.name_clips(names)

    def shut(method, path):
        if moment in path and (method == "PUT" or not moment.startswith(("results", "versions"))):
            bucket.door.shut()

    bucket.door.on_request = shut
    with pytest.raises((BotoCoreError, OSError)):
        audiotok.run(recipe)
    bucket.door.on_request = lambda *_: None
    bucket.door.open()
    assert whole(store) == before
    summary = audiotok.run(recipe)
    assert (summary["version"], summary["clips"], summary["reasons"]) == (2, 4, {})
    assert computed(summary) == {"codec": 0 if moment.startswith("versions") else 2}


def test_short_outage_is_waited_out(corpus, bucket, server, caplog):
    corpus.captioned(2)
    corpus.recipe(workers=1)
    bucket.upload(corpus.root)

    def shut_for_a_while(_method, path):
        if path.endswith("1.wav"):
            bucket.door.on_request = lambda *_: None
            bucket.door.shut()
            threading.Timer(1.5, bucket.door.open).start()

    bucket.door.on_request = shut_for_a_while
    assert audiotok.run(f"{bucket.uri}/recipe.yaml")["rows"] == {"read": 2, "accepted": 2, "rejected": 0}
    assert "will be tried again" in caplog.text


def test_two_runs_at_once_on_s3_publish_one_version(corpus, bucket, server):
    corpus.captioned(3)
    recipe = corpus.recipe(store=f"{bucket.uri}/store", exports=[{"format": "jsonl", "to": f"{bucket.uri}/out"}])
    both_publishing = threading.Barrier(2, timeout=90)
    bucket.door.on_request = lambda method, path: method == "PUT" and "/versions/" in path and both_publishing.wait()
    line = [sys.executable, "-m", "audiotok", "run", recipe, "--json"]
    runs = [subprocess.Popen(line, stdout=subprocess.PIPE) for _ in range(2)]
    summaries = [json.loads(run.communicate()[0]) for run in runs]
    assert sorted((it["version"], it["changed"]) for it in summaries) == [(1, False), (1, True)]
    assert set(bucket.contents("out")) == {"layout.json", "train/clips-worker00-00000.jsonl.gz"}


def test_download_cache_stays_within_its_limit_and_fetches_once_for_all_who_ask(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIOTOK_CACHE", str(tmp_path))
    monkeypatch.setenv("AUDIOTOK_CACHE_GB", "0.001")
    for at in range(16):
        bucket.fs.pipe_file(f"{bucket.uri}/{at}", bytes([at]) * 100_000)
    bucket.door.requests.clear()

    def read(listed):
        with downloads.open_cached(*listed) as file:
            return file.read()

    with ThreadPoolExecutor(3) as threads, downloads.local_copy(f"{bucket.uri}/0") as first:
        for uri, stamp in files.list_s3(f"{bucket.uri}/"):
            assert set(threads.map(read, [(uri, stamp)] * 3)) == {bytes([int(uri.rpartition("/")[2])]) * 100_000}
            assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 1e6
        with open(first, "rb") as file:  # long since dropped from the cache
            assert file.read() == bytes(100_000)
    assert sum(method == "GET" and "list-type" not in path for method, path in bucket.door.requests) == 16

    listed = next(files.list_s3(f"{bucket.uri}/0"))
    bucket.fs.pipe_file(listed[0], b"replaced")
    with pytest.raises(AudiotokError, match="changed during the run"):
        read(listed)


@pytest.mark.parametrize("url", ["s3://AKIA:hun/ter2@bucket/store", "s3://bucket/store?X-Amz-Signature=ter2"])
def test_url_with_credentials_is_refused_and_not_repeated(corpus, url):
    for attempt in (lambda: audiotok.run(corpus.recipe(store=url)), lambda: audiotok.run(url)):
        with pytest.raises(AudiotokError, match="holds credentials") as refusal:
            attempt()
        assert "ter2" not in str(refusal.value)


def test_recordings_are_cut_by_their_subtitles_and_written_back_with_no_request_for_each_clip(corpus, bucket):
    corpus.clip("raw/talk.flac", 50)
    cues = (f"00:{at:02}.000 --> 00:{at + 1:02}.000\nline {at}\n\n" for at in range(50))
    (corpus.root / "raw/talk.vtt").write_text("".join(cues))
    corpus.run(sources=[{"audio": "raw", "cut": {"min_seconds": 1}}], exports=[{"format": "audio", "to": "out"}])
    local = contents(corpus.root / "out")
    for name in ("out", "store"):
        shutil.rmtree(corpus.root / name)
    bucket.upload(corpus.root)
    assert corpus.runner(f"{bucket.uri}/recipe.yaml")["clips"] == 50
    assert bucket.contents("out") | {"layout.json": b""} == local | {"layout.json": b""}
    bucket.door.requests.clear()
    assert not corpus.runner(f"{bucket.uri}/recipe.yaml")["exports"][0]["written"]
    assert not [path for method, path in bucket.door.requests if method == "GET" and "/raw/talk" in path]
    assert len({path for _, path in bucket.door.requests if path.endswith(".wav")}) < LOOKUPS_BEFORE_LISTING
