"""The review page's server finds clips, plays them, saves edits, and answers nobody but its own page."""

import io
import shutil
import socket
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import audiotok
from audiotok import AudiotokError
from audiotok.ingest.edits.read_edits import Edit, read_edits
from audiotok.outputs.review.clip_index import ClipQuery
from audiotok.outputs.review.review_session import ReviewConfig, ReviewSession, VersionReplaced
from audiotok.outputs.review.word_differences import mark_differences
from tests.support.corpus import Corpus, heard, run, sound, voice
from tests.support.reviewing import recipe_to_review, reviewing
from tests.support.servers import ROOT, command

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("served"))
    run(recipe_to_review(corpus))
    with reviewing(corpus.recipe_path) as url, httpx.Client(base_url=url, timeout=60) as corpus.client:
        yield corpus


@pytest.fixture
def client(served):
    yield served.client
    (served.root / "edits.csv").unlink(missing_ok=True)


def search(client, **query):
    return client.get("api/search", params=query).raise_for_status().json()["clips"]


def found(client, **query):
    """Return the first character of each matching clip's file name."""
    return "".join(clip["id"].partition("/")[2][0] for clip in search(client, **query))


def audio(client, clip, kind="clip"):
    response = client.get("api/audio", params={"version": 1, "position": clip["position"], "kind": kind})
    return soundfile.read(io.BytesIO(response.raise_for_status().content))[0]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, "12345tt0g"),
        ({"search": "FOX"}, "450"),
        ({"search": "fox the"}, "450"),
        ({"search": "last fox"}, "4"),
        ({"search": "cafe muller"}, "2"),
        ({"search": "'\"%_"}, "3"),
        ({"search": "%"}, "3"),
        ({"search": "talk.wav"}, "tt"),
        ({"speaker": "ann"}, "240"),
        ({"speaker": "' OR 1=1 --"}, ""),
        ({"source": "raw", "split": "train"}, "tt"),
        ({"status": "rejected"}, "0g"),
        ({"reason": "missing_audio"}, "g"),
        ({"source": "clips", "sort": "grade"}, "012345g"),
        ({"source": "clips", "sort": "grade", "descending": True}, "543210g"),
        ({"page": 1}, ""),
    ],
)
def test_search_filters_and_sorts(client, query, expected):
    assert found(client, **query) == expected


def test_clip_plays_whole_in_context_and_from_tokens_even_if_rejected(served, client):
    [clip] = search(client, search="first line")
    [published] = [other for other in served.data() if other["id"] == clip["id"]]
    samples = audio(client, clip)
    np.testing.assert_allclose(samples, heard(published), atol=1e-4)
    np.testing.assert_array_equal(audio(client, clip, "context")[48_000:-48_000], samples)
    assert len(audio(client, clip, "tokens")) == pytest.approx(len(samples), rel=0.03)
    assert len(audio(client, search(client, reason="where")[0])) == 8000


def test_histogram_has_rejected_clips_and_the_hours_that_each_limit_keeps(served, client):
    histogram = client.get("api/histogram", params={"score": "grade"}).json()
    assert (sum(histogram["accepted"]), sum(histogram["rejected"]), histogram["min"]) == (7, 1, 6)
    seconds = [0.5, *(clip["seconds"] for clip in served.data())]
    for edge, hours in zip(histogram["edges"], histogram["hours_kept"], strict=True):
        assert 3600 * hours == pytest.approx(sum(one for one in seconds if 10 * one >= edge - 1e-6), abs=0.01)


