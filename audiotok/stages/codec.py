"""The `codec` stage, which encodes each clip as discrete tokens of shape [frames, codebooks].

A codec's *geometry* is its sample rate, its frame rate and the sizes of its codebooks. A *stage* computes one *result*,
a dict of column values, for each clip. Results are stored under the stage's *fingerprint*, a hash that includes its
`identity()`. A *recipe* is the user's YAML file, and a *worker* is a process that runs stages.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from audiotok.audio.blocks import AudioBlock
from audiotok.audio.chunking import Samples
from audiotok.audio.decoded_cache import AudioSpec
from audiotok.audio.references import AudioRef
from audiotok.errors import BadInput
from audiotok.io.array_cells import tokens_field
from audiotok.models.checkpoints import ModelPins
from audiotok.models.codecs import find_codec
from audiotok.models.codecs.base import Codec, CodecSettings, Geometry, Tokens
from audiotok.stages.base import AudioStage, Result, Stage, StageOutput, StageSettings, hidden_field
from audiotok.stages.registry import register_stage

MAX_TOKENS_PER_CLIP = 1 << 24  # readers hold all of a clip's tokens in memory at once


@register_stage("codec")
class CodecStageSettings(CodecSettings, StageSettings):
    """The keys of `stages.codec` in a recipe. `CodecSettings` declares them."""

    order = 2

    def build(self, pins: ModelPins) -> list[Stage[Any]]:
        """Return the codec stage. `pins` finds the model's files, and remembers between runs which commit was used."""
        # The codec is also looked up with no limit on its codebooks, to learn how many the model has.
        with_all_codebooks = self.model_copy(update={"codebooks": None})
        full_geometry = find_codec(with_all_codebooks, pins).geometry
        return [CodecStage(self.model, find_codec(self, pins), full_geometry)]


class CodecStage(AudioStage):
    """A stage that encodes clips with an audio codec."""

    kind = "codec"
    revision = 1

    def __init__(self, model: str, codec: Codec, full_geometry: Geometry) -> None:
        """Wrap `codec`, which may keep only its first codebooks. `full_geometry` has all that the model offers."""
        self._model = model
        self._codec = codec
        self._full_geometry = full_geometry
        max_frames = MAX_TOKENS_PER_CLIP // codec.geometry.codebooks
        self.longest_seconds = max_frames / codec.geometry.frame_rate_hz
        self.has_model = codec.checkpoint is not None
        self.schema = pa.schema([hidden_field("frames", pa.int64()), tokens_field(codec.geometry.codebook_sizes)])

    def identity(self) -> dict[str, Any]:
        """Return all that affects the tokens: the codec's code revision, weights, precision, geometry and options."""
        codec = self._codec
        return {
            "codec": [codec.kind, codec.revision],
            "weights": codec.checkpoint.digest if codec.checkpoint else None,
            "precision": codec.precision,
            **asdict(codec.geometry),
            **codec.options(),
        }

    def description(self) -> dict[str, Any]:
        """Return the model's name, commit, frame rate and settings, which are saved with the published dataset."""
        codec = self._codec
        return {
            "model": self._model,
            "commit": codec.checkpoint.commit if codec.checkpoint else None,
            "frame_rate_hz": codec.geometry.frame_rate_hz,
            **self.identity(),
        }

    def shortcuts(self) -> list[Stage[Any]]:
        """Return stages that get this stage's tokens without encoding, from tokens stored with more codebooks.

        If this stage keeps 8 of 32 codebooks, there is one such stage for each count from 9 to 32. `wider_stage` is
        never run. It only gives the fingerprint under which an earlier run would have stored those tokens.
        """
        shortcuts: list[Stage[Any]] = []
        codebooks = self._codec.geometry.codebooks
        for stored_codebooks in range(codebooks + 1, self._full_geometry.codebooks + 1):
            wider_codec = copy.copy(self._codec)
            wider_codec.geometry = self._full_geometry.first(stored_codebooks)
            wider_stage = CodecStage(self._model, wider_codec, self._full_geometry)
            shortcuts.append(FirstCodebooksStage(self, codebooks, wider_stage))
        return shortcuts

    def load(self, device: str) -> None:
        super().load(device)
        self._codec.load(device)
        self.warnings = self._codec.warnings

    @property
    def want(self) -> AudioSpec | None:
        """Return the sample rate at which other workers may decode in advance, unless the codec resamples itself."""
        if self._codec.resamples_plainly:  # the codec uses audiotok's default resampler
            return AudioSpec(self.name, self._codec.geometry.sample_rate_hz)
        return None

    def resample(self, blocks: Iterator[AudioBlock]) -> Iterator[Samples]:
        return self._codec.resample(blocks)

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        """Decode and encode each clip. Yield its tokens [frames, codebooks] and frame count, or why it is rejected."""
        for tokens_or_rejection in self._codec.encode_each(self.clips(batch)):
            if isinstance(tokens_or_rejection, BadInput):
                yield tokens_or_rejection
            else:
                yield {"frames": len(tokens_or_rejection), "tokens": tokens_or_rejection}


class FirstCodebooksStage(Stage[Tokens]):
    """A shortcut that avoids encoding, by keeping the first codebooks of tokens that were stored with more.

    The tokens are the same as if they had been encoded, because no codebook depends on a later one.
    """

    kind = CodecStage.kind

    def __init__(self, stage: CodecStage, codebooks: int, wider_stage: CodecStage) -> None:
        """Produce the results of `stage`, under its name and fingerprint, from the results of `wider_stage`."""
        self.name = stage.name
        self.fingerprint = stage.fingerprint
        self.schema = stage.schema
        self.reads = (StageOutput(wider_stage, "tokens"),)
        self._codebooks = codebooks

    def process(self, batch: Sequence[Tokens]) -> Iterator[Result]:
        """Yield each clip's stored tokens [frames, codebooks], cut down to the first codebooks."""
        for tokens in batch:
            yield {"frames": len(tokens), "tokens": tokens[:, : self._codebooks]}
