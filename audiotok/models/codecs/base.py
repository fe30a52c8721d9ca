"""The contract that every codec follows, and base classes that implement common parts of it.

A *clip* is one piece of audio, and its *blocks* are consecutive arrays of its samples. A *frame* is the stretch of
audio that gives one token in each codebook. A *checkpoint* describes a model's files and holds its config.

To write a codec, start with the docstring of `Codec`.
"""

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

_MAX_INT32 = 2**31 - 1


class CodecSettings(Settings):
    """The user's choice of codec, from a recipe's `codec` stage or from the arguments of `load_codec`."""

    model: PathOrName = "kyutai/mimi"
    revision: str | None = None  # the model's branch, tag or commit on the hub
    codebooks: int | None = None  # how many of the first codebooks to keep; None keeps all
    precision: Literal["float32", "float16", "bfloat16"] = "float32"  # of the matmuls
    # These two are only for ONNX tokenizers, whose files state neither.
    frontend: Literal["whisper", "htk"] | None = None
    codebook_size: PositiveInt | None = None


@dataclass(frozen=True)
class Geometry:
    """The sample rate that a codec takes, and the shape of the tokens that it gives."""

    sample_rate_hz: int
    frame_samples: int  # how many samples give one frame, which is one token in each codebook
    codebook_sizes: tuple[int, ...]  # how many different tokens each codebook has

    def __post_init__(self) -> None:
        """Raise AudiotokError unless every size is positive and fits in an int32."""
        sizes = (self.sample_rate_hz, self.frame_samples, self.codebooks, *self.codebook_sizes)
        if not all(0 < size <= _MAX_INT32 for size in sizes):
            raise AudiotokError(f"A codec's config gives sizes that cannot be: {self!s:.200}")

    @property
    def codebooks(self) -> int:
        return len(self.codebook_sizes)

    @property
    def frame_rate_hz(self) -> float:
        return self.sample_rate_hz / self.frame_samples

    def first(self, codebooks: int | None) -> "Geometry":
        """Return a copy that has only the first `codebooks` codebooks. None keeps them all."""
        if codebooks is not None and not 1 <= codebooks <= self.codebooks:
            raise AudiotokError(f"codebooks is {codebooks}, but this codec has 1 to {self.codebooks}.")
        return replace(self, codebook_sizes=self.codebook_sizes[:codebooks])