def test_edits_from_the_page_and_from_an_editor_meet_in_the_file(served, client):
    path = served.root / "edits.csv"
    path.write_text("id,text\nclips/1.wav,A lazy dog\n")
    assert found(client, search="dog") == found(client, status="pending") == "1"
    client.post("api/rename", json={"old": "bob", "new": " Robert "}).raise_for_status()
    assert found(client, speaker="Robert") == "135"
    assert read_edits(str(path)).by_id["clips/1.wav"] == Edit(None, "A lazy dog", "Robert")

    stale = client.post("api/edits", json=[{"id": "clips/1.wav", "field": "text", "old": None, "new": "Other"}])
    assert (stale.status_code, "A lazy dog" in stale.json()["error"]) == (409, True)
    path.write_text("id,action\nclips/1.wav,dorp\n")
    assert "line 2" in client.get("api/search").json()["error"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "127.0.0.1.other.example:80"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_request_from_another_site_is_refused(served, client, headers):
    drop = [{"id": "clips/1.wav", "field": "action", "old": None, "new": "drop"}]
    assert client.post("api/edits", json=drop, headers=headers).status_code == 403
    assert client.post("api/edits", content="[]", headers={"Content-Type": "text/plain"}).status_code == 403
    assert client.get("api/audio?version=1&position=0", headers=headers).status_code == 403
    assert not (served.root / "edits.csv").exists()


@pytest.mark.parametrize(
    "path",
    [
        "api/audio?version=1&position=99",
        "api/audio?version=1&position=../recipe.yaml",
        f"api/audio?version=1&position={10**40}",
        "api/audio?version=1&position=8",
        "api/search?sort=1;DROP",
        "api/histogram?score=audio",
        "..%2fserver.py",
    ],
)
def test_nothing_but_the_dataset_s_audio_is_served(client, path):
    assert client.get(path).status_code in (400, 404)


def test_it_listens_on_loopback_alone_and_a_taken_port_is_explained(served, client):
    port = urlsplit(str(client.base_url)).port
    listeners = [one for one in psutil.net_connections() if one.status == "LISTEN" and one.laddr.port == port]
    assert [(one.family, one.laddr.ip) for one in listeners] == [(socket.AF_INET, "127.0.0.1")]
    second = command("audiotok", "review", served.recipe_path, "--port", port)
    assert (second.returncode, "Choose another with --port" in second.stderr) == (1, True)


def session_of(store, scratch, edits_uri=None):
    return ReviewSession(ReviewConfig(str(store), edits_uri, dict, []), str(scratch))


def test_session_follows_a_new_version_in_which_edits_are_no_longer_pending(corpus, tmp_path_factory):
    corpus.captioned(3)
    corpus.run()
    edits = corpus.table("edits.csv", "id,action", [["clips/0.wav", "drop"]])
    session = session_of(corpus.store, tmp_path_factory.mktemp("scratch"), str(edits))
    assert session.overview()["pending"] == 1
    corpus.run(edits="edits.csv")
    assert [session.overview()[key] for key in ("version", "pending")] == [2, 0]
    with pytest.raises(VersionReplaced):
        session.wav(1, 0, "clip")
    edits.write_text("id,action\n")
    [clip] = session.search(ClipQuery(status="pending"))["clips"]
    assert (clip["id"], clip["reason"], clip["action"]) == ("clips/0.wav", "dropped_by_edit", None)


def test_audio_in_a_table_and_in_a_channel_plays_from_a_store_on_s3(corpus, bucket, tmp_path_factory):
    cell = {"bytes": corpus.clip("cell.wav").read_bytes(), "path": "cell.wav"}
    pq.write_table(pa.table({"audio": [cell], "text": ["words"]}), corpus.root / "cells.parquet")
    corpus.clip("call.wav", samples=np.stack([sound("left"), sound("right")], 1))
    corpus.table("calls.csv", "file_name,text,channel,start,end", [["call.wav", "words", 1, 0.25, 0.5]])
    run(corpus.recipe(store=f"{bucket.uri}/store", sources=[{"table": "cells.parquet"}, {"table": "calls.csv"}]))
    session = session_of(f"{bucket.uri}/store", tmp_path_factory.mktemp("scratch"))
    for position, expected in enumerate([sound("cell.wav"), sound("right")[4000:]]):
        samples, _ = soundfile.read(io.BytesIO(session.wav(1, position, "clip")))
        np.testing.assert_allclose(samples, expected, atol=1e-4)
        assert session.wav(1, position, "tokens").startswith(b"RIFF")


def test_dropped_clip_still_shows_the_caption_that_whisper_gave_it(corpus, tiny_whisper, tmp_path_factory):
    for name in "ab":
        corpus.clip(f"raw/{name}.wav", samples=voice(name, 1))
    keys = {"sources": [{"audio": "raw"}], "stages": {"transcribe": {"model": tiny_whisper, "language": "en"}}}
    corpus.run(**keys)
    captions = corpus.data()[0]["captions"]
    corpus.run(**keys, edits=corpus.table("edits.csv", "id,action", [["raw/a.wav", "drop"]]))
    [clip] = session_of(corpus.store, tmp_path_factory.mktemp("scratch")).search(ClipQuery(status="rejected"))["clips"]
    assert (clip["captions"], clip["is_model_labelled"]) == (captions, True)


def test_recipe_without_edits_can_be_heard_but_not_changed(served, tmp_path):
    session = session_of(served.store, tmp_path)
    assert not session.overview()["is_editable"]
    with pytest.raises(AudiotokError, match=r"add `edits: edits\.csv`"):
        session.rename_speaker("ann", "Anna")


def test_version_of_the_first_release_lists_its_clips_and_rejects(tmp_path):
    shutil.unpack_archive(ROOT / "tests/support/format-1.tar.xz", tmp_path, filter="data")
    session = session_of(tmp_path / "store", tmp_path)
    data = audiotok.open_dataset(tmp_path / "store")
    assert [clip["id"] for clip in session.search(ClipQuery(status="accepted"))["clips"]] == [
        clip["id"] for clip in data
    ]
    assert session.search(ClipQuery(status="rejected"))["count"] == len(data.rejects())
    assert all(session.histogram(score["name"]) for score in session.overview()["scores"])


@pytest.mark.parametrize(
    ("caption", "transcript", "expected"),
    [
        ("The quick, brown fox!", "the quick crown fox", (["brown"], ["crown"])),
        ("It\u2019s late.", "it's very late", ([], ["very"])),
        ("今天很好", "今天不好", (["很"], ["不"])),
        ("", "words", ([], ["words"])),
    ],
)
def test_only_words_that_differ_are_marked(caption, transcript, expected):
    marked = mark_differences(caption, transcript)
    assert tuple([piece for piece, differs in pieces if differs] for pieces in marked) == expected
    assert ["".join(piece for piece, _ in pieces) for pieces in marked] == [caption, transcript]
