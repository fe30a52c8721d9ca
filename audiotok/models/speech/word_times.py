"""Find when each word of a transcript is spoken, and which speech has no words.

As Whisper writes a token, some of its attention heads look at the place in the audio where that token is spoken. A
token's *peak* is that place. A *position* is 20 ms of audio, and a *frame* of the voice activity detector (VAD) is
32 ms. All times are whole milliseconds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.vad import FRAME_MS, SPEECH_PROB
from audiotok.models.speech.whisper_vocabulary import WordTokens

POSITION_MS = 20
# Speech is *uncovered* if this much of it lies between two words. One slow word can take nearly this long.
MIN_UNCOVERED_MS = 1400
WORD_MARGIN_MS = 300  # how far a word is taken to reach beyond its peaks, next to uncovered speech
_ATTENTION_FLOOR = 1e-4
_SPEECH_FLOOR = 0.02


class TimedWord(NamedTuple):
    """A word of a transcript, from the peak of its first token to that of its last. The word itself is a bit longer."""

    text: str  # with its punctuation and the space before it; empty for uncovered speech
    start: int
    end: int

    def shifted(self, offset_ms: int) -> "TimedWord":
        return TimedWord(self.text, self.start + offset_ms, self.end + offset_ms)


def find_token_peaks(attention: NDArray[np.float32], speech_probs: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return each token's peak, given the attention [heads, tokens, positions] and each frame's probability of speech.

    The peaks never go back in time. The Viterbi algorithm finds the ordered positions whose product of weights is
    greatest. Attention also gathers on pauses and on single positions, so it is smoothed and weighted by the speech.
    """
    padded = np.pad(attention.mean(axis=0), ((0, 0), (1, 1)), mode="edge")
    smoothed_attention = (padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]) / 3
    frame_of_position = np.arange(attention.shape[2]) * POSITION_MS // FRAME_MS
    speech_weights = speech_probs.take(frame_of_position, mode="clip") + _SPEECH_FLOOR
    log_weights = np.log((smoothed_attention + _ATTENTION_FLOOR) * speech_weights)
    # `scores[token, position]` is the best sum for the tokens up to this one, if this one is at that position.
    scores = log_weights.copy()
    for token in range(1, len(scores)):
        scores[token] += np.maximum.accumulate(scores[token - 1])

    positions = np.zeros(len(scores), np.int64)
    latest_position = scores.shape[1] - 1
    for token in reversed(range(len(scores))):
        latest_position = int(scores[token, : latest_position + 1].argmax())
        positions[token] = latest_position
    return positions * POSITION_MS


def time_words(
    words: Sequence[WordTokens], attention: NDArray[np.float32], speech_probs: NDArray[np.float32]
) -> list[TimedWord]:
    """Give each word its times. `attention` [heads, tokens, positions] has a row for each token of the text."""
    peaks = find_token_peaks(attention, speech_probs).tolist()
    return [TimedWord(word.text, peaks[word.token_indices[0]], peaks[word.token_indices[-1]]) for word in words]


def add_uncovered_speech(words: Sequence[TimedWord], speech_probs: NDArray[np.float32]) -> list[TimedWord]:
    """Return the words with an empty word for each stretch of uncovered speech. `speech_probs` has each VAD frame."""
    speech_ms = np.flatnonzero(speech_probs >= SPEECH_PROB) * FRAME_MS
    audio_ms = len(speech_probs) * FRAME_MS
    gap_starts = [-WORD_MARGIN_MS, *(word.end for word in words)]
    gap_ends = [*(word.start for word in words), audio_ms + WORD_MARGIN_MS]

    all_words = []
    for index, (gap_start, gap_end) in enumerate(zip(gap_starts, gap_ends, strict=True)):
        in_gap = speech_ms[speech_ms.searchsorted(gap_start) : speech_ms.searchsorted(gap_end)]
        if len(in_gap) * FRAME_MS >= MIN_UNCOVERED_MS:
            beyond_margins = in_gap[(in_gap >= gap_start + WORD_MARGIN_MS) & (in_gap < gap_end - WORD_MARGIN_MS)]
            all_words.append(TimedWord("", int(beyond_margins[0]), int(beyond_margins[-1])))
        all_words += words[index : index + 1]
    return all_words