class Codec(ABC):
    """A model that turns mono audio into tokens, an int32 array [frames, codebooks].

    Users call `encode`, `encode_stream` and `decode`, and read `geometry`. The rest of this text is for authors.

    The simplest codec is a subclass of `ClipByClip`, which encodes one clip at a time:

        class MyCodec(ClipByClip):
            kind = "my_codec"
            revision = 1

            def __init__(self, checkpoint, settings):
                self.checkpoint = checkpoint
                geometry = Geometry(sample_rate_hz=24_000, frame_samples=320, codebook_sizes=(1024,) * 8)
                self.geometry = geometry.first(settings.codebooks)

            def load(self, device):
                super().load(device)
                self._model = load_my_model(self.checkpoint.folder(), device)

            def _encode(self, blocks):
                samples = np.concatenate(list(blocks))
                return self._model.encode(samples)[:, : self.geometry.codebooks].astype(np.int32)

        BY_MODEL_TYPE["my_codec"] = MyCodec

    `BY_MODEL_TYPE` is in `audiotok.models.codecs`. Its key is the `model_type` in the model's config.json.

    A subclass must provide:

    - `kind`, a short name, and `revision`, a number. Raise `revision` whenever a change to the code gives other tokens
      for the same audio. Stored tokens are reused for as long as `kind`, `revision`, the checkpoint's digest,
      `precision`, `geometry` and `options()` stay the same.
    - `__init__(checkpoint, settings)`, which sets `checkpoint` and `geometry`. It must be fast, read no weights and
      import no torch, because even a run with nothing to encode constructs the codec. `checkpoint.config` is the
      model's config as a dict, `checkpoint.folder()` and `checkpoint.paths()` give its files, and `settings` is a
      `CodecSettings`.
    - `load(device)`, which reads the weights, if there are any. It is called before any encoding or decoding. It may
      set `warnings` to a list of sentences for the user.
    - `encode_each(clips)`, or `_encode(blocks)` in a `ClipByClip`. A clip arrives as an iterable of *blocks*, which are
      consecutive 1-D float32 arrays at `geometry.sample_rate_hz`. Iterating over the blocks raises `BadInput` if the
      audio file is damaged. A codec may also raise `BadInput(reason, detail)` itself, to reject just that clip.

    A subclass may also override `_decode`, `options` and `resample`.

    The tokens must follow these rules:

    - They depend only on the clip's own samples: not on the other clips, nor on where the clip's blocks end.
    - Every clip gives at least one frame, even a clip of one sample.
    - Column i holds values from 0 to `geometry.codebook_sizes[i] - 1`.
    - Keeping fewer codebooks gives exactly the first columns, because audiotok cuts those from stored tokens.

    A clip may be hours long. Encode it in chunks to bound the memory, or reject a clip that is too long.
    """

    kind: ClassVar[str]
    revision: ClassVar[int]
    geometry: Geometry
    checkpoint: Checkpoint | None = None  # None for a codec that has no weights
    device = "cpu"
    precision = "float32"
    warnings: Sequence[str] = ()

    def options(self) -> dict[str, Any]:
        """Return any settings that affect the tokens, other than the weights, the precision and the geometry."""
        return {}

    def load(self, device: str) -> None:
        """Load the weights onto a torch device. An override must call this method too."""
        self.device = device

    @property
    def resamples_plainly(self) -> bool:
        """Return True if the codec uses the default `resample`, so that it can take audio that is already resampled."""
        return type(self).resample is Codec.resample

    def resample(self, blocks: Iterable[AudioBlock]) -> Iterator[Samples]:
        """Convert one clip's decoded audio to blocks of mono samples at the codec's sample rate."""
        return resample_to_mono(blocks, self.geometry.sample_rate_hz)

    @abstractmethod
    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        """Yield one result for each clip, in order: its tokens, or the BadInput error that it raised.

        Each clip is an iterable of blocks at the codec's sample rate. Read the clips lazily, to bound the memory.
        """

    def _encode_all(self, clips: Sequence[Iterable[Samples]]) -> Iterable[Tokens | BadInput]:
        """Return the same results as `encode_each`. All the clips are known here, so an override can use threads."""
        return self.encode_each(clips)

    def _decode(self, tokens: Tokens) -> Samples:
        """Turn one clip's tokens, which `decode` has validated, into samples. Override this to support decoding."""
        raise AudiotokError(f"audiotok has no decoder for {self.kind} tokens.")

    def encode_stream(self, blocks: Iterable[Samples]) -> Tokens:
        """Return the tokens of one clip, given as consecutive blocks of mono samples at the codec's sample rate."""
        return _tokens_or_raise(self._encode_all([blocks]))[0]

    def encode(self, clips: Iterable[ArrayLike], rate: int | None = None) -> list[Tokens]:
        """Return the tokens [frames, codebooks] of each mono clip.

        `rate` is the clips' sample rate in Hz. By default they are taken to be at the codec's own sample rate.
        """
        rate = rate or self.geometry.sample_rate_hz
        arrays = [validate_mono_clip(clip) for clip in clips]
        # Encode the longest clips first, so that no thread is left working alone on a long clip at the end.
        longest_first = sorted(range(len(arrays)), key=lambda index: -len(arrays[index]))
        resampled_clips = [self.resample([AudioBlock(arrays[index][:, None], rate)]) for index in longest_first]
        sorted_tokens = _tokens_or_raise(self._encode_all(resampled_clips))
        sorted_positions = np.argsort(longest_first)  # Item i is the position of clip i in `sorted_tokens`.
        return [sorted_tokens[position] for position in sorted_positions]

    def decode(self, tokens: ArrayLike) -> Samples:
        """Turn one clip's tokens [frames, codebooks] into mono samples at the codec's sample rate."""
        token_array = np.asarray(tokens)
        codebook_sizes = np.array(self.geometry.codebook_sizes)
        has_right_shape = token_array.shape[1:] == codebook_sizes.shape and len(token_array) > 0
        if not has_right_shape or ((token_array < 0) | (token_array >= codebook_sizes)).any():
            codebooks = len(codebook_sizes)
            raise AudiotokError(f"Tokens to decode should be [frames, {codebooks}], each inside its codebook.")
        return self._decode(token_array.astype(np.int32))

    hear = resample  # This was the method's name in the first release.

    def __init_subclass__(cls) -> None:
        """Make an override of either `resample` or `hear` apply to both names."""
        super().__init_subclass__()
        override = vars(cls).get("resample") or vars(cls).get("hear")
        if override:
            cls.resample = cls.hear = override  # type: ignore[method-assign]


