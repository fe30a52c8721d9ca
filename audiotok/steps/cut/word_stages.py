"""The stages that cut a recording at its sentences, which they find from the times of its words.

`FindWindows` divides a recording's speech into *windows* of up to 30 s, and `FindWords` runs Whisper on each of those.
Each window's result is stored by itself, so that a long recording is shared among the workers, and a run that crashes
loses little. `CutAtSentences` or `CutByText` then chooses the cuts. Neither of those two runs a model.

A *stage* is a computation whose results are stored. A recording's *heard words* are a list that has, for each window,
the JSON text that `FindWords` stored. *VAD* is voice activity detection.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput
from audiotok.ingest.sidecar_names import TEXT
from audiotok.ingest.sidecars import read_sidecar_text
from audiotok.models.speech.alignment.known_text import KnownText
from audiotok.models.speech.alignment.sentence_cuts import SentenceCutter
from audiotok.models.speech.audio_windows import AudioWindow, window_of_known_speech
from audiotok.models.speech.cutting import SpeechSegment
from audiotok.models.speech.text_joining import needs_space
from audiotok.models.speech.windows import windows_of_recording
from audiotok.models.speech.word_times import TimedWord
from audiotok.recipe.source_settings import CutSettings
from audiotok.stages.base import Result, Stage
from audiotok.stages.preprocessing import Inputs
from audiotok.stages.whisper_stage import WhisperStage
from audiotok.steps.cut.cut_guides import CutGuides
from audiotok.steps.cut.cut_stages import CutStage, FindSpeech, Strengths, VadSegments

MAX_LISTED_LINE_RANGES = 5  # The summary lists at most this many ranges of lines that nobody read aloud.
_POOR_FIT_WARNING = (
    "Recordings in which less than half of the speech fits their text (is it the right text and language?)"
)


class FindWindows(Stage[tuple[VadSegments, Strengths]]):
    """A stage that chooses a recording's windows from the stored result of `FindSpeech`."""

    kind = "cut_windows"
    revision = 1
    schema = pa.schema({"windows": pa.string()})  # A JSON list that has each window's start and end in milliseconds.

    def __init__(self, find_speech: FindSpeech) -> None:
        self.reads = find_speech.outputs
        self.find_speech = find_speech

    def identity(self) -> dict[str, Any]:
        return {"speech": self.find_speech.fingerprint}

    def process(self, batch: Sequence[tuple[VadSegments, Strengths]]) -> Iterator[Result]:
        for vad_segments, strengths in batch:
            yield {"windows": json.dumps(list(windows_of_recording(vad_segments, strengths)))}


class FindWords(WhisperStage):
    """A stage that transcribes one window, which is given as a span of its recording, and times its words."""

    kind = "cut_words"
    revision = 2
    # The last input has the strengths that `FindSpeech` stored for the window's frames, so no VAD runs here.
    reads = ("audio", "row_language", "found_speech")
    # This is a JSON object. Its "words" have the fields of `TimedWord`, with times from the start of the recording.
    # Its "language" is null if Whisper found no words.
    schema = pa.schema({"heard": pa.string()})

    def preprocess(self, inputs: Inputs, blocks: Iterator[Samples]) -> Iterator[AudioWindow]:
        window, _, strengths = inputs
        start_ms = round(1000 * (window.start_s or 0))
        return window_of_known_speech(blocks, start_ms, np.frombuffer(strengths, np.uint8), self.mel_bands)

    def process(self, batch: Sequence[tuple[AudioRef, str | None, bytes]]) -> Iterator[Result | BadInput]:
        for (window, *_), outcome in zip(batch, self.transcribe(batch), strict=True):
            assert outcome is not None  # The cut step sends no recording whose language the model lacks.
            if isinstance(outcome, BadInput):
                yield outcome
                continue
            words = [word.shifted(round(1000 * (window.start_s or 0))) for word in outcome.words]
            heard = {"language": outcome.transcript.language, "words": words}
            yield {"heard": json.dumps(heard, ensure_ascii=False, separators=(",", ":"))}


class _CutByWords(CutStage):
    """The base of the stages that read the result of `FindSpeech`, the heard words and any `CutGuides`."""

    _has_text = False

    def __init__(self, settings: CutSettings, find_speech: FindSpeech, find_words: FindWords) -> None:
        super().__init__(settings)
        self.reads = (*find_speech.outputs, "heard_words", "cut_guides")
        self._inputs_identity = {"windows": FindWindows(find_speech).fingerprint, "words": find_words.fingerprint}

    def identity(self) -> dict[str, Any]:
        return super().identity() | self._inputs_identity

    def _cutter(self, vad_segments: VadSegments, strengths: Strengths, heard_words: list[str]) -> SentenceCutter:
        words, language = _join_windows(heard_words)
        bounds_ms = (self._min_ms, self._max_ms)
        return SentenceCutter(words, language, (vad_segments, strengths), bounds_ms, self._has_text)


