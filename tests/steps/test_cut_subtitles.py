"""Recordings are cut by their subtitles, and the summary names the files that were not used."""

import shutil
import zipfile

import pytest

from tests.support.corpus import DATA, computed, contents, needs_data, plan, spoken, whole
from tests.support.subtitle_text import ASS, CUES, SRT, in_turn, srt

FOUR_SENTENCES = (
    "it is of the first importance that the letter used should be fine in form;",
    "in being comparatively modern.",
    "than in the same operations with ugly ones.",
    "has never been surpassed.",
)
FOUR_READERS = (
    "the average man's a coward",
    "the more proposals the more credit",
    "the best emetic is that which is at hand",
    "you don't mean that you thought me so silly",
)


def raw(**cut):
    return [{"audio": "raw", "cut": cut}]


def spans(corpus):
    return [(clip["start_s"], clip["end_s"]) for clip in corpus.data()]


@pytest.mark.slow
def test_subtitles_cut_their_recording_in_a_folder_or_a_zip_and_an_edit_encodes_nothing(corpus):
    corpus.clip("raw/Talk [1].wav", 40)
    (subtitles := corpus.root / "raw/talk [1].en-GB.SRT").write_text(
        f"{SRT}\n3\n00:00:10,000 --> 00:00:35,000\nlong", "utf-8-sig"
    )
    summary = corpus.run(sources=raw(), filters={"require_caption": True})
    assert [(clip["start_s"] * 1000, clip["end_s"] * 1000, *clip["captions"]) for clip in corpus.data()] == CUES
    assert (summary["reasons"], summary["cut"]["too_long"], summary["notes"]) == ({"too_long": 1}, 25, [])
    subtitles.write_text(SRT.replace("42", "forty-two"))
    assert computed(corpus.run(sources=raw())) == {"cut": 0, "codec": 0}
    assert corpus.data()[1]["captions"] == ["forty-two"]
    with zipfile.ZipFile(corpus.root / "raw.zip", "w") as archive:
        for name, content in contents(corpus.root / "raw").items():
            archive.writestr(name, content)
    corpus.run(sources=[{"audio": "raw.zip", "cut": {}}], filters={"where": {"captions": {"none_of": "forty-two"}}})
    assert [clip["captions"] for clip in corpus.data()] == [["One, two three"]]


def test_last_cue_ends_with_its_recording_and_any_later_one_is_rejected(corpus):
    corpus.clip("raw/talk.wav", 7.5)
    (corpus.root / "raw/talk.srt").write_text(f"{SRT}\n3\n00:00:20,000 --> 00:00:24,000\nlate")
    summary = corpus.run(sources=raw(), stages={})
    assert (spans(corpus), summary["reasons"]) == ([(0.5, 4), (4, 7.5)], {"bad_span": 1})
    assert (summary["cut"]["kept"], summary["cut"]["silent"]) == (7, 0.5)


@pytest.mark.slow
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
    assert [clip["captions"] for clip in corpus.data()][1::3] == [["é"], ["en"]]
    corpus.run(sources=raw(subtitles=False), stages={})
    assert [clip["captions"] for clip in corpus.data()] == [[]] * 3


@needs_data
def test_sonnet_is_cut_by_its_subtitles_of_either_kind(corpus):
    shutil.copytree(DATA / "corpora/sonnet", corpus.root / "raw")
    lines = (corpus.root / "raw/sonnet001.srt").read_text().splitlines()[2::4]
    corpus.run(sources=raw(min_seconds=1))
    assert [clip["captions"] for clip in corpus.data()] == [[line] for line in lines]
    assert spans(corpus)[1] == (2.68, 5.88)
    corpus.run(sources=raw())
    assert " ".join(clip["captions"][0] for clip in corpus.data()) == " ".join(lines)
    assert all(3 <= clip["seconds"] <= 20 for clip in corpus.data())
    by_srt = whole(corpus.store)
    (corpus.root / "raw/sonnet001.srt").unlink()
    assert corpus.run(sources=raw())["cut"]["each"][0]["cut_by"] == "sonnet001.vtt"
    assert whole(corpus.store) == by_srt


