"""A known text is aligned with heard words, which these tests make up, so that the right cuts are known exactly."""

import random

import numpy as np
import pytest

from audiotok.models.speech.alignment import follow_text
from audiotok.models.speech.alignment.known_text import KnownText
from audiotok.models.speech.alignment.sentence_cuts import SentenceCutter
from audiotok.models.speech.cutting import join_into_clips
from audiotok.models.speech.vad import FRAME_MS
from audiotok.models.speech.word_times import TimedWord

WORD_MS, PAUSE_MS = 400, 800
ONE = "The kettle was on, and nobody came to pour it."
TWO = "Rain fell all night upon the harbour."
THREE = "By morning every boat had broken loose!"
UNREAD = "This edition was prepared from a copy in the library. It has been corrected throughout."


def cutter(speech, language="en", bounds_ms=(100, 20_000), has_text=True):
    """Return a cutter for some speech, in which "|" is a pause and "_" is a word that Whisper did not write."""
    words, segments, now = [], [], 0
    for stretch in speech.split("|"):
        now += PAUSE_MS
        start = now
        for word in stretch.split():
            if word != "_":
                words.append(TimedWord(word if language == "zh" else f" {word}", now + 100, now + 200))
            now += WORD_MS
        segments.append((start * 16, now * 16))
    strengths = np.full((now + PAUSE_MS) // FRAME_MS, 50, np.uint8)
    return SentenceCutter(words, language, (np.array(segments), strengths), bounds_ms, has_text)


def as_heard(text):
    return "".join(char for char in text.lower() if char.isalnum() or char in " |_")


def align(text, speech, language="en", bounds_ms=(100, 20_000)):
    """Return each excerpt's caption or reject reason, and the words of the text that were not read."""
    known_text = KnownText(text, language)
    segments, is_read = cutter(as_heard(speech), language, bounds_ms).segments_of_text(known_text)
    excerpts = join_into_clips(segments, *bounds_ms)
    unread = [word for word, was_read in zip(known_text.words(), is_read, strict=True) if not was_read]
    return [excerpt.reason or excerpt.text for excerpt in excerpts], " ".join(unread)


def test_captions_are_the_author_s_words_though_whisper_mishears_some():
    speech = "the cattle was on and no body came to poor it | rain fell all night upon the harbor"
    assert align(f"{ONE} {TWO}", speech) == ([ONE, TWO], "")


def test_clip_keeps_a_margin_of_the_pause_on_each_side():
    segments, _ = cutter(as_heard(f"{TWO} | {THREE}")).segments_of_text(KnownText(f"{TWO} {THREE}", "en"))
    assert [(segment.start, segment.end) for segment in segments] == [(600, 3800), (4200, 7400)]


def test_both_kinds_of_leftover_are_accounted_for():
    text = f"{UNREAD}\n\nCHAPTER IV\n\n{ONE} {TWO}\n\n17\n\n{THREE}"
    speech = f"this is a recording for the public domain | {ONE} | {TWO} | {THREE} | end of the chapter"
    assert align(text, speech) == (["not_in_text", ONE, TWO, THREE, "not_in_text"], f"{UNREAD} CHAPTER IV 17")


def test_sentence_that_is_read_twice_keeps_its_last_take_and_one_that_is_written_twice_keeps_both():
    assert align(f"{ONE} {TWO}", f"{ONE} | {ONE} | {TWO}")[0] == ["not_in_text", ONE, TWO]
    assert align(f"{ONE} {TWO}", f"the kettle was on and | {ONE} | {TWO}")[0][1:] == [ONE, TWO]
    assert align(f"{ONE} {ONE} {TWO}", f"{ONE} | {ONE} | {TWO}") == ([ONE, ONE, TWO], "")


@pytest.mark.parametrize(
    "text",
    [
        "The kettle was on, and no-\nbody came to pour it.",
        "The kettle was on, and\n\n23\n\nnobody came to pour it.",
        "The kettle was on,[4] and nobody\r\ncame to pour it.",
        "  The _kettle_ was on, and\n  nobody came to pour\u00ad it.\f",
        "The kettle was on, and\nTHE HARBOUR 23\nnobody came to pour it.",
    ],
)
def test_what_belongs_to_the_page_is_in_no_caption(text):
    assert align(f"{text}\n{TWO}", f"{ONE} | {TWO}")[0] == [ONE, TWO]


@pytest.mark.parametrize(
    "spoken",
    [
        "the kettle was on and came to pour it out of the window",
        "the kettle was certainly absolutely on and nobody came to pour it",
        "the kettle was on | to pour it",
    ],
)
def test_sentence_that_is_read_differently_gives_no_caption(spoken):
    outcomes, _ = align(f"{TWO} {ONE} {THREE}", f"{TWO} | {spoken} | {THREE}")
    assert (outcomes[0], outcomes[-1]) == (TWO, THREE)
    assert set(outcomes[1:-1]) <= {"text_mismatch", "not_in_text"}


def test_word_that_whisper_leaves_out_beside_a_cut_is_in_neither_clip():
    outcomes, _ = align(f"{ONE} {TWO} {THREE}", f"{ONE} | rain fell all night upon the | _ | {THREE}")
    assert outcomes == [ONE, "text_mismatch", "text_mismatch"]


def test_abbreviations_and_quotations_end_no_sentence_too_early():
    sentences = ['"Is Mr. Hale at home?" she asked of Dr. Watson.', "He was not, and had not been since May."]
    assert align(" ".join(sentences), " | ".join(sentences))[0] == sentences


def test_numbers_in_digits_match_numbers_in_words():
    text = "There were 25 boats and 300 sailors in the harbour."
    assert align(text, "there were twenty five boats and three hundred sailors in the harbour")[0] == [text]


def test_only_a_sentence_over_the_limit_is_split_and_then_at_a_clause():
    speech = "the kettle | was on and nobody came to pour it"
    assert align(ONE, speech)[0] == [ONE]
    assert align(ONE, speech, bounds_ms=(100, 4000))[0] == ["The kettle was on,", "and nobody came to pour it."]


@pytest.mark.parametrize(
    ("language", "sentences", "speech"),
    [
        ("zh", ["今天天气很好。", "我們去公園散步吧。"], "今 天 天 气 很 好 | 我 们 去 公 园 散 步 吧"),
        (
            "de",
            ["Die Straße war leer.", "Über dem Fluss lag Nebel."],
            "die strasse war leer | über dem fluss lag nebel",
        ),
        ("el", ["Καλημέρα κόσμε.", "Βρέχει όλη τη νύχτα."], "καλημέρα κόσμε | βρέχει όλη τη νύχτα"),
    ],
)
def test_other_languages(language, sentences, speech):
    separator = "" if language == "zh" else " "
    assert align(separator.join(sentences), speech, language) == (sentences, "")


def test_wrong_text_and_no_speech_give_no_caption():
    assert align(UNREAD, f"{ONE} | {TWO}") == (["not_in_text"], UNREAD)
    assert align(UNREAD, "_") == ([], UNREAD)


def test_without_a_text_clips_end_at_whisper_s_sentences_and_not_at_other_pauses():
    speech = "The kettle was on, | and nobody came. Rain fell | all night. | Mr. | Hale slept."
    segments = cutter(speech, has_text=False).segments_of_transcript()
    assert [round(segment.end / WORD_MS) for segment in segments] == [11, 18, 24]
    assert not any(segment.text or segment.reason for segment in segments)


def random_sentence(chance):
    lengths = [*(chance.randint(3, 7) for _ in range(chance.randint(5, 13))), 7]  # A short last word may be "adj."
    words = ["".join(chance.choices("abcdefghijklmnoprstu", k=length)) for length in lengths]
    return f"{' '.join(words).capitalize()}."


@pytest.mark.parametrize("seed", range(5))
def test_random_reading_gives_the_sentences_that_were_read(seed):
    chance = random.Random(seed)
    written, spoken, expected = [], [], []
    for _ in range(150):
        sentence = random_sentence(chance)
        [event] = chance.choices(["read", "skipped", "added", "retaken"], [12, 2, 1, 1])
        if event != "added":
            written.append(sentence)
        if event in ("read", "retaken"):
            expected.append(sentence)
        spoken += [sentence] * {"skipped": 0, "retaken": 2}.get(event, 1)
    outcomes, _ = align(" ".join(written), " | ".join(spoken))
    assert [outcome for outcome in outcomes if outcome != "not_in_text"] == expected


def test_search_takes_bounded_memory_and_linear_time(monkeypatch):
    table_sizes = []
    best_path = follow_text.best_path

    def measured(heard, nodes, *arguments):
        table_sizes.append(len(heard) * len(nodes))
        return best_path(heard, nodes, *arguments)

    monkeypatch.setattr(follow_text, "best_path", measured)
    chance = random.Random(0)
    work = []
    for count in (100, 800):
        table_sizes.clear()
        sentences = [random_sentence(chance) for _ in range(count)]
        assert align(" ".join(sentences), " | ".join(sentences))[0] == sentences
        work.append((max(table_sizes), sum(table_sizes) / count))
    assert work[1] == pytest.approx(work[0], rel=0.3)
