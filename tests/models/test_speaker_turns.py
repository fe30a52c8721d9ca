"""Turns are found or read, and segments are kept to one of them."""

import random
from itertools import pairwise

import numpy as np
import pytest

from audiotok.errors import BadInput
from audiotok.models.speech.cutting import SpeechSegment, join_into_clips
from audiotok.models.speech.speakers.one_voice import keep_voices_apart
from audiotok.models.speech.speakers.rttm import read_rttm, segments_from_rttm, turns_from_rttm
from audiotok.models.speech.speakers.segmentation import Segmentation, Segmenter, VoiceChange
from audiotok.models.speech.speakers.turns import SpeakerTurns, Turn, turns_from_segmentation
from tests.support.speaker_graphs import rttm, talk


def vad_result(*spans_ms, length_ms=30_000):
    return np.array(spans_ms, np.int64).reshape(-1, 2) * 16, np.full(length_ms // 32 + 1, 90, np.uint8)


def test_changes_and_overlaps_are_found_in_every_window_however_the_blocks_end(tiny_segmenter):
    samples = talk(("ann", 0, 4), ("bob", 4, 9.5), ("cy", 11, 16), ("ann", 15, 21), ("ann", 21.5, 23))
    segmenter = Segmenter(tiny_segmenter)
    found = segmenter.segment([samples])
    assert segmenter.segment(np.array_split(samples, 37)) == found
    assert np.ravel(found.overlaps) == pytest.approx([15_000, 16_000], abs=40)
    sure = [(change.start, change.end) for change in found.changes if change.score > 0.9]
    assert np.ravel(sure) == pytest.approx([4000, 4000, 9500, 11_000, 15_000, 16_000], abs=120)


@pytest.mark.parametrize("length", [1, 990, 160_000, 160_001])
def test_recording_of_any_length_is_segmented(tiny_segmenter, length):
    assert Segmenter(tiny_segmenter).segment([np.zeros(length, np.float32)]) == ([], [])


def test_sure_change_moves_to_a_pause_or_a_dip_and_a_doubtful_one_counts_only_at_a_pause():
    speech, strengths = vad_result((0, 4000), (4300, 12_000), (12_200, 20_000))
    strengths[8032 // 32 - 1 : 8032 // 32 + 2] = 50
    changes = [(3850, 3900, 0.9), (7990, 8010, 0.9), (10_000, 10_050, 0.1), (12_050, 12_100, 0.1)]
    found = turns_from_segmentation(Segmentation([VoiceChange(*one) for one in changes], []), speech, strengths)
    assert found == SpeakerTurns([Turn(0, 4000), Turn(4300, 8048), Turn(8048, 30_016)], [12_100])


TURNS = SpeakerTurns([Turn(0, 5000), Turn(5400, 9000), Turn(9000, 10_000, reason="overlap"), Turn(10_000, 20_000)], [])


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        ((1000, 5550), (1000, 5200, None)),  # It lingers into the next turn.
        ((4900, 9100), (5200, 9000, None)),
        ((1000, 5700), (1000, 5700, "several_speakers")),
        ((6000, 12_000), (6000, 12_000, "overlap")),
        ((9100, 9900), (9100, 9900, "overlap")),
        ((25_000, 29_000), (25_000, 29_000, None)),
    ],
)
def test_segment_with_a_text_is_trimmed_or_rejected_and_never_split(span, expected):
    [segment] = keep_voices_apart([SpeechSegment(*span, text="Words.")], TURNS)
    assert (segment.start, segment.end, segment.reason, segment.text) == (*expected, "Words.")


def test_doubtful_change_parts_two_sentences_and_does_not_split_one():
    turns = SpeakerTurns([Turn(0, 20_000)], possible_changes=[2000, 4100])
    sentences = [SpeechSegment(start, start + 4000, cut_cost=1, text="Words.") for start in (0, 4200, 8400)]
    clips = join_into_clips(keep_voices_apart(sentences, turns), 3000, 20_000)
    assert [(clip.start, clip.end) for clip in clips] == [(0, 4000), (4200, 12_400)]


