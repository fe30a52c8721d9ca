"""Recordings are cut at their sentences, and by their texts. The tiny Whisper's letters mean nothing."""

import shutil

import numpy as np
import pytest

import audiotok
from audiotok.pipeline.summary import summary_lines
from audiotok.store.garbage_collection import collect_garbage
from audiotok.store.versions import Store
from tests.support.audiobooks import make_audiobook, sentences_by_reader, sonnet_lines
from tests.support.corpus import DATA, DMEL, computed, from_hub, needs_data, plan, spoken
from tests.support.subtitle_text import srt

WHISPER = "openai/whisper-base"
NO_MODEL_RAN = {"cut": 0, "cut_words": 0}


@pytest.fixture
def book(corpus, tiny_whisper):
    """Return a corpus with one recording of two windows and its text, and a clip that is always accepted."""
    corpus.captioned(1)
    corpus.clip("raw/talk.wav", samples=spoken(4, 4, 3.5))
    (corpus.root / "raw/talk.txt").write_text("Nobody reads this.\n\nNor this.")
    corpus.sources = lambda **cut: [{"table": "clips.csv"}, {"audio": "raw", "cut": {"model": tiny_whisper, **cut}}]
    return corpus


def cut_work(summary):
    return {name: count for name, count in computed(summary).items() if name.startswith("cut")}


@pytest.mark.slow
def test_editing_the_text_or_the_bounds_runs_no_model_even_after_gc(book):
    summary = book.run(sources=book.sources(text=True))
    assert cut_work(summary) == {"cut": 1, "cut_words": 2}
    assert (summary["reasons"], summary["cut"]["unread_words"]) == ({"not_in_text": 1}, 5)
    assert "5 of 5 words of text not read (lines 1-3)" in dict(summary_lines(summary))["recording"]
    assert any("less than half of the speech fits" in warning for warning in summary["warnings"])

    collect_garbage(Store(book.store), keep=1)
    (book.root / "raw/talk.txt").write_text("Other words.")
    summary = book.run(sources=book.sources(text=True))
    assert (cut_work(summary), summary["cut"]["text_words"]) == (NO_MODEL_RAN, 2)
    [recording] = book.data().recordings().to_dict("records")
    parts = ("kept", "silent", "too_short", "too_long", "not_in_text", "text_mismatch")
    assert sum(recording[name] for name in parts) == pytest.approx(recording["seconds"], abs=0.01)

    summary = book.run(sources=book.sources(sentences=True, min_seconds=1))
    assert (cut_work(summary), len(book.data())) == (NO_MODEL_RAN, 3)
    assert "text_words" not in book.data().recordings()
    assert any("Text files that are not used" in warning and "talk.txt" in warning for warning in summary["warnings"])


@pytest.mark.slow
def test_plan_does_not_run_whisper_unless_it_measures(book):
    recipe = book.recipe(sources=book.sources(text=True))
    first_plan = plan(recipe)
    assert (cut_work(first_plan), first_plan["rows"]["accepted"]) == ({"cut": 1, "cut_words": 2}, 3)
    assert any("Whisper has yet to time their words" in warning for warning in first_plan["warnings"])
    assert plan(recipe, measure=True)["reasons"] == {"not_in_text": 1}
    assert (cut_work(plan(recipe)), plan(recipe)["reasons"]) == (NO_MODEL_RAN, {"not_in_text": 1})


@pytest.mark.parametrize(("content", "words"), [(b" \n* * *\n", "has no words"), (b"caf\xe9", "not utf-8")])
@pytest.mark.slow
def test_text_that_cannot_be_used_costs_only_its_recording(book, content, words):
    (book.root / "raw/talk.txt").write_bytes(content)
    book.run(sources=book.sources(text=True), gates={"max_rejected": 1})
    [reject] = book.data().rejects().to_dict("records")
    assert (reject["reason"], words in reject["detail"]) == ("bad_text", True)


