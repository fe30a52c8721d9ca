"""EnCodec, DAC and X-Codec, which run on the model classes of the transformers library.

They encode one clip at a time, because the padding in a batch would change their tokens. In each config class, a field
that allows only one value marks a setting whose other values we do not support.

A *frame* is the stretch of audio that gives one token in each codebook. A clip arrives as *blocks*, which are
consecutive arrays of its samples. `run_in_windows` calls a function on overlapping chunks of such a stream, and yields
the outputs without the overlap. A codec's *geometry* is its sample rate, its frame length and its codebook sizes.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from audiotok.audio.chunking import Samples, read_whole_clip, run_in_windows
from audiotok.errors import BadInput
from audiotok.models.checkpoints import Checkpoint
from audiotok.models.codecs.base import (
    ClipByClip,
    CodebookCount,
    CodecSettings,
    Geometry,
    Tokens,
    TorchCodec,
    parse_codec_config,
)
from audiotok.models.transformers_loading import load_pretrained

CHUNK_SECONDS = 20  # To bound the memory, a longer clip is encoded in overlapping chunks of this length.


def _geometry_at_highest_bandwidth(
    rate_hz: int, frame_samples: int, codebook_size: int, bandwidths_kbps: list[float]
) -> Geometry:
    """Return the geometry of a codec whose config lists bandwidths, in rising order, in place of a codebook count."""
    frames_per_second = math.ceil(rate_hz / frame_samples)
    bits_per_token = math.ceil(math.log2(codebook_size))
    codebooks = int(1000 * bandwidths_kbps[-1] // (frames_per_second * bits_per_token))
    return Geometry(rate_hz, frame_samples, (codebook_size,) * codebooks)


def _count_context_frames(network: Any) -> int:
    """Return an upper bound on how many output frames the convolutions in a torch module can see on either side."""
    import torch

    receptive_field = 0  # in positions of the input
    total_stride = 1
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv1d):
            receptive_field += (layer.kernel_size[0] - 1) * layer.dilation[0] * total_stride
            total_stride *= layer.stride[0]
    return receptive_field // total_stride + 2  # The 2 is a margin, which also covers the rounding down.


class _TransformersCodec(TorchCodec, ClipByClip):
    """A base class for a codec that runs on a transformers model, in exact float32."""

    revision = 1
    class_name: ClassVar[str]  # the name of the model's class in transformers

    def load(self, device: str) -> None:
        super().load(device)
        self._model = load_pretrained(self.checkpoint, self.class_name, device)
        self._chunk_frames = round(CHUNK_SECONDS * self.geometry.frame_rate_hz)

    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        """Yield each clip's tokens or its BadInput error. Each clip is encoded without gradients, in exact float32."""
        import torch

        from audiotok.models.networks.precision import exact_float32

        for blocks in clips:
            with torch.inference_mode(), exact_float32():
                [result] = super().encode_each([blocks])
            yield result  # outside the `with` block, so that the caller runs with its own torch settings

    def _to_batch(self, array: NDArray[Any]) -> Any:
        """Turn an array [time] or [time, channels] into a tensor [1, channels, time] on the model's device."""
        import torch

        channels_first = array.reshape(len(array), -1).T
        batch = torch.tensor(channels_first[None], device=self.device)
        return batch if batch.is_floating_point() else batch.long()

    def _to_tokens(self, codes: Any) -> Tokens:
        """Turn the model's codes, a tensor [codebooks, frames], into tokens [frames, kept codebooks]."""
        kept_codes = codes[: self.geometry.codebooks]
        return np.ascontiguousarray(kept_codes.T.cpu().numpy(), np.int32)


class _EncodecConfig(BaseModel):
    sampling_rate: int = 24_000
    upsampling_ratios: list[int] = [8, 5, 4, 2]
    codebook_size: int = 1024
    target_bandwidths: list[float] = [24.0]
    # These refuse the 48 kHz model. It is stereo, and it has a scale for each chunk that tokens alone would lose.
    audio_channels: Literal[1] = 1
    chunk_length_s: None = None
    normalize: Literal[False] = False
    norm_type: Literal["weight_norm"] = "weight_norm"


