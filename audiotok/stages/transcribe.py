"""What a clip says, by Whisper, and how its captions compare. Keyed apart, so that an edit transcribes nothing."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa

from audiotok.audio.references import AudioRef
from audiotok.errors import AudiotokError, BadInput
from audiotok.io.digests import digest_file
from audiotok.models.checkpoints import Checkpoint, ModelConfig, ModelPins, find_checkpoint
from audiotok.models.speech.error_rates import ErrorRates
from audiotok.models.speech.vad import RATE_HZ, vad_file
from audiotok.recipe import Name
from audiotok.recipe.hub_names import PathOrName
from audiotok.stages.base import AudioStage, Result, Stage, StageOutput, StageSettings, hidden_field, score_field
from audiotok.stages.registry import register_stage

RUNTIME_BYTES = 700 << 20
_SPELLINGS = "normalizer.json"
_DOUBTS = {
    "no_speech": "it has no caption, and no speech was found in it",
    "transcript_loops": "it has no caption, and Whisper repeats itself on it without end",
}


def _check(model: str, config: ModelConfig) -> None:
    if config.get("model_type") != "whisper":
        raise AudiotokError(
            f"{model} is not Whisper in transformers' format (its model_type is {config.get('model_type')}). "
            "Name one such as openai/whisper-large-v3-turbo."
        )


@register_stage("transcribe")
class TranscribeSettings(StageSettings):
    order = 4
    hints: ClassVar[dict[str, str]] = dict.fromkeys(("cer", "wer", "model_labelled"), "stages: {transcribe: {}}")

    model: PathOrName = "openai/whisper-large-v3-turbo"
    revision: str | None = None
    language: Name | None = None

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        vad = digest_file(str(vad_file()))  # first, so that a missing extra is said before a long download
        find = partial(find_checkpoint, check=_check, more=("generation_config.json", _SPELLINGS))
        checkpoint = pins.find("transcribe", self.model, self.revision, find)
        return [
            heard := TranscribeStage(checkpoint, vad, self.language and self.language.lower()),
            CompareCaptionsStage(heard),
        ]


class TranscribeStage(AudioStage):
    kind = "transcribe"
    revision = 1
    has_model = True
    rate_hz = RATE_HZ
    schema = pa.schema([("transcript", pa.string()), ("language", pa.string()), hidden_field("doubt", pa.string())])

    def __init__(self, checkpoint: Checkpoint, vad: str, language: str | None) -> None:
        self.checkpoint, self._vad, self._language = checkpoint, vad, language
        width, encoder, decoder = (
            checkpoint.config.get(it, 0) for it in ("d_model", "encoder_layers", "decoder_layers")
        )
        # Its weights; and in rows of its width, two copies of the vocabulary and each layer's memory of eight clips.
        numbers = width**2 * (12 * encoder + 16 * decoder) + width * (104_000 + 31_000 * decoder)
        self.memory_bytes = 4 * numbers + RUNTIME_BYTES

    def identity(self) -> dict[str, Any]:
        return {"weights": self.checkpoint.digest, "vad": self._vad, "language": self._language, "precision": "float32"}

    def description(self) -> dict[str, Any]:
        return {"model": self.checkpoint.model, "commit": self.checkpoint.commit, **self.identity()}

    def load(self, device: str) -> None:
        from audiotok.models.speech.transcriber import Transcriber

        super().load(device)
        self._transcriber = Transcriber(self.checkpoint, self._language, device)
        self.warnings = self._transcriber.warnings

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        for it in self._transcriber.transcribe(self.clips(batch)):
            yield it if isinstance(it, BadInput) else dict(zip(self.schema.names, it, strict=True))


class CompareCaptionsStage(Stage[tuple[str, str | None, str | None, list[str]]]):
    """Of several captions, the nearest counts. A clip that has none takes the transcript."""

    kind = "transcribe_errors"
    revision = 1
    amends = "captions"
    schema = pa.schema(
        [
            score_field("cer", "lower", "Character error rate", optional=True),
            score_field("wer", "lower", "Word error rate", optional=True),
            ("model_labelled", pa.bool_()),
            hidden_field("captions", pa.string()),
        ]
    )

    def __init__(self, heard: TranscribeStage) -> None:
        self.reads = (*(StageOutput(heard, name) for name in heard.schema.names), "captions")
        self._heard = heard

    def identity(self) -> dict[str, Any]:
        return {"transcripts": self._heard.fingerprint}

    def load(self, device: str) -> None:
        self._rates = ErrorRates(self._heard.checkpoint.read_json(_SPELLINGS))

    def process(self, batch: Sequence[tuple[str, str | None, str | None, list[str]]]) -> Iterator[Result | BadInput]:
        for transcript, language, doubt, captions in batch:
            if captions:
                cer, wer = min(self._rates.cer_and_wer(caption, transcript, language) for caption in captions)
                yield {"cer": cer, "wer": wer, "model_labelled": False, "captions": None}
            elif doubt:
                yield BadInput(doubt, _DOUBTS[doubt])
            else:
                yield {"cer": None, "wer": None, "model_labelled": True, "captions": transcript}
