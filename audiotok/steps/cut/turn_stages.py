"""The stages that find a recording's speaker turns, with pyannote's segmentation model or from an RTTM file.

A *stage* is a computation whose results are stored. Only `SegmentSpeakers` runs a model, and none of these stages
depends on the limits on a clip's length. *VAD* is voice activity detection.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from audiotok.audio.chunking import Samples
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.sidecar_names import SPEAKER_TURNS
from audiotok.ingest.sidecars import read_sidecar_text
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.onnx_models import cpu_fallback_warnings, find_onnx_model, onnxruntime_has_cuda
from audiotok.models.speech.speakers.rttm import read_rttm, turns_from_rttm
from audiotok.models.speech.speakers.segmentation import Segmentation, Segmenter, VoiceChange
from audiotok.models.speech.speakers.turns import turns_from_segmentation
from audiotok.models.speech.vad import FRAME_MS, RATE_HZ
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput
from audiotok.steps.cut.cut_stages import FindSpeech, Strengths, VadSegments

DEFAULT_SEGMENTATION_MODEL = "onnx-community/pyannote-segmentation-3.0"
_HOW_TO_GET_MODEL = (
    "To get the segmentation model, download onnx/model.onnx from "
    f"https://huggingface.co/{DEFAULT_SEGMENTATION_MODEL}, and give its path as the source's `cut.segmentation_model`."
)


def find_segmentation_model(model: str, revision: str | None) -> Checkpoint:
    """Download a segmentation model, and raise AudiotokError unless it loads."""
    checkpoint = find_onnx_model(model, revision, _HOW_TO_GET_MODEL)
    try:
        Segmenter(checkpoint.paths()[0])
    except AudiotokError as error:
        raise AudiotokError(f"{error} {_HOW_TO_GET_MODEL}") from error
    return checkpoint


class SegmentSpeakers(ClipStage):
    """A stage that runs the segmentation model on a whole recording."""

    kind = "cut_speakers"
    revision = 1
    has_model = True
    rate_hz = RATE_HZ
    schema = pa.schema({"segmentation": pa.string()})  # the JSON form of a `Segmentation`

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.may_use_gpu = onnxruntime_has_cuda()

    def identity(self) -> dict[str, Any]:
        return {"weights": self._checkpoint.digest}

    def load(self, device: str) -> None:
        super().load(device)
        self._segmenter = Segmenter(self._checkpoint.paths()[0], device)
        self.warnings = cpu_fallback_warnings(self._segmenter.session, device, self._checkpoint.model)

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        return {"segmentation": json.dumps(self._segmenter.segment(blocks), separators=(",", ":"))}


class FindTurns(Stage[tuple[VadSegments, Strengths, str]]):
    """A stage that makes a recording's turns from the stored results of the VAD and of the segmentation model."""

    kind = "cut_turns"
    revision = 1
    schema = pa.schema({"turns": pa.string()})  # the JSON form of a `SpeakerTurns`

    def __init__(self, find_speech: FindSpeech, segment_speakers: SegmentSpeakers) -> None:
        self.reads = (*find_speech.outputs, StageOutput(segment_speakers, "segmentation"))
        self._identity = {"speech": find_speech.fingerprint, "segmentation": segment_speakers.fingerprint}

    def identity(self) -> dict[str, Any]:
        return self._identity

    def process(self, batch: Sequence[tuple[VadSegments, Strengths, str]]) -> Iterator[Result]:
        for vad_segments, strengths, stored_segmentation in batch:
            changes, overlaps = json.loads(stored_segmentation)
            segmentation = Segmentation([VoiceChange(*fields) for fields in changes], overlaps)
            yield {"turns": json.dumps(turns_from_segmentation(segmentation, vad_segments, strengths))}


class ReadTurns(Stage[tuple[VadSegments, Strengths, AudioRef, str]]):
    """A stage that reads a recording's turns from its RTTM file. Each input's `AudioRef` refers to that file."""

    kind = "cut_rttm"
    revision = 1
    schema = pa.schema({"turns": pa.string(), "warnings": pa.string()})  # Both are JSON.

    def __init__(self, find_speech: FindSpeech, encoding: str) -> None:
        self.reads = (*find_speech.outputs, "audio", "sidecar_name")
        self._find_speech = find_speech
        self._encoding = encoding

    def identity(self) -> dict[str, Any]:
        return {"speech": self._find_speech.fingerprint, "encoding": self._encoding}

    def process(self, batch: Sequence[tuple[VadSegments, Strengths, AudioRef, str]]) -> Iterator[Result | BadInput]:
        opener = AudioOpener([rttm_file for _, _, rttm_file, _ in batch])
        for vad_segments, strengths, rttm_file, file_name in batch:
            try:
                with opener.file(rttm_file) as file:
                    text = read_sidecar_text(file, SPEAKER_TURNS, self._encoding)
                listed_turns = read_rttm(text, file_name, rttm_file.channel)
                turns, warnings = turns_from_rttm(listed_turns, vad_segments, len(strengths) * FRAME_MS)
                yield {"turns": json.dumps(turns), "warnings": json.dumps(warnings)}
            except BadInput as error:
                yield error
