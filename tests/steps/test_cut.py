"""Recordings are cut at their pauses or by their subtitles."""

import shutil
import tracemalloc
import zipfile
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import soundfile

import audiotok
from audiotok.errors import BadInput
from audiotok.models.speech.cutting import LONGEST_SILENCE_MS, SpeechSegment, join_into_clips, segments_from_vad
from audiotok.models.speech.subtitles import parse_subtitles
from audiotok.models.speech.vad import Vad
from audiotok.pipeline.summary import summary_lines
from audiotok.runtime.stage_inputs import cpu_batches
from audiotok.stages.quality import DnsmosStage
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.versions import Store
from tests.support.corpus import DATA, cli, computed, contents, needs_data, plan, spoken, whole
from tests.support.references import silero_segments

SRT = "1\n00:00:00,500 --> 00:00:04,000\nOne, <i>two</i>\nthree\n\n2\n00:00:04,000 --> 00:00:08,250\n42\n"
CUES = [(500, 4000, "One, two three"), (4000, 8250, "42")]


def raw(**cut):
    return [{"audio": "raw", "cut": cut}]


def spans(corpus):
    return [(clip["start_s"], clip["end_s"]) for clip in corpus.data()]


def cues(text):
    return [(it.start, it.end, it.text) for it in parse_subtitles(text)]


def test_speech_is_found_where_silero_s_own_loop_finds_it_wherever_the_blocks_end():
    samples = spoken(0, 1, 4, 0.3, 2, 3, 0.1, 2, 7, 0.6, 1.23)
    expected = silero_segments(samples)
    assert len(expected) >= 4
    for blocks in ([samples], np.array_split(samples, 37)):
        assert Vad().find_speech(blocks)[0].tolist() == expected


def test_recording_is_cut_in_its_pauses_and_every_second_is_accounted_for(corpus):
    corpus.clip("raw/talk.wav", samples=spoken(0, 1, 4, 1, 2, 0.3, 2, 4, 1, 4, 5))
    corpus.clip("raw/hum.wav", samples=0.1 * np.sin(np.arange(80_000) / 20))
    summary = corpus.run(sources=raw(min_seconds=3, max_seconds=8))
    np.testing.assert_allclose(spans(corpus), [(0.8, 5.2), (5.8, 10.5), (19.1, 24.3)], atol=0.1)
    assert summary["reasons"] == {"no_speech": 1, "too_short": 1}
    assert corpus.data().rejects()["audio"][1].startswith("talk.wav@14.")
    hum, talk = summary["cut"]["each"]
    assert (hum["silent"], hum["clips"], talk["clips"]) == (5, 0, 3)
    assert talk["kept"] == pytest.approx(sum(clip["seconds"] for clip in corpus.data()), abs=0.01)
    assert talk["too_short"] == pytest.approx(1.4, abs=0.15)
    assert talk["kept"] + talk["silent"] + talk["too_short"] == pytest.approx(24.3, abs=0.002)
    assert corpus.data().recordings().to_dict("records") == [hum, talk]
    assert ("recording", "hum.wav, 5.0 s: 0.0 s kept, 5.0 s silent, 0.0 s too short") in summary_lines(summary)


def test_speech_with_no_pause_is_cut_where_it_is_weakest_for_longer_than_a_consonant():
    strengths = np.full(344, 110, np.uint8)  # 11 s
    strengths[150], strengths[199:202] = 60, 80
    stretches = list(segments_from_vad(np.array([[0, 176_000]]), strengths, max_ms=8000))
    assert [it[:2] for it in join_into_clips(stretches, 3000, 8000)] == [(0, 6416), (6416, 11_000)]


@pytest.mark.parametrize("seed", range(20))
def test_each_stretch_is_in_one_piece_and_no_loss_could_have_been_joined(seed):
    rng = np.random.default_rng(seed)
    edges = np.cumsum(np.stack([rng.choice([0, 100, 900, 3000], 60), rng.integers(200, 9000, 60)], 1)).reshape(-1, 2)
    stretches = [SpeechSegment(int(a), int(b), rng.uniform(-1, 1), str(at)) for at, (a, b) in enumerate(edges)]
    cuts = join_into_clips(stretches, 3000, 8000)
    assert " ".join(it.text for it in cuts).split() == [it.text for it in stretches]
    assert all((3000 <= it.end - it.start <= 8000) == (it.reason is None) for it in cuts)
    for one, other in pairwise(cuts):
        if "too_short" in (one.reason, other.reason):
            assert other.end - one.start > 8000 or other.start - one.end > LONGEST_SILENCE_MS