class CutAtSentences(_CutByWords):
    """A stage that chooses cuts at the ends of the sentences that Whisper wrote."""

    kind = "cut_sentences"

    def process(self, batch: Sequence[tuple[VadSegments, Strengths, list[str], str | None]]) -> Iterator[Result]:
        for vad_segments, strengths, heard_words, guides in batch:
            segments = self._cutter(vad_segments, strengths, heard_words).segments_of_transcript()
            yield self._cuts_result(segments, CutGuides.from_json(guides))


class CutByText(_CutByWords):
    """A stage that aligns a text file with the heard words, and chooses cuts at the ends of its sentences.

    The last item of each input refers to the text file, and not to audio.
    """

    kind = "cut_text"
    _has_text = True
    # `warnings` is a JSON list of messages, and `text_use` is the JSON form of what `_describe_text_use` returns.
    schema = pa.schema(dict.fromkeys(("cuts", "warnings", "text_use"), pa.string()))

    def __init__(self, settings: CutSettings, find_speech: FindSpeech, find_words: FindWords, encoding: str) -> None:
        super().__init__(settings, find_speech, find_words)
        self.reads = (*self.reads, "audio")
        self._encoding = encoding

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "encoding": self._encoding}

    def process(
        self, batch: Sequence[tuple[VadSegments, Strengths, list[str], str | None, AudioRef]]
    ) -> Iterator[Result | BadInput]:
        """Yield the cuts for each recording, or a BadInput if its text file cannot be used."""
        opener = AudioOpener([text_file for *_, text_file in batch])
        for vad_segments, strengths, heard_words, guides, text_file in batch:
            try:
                with opener.file(text_file) as file:
                    content = read_sidecar_text(file, TEXT, self._encoding)
                yield self._align(self._cutter(vad_segments, strengths, heard_words), content, guides)
            except BadInput as error:
                yield error

    def _align(self, cutter: SentenceCutter, content: str, guides: str | None) -> Result:
        text = KnownText(content, cutter.language)
        if not text.word_count:
            raise BadInput(TEXT.reason, "it has no words")
        segments, is_word_read = cutter.segments_of_text(text)
        warnings = [_POOR_FIT_WARNING] if _is_mostly_rejected(segments) else []
        text_use = _describe_text_use(text, is_word_read)
        cuts = self._cuts_result(segments, CutGuides.from_json(guides))
        return cuts | {"warnings": json.dumps(warnings), "text_use": json.dumps(text_use)}


def _join_windows(heard_words: list[str]) -> tuple[list[TimedWord], str | None]:
    """Return a recording's words in order, and the language in which most of them are."""
    words: list[TimedWord] = []
    word_count_by_language: Counter[str] = Counter()
    for window in map(json.loads, heard_words):
        window_words = [TimedWord(*fields) for fields in window["words"]]
        if words and window_words:
            first = window_words[0]
            if first.text[:1].strip() and needs_space(words[-1].text, first.text):
                window_words[0] = first._replace(text=f" {first.text}")
        words += window_words
        if window["language"]:
            word_count_by_language[window["language"]] += len(window_words)
    return words, max(word_count_by_language, key=word_count_by_language.__getitem__, default=None)


def _is_mostly_rejected(segments: Sequence[SpeechSegment]) -> bool:
    rejected_ms = sum(segment.end - segment.start for segment in segments if segment.reason)
    return 2 * rejected_ms > sum(segment.end - segment.start for segment in segments)


def _describe_text_use(text: KnownText, is_word_read: NDArray[np.bool_]) -> dict[str, Any]:
    """Return how many words a text has, how many were not read aloud, and their lines, as in "1-12, 40"."""
    line_ranges: list[list[int]] = []  # the first and the last line of each
    for word in np.flatnonzero(~is_word_read).tolist():
        line = text.line_number(word)
        follows_unread_word = word > 0 and not is_word_read[word - 1]
        if line_ranges and (follows_unread_word or line == line_ranges[-1][1]):
            line_ranges[-1][1] = line
        else:
            line_ranges.append([line, line])
    listed = [str(first) if first == last else f"{first}-{last}" for first, last in line_ranges]
    if len(listed) > MAX_LISTED_LINE_RANGES:
        listed[MAX_LISTED_LINE_RANGES:] = [f"and {len(listed) - MAX_LISTED_LINE_RANGES:,} more"]
    return {
        "text_words": text.word_count,
        "unread_words": int((~is_word_read).sum()),
        "unread_lines": ", ".join(listed),
    }
