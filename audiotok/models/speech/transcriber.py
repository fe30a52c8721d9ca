"""Transcribe clips with Whisper, and check each transcript against the speech that the clip has.

A *window* is up to 30 s of a clip, which is the most that Whisper takes. Whisper can fail on a window in four ways. It
can invent text, repeat one phrase in a loop, run out of tokens, or leave some speech *uncovered* by any word. After the
last three, the window is split at a pause, and its *parts* are transcribed in its place.

A clip arrives as *blocks*, which are consecutive arrays of its samples. *VAD* is voice activity detection, whose
*frames* are 32 ms long. BadInput is the error that reading the blocks raises if the audio file is damaged.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.whisper_features import WHISPER_HOP
from audiotok.errors import BadInput
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.networks.whisper_pack import LogMel
from audiotok.models.speech.audio_windows import SAMPLES_PER_MS, AudioWindow, find_windows, window_if_speech
from audiotok.models.speech.invented_text import is_invented
from audiotok.models.speech.text_joining import join_texts
from audiotok.models.speech.vad import FRAME_MS, SPEECH_PROB, frame_strengths
from audiotok.models.speech.whisper_decoder import Decoding, WhisperDecoder
from audiotok.models.speech.whisper_model import WhisperTraits, read_traits
from audiotok.models.speech.word_times import TimedWord, add_uncovered_speech, time_words

MAX_SPLIT_DEPTH = 3  # so a window has at most eight parts
MIN_PART_MS = 500
MIN_LOOPING_MS_TO_SPLIT = 15_000  # The parts of a shorter window that loops would only get made-up text.
SPLIT_SEARCH_MS = 1200  # how far from a word the pause beside uncovered speech is looked for


class Transcript(NamedTuple):
    """The result for one clip. The text is empty if the clip has a reject reason."""

    text: str
    language: str | None  # a code such as "en"
    reject_reason: str | None  # why there is no text: "no_speech" or "transcript_loops"


class DetailedTranscript(NamedTuple):
    """A clip's transcript, with its word times and a measure of how far it can be trusted."""

    transcript: Transcript
    # The times count from the start of the clip. A word with no text stands for speech that was not transcribed.
    words: list[TimedWord]
    confidence: float  # from 0 to 1

    @property
    def has_uncovered_speech(self) -> bool:
        return any(not word.text for word in self.words)


@dataclass(eq=False)
class _Window:
    """A window, or a part of one. When it is finished, it has either its own result or its `parts`."""

    samples: Samples
    speech_probs: NDArray[np.float32]  # for each VAD frame
    log_mel: NDArray[np.float32]
    start_ms: int  # in its clip
    requested_language: str | None
    depth: int = 0  # how many splits it came from
    is_decoded: bool = False
    parts: "list[_Window] | None" = None
    text: str = ""
    language: str | None = None
    words: list[TimedWord] = field(default_factory=list)  # with times in the clip
    word_log_probs: list[float] = field(default_factory=list)
    is_looping: bool = False

    @property
    def length_ms(self) -> int:
        return len(self.samples) // SAMPLES_PER_MS

    def final_windows(self) -> "list[_Window]":
        """Return the windows whose results count: this one, or else those that replaced it."""
        if self.parts is None:
            return [self]
        return [window for part in self.parts for window in part.final_windows()]


# A clip's windows that have speech, or the error that reading its audio raised.
_ClipWindows = list[_Window] | BadInput