def test_speech_is_found_once_whatever_the_bounds_the_name_or_gc(corpus):
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 1, 3.5, 1, 3.5))
    assert plan(corpus.recipe(sources=raw()))["rows"]["accepted"] == 3
    assert not corpus.store.exists()
    assert computed(corpus.run(sources=raw())) == {"cut": 1, "codec": 3}
    assert not corpus.run(sources=raw())["changed"]
    (corpus.root / "raw/talk.wav").rename(corpus.root / "raw/moved.wav")
    assert computed(corpus.run(sources=raw())) == {"cut": 0, "codec": 0}
    collect_garbage(Store(corpus.store), keep=1)
    assert computed(corpus.run(sources=raw(min_seconds=10))) == {"cut": 0, "codec": 1}
    assert computed(corpus.runner(corpus.recipe_path, recompute=["cut"]))["cut"] == 1
    cli("verify", corpus.store)


def test_a_recording_s_clips_share_a_split_and_keep_its_row_s_columns(corpus):
    names = [corpus.clip(f"{at}.wav", samples=spoken(1.2, 0.8, 1.2, name=at)).name for at in range(8)]
    corpus.table("shows.csv", "path,speaker,show", [[name, f"host {name}", "news"] for name in names])
    corpus.captioned(0)
    corpus.table("clips.csv", "path,text", [["0.wav", "whole"]])
    sources = [{"table": "shows.csv", "cut": {"min_seconds": 1}}, {"table": "clips.csv"}]
    corpus.run(sources=sources, splits={"train": 0.5, "test": 0.5}, stages={})
    *clips, uncut = corpus.data()
    assert [(it["speaker"], it["show"]) for it in clips] == [(f"host {it}", "news") for it in names for _ in "ab"]
    assert [it["split"] for it in clips[::2]] == [it["split"] for it in clips[1::2]]
    assert {it["split"] for it in clips} == {"train", "test"}
    assert (uncut["captions"], uncut["start_s"]) == (["whole"], None)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"table": "clips.csv", "cut": {}}, "Remove cut"),
        ({"audio": ".", "cut": {"min_seconds": 30}}, "should be over min_seconds"),
        ({"audio": ".", "cut": True, "window_seconds": 5}, "not both"),
    ],
)
def test_cut_that_cannot_be_is_refused(corpus, source, words):
    corpus.captioned(1)
    with pytest.raises(audiotok.AudiotokError, match=words):
        corpus.run(sources=[source])


@pytest.mark.parametrize(
    "text",
    [
        SRT,
        SRT.replace("\n", "\r\n"),
        SRT.replace("\n\n", "\n"),
        SRT.replace("\n\n", "\n \n\n").replace(" --> ", "-->"),
        "WEBVTT\n\nNOTE a --> b\n\nfirst\n00:00.5 --> 00:04.000 align:start\n<v Ann>One,&nbsp;two {\\an8}three\n\n"
        "NOTE more\nof it\n\nsecond\n00:04.000 --> 00:08.250\n<c.loud>42</c>\n\n00:09.000 --> 00:12.000\n[Music] ♪\n",
        "\n".join(reversed(SRT.split("\n\n"))),
    ],
)
def test_subtitles_read_the_same_however_they_were_saved(text):
    assert cues(text) == CUES


