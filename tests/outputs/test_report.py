"""These tests open the report in a real browser."""

import base64
import io
import re

import numpy as np
import pytest
import soundfile

import audiotok
from audiotok.audio import seeking
from audiotok.io import files
from audiotok.outputs.exports.export_version import format_export_line
from audiotok.outputs.report import samples
from audiotok.outputs.report.durations import format_duration
from audiotok.outputs.report.page import render_report
from audiotok.store.versions import Store
from tests.support.corpus import DMEL, Corpus, run, sound
from tests.support.servers import command

HOSTILE = "<img src=x onerror=alert(1)>{{ 7 * 7 }}\"'&amp;" + "w" * 90


@pytest.fixture(scope="module")
def reported(tmp_path_factory, tiny_clap):
    corpus = Corpus(tmp_path_factory.mktemp("reported"))
    names = [corpus.clip(f"{HOSTILE}{at}.wav", 0.6 + at / 4).name for at in range(4)]
    corpus.clip("copy.wav", samples=0.5 * sound(names[0], 0.6))
    rows = [[name, f"</p>{HOSTILE}", HOSTILE, "train"] for name in names]
    rows += [["copy.wav", "again", "", HOSTILE], [f"{HOSTILE}.wav", "gone", "", "train"]]
    corpus.table("votes.csv", "prompt,chosen,rejected", [[HOSTILE, names[1], names[2]]])
    keys = {"pairs": {"table": "votes.csv"}, "exports": [{"format": "report", "to": to} for to in ("out", "page.html")]}
    corpus.table("clips.csv", "file_name,text,speaker,split", rows[:3])
    corpus.run(**keys)
    corpus.table("clips.csv", "file_name,text,speaker,split", rows)
    corpus.summary = corpus.run(**keys, stages=DMEL | {"mel": {}, "clap": {"model": tiny_clap, "audio": True}})
    return corpus