def test_recording_that_is_listed_twice_has_its_captions_and_its_seconds_once(corpus):
    corpus.clip("talk.wav", samples=spoken(9))
    (corpus.root / "talk.srt").write_text(SRT)
    corpus.table("clips.csv", "path", [["talk.wav"], ["talk.wav"]])
    summary = corpus.run(sources=[{"table": "clips.csv", "cut": True}], stages={})
    assert [clip["captions"] for clip in corpus.data()] == [[text] for *_, text in CUES]
    assert (summary["cut"]["recordings"], summary["cut"]["seconds"]) == (1, 9)
    assert "repeat a caption of their clip, which counts once: 2" in summary["warnings"][0]


def warned(corpus, summary):
    return [warning.replace(f"{corpus.root}/", "") for warning in summary["warnings"]]


@pytest.mark.slow
def test_clip_holds_no_text_from_past_the_end_even_after_the_recording_is_shortened(corpus):
    corpus.clip("raw/talk.wav", 6)
    (corpus.root / "raw/talk.srt").write_text(srt((0, 4, "said"), (5, 6, "late")))
    corpus.run(sources=raw(), stages={})
    assert [clip["captions"] for clip in corpus.data()] == [["said late"]]
    corpus.clip("raw/talk.wav", 4.5)
    assert corpus.run(sources=raw(), stages={})["reasons"] == {"bad_span": 1}
    assert [clip["captions"] for clip in corpus.data()] == [["said"]]


def test_each_rejected_cue_is_a_row_and_every_second_is_accounted_for(corpus):
    corpus.clip("raw/talk.wav", 12)
    cues = (0, 12, "Title"), (0, 4, "the first line"), (6, 5, "bad"), (6, 5, "too"), (6, 9, "- Hi.\n- Hello.")
    (corpus.root / "raw/talk.srt").write_text(srt(*cues))
    summary = corpus.run(sources=raw(), stages={})
    assert summary["reasons"] == {"bad_cue": 2, "several_speakers": 1, "title_cue": 1}
    assert "talk.srt: the cue at line 10 ends before it starts" in list(corpus.data().rejects()["detail"])
    assert (spans(corpus), summary["cut"]["kept"], summary["cut"]["silent"]) == ([(0, 4)], 4, 8)
    assert not corpus.run(sources=raw(), stages={})["changed"]


def test_folder_named_like_subtitles_costs_only_its_recording(corpus):
    corpus.clip("raw/a.wav", 9), corpus.clip("raw/b.wav", 9)
    (corpus.root / "raw/a.srt").mkdir()
    (corpus.root / "raw/b.ass").write_text(ASS, "utf-16")
    assert corpus.run(sources=raw(), stages={})["reasons"] == {"bad_subtitles": 1}
    assert [(clip["speaker"], *clip["captions"]) for clip in corpus.data()] == [("Ann", CUES[0][2]), ("Bob", "42")]


def test_speaker_is_the_row_s_or_else_the_subtitles_and_conditions_read_it(corpus):
    for name in ("open", "host", "other"):
        corpus.clip(f"{name}.wav", 12)
        (corpus.root / f"{name}.srt").write_text(in_turn("ANN: one", "BOB: two", "CY: three"))
    corpus.table("clips.csv", "path,speaker", [["open.wav", ""], ["host.wav", "Host"], ["other.wav", "Other"]])
    summary = corpus.run(
        sources=[{"table": "clips.csv", "cut": {}}],
        filters={"where": {"speaker": ["ANN", "BOB", "Host"]}},
        held_out={"test": {"speaker": "BOB"}},
        splits={"train": 1},
        stages={},
    )
    found = [(clip["speaker"], clip["split"]) for clip in corpus.data()]
    assert found == [("ANN", "train"), ("BOB", "test"), *[("Host", "train")] * 3]
    assert list(corpus.data().rejects()["audio"]) == ["open.wav@8.0-12.0", "other.wav"]
    [warning] = summary["warnings"]
    assert warning.endswith("get the speaker of their row: 1, such as clips/host.wav.")


@pytest.mark.slow
def test_stored_cuts_give_their_warnings_again_and_add_no_column(corpus):
    for name in "ab":
        corpus.clip(f"raw/{name}.wav", 8)
        (corpus.root / f"raw/{name}.srt").write_text(srt((0, 4, "a"), (2, 6, "b"), (4, 8, "c")))
    [warning] = corpus.run(sources=raw(), stages={})["warnings"]
    assert warning.endswith("ended where the next one starts: 2, such as raw/a.wav.")
    assert corpus.run(sources=raw(), stages={})["warnings"] == plan(corpus.recipe_path)["warnings"] == [warning]
    columns = ["source", "audio", "cut_by", "clips", "seconds", "kept", "silent", "too_short", "too_long"]
    assert list(corpus.data().recordings()) == columns