class Transcriber:
    """A loaded Whisper model.

    `language` is a language's code or name. With None, a fine-tuned model uses its own, and any other model detects it
    in each window. With `exact`, the words are those that transformers gives, so no window is split for its coverage.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        language: str | None,
        device: str,
        exact: bool = False,
        traits: WhisperTraits | None = None,
    ) -> None:
        """Load Whisper. `warnings` gets any messages for the user.

        Pass the model's `traits` if they are known, because reading them loads the tokenizer once more.
        """
        traits = traits or read_traits(checkpoint)
        self._default_language = traits.default_language(checkpoint.model, language)
        self._exact = exact
        self._decoder = WhisperDecoder(checkpoint, device, exact)
        self.warnings = self._decoder.warnings
        self._waiting: deque[_Window] = deque()  # for a place in the decoder's batch
        self._window_by_decoding: dict[Decoding, _Window] = {}  # for those in the batch

    def transcribe(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Transcript | BadInput]:
        """Yield one result for each clip, in order: its transcript, or the error that decoding its audio raised.

        Each clip is a stream of blocks of mono samples at 16 kHz.
        """
        for outcome in self.transcribe_in_detail(clips, itertools.repeat(None)):
            yield outcome if isinstance(outcome, BadInput) else outcome.transcript

    def transcribe_in_detail(
        self, clips: Iterable[Iterable[Samples]], languages: Iterable[str | None]
    ) -> Iterator[DetailedTranscript | BadInput]:
        """Yield each clip's transcript with its word times and confidence. `languages` has a code or None per clip."""
        return self.transcribe_windows((find_windows(blocks, self._decoder.mel_bands) for blocks in clips), languages)

    def transcribe_windows(
        self, clips: Iterable[Iterable[AudioWindow]], languages: Iterable[str | None]
    ) -> Iterator[DetailedTranscript | BadInput]:
        """Yield the same results as `transcribe_in_detail`, but take each clip as its windows that have speech."""
        # An earlier call may have failed, or been left unfinished.
        self._decoder.clear()
        self._waiting.clear()
        self._window_by_decoding.clear()

        pending_clips: deque[_ClipWindows] = deque()
        for audio_windows, language in zip(clips, languages, strict=False):
            try:
                pending_clips.append(self._start_clip(audio_windows, language or self._default_language))
            except BadInput as error:
                pending_clips.append(error)
            while pending_clips and _is_clip_finished(pending_clips[0]):
                yield _clip_result(pending_clips.popleft())
        # All the clips have been read. Finish the windows that are still in the batch.
        while not self._decoder.is_empty:
            self._step()
        for clip_windows in pending_clips:
            yield _clip_result(clip_windows)

    def _start_clip(self, audio_windows: Iterable[AudioWindow], language: str | None) -> list[_Window]:
        """Put each of a clip's windows in the batch. When the batch is full, decode to make room."""
        windows = []
        for audio_window in audio_windows:
            window = _Window(*audio_window, language)
            windows.append(window)
            self._waiting.append(window)
            self._fill_batch()
            while not self._decoder.has_room:
                self._step()
        return windows

    def _fill_batch(self) -> None:
        while self._waiting and self._decoder.has_room:
            window = self._waiting.popleft()
            decoding = Decoding(window.requested_language)
            self._decoder.add(LogMel(window.log_mel, len(window.samples) // WHISPER_HOP), decoding)
            self._window_by_decoding[decoding] = window

    def _step(self) -> None:
        """Decode the next tokens of every window in the batch, and deal with the windows that have ended."""
        for decoding in self._decoder.step():
            window = self._window_by_decoding.pop(decoding)
            self._take_result(window, decoding)
            if split_ms := self._choose_split(window, decoding):
                window.parts = list(_split(window, split_ms, self._decoder.mel_bands))
                self._waiting.extend(window.parts)
            window.is_decoded = True
            # A long clip would otherwise keep all of its audio in memory.
            window.samples = window.log_mel = np.zeros(0, np.float32)
        self._fill_batch()

    def _take_result(self, window: _Window, decoding: Decoding) -> None:
        """Fill in a window's text, language and words."""
        assert decoding.language
        window.language = decoding.language
        window.is_looping = decoding.ending != "end_token"
        text = "" if window.is_looping else self._decoder.vocabulary.decode(decoding.tokens).strip()
        has_letters = any(char.isalnum() for char in text)
        words: list[TimedWord] = []
        if has_letters and not is_invented(text, decoding.language_prob, decoding.probs, window.speech_probs):
            assert decoding.attention is not None
            word_tokens = self._decoder.vocabulary.split_into_words(decoding.tokens, decoding.language)
            words = time_words(word_tokens, decoding.attention[:, :-1], window.speech_probs)
            window.text = text
            log_probs = np.log(decoding.probs)
            window.word_log_probs = [float(log_probs[word.token_indices].sum()) for word in word_tokens]
        if self._decoder.has_alignment_heads or not words:  # Other heads' times are too rough to judge coverage by.
            words = add_uncovered_speech(words, window.speech_probs)
        window.words = [word.shifted(window.start_ms) for word in words]

    def _choose_split(self, window: _Window, decoding: Decoding) -> int | None:
        """Return the time within a decoded window at which to split it, or None to keep its result."""
        if window.depth == MAX_SPLIT_DEPTH:
            return None
        is_long_loop = decoding.ending == "loop" and window.length_ms >= MIN_LOOPING_MS_TO_SPLIT
        if is_long_loop or decoding.ending == "token_limit":
            speech_ms = np.flatnonzero(window.speech_probs >= SPEECH_PROB) * FRAME_MS
            earliest, latest = np.quantile(speech_ms, [1 / 3, 2 / 3])
            return _weakest_point(window, int(earliest), int(latest))
        if self._exact or not window.text:
            return None
        words = [word.shifted(-window.start_ms) for word in window.words]
        for index, word in enumerate(words):
            if word.text:
                continue
            # Split so that the uncovered speech starts the second part or, if it starts the window, ends the first.
            if index == 0:
                return _weakest_point(window, words[1].start - SPLIT_SEARCH_MS, words[1].start)
            return _weakest_point(window, words[index - 1].end, words[index - 1].end + SPLIT_SEARCH_MS)
        return None


def _weakest_point(window: _Window, earliest_ms: int, latest_ms: int) -> int | None:
    """Return the time in this range at which a window's speech is weakest, or None if a part would be too short."""
    first_frame = max(earliest_ms, MIN_PART_MS) // FRAME_MS
    end_frame = min(latest_ms, window.length_ms - MIN_PART_MS) // FRAME_MS
    if first_frame >= end_frame:
        return None
    strengths = frame_strengths(window.samples, window.speech_probs)
    smoothed = np.convolve(strengths, np.ones(5), mode="same")  # so that the silence in a stop consonant is no pause
    return (first_frame + int(smoothed[first_frame:end_frame].argmin())) * FRAME_MS


def _split(window: _Window, split_ms: int, mel_bands: int) -> Iterator[_Window]:
    """Yield those of a window's two parts that have speech. `split_ms` is at the start of a frame."""
    samples = np.split(window.samples, [split_ms * SAMPLES_PER_MS])
    speech_probs = np.split(window.speech_probs, [split_ms // FRAME_MS])
    for index, offset_ms in enumerate((0, split_ms)):
        for part in window_if_speech(samples[index], speech_probs[index], window.start_ms + offset_ms, mel_bands):
            yield _Window(*part, window.requested_language, window.depth + 1)


def _confidence(windows: list[_Window]) -> float:
    """Return a score from 0 to 1 for the text of a clip's finished windows. Punctuation does not count.

    The product of the words' probabilities would rank every long clip low, and their mean would hide a few wrong words
    among many right ones. So this is a compromise: the product, to the power of 1 / sqrt(number of words). That is
    then multiplied by the fraction of the speech that has words.
    """
    log_probs = [log_prob for window in windows for log_prob in window.word_log_probs]
    speech_ms = sum(int((window.speech_probs >= SPEECH_PROB).sum()) for window in windows) * FRAME_MS
    uncovered_ms = sum(word.end - word.start for window in windows for word in window.words if not word.text)
    covered_fraction = max(1 - uncovered_ms / speech_ms, 0)
    return round(covered_fraction * math.exp(sum(log_probs) / math.sqrt(len(log_probs))), 4)


def _is_clip_finished(windows: _ClipWindows) -> bool:
    """Return True if reading the clip failed, or if all its windows and their parts have been decoded."""
    if isinstance(windows, BadInput):
        return True
    return all(final.is_decoded for window in windows for final in window.final_windows())


def _clip_result(clip_windows: _ClipWindows) -> DetailedTranscript | BadInput:
    """Join the results of a clip's finished windows. The first window that has text decides the language.

    An error is returned unchanged. The clip gets no text if any window loops.
    """
    if isinstance(clip_windows, BadInput):
        return clip_windows
    windows = [final for window in clip_windows for final in window.final_windows()]
    words = [word for window in windows for word in window.words]
    if any(window.is_looping for window in windows):
        return DetailedTranscript(Transcript("", windows[0].language, "transcript_loops"), words, 0.0)
    with_text = [window for window in windows if window.text]
    if not with_text:
        return DetailedTranscript(Transcript("", None, "no_speech"), words, 0.0)

    transcript = Transcript(join_texts(window.text for window in with_text), with_text[0].language, None)
    return DetailedTranscript(transcript, words, _confidence(windows))
