"""The stages that decide where to cut a recording.

A *stage* is a computation whose results are stored. They are reused for as long as its input, its `revision` and its
`identity` stay the same. Finding speech and choosing the cuts are separate stages. So when a recipe changes the limits
on a clip's length, the slow voice activity detection (VAD) does not run again.

A stage's `identity` is a dict of the settings that affect its results. Its `process` method yields one result, a dict
with the fields of its `schema`, for each input of a batch. A *segment* is a stretch of speech or one subtitle. A *cut*
is one or more segments that are joined into a clip. A recording's *guides* are the JSON form of a `CutGuides`, or None
if it has neither speaker turns nor edited spans.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput
from audiotok.ingest.sidecar_names import SUBTITLES
from audiotok.ingest.sidecars import read_sidecar_text
from audiotok.io.array_cells import array_field
from audiotok.io.digests import digest_file
from audiotok.models.speech.cutting import SpeechSegment, join_into_clips, segments_from_vad
from audiotok.models.speech.fixed_spans import join_around_spans
from audiotok.models.speech.speakers.one_voice import keep_voices_apart
from audiotok.models.speech.speakers.rttm import segments_from_rttm
from audiotok.models.speech.subtitles import prefer_sentence_ends, read_subtitles
from audiotok.models.speech.vad import RATE_HZ, Vad, vad_file
from audiotok.recipe.source_settings import CutSettings
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput, mark_hidden
from audiotok.steps.cut.cut_guides import CutGuides

SPEAKERS_REVISION = 1  # Raise this when the same speaker turns would give other cuts.

# The two arrays that `FindSpeech` stores.
VadSegments = NDArray[np.int64]
Strengths = NDArray[np.uint8]


class FindSpeech(ClipStage):
    """A stage that runs Silero VAD on a whole recording."""

    kind = "cut"
    revision = 1
    rate_hz = RATE_HZ
    schema = pa.schema(
        [
            mark_hidden(array_field("segments", "<i8", (-1, 2))),  # The start and end of each segment, in samples.
            mark_hidden(array_field("strengths", "u1", (-1,))),  # Each frame's level in dB, raised for speech.
        ]
    )

    def __init__(self) -> None:
        self.weights_digest = digest_file(str(vad_file()))

    def identity(self) -> dict[str, Any]:
        return {"weights": self.weights_digest}

    @property
    def outputs(self) -> tuple[StageOutput, ...]:
        """Return both of this stage's arrays, in the form that another stage lists in its `reads`."""
        return tuple(StageOutput(self, name) for name in self.schema.names)

    def load(self, device: str) -> None:
        super().load(device)
        self._vad = Vad()

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        """Find the speech in one recording, which is given as consecutive blocks of mono samples."""
        segments, strengths = self._vad.find_speech(blocks)
        return {"segments": segments, "strengths": strengths}


class CutStage(Stage[Any]):
    """The base of the stages that join a recording's segments of speech into clips of the allowed length."""

    revision = 1
    schema = pa.schema({"cuts": pa.string()})  # A JSON list that has, for each cut, the fields of its `Excerpt`.

    def __init__(self, settings: CutSettings) -> None:
        self._min_ms, self._max_ms = settings.bounds_ms
        self._keeps_voices_apart = settings.speakers

    def identity(self) -> dict[str, Any]:
        bounds = {"least_ms": self._min_ms, "most_ms": self._max_ms}
        return (bounds | {"speakers": SPEAKERS_REVISION}) if self._keeps_voices_apart else bounds

    def _cuts_result(self, segments: Sequence[SpeechSegment], guides: CutGuides) -> Result:
        """Join one recording's segments into clips, and return those as the stage's result."""
        if guides.speaker_turns:
            segments = keep_voices_apart(segments, guides.speaker_turns)
        bounds_ms = (self._min_ms, self._max_ms)
        if guides.edited_spans:
            cuts = join_around_spans(segments, guides.edited_spans, bounds_ms, guides.recording_ms)
        else:
            cuts = join_into_clips(segments, *bounds_ms)
        return {"cuts": json.dumps(cuts)}


class CutAtPauses(CutStage):
    """A stage that chooses cuts at the pauses in speech. Its input is the stored result of `FindSpeech`."""

    kind = "cut_pauses"

    def __init__(self, settings: CutSettings, find_speech: FindSpeech) -> None:
        super().__init__(settings)
        self.reads = (*find_speech.outputs, "cut_guides")
        self._find_speech = find_speech

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "speech": self._find_speech.fingerprint}

    def process(self, batch: Sequence[tuple[VadSegments, Strengths, str | None]]) -> Iterator[Result]:
        """Yield the cuts for each recording. An input is the two arrays that `FindSpeech` stored, and the guides."""
        for vad_segments, strengths, guides_json in batch:
            guides = CutGuides.from_json(guides_json)
            if guides.speaker_turns and guides.speaker_turns.is_from_rttm:
                segments = segments_from_rttm(guides.speaker_turns.turns, vad_segments, strengths, self._max_ms)
                guides = guides._replace(speaker_turns=None)  # These segments follow the turns already.
            else:
                segments = segments_from_vad(vad_segments, strengths, self._max_ms)
            yield self._cuts_result(list(segments), guides)


class CutBySubtitles(CutStage):
    """A stage that chooses cuts from a subtitle file, without reading any audio.

    Each input refers to a subtitle file, and its `end_s` is the length of the recording. The result is stored under
    that length and the file's location, size and etag.
    """

    kind = "cut_subtitles"
    revision = 2
    reads = ("audio", "cut_guides")
    # `warnings` is a JSON list of messages. They are stored, so that a run which reuses the cuts gives them too.
    schema = pa.schema({"cuts": pa.string(), "warnings": pa.string()})

    def __init__(self, settings: CutSettings, encoding: str) -> None:
        super().__init__(settings)
        self._encoding = encoding
        self._keeps_sentences_whole = settings.needs_word_times

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "encoding": self._encoding, "sentences": self._keeps_sentences_whole}

    def process(self, batch: Sequence[tuple[AudioRef, str | None]]) -> Iterator[Result | BadInput]:
        """Yield the cuts for each subtitle file, or a BadInput for a file that cannot be used."""
        opener = AudioOpener([reference for reference, _ in batch])
        for reference, guides in batch:
            try:
                with opener.file(reference) as file:
                    text = read_sidecar_text(file, SUBTITLES, self._encoding)
                recording_ms = None if reference.end_s is None else math.ceil(reference.end_s * 1000)
                subtitles = read_subtitles(text, recording_ms)
                if self._keeps_sentences_whole:
                    subtitles = prefer_sentence_ends(subtitles)
                cuts = self._cuts_result(subtitles.segments, CutGuides.from_json(guides))
                yield cuts | {"warnings": json.dumps(subtitles.warnings)}
            except BadInput as error:
                yield error
