"""The contract that every codec keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from audiotok.audio.blocks import AudioBlock, resample_to_mono
from audiotok.audio.chunking import Samples
from audiotok.errors import AudiotokError, BadInput, format_validation_error
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.tensors import open_tensors
from audiotok.recipe import Settings
from audiotok.recipe.hub_names import PathOrName

if TYPE_CHECKING:
    from audiotok.models.networks.packs import ChunkedEncoder
    from audiotok.models.networks.weights import Weights

Tokens = NDArray[np.int32]  # [frames, codebooks]
CodebookCount = Annotated[int, Field(ge=1, le=1024)]
ConfigModel = TypeVar("ConfigModel", bound=BaseModel)


class CodecSettings(Settings):
    model: PathOrName = "kyutai/mimi"
    revision: str | None = None
    codebooks: int | None = None
    precision: Literal["float32", "float16", "bfloat16"] = "float32"  # of the matrix products
    # For ONNX graphs, which state neither.
    frontend: Literal["whisper", "htk"] | None = None
    codebook_size: PositiveInt | None = None


@dataclass(frozen=True)
class Geometry:
    sample_rate_hz: int
    frame_samples: int
    codebook_sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        if not all(
            0 < it < 1 << 31 for it in (self.sample_rate_hz, self.frame_samples, self.codebooks, *self.codebook_sizes)
        ):
            raise AudiotokError(f"A codec's config gives sizes that cannot be: {self!s:.200}")

    @property
    def codebooks(self) -> int:
        return len(self.codebook_sizes)

    @property
    def frame_rate_hz(self) -> float:
        return self.sample_rate_hz / self.frame_samples

    def first(self, codebooks: int | None) -> "Geometry":
        """Keep the first codebooks, or all of them for None."""
        if codebooks is not None and not 1 <= codebooks <= self.codebooks:
            raise AudiotokError(f"codebooks is {codebooks}, but this codec has 1 to {self.codebooks}.")
        return replace(self, codebook_sizes=self.codebook_sizes[:codebooks])


class Codec(ABC):
    """Turns mono audio into tokens that depend on that audio alone. Even one sample gives a frame.

    Making a codec is cheap and imports no torch, because planning needs its geometry. `load` reads the weights.
    """

    kind: ClassVar[str]
    revision: ClassVar[int]  # raise it when the same audio would give other tokens
    geometry: Geometry
    checkpoint: Checkpoint | None = None
    device = "cpu"
    precision = "float32"
    warnings: Sequence[str] = ()  # once it is loaded

    def options(self) -> dict[str, Any]:
        """Settings that bear on the tokens, beyond the weights and the geometry."""
        return {}

    def load(self, device: str) -> None:
        self.device = device

    @property
    def resamples_plainly(self) -> bool:
        return type(self).resample is Codec.resample

    def resample(self, blocks: Iterable[AudioBlock]) -> Iterator[Samples]:
        """Bring decoded audio to mono at the codec's rate."""
        return resample_to_mono(blocks, self.geometry.sample_rate_hz)

    def hear(self, blocks: Iterable[AudioBlock]) -> Iterator[Samples]:
        """The name that `resample` was released under."""
        return self.resample(blocks)

    @abstractmethod
    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        """Encode clips as they come, in bounded memory. Where a clip's blocks end must make no difference."""

    def _encode_all(self, clips: Sequence[Iterable[Samples]]) -> Iterable[Tokens | BadInput]:
        return self.encode_each(clips)

    def _decode(self, tokens: Tokens) -> Samples:
        raise AudiotokError(f"audiotok has no decoder for {self.kind} tokens.")

    def encode_stream(self, blocks: Iterable[Samples]) -> Tokens:
        return _or_raise(self._encode_all([blocks]))[0]

    def encode(self, clips: Iterable[ArrayLike], rate: int | None = None) -> list[Tokens]:
        """Give one array [frames, codebooks] for each mono clip. Clips are at the codec's own rate, or at `rate`."""
        rate = rate or self.geometry.sample_rate_hz
        given = list(map(validate_mono_clip, clips))
        order = sorted(range(len(given)), key=lambda at: -len(given[at]))  # so that no thread ends on a long one alone
        tokens = _or_raise(self._encode_all([self.resample([AudioBlock(given[at][:, None], rate)]) for at in order]))
        return [tokens[at] for at in np.argsort(order)]

    def decode(self, tokens: ArrayLike) -> Samples:
        """Give the audio of one clip's tokens, at the codec's rate."""
        array, sizes = np.asarray(tokens), np.array(self.geometry.codebook_sizes)
        if array.shape[1:] != sizes.shape or not len(array) or ((array < 0) | (array >= sizes)).any():
            raise AudiotokError(f"Tokens to decode should be [frames, {len(sizes)}], each inside its codebook.")
        return self._decode(array.astype(np.int32))