def test_rolling_subtitles_give_each_line_once_and_a_line_said_twice_twice():
    shown = [
        (0, 2, " \nno<00:00:01.000><c> way</c>"),
        (2, 2.01, "no way\n "),
        (2.01, 4, "no way\nno<00:00:03.000><c> way</c>"),
        (4, 4.01, "no way\n "),
        (4.01, 7, "no way\nit's<00:00:05.000><c> true</c>"),
    ]
    text = "WEBVTT\nKind: captions\n\n" + "".join(
        f"00:00:{a:06.3f} --> 00:00:{b:06.3f}\n{it}\n\n" for a, b, it in shown
    )
    assert cues(text) == [(0, 2010, "no way"), (2010, 4010, "no way"), (4010, 7000, "it's true")]
    assert len(cues("00:01.0 --> 00:02.0\nNo!\n\n00:02.0 --> 00:03.0\nNo!")) == 2


def test_cues_said_at_once_are_one_and_those_that_linger_end_at_the_next():
    def timed(*times):
        return cues("".join(f"00:{a:04.1f} --> 00:{b:04.1f}\nt{a}\n\n" for a, b in times))

    assert timed((0, 3), (2, 4), (5, 7.1), (7, 9), (10, 11))[:2] == [(0, 4000, "t0 t2"), (5000, 7000, "t5")]
    assert timed((0, 4), (2, 6), (4, 8)) == [(0, 2000, "t0"), (2000, 4000, "t2"), (4000, 8000, "t4")]


@pytest.mark.parametrize(
    ("text", "words"),
    [("hello", "no timed text"), (SRT.replace("08,250", "8.x"), "line 7"), (SRT.replace("08,", "01,"), "ends before")],
)
def test_broken_subtitles_say_where(text, words):
    with pytest.raises(BadInput, match=words):
        parse_subtitles(text)


def test_subtitles_cut_their_recording_in_a_folder_or_a_zip_and_an_edit_encodes_nothing(corpus):
    corpus.clip("raw/Talk [1].wav", 40)
    (srt := corpus.root / "raw/talk [1].en-GB.SRT").write_text(
        f"{SRT}\n3\n00:00:10,000 --> 00:00:35,000\nlong", "utf-8-sig"
    )
    summary = corpus.run(sources=raw(), filters={"require_caption": True})
    assert [(it["start_s"] * 1000, it["end_s"] * 1000, *it["captions"]) for it in corpus.data()] == CUES
    assert (summary["reasons"], summary["cut"]["too_long"], summary["notes"]) == ({"too_long": 1}, 25, [])
    srt.write_text(SRT.replace("42", "forty-two"))
    assert computed(corpus.run(sources=raw())) == {"cut": 0, "codec": 0}
    assert corpus.data()[1]["captions"] == ["forty-two"]
    with zipfile.ZipFile(corpus.root / "raw.zip", "w") as archive:
        for name, content in contents(corpus.root / "raw").items():
            archive.writestr(name, content)
    corpus.run(sources=[{"audio": "raw.zip", "cut": {}}], filters={"where": {"captions": {"none_of": "forty-two"}}})
    assert [it["captions"] for it in corpus.data()] == [["One, two three"]]


def test_last_cue_ends_with_its_recording_and_any_later_one_is_rejected(corpus):
    corpus.clip("raw/talk.wav", 7.5)
    (corpus.root / "raw/talk.srt").write_text(f"{SRT}\n3\n00:00:20,000 --> 00:00:24,000\nlate")
    summary = corpus.run(sources=raw(), stages={})
    assert (spans(corpus), summary["reasons"]) == ([(0.5, 4), (4, 7.5)], {"bad_span": 1})
    assert (summary["cut"]["kept"], summary["cut"]["silent"]) == (7, 0.5)


def test_doubtful_subtitles_reject_their_recording_until_the_recipe_says(corpus):
    for name in ("two", "latin", "plain"):
        corpus.clip(f"raw/{name}.wav", samples=spoken(9, name=name))
    for language in ("de", "en"):
        (corpus.root / f"raw/two.{language}.vtt").write_text(SRT.replace("42", language))
    (corpus.root / "raw/latin.srt").write_text(SRT.replace("42", "é"), "cp1252")
    corpus.run(sources=raw(), stages={})
    latin, two = corpus.data().rejects()["detail"]
    assert "latin.srt: it is not utf-8" in latin
    assert "subtitles: de" in two
    corpus.run(sources=[raw(subtitles="en")[0] | {"encoding": "cp1252"}], stages={})
    assert [it["captions"] for it in corpus.data()][1::3] == [["é"], ["en"]]
    corpus.run(sources=raw(subtitles=False), stages={})
    assert [it["captions"] for it in corpus.data()] == [[]] * 3