UNUSED_TEXT = (
    "Text files that are not used (to take the captions from them, set `cut: {text: true}`): 1, such as raw/a.txt."
)
STRAY_TEXT = "Text files that match no recording: 1, such as raw/stray.txt."
STRAY_SUBTITLES = "Subtitle files that match no recording: 1, such as raw/stray.srt."
OUTRANKED = "Subtitle files that are not used, because their recording has another: {}, such as raw/{}."
NOT_CUT = "Subtitle files that are not used (to cut by them, set `cut: {{}}`): {}, such as raw/a.de.srt."


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"audio": "raw", "cut": {}}, [STRAY_SUBTITLES, STRAY_TEXT, OUTRANKED.format(2, "a.de.srt"), UNUSED_TEXT]),
        (
            {"audio": "raw/*.wav", "cut": {"subtitles": "en"}},
            [STRAY_SUBTITLES, STRAY_TEXT, OUTRANKED.format(1, "a.vtt"), UNUSED_TEXT],
        ),
        ({"audio": "raw", "cut": {"subtitles": False}}, [STRAY_TEXT, UNUSED_TEXT]),
        ({"audio": "raw", "window_seconds": 5}, [STRAY_SUBTITLES, STRAY_TEXT, NOT_CUT.format(3), UNUSED_TEXT]),
        ({"audio": "raw"}, ["raw: transcript files that match no clip: 1, such as raw/stray.txt.", NOT_CUT.format(4)]),
        ({"table": "clips.csv", "cut": {}}, [OUTRANKED.format(2, "a.de.srt"), UNUSED_TEXT]),
        ({"table": "clips.csv", "window_seconds": 5}, [NOT_CUT.format(3), UNUSED_TEXT]),
    ],
)
@pytest.mark.slow
def test_every_unused_file_is_a_warning(corpus, source, expected):
    corpus.clip("raw/a.wav", samples=spoken(9))
    corpus.table("clips.csv", "path", [["raw/a.wav"]])
    for name in ("a.srt", "a.vtt", "a.de.srt", "stray.srt", "a.txt", "stray.txt", "README.txt"):
        (corpus.root / "raw" / name).write_text(SRT)
    assert warned(corpus, plan(corpus.recipe(sources=[source], stages={}))) == expected


@needs_data
def test_real_cases_give_what_is_expected(corpus):
    cases = sorted(path.name for path in (DATA / "cases-speech").glob("sub-*"))
    sources = [{"name": case, "audio": DATA / "cases-speech" / case / "recordings", "cut": {}} for case in cases]
    summary = corpus.run(sources=sources, stages={})
    assert (summary["warnings"], summary["reasons"]) == ([], {"bad_cue": 1, "too_short": 2})
    found = {case: [] for case in cases}
    for clip in corpus.data():
        found[clip["source"]].append((clip["start_s"], clip["end_s"], *clip["captions"], clip["speaker"]))

    first = (0.5, 5.012, FOUR_SENTENCES[0], None)
    clean = [first, (5.412, 12.479, " ".join(FOUR_SENTENCES[1:]), None)]
    for case in (
        "cue-name",
        "cue-twice",
        "escapes",
        "file-name",
        "highlighted-words",
        "invisible",
        "joined-segments",
        "utf16",
    ):
        assert found[f"sub-{case}"] == clean, case
    assert found["sub-wide-notes"] == [first]
    assert found["sub-one-bad-cue"] == [first, (5.412, 10.296, " ".join(FOUR_SENTENCES[1:3]), None)]
    assert found["sub-labels"] == [
        (0.5, 7.311, " ".join(FOUR_SENTENCES[:2]), "NARRATOR"),
        (7.711, 12.479, " ".join(FOUR_SENTENCES[2:]), None),
    ]
    assert " ".join(text for _, _, text, _ in found["sub-roll-up"]) == " ".join(FOUR_SENTENCES)
    assert found["sub-growing-line"] == [
        (0.5, 6.465, " ".join(FOUR_READERS[:2]), None),
        (6.865, 13.27, " ".join(FOUR_READERS[2:]), None),
    ]
    # The other two readers speak for under 3 seconds.
    assert [clip[2:] for clip in found["sub-speakers"]] == [
        (FOUR_READERS[1], "Reader B"),
        (FOUR_READERS[2], "Reader C"),
    ]