@pytest.mark.slow
def test_recording_with_no_text_is_cut_by_its_subtitles_or_else_at_sentences(book):
    book.clip("raw/bare.wav", samples=spoken(3.5, name="bare"))
    book.clip("raw/film.wav", 4)
    book.clip("raw/quiet.wav", 4)
    for name in ("film", "talk"):
        (book.root / f"raw/{name}.srt").write_text(srt((0, 3.5, "Hello there.")))
    summary = book.run(sources=book.sources(text=True))
    assert book.data().recordings()["cut_by"].tolist() == ["Whisper", "film.srt", "Whisper", "talk.txt"]
    assert summary["reasons"] == {"no_speech": 1, "not_in_text": 1}
    assert any("have no text file" in warning and "bare.wav" in warning for warning in summary["warnings"])


def test_cues_of_one_sentence_are_joined(book):
    cues = [(0, 3, "The kettle was on,"), (3.5, 7, "and nobody came."), (7.5, 11, "It rained.")]
    (book.root / "raw/talk.srt").write_text(srt(*cues))
    book.run(sources=book.sources(sentences=True))
    assert [clip["captions"] for clip in book.data()][1:] == [["The kettle was on, and nobody came."], ["It rained."]]


@pytest.mark.slow
def test_cut_uses_the_transcribe_stage_s_model_and_the_row_s_language(book, tiny_whisper):
    book.clip("raw/twi.wav", samples=spoken(3.5, name="twi"))
    book.table("raw.csv", "path,language", [["raw/talk.wav", "de"], ["raw/twi.wav", "tw"]])
    keys = {"sources": [{"table": "raw.csv", "cut": {"sentences": True}}], "gates": {"max_rejected": 1}}
    summary = book.run(**keys, stages=DMEL | {"transcribe": {"model": tiny_whisper}})
    assert book.data().recordings()["cut_by"].tolist() == ["Whisper", "Silero VAD"]
    assert [clip["language"] for clip in book.data()] == ["de", "de"]
    assert any("Whisper does not know their row's language" in warning for warning in summary["warnings"])


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        ({"text": True, "sentences": False}, "always cuts at sentences"),
        ({}, "go with `sentences: true`"),
        ({"text": True, "language": "xx"}, "it has: de, en, ta"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(book, cut, words):
    with pytest.raises(audiotok.AudiotokError, match=words):
        plan(book.recipe(sources=book.sources(**cut)))


def test_very_quiet_recording_is_cut_where_a_loud_one_is(corpus):
    samples = spoken(3.5, 1, 4)
    samples *= 0.05 / samples.std()
    corpus.clip("raw/loud.wav", samples=samples, subtype="FLOAT")
    corpus.clip("raw/quiet.wav", samples=samples / 100, subtype="FLOAT")
    corpus.run(sources=[{"audio": "raw", "cut": {}}])
    spans = np.array([(clip["start_s"], clip["end_s"]) for clip in corpus.data()])
    np.testing.assert_allclose(spans[2:], spans[:2], atol=0.04)


@needs_data
def test_first_sentence_of_a_real_quiet_recording_is_in_a_clip(corpus):
    corpus.run(sources=[{"audio": DATA / "cases-speech/vad-quiet/recordings", "cut": {}}], loudness=-23)
    assert corpus.data()[0]["start_s"] < 0.9


@needs_data
def test_real_audiobook_and_sonnet_get_their_own_words(corpus):
    from_hub(WHISPER, "generation_config.json", "normalizer.json")
    sentences = sentences_by_reader(DATA / "speech", readers=("1998", "3080"))
    audiobook = make_audiobook(sentences["1998"][5:9], sentences["3080"][:1], sentences["3080"][1:3])
    audiobook.save(corpus.root / "raw/book.flac")
    poem = "\n".join(text for text, _, _ in sonnet_lines(DATA / "corpora/sonnet"))
    shutil.copyfile(DATA / "corpora/sonnet/sonnet001.mp3", corpus.root / "raw/sonnet.mp3")
    (corpus.root / "raw/sonnet.txt").write_text(poem)

    corpus.run(sources=[{"audio": "raw", "cut": {"text": True, "min_seconds": 1}}])
    book_clips = [clip for clip in corpus.data() if clip["audio"].endswith("book.flac")]
    assert all(audiobook.is_exact(clip) for clip in book_clips)
    assert " ".join(clip["captions"][0] for clip in book_clips) == " ".join(one.text for one in sentences["1998"][5:9])
    sonnet_captions = [clip["captions"][0] for clip in corpus.data() if clip["audio"].endswith("sonnet.mp3")]
    assert " ".join(sonnet_captions) == poem.replace("\n", " ")