def test_one_long_recording_keeps_every_worker_of_a_model_busy():
    paths = ["short"] * 3 + ["long"] * 1000
    nothing = pa.nulls(len(paths), pa.string())
    inputs = pa.table({"path": paths, "cell": nothing, "size": [1000] * len(paths), "seconds": [10.0] * len(paths)})
    parts = list(cpu_batches(DnsmosStage(), inputs, workers=4))
    assert [at for part in parts for at in range(part.start, part.stop)] == list(range(len(paths)))
    assert max(part.stop - part.start for part in parts) <= 128


@pytest.mark.slow
def test_memory_does_not_grow_with_a_recording_s_length(corpus):
    minute, peaks = spoken(*[5, 1] * 10), []
    for minutes in (1, 3, 30):  # the first is for the imports
        (folder := corpus.root / str(minutes)).mkdir()
        with soundfile.SoundFile(folder / "talk.wav", "w", 16_000, 1) as file:
            for _ in range(minutes):
                file.write(minute)
        tracemalloc.start()
        assert corpus.run(sources=[{"audio": folder, "cut": {}}], stages={})["clips"] == 10 * minutes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 3e6  # the longer one is 115 MB of samples


@needs_data
def test_sonnet_is_cut_by_its_subtitles_of_either_kind(corpus):
    shutil.copytree(DATA / "corpora/sonnet", corpus.root / "raw")
    lines = (corpus.root / "raw/sonnet001.srt").read_text().splitlines()[2::4]
    corpus.run(sources=raw(min_seconds=1))
    assert [it["captions"] for it in corpus.data()] == [[line] for line in lines]
    assert spans(corpus)[1] == (2.68, 5.88)
    corpus.run(sources=raw())
    assert " ".join(it["captions"][0] for it in corpus.data()) == " ".join(lines)
    assert all(3 <= it["seconds"] <= 20 for it in corpus.data())
    by_srt = whole(corpus.store)
    (corpus.root / "raw/sonnet001.srt").unlink()
    assert corpus.run(sources=raw())["cut"]["each"][0]["cut_by"] == "sonnet001.vtt"
    assert whole(corpus.store) == by_srt


@needs_data
def test_youtube_s_own_file_gives_each_word_once():
    said = cues((DATA / "corpora/youtube/youtube_dl.vtt").read_text())
    assert [text for *_, text in said] == ["yeah", "what", "this will happen is I'm telling"]
    assert said[-1][:2] == (304_080, 305_400)


@pytest.mark.parametrize("junk_name", ["a.wav", "z.wav"])
def test_junk_beside_every_other_kind_of_reject_costs_only_its_own_row(corpus, junk_name):
    corpus.clip("raw/talk.wav", samples=spoken(3.5, 4, 1))
    corpus.clip("raw/hum.wav", samples=0.1 * np.sin(np.arange(16_000) / 20))
    corpus.clip("raw/subtitled.wav", 1)
    (corpus.root / "raw/subtitled.srt").write_bytes(b"\xff")
    (corpus.root / "raw" / junk_name).write_text("<html>Not found</html>")
    summary = corpus.run(sources=raw())
    assert summary["clips"] == 1
    assert summary["reasons"] == {"bad_subtitles": 1, "no_speech": 1, "too_short": 1, "undecodable": 1}


def test_recording_that_is_listed_twice_has_its_captions_and_its_seconds_once(corpus):
    corpus.clip("talk.wav", samples=spoken(9))
    (corpus.root / "talk.srt").write_text(SRT)
    corpus.table("clips.csv", "path", [["talk.wav"], ["talk.wav"]])
    summary = corpus.run(sources=[{"table": "clips.csv", "cut": True}], stages={})
    assert [clip["captions"] for clip in corpus.data()] == [[text] for *_, text in CUES]
    assert (summary["cut"]["recordings"], summary["cut"]["seconds"]) == (1, 9)
    assert "repeat a caption of their clip, which counts once: 2" in summary["warnings"][0]