def _or_raise(outcomes: Iterable[Tokens | BadInput]) -> list[Tokens]:
    tokens = []
    for outcome in outcomes:
        if isinstance(outcome, BadInput):
            raise outcome
        tokens.append(outcome)
    return tokens


class ClipByClip(Codec):
    @abstractmethod
    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """Encode one clip, or raise BadInput."""

    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        for blocks in clips:
            try:
                yield self._encode(blocks)
            except BadInput as fault:
                yield fault


class TorchCodec(Codec):
    checkpoint: Checkpoint

    def _encode_all(self, clips: Sequence[Iterable[Samples]]) -> Iterable[Tokens | BadInput]:
        from audiotok.models.networks.weights import map_with_one_thread_each

        if self.device != "cpu":
            return self.encode_each(clips)
        return map_with_one_thread_each(lambda clip: next(self.encode_each([clip])), clips)


class FastEncoderCodec(TorchCodec):
    """Runs on one of `audiotok.models.networks`, which packs clips together on a GPU and can lower the precision."""

    tensor_prefix = ""  # where the checkpoint holds more than this codec

    def _readers(self) -> dict[str, Callable[[], Any]]:
        tensors, prefix = open_tensors(self.checkpoint.paths()), self.tensor_prefix
        return {name.removeprefix(prefix): it.read for name, it in tensors.items() if name.startswith(prefix)}

    @abstractmethod
    def _build(self, weights: "Weights") -> "ChunkedEncoder": ...

    def load(self, device: str) -> None:
        from audiotok.models.networks.kernel_selection import build_fastest
        from audiotok.models.networks.packs import check_fused_encoder
        from audiotok.models.networks.weights import Weights

        super().load(device)
        model, readers = self.checkpoint.model, self._readers()

        def build(fused: bool) -> "ChunkedEncoder":
            return self._build(Weights(model, readers, device, self.precision, fused=fused))

        is_exact = self.precision == "float32"
        self._encoder, self.warnings = (
            build_fastest(model, device, build, check_fused_encoder) if is_exact else (build(False), [])
        )

    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        return self._encoder.encode(clips)


def parse_codec_config(kind: type[ConfigModel], checkpoint: Checkpoint) -> ConfigModel:
    """Read a checkpoint's config. In `kind`, a Literal marks a setting whose other values we would get wrong."""
    try:
        return kind.model_validate(checkpoint.config)
    except ValidationError as error:
        found = ", ".join(str(it["input"]) for it in error.errors() if not isinstance(it["input"], dict))
        raise AudiotokError(
            f"audiotok cannot run {checkpoint.model} as it is configured. "
            f"{format_validation_error(error)} (found: {found or 'none'})"
        ) from None


def validate_mono_clip(clip: ArrayLike) -> Samples:
    samples = np.asarray(clip, dtype=np.float32)
    if samples.ndim != 1 or not len(samples):
        raise AudiotokError(f"encode takes a list of mono clips, each of shape [samples]; one has {samples.shape}.")
    if not np.isfinite(samples).all():
        raise AudiotokError("A clip to encode holds NaN or infinity.")
    return samples