class Encodec(_TransformersCodec):
    """Meta's EnCodec. N samples give ceil(N / frame_samples) frames."""

    kind = "encodec"
    class_name = "EncodecModel"

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        config = parse_codec_config(_EncodecConfig, checkpoint)
        frame_samples = math.prod(config.upsampling_ratios)
        geometry = _geometry_at_highest_bandwidth(
            config.sampling_rate, frame_samples, config.codebook_size, config.target_bandwidths
        )
        self.geometry = geometry.first(settings.codebooks)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """Encode one clip in chunks. The encoder consists of convolutions, an LSTM, and more convolutions.

        The convolutions run on overlapping chunks, and the LSTM carries its state from one chunk to the next.
        """
        import torch

        layers = list(self._model.encoder.layers)
        [lstm_index] = [index for index, layer in enumerate(layers) if hasattr(layer, "lstm")]
        before_lstm = torch.nn.Sequential(*layers[:lstm_index])
        after_lstm = torch.nn.Sequential(*layers[lstm_index + 1 :])

        def to_features(samples: Samples) -> Any:
            return before_lstm(self._to_batch(samples))[0].T.cpu().numpy()  # [frames, width]

        def to_tokens(features: Samples) -> Tokens:
            codes = self._model.quantizer.encode(after_lstm(self._to_batch(features)))  # [codebooks, 1, frames]
            return self._to_tokens(codes[:, 0])

        # Each of these three is a lazy stream of chunks. The input of `to_tokens` has one row for each frame.
        hop = self.geometry.frame_samples  # how many samples give one row of features
        features = run_in_windows(blocks, to_features, hop, self._chunk_frames, _count_context_frames(before_lstm))
        lstm_outputs = self._run_lstm(layers[lstm_index].lstm, features)
        tokens = run_in_windows(lstm_outputs, to_tokens, 1, self._chunk_frames, _count_context_frames(after_lstm))
        return np.concatenate(list(tokens))

    def _run_lstm(self, lstm: Any, chunks: Iterable[Samples]) -> Iterator[Samples]:
        """Yield `x + lstm(x)` for consecutive chunks [frames, width], carrying the LSTM's state between them."""
        import torch

        state = None
        for chunk in chunks:
            x = torch.from_numpy(chunk).to(self.device)[:, None]  # [frames, a batch of 1, width]
            output, state = lstm(x, state)
            yield (output + x)[:, 0].cpu().numpy()

    def _decode(self, tokens: Tokens) -> Samples:
        codes = self._to_batch(tokens)[None]  # [1, 1, codebooks, frames]
        no_scales = [None]  # The model does not normalize its audio, so there is no scale to undo.
        audio = self._model.decode(codes, no_scales)[0]
        return np.asarray(audio.flatten().cpu())


class _DacConfig(BaseModel):
    sampling_rate: int = 16_000
    downsampling_ratios: list[int] = [2, 4, 8, 8]
    codebook_size: int = 1024
    n_codebooks: CodebookCount = 9


class Dac(_TransformersCodec):
    """The Descript Audio Codec. N samples give ceil(N / frame_samples) frames."""

    kind = "dac"
    revision = 2
    class_name = "DacModel"

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        config = parse_codec_config(_DacConfig, checkpoint)
        frame_samples = math.prod(config.downsampling_ratios)
        codebook_sizes = (config.codebook_size,) * config.n_codebooks
        self.geometry = Geometry(config.sampling_rate, frame_samples, codebook_sizes).first(settings.codebooks)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """Encode one clip in overlapping chunks."""
        hop = self.geometry.frame_samples
        context_frames = _count_context_frames(self._model.encoder)
        tokens = run_in_windows(blocks, self._encode_chunk, hop, self._chunk_frames, context_frames)
        return np.concatenate(list(tokens))

    def _encode_chunk(self, samples: Samples) -> Tokens:
        """Return the tokens [frames, codebooks] of one chunk of mono samples."""
        # Pad to a whole number of frames, as DAC's feature extractor does.
        padded = np.pad(samples, (0, -len(samples) % self.geometry.frame_samples))
        output = self._model.encode(self._to_batch(padded), n_quantizers=self.geometry.codebooks)
        return self._to_tokens(output.audio_codes[0])

    def _decode(self, tokens: Tokens) -> Samples:
        audio = self._model.decode(audio_codes=self._to_batch(tokens)).audio_values
        return np.asarray(audio.flatten().cpu())


class _XcodecConfig(BaseModel):
    sample_rate: int = 16_000
    codebook_size: int = 1024
    target_bandwidths: list[float] = [4.0]
    acoustic_model_config: _DacConfig = _DacConfig(downsampling_ratios=[8, 5, 4, 2])


class Xcodec(_TransformersCodec):
    """X-Codec. N samples give about N / frame_samples frames.

    Every frame attends to the whole clip, so a clip cannot be encoded in chunks. One over `max_seconds` is rejected.
    """

    kind = "xcodec"
    class_name = "XcodecModel"
    max_seconds = 120

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        config = parse_codec_config(_XcodecConfig, checkpoint)
        frame_samples = math.prod(config.acoustic_model_config.downsampling_ratios)
        geometry = _geometry_at_highest_bandwidth(
            config.sample_rate, frame_samples, config.codebook_size, config.target_bandwidths
        )
        self.geometry = geometry.first(settings.codebooks)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """Encode one clip as a whole. Raise BadInput if it is longer than `max_seconds`."""
        samples = read_whole_clip(blocks, self.geometry.sample_rate_hz, self.max_seconds, "X-Codec")
        padding = max(self.geometry.frame_samples - len(samples), 0)  # to at least one frame
        batch = self._to_batch(np.pad(samples, (0, padding)))
        return self._to_tokens(self._model.encode(batch).audio_codes[0])

    def _decode(self, tokens: Tokens) -> Samples:
        audio = self._model.decode(self._to_batch(tokens)).audio_values
        return np.asarray(audio.flatten().cpu())