def _tokens_or_raise(results: Iterable[Tokens | BadInput]) -> list[Tokens]:
    """Return the tokens of all the clips, or raise the first error among the results."""
    tokens = []
    for result in results:
        if isinstance(result, BadInput):
            raise result
        tokens.append(result)
    return tokens


class ClipByClip(Codec):
    """A base class for a codec that encodes one clip at a time. See `Codec` for the contract and an example."""

    @abstractmethod
    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """Return the tokens [frames, codebooks] of one clip, or raise BadInput to reject the clip."""

    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        """Yield each clip's tokens, or the BadInput error that it raised, and continue with the next clip."""
        for blocks in clips:
            try:
                yield self._encode(blocks)
            except BadInput as error:
                yield error


class TorchCodec(Codec):
    """A base class for a codec that runs on torch.

    On a CPU, `encode` gives each clip one thread, so that the tokens do not depend on the number of cores.
    """

    checkpoint: Checkpoint

    def _encode_all(self, clips: Sequence[Iterable[Samples]]) -> Iterable[Tokens | BadInput]:
        """Return each clip's tokens or error, in order. On a CPU, the clips are encoded in parallel threads."""
        from audiotok.models.networks.threads import map_with_one_thread_each

        if self.device != "cpu":
            return self.encode_each(clips)

        def encode_one(clip: Iterable[Samples]) -> Tokens | BadInput:
            return next(self.encode_each([clip]))

        return map_with_one_thread_each(encode_one, clips)


class FastEncoderCodec(TorchCodec):
    """A base class for a codec whose encoder is one of our own, from `audiotok.models.networks`.

    Such an encoder batches clips on a GPU, and can run in a lower precision. A subclass implements `_build`.
    """

    tensor_prefix = ""  # the start of this codec's tensor names, if the checkpoint also holds other models

    def _readers(self) -> dict[str, Callable[[], Any]]:
        """Return a function that reads each of the codec's tensors, by the tensor's name without `tensor_prefix`."""
        tensors = open_tensors(self.checkpoint.paths())
        prefix = self.tensor_prefix
        return {name.removeprefix(prefix): tensor.read for name, tensor in tensors.items() if name.startswith(prefix)}

    @abstractmethod
    def _build(self, weights: "Weights") -> "ChunkedEncoder":
        """Build the encoder from the checkpoint's weights."""

    def load(self, device: str) -> None:
        """Build the encoder. In float32 on a GPU it uses our Triton kernels, provided that they pass their check."""
        from audiotok.models.networks.kernel_selection import build_fastest
        from audiotok.models.networks.packs import check_fused_encoder
        from audiotok.models.networks.weights import Weights

        super().load(device)
        model = self.checkpoint.model
        readers = self._readers()

        def build(fused: bool) -> "ChunkedEncoder":
            return self._build(Weights(model, readers, device, self.precision, fused=fused))

        # `build(fused=True)` gives the encoder on Triton kernels, and `build(fused=False)` gives it in plain torch.
        if self.precision == "float32":
            self._encoder, self.warnings = build_fastest(model, device, build, check_fused_encoder)
        else:
            self._encoder = build(fused=False)
            self.warnings = []

    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        return self._encoder.encode(clips)


def parse_codec_config(kind: type[ConfigModel], checkpoint: Checkpoint) -> ConfigModel:
    """Parse a checkpoint's config with the pydantic class `kind`, and raise AudiotokError if it does not fit.

    If the codec implements only some values of a setting, declare that field as a Literal of those values. A model with
    any other value is then refused, where it would otherwise give wrong tokens.
    """
    try:
        return kind.model_validate(checkpoint.config)
    except ValidationError as error:
        # For a missing field, pydantic gives the whole enclosing dict as the input, which is too long to show.
        bad_values = [str(problem["input"]) for problem in error.errors() if not isinstance(problem["input"], dict)]
        bad_values_text = ", ".join(bad_values) or "none"
        raise AudiotokError(
            f"audiotok cannot run {checkpoint.model} as it is configured. "
            f"{format_validation_error(error)} (found: {bad_values_text})"
        ) from None


def validate_mono_clip(clip: ArrayLike) -> Samples:
    """Return a clip as a float32 array. Raise AudiotokError unless it is 1-D, not empty, and finite."""
    samples = np.asarray(clip, dtype=np.float32)
    if samples.ndim != 1 or not len(samples):
        raise AudiotokError(f"encode takes a list of mono clips, each of shape [samples]; one has {samples.shape}.")
    if not np.isfinite(samples).all():
        raise AudiotokError("A clip to encode holds NaN or infinity.")
    return samples
