"""The settings of the `speaker` stage, which says whose voice each clip has. `speaker_stages.py` has its computations.

A *recipe* is the user's YAML file. A *voice* is a name in its `voices`, with one or more *examples*, which are audio
files.
"""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, StringConstraints, model_validator

from audiotok.audio.blocks import resample_to_mono
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import AudiotokError, BadInput
from audiotok.io import files
from audiotok.io.digests import digest_file
from audiotok.models.checkpoints import Checkpoint, ModelPins
from audiotok.models.onnx_models import find_onnx_model
from audiotok.models.speech.speakers.embedder import SpeakerEmbedder
from audiotok.recipe import Location, Share
from audiotok.recipe.hub_names import GraphPathOrName
from audiotok.recipe.source_settings import OneOrMore
from audiotok.stages.base import Stage, StageSettings
from audiotok.stages.registry import register_stage
from audiotok.stages.speaker_stages import CompareVoices, EmbedSpeaker, VoiceExample

_DEFAULT_FILE = "3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx"  # 3D-Speaker's CAM++
_HOW_TO_GET_MODEL = (
    f"To get a speaker-embedding model, download {_DEFAULT_FILE} or another from "
    "https://github.com/k2-fsa/sherpa-onnx/releases/tag/speaker-recongition-models, and give its path as the speaker "
    "stage's `model`."
)
MIN_EXAMPLE_SECONDS = 1
GOOD_EXAMPLE_SECONDS = 3  # A shorter example misses some clips of its voice.

_VoiceName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@register_stage("speaker")
class SpeakerSettings(StageSettings):
    """The keys of `stages.speaker` in a recipe."""

    order = 6
    hints: ClassVar[dict[str, str]] = {
        "voice_consistency": "stages: {speaker: {}}",
        "speaker_similarity": "stages: {speaker: {voices: {NAME: FILE}}}`, or that stage and a column `reference",
    }

    model: GraphPathOrName = f"csukuangfj/speaker-embedding-models/{_DEFAULT_FILE}"
    revision: str | None = None  # a branch, tag or commit on the Hugging Face hub
    voices: dict[_VoiceName, Annotated[OneOrMore[Location], Field(min_length=1)]] = Field(default_factory=dict)
    # These two are cosine similarities, and their defaults suit the default model.
    min_similarity: Share = 0.5  # between a clip and a voice, for the clip to get that voice's name
    group_similarity: Share = 0.55  # between two groups of a recording's clips, for them to be one speaker

    @model_validator(mode="after")
    def _check_every_key_has_effect(self) -> Self:
        if not self.voices and self.min_similarity != SpeakerSettings.model_fields["min_similarity"].default:
            raise ValueError("`min_similarity` goes with `voices`")
        return self

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Return the stage that embeds, and the stage that compares. Raise AudiotokError for a bad model or example."""
        embed = EmbedSpeaker(pins.find("speaker", self.model, self.revision, _find_embedder))
        examples = [_check_example(name, uri, embed.rate_hz) for name, uris in self.voices.items() for uri in uris]
        name_by_digest: dict[str, str] = {}
        for example in examples:
            if (other_name := name_by_digest.setdefault(example.digest, example.name)) != example.name:
                raise AudiotokError(f"The voices {other_name} and {example.name} have the same audio, {example.uri}.")
        return [embed, CompareVoices(embed, examples)]


def _find_embedder(model: str, revision: str | None) -> Checkpoint:
    """Download a model and run it once. Return its checkpoint, with the graph's metadata as the config."""
    checkpoint = find_onnx_model(model, revision, _HOW_TO_GET_MODEL)
    path = checkpoint.paths()[0]
    try:
        embedder = SpeakerEmbedder(path)
        embedder.check_output()
    except AudiotokError as error:
        raise AudiotokError(f"{error} {_HOW_TO_GET_MODEL}") from error
    return replace(checkpoint, config=checkpoint.config | embedder.metadata.model_dump())


def _check_example(name: str, uri: str, rate_hz: int) -> VoiceExample:
    """Hash an example of a voice. Raise AudiotokError if it is missing, is no audio, or is too short."""
    if files.path_type(uri) != "file":
        raise AudiotokError(f"The voice {name} needs an audio file, and there is none at {uri}.")
    reference = AudioRef(uri, files.stat(uri))
    blocks = AudioOpener([reference]).blocks(reference, GOOD_EXAMPLE_SECONDS + 1)
    try:
        start = np.concatenate(list(resample_to_mono(blocks, rate_hz)))
    except BadInput as error:
        raise AudiotokError(f"The voice {name} has an unusable example, {uri}: {error.detail}.") from error
    if len(start) < MIN_EXAMPLE_SECONDS * rate_hz:
        raise AudiotokError(f"The voice {name} has an example of under {MIN_EXAMPLE_SECONDS} s, {uri}. Give 5 to 30 s.")
    return VoiceExample(
        name, uri, reference.stat, digest_file(uri), is_short=len(start) < GOOD_EXAMPLE_SECONDS * rate_hz
    )
