"""Turn a recording's sentences into the speech segments that are joined into clips.

A *segment* is never cut in two, so a sentence that fits in a clip is one segment. A longer one is split, if possible at
a clause. A *phrase* is a run of heard words with their text, usually one word. A *gap* lies between two heard words. A
*leftover* is speech that belongs to no sentence of the known text. All times are whole milliseconds.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from audiotok.models.speech.alignment.known_text import KnownText
from audiotok.models.speech.alignment.phrases import Phrase, SpokenSentence, sentences_of_transcript
from audiotok.models.speech.alignment.sentence_ends import ends_with_punctuation
from audiotok.models.speech.alignment.word_gaps import find_word_gaps
from audiotok.models.speech.cutting import (
    GOOD_PAUSE_MS,
    LONGEST_SILENCE_MS,
    SpeechSegment,
    cost_of_cut_in_pause,
    join_into_clips,
)
from audiotok.models.speech.word_times import TimedWord

NOT_IN_TEXT = "not_in_text"
TEXT_MISMATCH = "text_mismatch"

CLEAR_PAUSE_MS = 300  # A pause of this length is not inside a word.

# These are the costs of splitting a sentence. A pause lowers each by up to 1.
CLAUSE_COST = 2
PAUSE_COST = 5
RUNNING_SPEECH_COST = 10
NO_PAUSE_EXTRA_COST = 2  # for a clause that runs straight into the next

# Whisper mishears some words, but a misheard word has about as many letters as the right one. So a text fits its speech
# unless too many letters differ, or one side has a run of letters that the other lacks.
MAX_ERROR_RATE = 0.35
FORGIVEN_ERRORS = 3
MAX_MISSING_LETTERS = 6
MAX_UNHEARD_LETTERS_AT_CUT = 3
_QUOTED_CHARACTERS = 80  # of a text in a message


class SentenceCutter:
    """A cutter that turns one recording's heard words, which are those of Whisper's transcript, into segments."""

    def __init__(
        self,
        words: Sequence[TimedWord],
        language: str | None,
        speech: tuple[NDArray[np.int64], NDArray[np.uint8]],
        bounds_ms: tuple[int, int],
        has_text: bool,
    ) -> None:
        """Find the gap before each word, and the gap after the last word.

        Args:
            words: The heard words.
            language: The code of the recording's language, if it is known.
            speech: The result of `Vad.find_speech`.
            bounds_ms: The shortest and the longest length of a clip.
            has_text: True if the caller will use `segments_of_text`, and False for `segments_of_transcript`.
        """
        self._words = words
        self.language = language
        # A caption from a text must have all the speech of its clip. Without a text, it is better to lose no speech.
        clear_pause_ms = CLEAR_PAUSE_MS if has_text else LONGEST_SILENCE_MS
        self._gaps = find_word_gaps(words, *speech, clear_pause_ms)
        self._min_ms, self._max_ms = bounds_ms

    def segments_of_transcript(self) -> list[SpeechSegment]:
        """Return segments, with no text, that end where Whisper ends its sentences or where there is a long silence."""
        long_silences = [index for index, gap in enumerate(self._gaps) if gap.pause_ms > LONGEST_SILENCE_MS]
        sentences = sentences_of_transcript([word.text for word in self._words], self.language, long_silences)
        parts = [part for sentence in sentences for part in self._split_if_long(sentence.phrases)]
        return _without_overlaps([self._segment(part) for part in parts])

    def segments_of_text(self, text: KnownText) -> tuple[list[SpeechSegment], NDArray[np.bool_]]:
        """Return segments that have the known text's words, and a mask of the text's words that were read.

        A leftover, and a sentence whose text does not fit its speech, is a segment with a reject reason.
        """
        from audiotok.models.speech.alignment.read_sentences import align_text  # late, because it imports Numba

        pauses_ms = np.array([gap.pause_ms for gap in self._gaps])
        sentences, is_word_read = align_text(text, [word.text for word in self._words], pauses_ms, self.language)
        parts = []  # Each is a sentence, and those of its phrases that stay together.
        for sentence in sentences:
            phrase_runs = [sentence.phrases] if sentence.leftover else self._split_if_long(sentence.phrases)
            parts += [(sentence, phrases) for phrases in phrase_runs]
        unsafe_gaps = {gap for sentence, phrases in parts for gap in self._unsafe_gaps(sentence, phrases)}
        segments = [self._checked_segment(sentence, phrases, unsafe_gaps) for sentence, phrases in parts]
        return _without_overlaps(segments), is_word_read

    def _unsafe_gaps(self, sentence: SpokenSentence, phrases: Sequence[Phrase]) -> Iterator[int]:
        """Yield the gap before these phrases, or the one after them, if a cut there may misplace a word."""
        for phrase, gap_index in ((phrases[0], phrases[0].first_word), (phrases[-1], phrases[-1].end_word)):
            gap = self._gaps[gap_index]
            # If Whisper left out the word next to the cut, we cannot know on which side that word is.
            unheard_letters = phrase.text_letters - phrase.heard_letters
            may_lack_word = unheard_letters > (1 if gap.skips_speech else MAX_UNHEARD_LETTERS_AT_CUT)
            runs_into_leftover = sentence.leftover and not gap.pause_ms
            if may_lack_word or runs_into_leftover:
                yield gap_index

    def _checked_segment(
        self, sentence: SpokenSentence, phrases: Sequence[Phrase], unsafe_gaps: set[int]
    ) -> SpeechSegment:
        """Return some or all of a sentence's phrases as a segment, which has either their text or a reject reason."""
        line = f"the text at line {sentence.line_number}"
        if sentence.leftover:
            return self._rejected_segment(phrases, NOT_IN_TEXT, sentence.leftover)
        if not self._fits_speech(phrases):
            return self._rejected_segment(phrases, TEXT_MISMATCH, f"does not fit {line}")
        if phrases[0].first_word in unsafe_gaps or phrases[-1].end_word in unsafe_gaps:
            return self._rejected_segment(phrases, TEXT_MISMATCH, f"has {line}, but it is unclear where to cut it")
        return self._segment(phrases)._replace(text=_text_of(phrases))

    def _fits_speech(self, phrases: Sequence[Phrase]) -> bool:
        """Return True if the phrases' text is probably what is spoken, and any differences are Whisper's mistakes."""
        if not all(word.text for word in self._heard_words(phrases)):  # Whisper could not transcribe some of it.
            return False
        if any(abs(phrase.text_letters - phrase.heard_letters) > MAX_MISSING_LETTERS for phrase in phrases):
            return False
        errors = sum(max(phrase.text_letters, phrase.heard_letters) - phrase.matching_letters for phrase in phrases)
        return errors <= FORGIVEN_ERRORS + MAX_ERROR_RATE * sum(phrase.text_letters for phrase in phrases)

    def _split_if_long(self, phrases: Sequence[Phrase]) -> list[Sequence[Phrase]]:
        """Return a sentence's phrases as one part if it fits in a clip, and otherwise as parts that do."""
        whole = self._segment(phrases)
        if whole.end - whole.start <= self._max_ms:
            return [phrases]
        segments = _without_overlaps([self._phrase_segment(phrase) for phrase in phrases])
        # Several segments may end at one time, if they have no length. The last of them stands for all.
        end_index_by_time = {segment.end: index + 1 for index, segment in enumerate(segments)}
        excerpts = join_into_clips(segments, self._min_ms, self._max_ms)
        end_indices = sorted({end_index_by_time[excerpt.end] for excerpt in excerpts})
        return [phrases[first:end] for first, end in pairwise([0, *end_indices])]

    def _phrase_segment(self, phrase: Phrase) -> SpeechSegment:
        """Return one phrase as a segment, with the cost of splitting its sentence after it."""
        pause_ms = self._gaps[phrase.end_word].pause_ms
        if ends_with_punctuation(phrase.text):
            cost = CLAUSE_COST if pause_ms else CLAUSE_COST + NO_PAUSE_EXTRA_COST
        else:
            cost = PAUSE_COST if pause_ms else RUNNING_SPEECH_COST
        return self._segment([phrase])._replace(cut_cost=cost - min(pause_ms / (2 * GOOD_PAUSE_MS), 1))

    def _segment(self, phrases: Sequence[Phrase]) -> SpeechSegment:
        gap_before = self._gaps[phrases[0].first_word]
        gap_after = self._gaps[phrases[-1].end_word]
        return SpeechSegment(gap_before.next_start, gap_after.previous_end, cost_of_cut_in_pause(gap_after.pause_ms))

    def _rejected_segment(self, phrases: Sequence[Phrase], reason: str, explanation: str) -> SpeechSegment:
        """Return a segment whose detail gives its times, the `explanation` and what Whisper heard."""
        segment = self._segment(phrases)
        heard = "".join(word.text or " (untranscribed)" for word in self._heard_words(phrases)).strip()
        if len(heard) > _QUOTED_CHARACTERS:
            heard = f"{heard[:_QUOTED_CHARACTERS]}..."
        detail = f"{segment.start / 1000:.2f} s to {segment.end / 1000:.2f} s {explanation}. Whisper heard: {heard}"
        return segment._replace(reason=reason, detail=detail)

    def _heard_words(self, phrases: Sequence[Phrase]) -> Sequence[TimedWord]:
        return self._words[phrases[0].first_word : phrases[-1].end_word]


def _text_of(phrases: Sequence[Phrase]) -> str:
    return "".join(phrase.text for phrase in phrases).strip()


def _without_overlaps(segments: Sequence[SpeechSegment]) -> list[SpeechSegment]:
    """Return segments of which none starts before the previous one ends, and none ends before it starts.

    That can happen if a short word's time falls in a pause, since the gaps on both of its sides are then that pause.
    """
    ordered = []
    previous_end = 0
    for segment in segments:
        start = max(segment.start, previous_end)
        previous_end = max(segment.end, start)
        ordered.append(segment._replace(start=start, end=previous_end))
    return ordered