@pytest.mark.parametrize("seed", range(40))
def test_no_clip_touches_two_speakers_of_any_rttm_file(seed):
    chance = random.Random(seed)
    starts = [chance.randrange(0, 32_000, 50) for _ in range(chance.randint(1, 8))]
    listed = [Turn(start, start + chance.randrange(0, 9000, 50), chance.choice("ab")) for start in starts]
    speech, strengths = vad_result(*np.reshape(sorted(chance.sample(range(0, 30_000, 100), 12)), (-1, 2)))
    speaker_turns, _ = turns_from_rttm(listed, speech, 30_000)
    assert all(earlier.end <= later.start for earlier, later in pairwise(speaker_turns.turns))

    times = sorted(chance.sample(range(0, 30_000, 10), 12))
    for segments in (
        list(segments_from_rttm(speaker_turns.turns, speech, strengths, 4000)),
        keep_voices_apart([SpeechSegment(*span) for span in pairwise(times)], speaker_turns),
        keep_voices_apart([SpeechSegment(*span, text="Words.") for span in pairwise(times)], speaker_turns),
    ):
        excerpts = join_into_clips(segments, 500, 4000)
        assert all(earlier.end <= later.start for earlier, later in pairwise(excerpts))
        for clip in (excerpt for excerpt in excerpts if not excerpt.reason):
            heard = {turn.speaker for turn in listed if max(turn.start, clip.start) < min(turn.end, clip.end)}
            assert heard <= {clip.speaker}


CLEAN = rttm(("ann", 0.5, 4), ("Bob Smith", 4.25, 9))
CLEAN_TURNS = [Turn(500, 4000, "ann"), Turn(4250, 9000, "Bob Smith")]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace(" <NA> <NA>\n", " <NA>\n"),  # the format's older form, with nine fields
        CLEAN.replace(" <NA> <NA>\n", " 0.93 <NA>\n"),
        CLEAN.replace(" <NA> <NA>\n", "\n"),
        CLEAN.replace(" <NA> ", "\t<NA>   "),
        CLEAN.replace(".", ","),
        CLEAN.replace("talk", "my talk 2"),  # One recording's name need not be the file's.
        f";; a comment\nSPKR-INFO talk 1 <NA> <NA> <NA> unknown ann <NA> <NA>\n{CLEAN}",
        CLEAN + rttm(("cy", 0, 9), recording="other"),
        CLEAN.replace("talk", "Talk.wav") + rttm(("cy", 0, 9), recording="talk2"),
    ],
)
def test_rttm_as_programs_and_people_write_it_reads_the_same(text):
    assert read_rttm(text, "talk.rttm") == CLEAN_TURNS


@pytest.mark.parametrize("last_fields", [" <NA> <NA>", " <NA>", " 0.9 <NA>", ""])
def test_speaker_that_ends_in_a_number_keeps_its_name(last_fields):
    text = rttm(("7", 0, 1), ("Guest 2", 1, 2)).replace(" <NA> <NA>\n", f"{last_fields}\n")
    assert [turn.speaker for turn in read_rttm(text, "talk.rttm")] == ["7", "Guest 2"]


@pytest.mark.parametrize("labels", ["12", "01", "AB"])
def test_row_that_selects_a_channel_gets_that_channel_s_turns(labels):
    first, second = CLEAN.splitlines(keepends=True)
    text = first.replace("talk 1", f"talk {labels[0]}") + second.replace("talk 1", f"talk {labels[1]}")
    assert [read_rttm(text, "talk.rttm", channel) for channel in (0, 1, None)] == [
        CLEAN_TURNS[:1],
        CLEAN_TURNS[1:],
        CLEAN_TURNS,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no SPEAKER lines"),
        (f"{CLEAN}0.5 4.0 ann\n", "line 3 is '0.5 4.0 ann'"),
        (CLEAN.replace("\n", ""), "line 1 is 'SPEAKER talk"),
        (CLEAN.replace("3.500", "-3.5"), "line 1 has '-3.5' where it should have seconds"),
        (CLEAN.replace("4.250", "nan"), "line 2 has 'nan'"),
        (CLEAN.replace("4.250", "00:04.2"), "line 2 has '00:04.2'"),
        (CLEAN.replace("ann", "<NA>"), "line 1 names no speaker"),
        (rttm(("a", 0, 1), recording="x") + rttm(("a", 0, 1), recording="y"), "several recordings"),
    ],
)
def test_bad_rttm_names_its_cause(text, message):
    with pytest.raises(BadInput, match=message) as raised:
        read_rttm(text, "talk.rttm")
    assert raised.value.reason == "bad_rttm"