def test_page_needs_no_network_keeps_text_as_text_plays_and_fits_a_phone(reported, page):
    wrong = []
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or wrong.append(request.url))
    for event in ("dialog", "pageerror", "console"):
        page.on(event, wrong.append)
    page.goto((reported.root / "page.html").as_uri())
    shown = {
        name: page.locator(f"#{name}").inner_text()
        for name in ("rows", "sound", "clips", "pairs", "duplicates", "rejects")
    }
    assert all(HOSTILE in text for text in shown.values())
    assert page.locator("script, img:not([src^='data:'])").count() == 0
    assert page.locator("#rows .bar").all_inner_texts() == ["Read\n7", "missing_audio\n\u22121", "Kept\n6"]
    assert all(it in shown["rows"] for it in ("Since version 1", "2 added", "stages.mel.x_res"))
    assert all(it in shown["sound"] for it in ("Hours by speaker", "Level", "CLAP score"))
    assert "near copy of copy.wav" in shown["duplicates"].replace("clips/", "")
    assert page.locator("#codebooks .columns i").count() == 2 * 80

    page.wait_for_function("() => [...document.querySelectorAll('audio')].every(it => it.readyState > 0)")
    seconds = page.eval_on_selector_all("#clips audio", "all => all.map(it => it.duration)")
    np.testing.assert_allclose(seconds, np.repeat([clip["seconds"] for clip in reported.data()], 2), atol=0.15)
    assert page.eval_on_selector_all("#clips img", "all => all.map(it => it.naturalHeight)") == [256] * 5
    for width in (1400, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        chosen, rejected = (side.bounding_box() for side in page.locator("#pairs .sample").all())
        assert (chosen["y"], chosen["x"] < rejected["x"]) == (rejected["y"], True)
    assert wrong == []

    first = page.locator("#clips audio").first.get_attribute("src")
    played, rate = soundfile.read(io.BytesIO(base64.b64decode(first.partition(",")[2])))
    original, _ = audiotok.read_audio(reported.data()[0]["audio"], rate)
    assert np.corrcoef(played[: len(original)], original)[0, 1] > 0.95


def test_page_s_totals_are_the_summary_s_and_its_text_is_legible_on_a_phone(reported, page):
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto((reported.root / "page.html").as_uri())
    summary = reported.summary
    rows = summary["rows"]
    assert page.locator(".totals b").all_inner_texts() == [
        str(summary["clips"]),
        format_duration(summary["hours"]),
        str(summary["pairs"]["kept"]),
        f"{rows['accepted'] / rows['read']:.1%}",
        str(summary["duplicates"]["leaks"]),
    ]
    bars = dict(it.split("\n") for it in page.locator("#rows .bar").all_inner_texts())
    reasons = {reason: f"\u2212{count}" for reason, count in summary["reasons"].items()}
    assert bars == {"Read": str(rows["read"]), **reasons, "Kept": str(rows["accepted"])}
    sizes = page.eval_on_selector_all("body *", "all => all.map(it => parseFloat(getComputedStyle(it).fontSize))")
    assert min(sizes) >= 11


@pytest.mark.slow
def test_command_and_export_give_one_page_which_the_summary_names(reported, tmp_path):
    assert command("audiotok", "report", reported.store, "--to", tmp_path / "r.html").returncode == 0
    assert (tmp_path / "r.html").read_bytes() == (reported.root / "out" / "report.html").read_bytes()
    assert f"{reported.root}/out/report.html (written)" in map(format_export_line, reported.summary["exports"])
    assert [it["written"] for it in run(reported.recipe_path)["exports"]] == [False, False]


@pytest.mark.slow
def test_page_reads_no_table_as_long_as_the_corpus_and_plays_no_replaced_file(corpus, monkeypatch):
    corpus.captioned(30)
    corpus.run()
    opened, reading = [], files.open_read
    monkeypatch.setattr(files, "open_read", lambda uri: opened.append(uri) or reading(uri))
    assert render_report(Store(corpus.store).version()).count(b"<audio") == 12
    assert [uri.rpartition("/")[2] for uri in opened if "/tables/" in uri] == ["figures.parquet"]
    for at in range(30):
        corpus.clip(f"{at}.wav", samples=sound("other")) if at % 2 else (corpus.root / f"{at}.wav").unlink()
    assert render_report(Store(corpus.store).version()).count(b"The original is gone or has changed") == 6


@pytest.fixture
def encoded(monkeypatch):
    """Return a list that gets the samples of each MP3 that a report makes."""
    found, encode = [], samples.mp3_data_url
    monkeypatch.setattr(samples, "mp3_data_url", lambda audio: found.append(audio) or encode(audio))
    return found


@pytest.mark.parametrize("to", ["page.html", "out", "{version}.html"])
@pytest.mark.slow
def test_only_a_new_clip_s_audio_is_made_and_the_page_equals_a_fresh_one(corpus, encoded, to):
    exports = [{"format": "report", "to": to}]
    corpus.captioned(3)
    corpus.run(exports=exports)
    encoded.clear()
    corpus.captioned(4)
    corpus.run(exports=exports)
    assert len(encoded) == 2
    page = (corpus.root / {"out": "out/report.html"}.get(to, to.format(version=2))).read_bytes()
    fresh_page = render_report(Store(corpus.store).version())
    assert page.partition(b"<title>")[2] == fresh_page.partition(b"<title>")[2] != b""


@pytest.mark.parametrize(
    ("change", "made_again"),
    [({}, 0), ({"loudness": -30}, 4), ({"stages": {"codec": {"model": "dmel", "codebooks": 40}}}, 2)],
)
@pytest.mark.slow
def test_audio_is_not_reused_after_its_gain_or_codec_changes(corpus, encoded, change, made_again):
    corpus.captioned(2)
    corpus.run()
    earlier_page = render_report(Store(corpus.store).version())
    corpus.run(**change)
    encoded.clear()
    page = render_report(Store(corpus.store).version(), earlier_page=earlier_page)
    assert len(encoded) == made_again
    assert page == render_report(Store(corpus.store).version())


def test_damaged_audio_and_the_audio_of_a_removed_file_are_not_reused(corpus):
    corpus.captioned(2)
    corpus.run(stages={})
    version = Store(corpus.store).version()
    page = render_report(version)
    assert render_report(version, earlier_page=page.replace(b"base64,", b"base64,AAAA")) == page
    (corpus.root / "0.wav").unlink()
    assert render_report(version, earlier_page=page).count(b"<audio") == 1


def test_late_span_is_played_without_decoding_the_recording_from_its_start(corpus, encoded, monkeypatch):
    recording = np.concatenate([np.zeros(70 * 24_000), sound("late", 1, 24_000), np.zeros(24_000)])
    corpus.table("clips.csv", "file_name,start,end", [[corpus.clip("a.flac", samples=recording, rate=24_000), 70, 71]])
    corpus.run(stages={})
    monkeypatch.setattr(seeking, "decode_file", None)
    render_report(Store(corpus.store).version())
    np.testing.assert_allclose(encoded[0], recording[70 * 24_000 : 71 * 24_000], atol=1e-4)


def test_ready_made_pairs_have_a_page_with_no_audio(corpus):
    for at in range(2):
        np.save(corpus.root / f"{at}.npy", np.arange(20).reshape(10, 2) % (5 + at))
    corpus.table("votes.csv", "prompt,chosen,rejected", [["", "0.npy", "1.npy"]])
    corpus.run(
        sources=[], stages={}, pairs={"table": "votes.csv", "tokens": {"frame_rate": 25, "codebook_sizes": [9, 9]}}
    )
    page = render_report(Store(corpus.store).version()).decode()
    assert (page.count("Ready-made tokens have no audio"), page.count("5 of 9"), "<audio" in page) == (2, 2, False)


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """Return a corpus of 20 clips, whose scores are 1 to 20. A limit rejects those up to 12."""
    corpus = Corpus(tmp_path_factory.mktemp("limited"))
    plugin = corpus.root / "own.py"
    plugin.write_text(
        "import audiotok\naudiotok.register_stage('grade')(lambda samples: {'grade': len(samples) / 1600})"
    )
    corpus.name_clips([corpus.clip(f"{number}.wav", number / 10).name for number in range(1, 21)])
    corpus.run(
        plugins="own.py",
        stages={"grade": {}},
        filters={"where": {"grade": {"min": 13}}},
        edits=corpus.table("edits.csv", "id,action", [["nothing", "drop"]]),
        exports=[{"format": "report", "to": "page.html"}],
    )
    return corpus


def test_histogram_has_rejected_clips_the_limit_and_what_other_limits_keep(limited, page):
    page.goto((limited.root / "page.html").as_uri())
    card = page.locator(".score", has_text="grade")
    assert "8 kept, 12 rejected" in card.inner_text()
    assert card.locator(".limit").inner_text() == "min 13"
    card.locator("summary").click()
    kept = dict(row.split("\t") for row in card.locator("tr").all_inner_texts())
    assert [kept[limit] for limit in ("1", "13", "20")] == [format_duration(s / 3600) for s in (21, 13.2, 2)]


def test_page_plays_clips_just_past_the_limit_and_hides_nothing_silently(limited, page):
    page.goto((limited.root / "page.html").as_uri())
    rejected = page.locator("#worst .sample", has_text="rejected: where grade at least 13")
    played = [int(text.partition("clips/")[2].partition(".")[0]) for text in rejected.all_inner_texts()]
    assert played == list(range(12, 0, -1))[: len(played)]
    assert rejected.locator("audio").count() == len(played) > 0
    listed = page.locator("#rejects li").all_inner_texts()
    assert listed[-1] == f"And {12 - len(listed[:-1])} more rows."
    assert "Edits that match no clip" in page.locator("body").inner_text()


def test_one_of_anything_is_singular(corpus):
    corpus.captioned(1)
    corpus.run()
    text = re.sub("<[^>]*>", " ", render_report(Store(corpus.store).version()).decode())
    assert re.search(r"\b1\s+clip\b", text)
    assert not re.search(r"\b1\s+(clips|rows|pairs|others|recordings)\b", text)
