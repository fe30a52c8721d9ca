"""Whisper's attention gives word times, and those show the speech that a transcript leaves out."""

import numpy as np

from audiotok.models.speech.invented_text import is_invented
from audiotok.models.speech.windows import MAX_WINDOW_MS, windows_of_recording
from audiotok.models.speech.word_times import TimedWord, add_uncovered_speech, find_token_peaks


def test_peaks_keep_their_order_and_avoid_pauses():
    attention = np.full((1, 3, 200), 1e-3, np.float32)
    for token, position, weight in ((0, 20, 0.3), (1, 60, 0.2), (1, 10, 0.3), (2, 90, 0.2), (2, 180, 0.6)):
        attention[0, token, position - 1 : position + 2] = weight
    speech_probs = np.repeat(np.float32([1, 0]), [70, 55])
    assert find_token_peaks(attention, speech_probs).tolist() == [400, 1200, 1800]


def test_long_speech_without_words_is_uncovered_but_a_long_pause_is_not():
    words = [TimedWord(" a", 2500, 2600), TimedWord(" b", 6000, 6000), TimedWord(" c", 6500, 6500)]
    speech_probs = np.repeat(np.float32([1, 0, 1]), [100, 80, 120])  # The pause is from 3.2 s to 5.76 s.
    with_uncovered = add_uncovered_speech(words, speech_probs)
    assert with_uncovered == [TimedWord("", 0, 2176), *words, TimedWord("", 6816, 9568)]


def test_text_is_invented_only_if_whisper_and_the_detector_are_both_unsure():
    clear, unclear = np.full(40, 0.99), np.repeat([0.95, 0.6], [4, 10])
    assert is_invented("Oh", 0.2, [0.2, 0.3], unclear)
    assert is_invented("Thank you.", 0.2, [0.2, 0.3], clear)
    assert not is_invented("Oh", 0.2, [0.2, 0.3], clear)
    assert not is_invented("Thank you.", 0.9, [0.2, 0.3], unclear)
    assert not is_invented("Thank you.", 0.2, [0.9, 0.8], unclear)


def test_windows_hold_all_speech_and_end_at_the_longest_pauses():
    seconds = np.array([(1, 5), (6.5, 14), (14.3, 20), (21, 27), (27.2, 33), (40, 110)])
    windows = list(windows_of_recording((seconds * 16_000).astype(np.int64), np.full(3500, 80, np.uint8)))
    assert windows[:2] == [(800, 20_200), (20_800, 33_200)]
    assert (windows[2][0], windows[-1][1]) == (39_800, 110_200)
    assert [end for _, end in windows[2:-1]] == [start for start, _ in windows[3:]]
    assert max(end - start for start, end in windows) <= MAX_WINDOW_MS
