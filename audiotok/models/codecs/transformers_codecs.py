"""Codecs that run on transformers' own model classes, one clip at a time: a padded batch changes their tokens."""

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

CHUNK_SECONDS = 20


def _by_bandwidth(rate_hz: int, hop: int, size: int, kilobits: list[float]) -> Geometry:
    """transformers counts these codecs' codebooks by bandwidth. We take the highest, and keep the first so many."""
    count = int(1000 * kilobits[-1] // (math.ceil(rate_hz / hop) * math.ceil(math.log2(size))))
    return Geometry(rate_hz, hop, (size,) * count)


def _reach(convolutions: Any) -> int:
    """How many output frames a stack of convolutions can see either way, at most."""
    import torch

    span, stride = 0, 1
    for layer in convolutions.modules():
        if isinstance(layer, torch.nn.Conv1d):
            span += (layer.kernel_size[0] - 1) * layer.dilation[0] * stride
            stride *= layer.stride[0]
    return span // stride + 2


class _Pretrained(TorchCodec, ClipByClip):
    revision = 1
    class_name: ClassVar[str]

    def load(self, device: str) -> None:
        super().load(device)
        self._model = load_pretrained(self.checkpoint, self.class_name, device)
        self._piece_frames = round(CHUNK_SECONDS * self.geometry.frame_rate_hz)

    def _batch(self, array: NDArray[Any]) -> Any:
        """[time] or [time, channels] as a batch of one: [1, channels, time]."""
        import torch

        batch = torch.tensor(array.reshape(len(array), -1).T[None], device=self.device)
        return batch if batch.is_floating_point() else batch.long()

    def encode_each(self, clips: Iterable[Iterable[Samples]]) -> Iterator[Tokens | BadInput]:
        import torch

        from audiotok.models.networks.precision import exact_float32

        for blocks in clips:
            with torch.inference_mode(), exact_float32():
                [outcome] = super().encode_each([blocks])
            yield outcome

    def _a_frame_at_least(self, samples: Samples) -> Any:
        return self._batch(np.pad(samples, (0, max(self.geometry.frame_samples - len(samples), 0))))

    def _tokens(self, codes: Any) -> Tokens:
        return np.ascontiguousarray(codes[: self.geometry.codebooks].T.cpu().numpy(), np.int32)


class _EncodecConfig(BaseModel):
    sampling_rate: int = 24_000
    upsampling_ratios: list[int] = [8, 5, 4, 2]
    codebook_size: int = 1024
    target_bandwidths: list[float] = [24.0]
    # The 48 kHz model is stereo, and has a scale for each chunk that tokens alone would lose.
    audio_channels: Literal[1] = 1
    chunk_length_s: None = None
    normalize: Literal[False] = False
    norm_type: Literal["weight_norm"] = "weight_norm"


class Encodec(_Pretrained):
    """N samples give ceil(N / hop) frames."""

    kind = "encodec"
    class_name = "EncodecModel"

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        it = parse_codec_config(_EncodecConfig, checkpoint)
        geometry = _by_bandwidth(
            it.sampling_rate, math.prod(it.upsampling_ratios), it.codebook_size, it.target_bandwidths
        )
        self.geometry = geometry.first(settings.codebooks)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        """The convolutions on each side of the LSTM take overlapping pieces, and the LSTM carries its state."""
        import torch

        layers = list(self._model.encoder.layers)
        [middle] = [at for at, layer in enumerate(layers) if hasattr(layer, "lstm")]
        front, back = torch.nn.Sequential(*layers[:middle]), torch.nn.Sequential(*layers[middle + 1 :])

        def remembered(pieces: Iterable[Samples]) -> Iterator[Samples]:
            state = None
            for piece in pieces:
                steps = torch.from_numpy(piece).to(self.device)[:, None]  # [frames, 1, width]
                output, state = layers[middle].lstm(steps, state)
                yield (output + steps)[:, 0].cpu().numpy()

        def convolved(samples: Samples) -> Any:
            return front(self._batch(samples))[0].T.cpu().numpy()

        def quantized(steps: Samples) -> Tokens:
            return self._tokens(self._model.quantizer.encode(back(self._batch(steps)))[:, 0])

        steps = remembered(
            run_in_windows(blocks, convolved, self.geometry.frame_samples, self._piece_frames, _reach(front))
        )
        return np.concatenate(list(run_in_windows(steps, quantized, 1, self._piece_frames, _reach(back))))

    def _decode(self, tokens: Tokens) -> Samples:
        return np.asarray(self._model.decode(self._batch(tokens)[None], [None])[0].flatten().cpu())


class _DacConfig(BaseModel):
    sampling_rate: int = 16_000
    downsampling_ratios: list[int] = [2, 4, 8, 8]
    codebook_size: int = 1024
    n_codebooks: CodebookCount = 9


class Dac(_Pretrained):
    """N samples give ceil(N / hop) frames: a clip is padded to a whole hop, as its feature extractor does."""

    kind = "dac"
    revision = 2
    class_name = "DacModel"

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        it = parse_codec_config(_DacConfig, checkpoint)
        geometry = Geometry(it.sampling_rate, math.prod(it.downsampling_ratios), (it.codebook_size,) * it.n_codebooks)
        self.geometry = geometry.first(settings.codebooks)

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        def encoded(samples: Samples) -> Tokens:
            padded = np.pad(samples, (0, -len(samples) % self.geometry.frame_samples))
            output = self._model.encode(self._batch(padded), n_quantizers=self.geometry.codebooks)
            return self._tokens(output.audio_codes[0])

        hop, reach = self.geometry.frame_samples, _reach(self._model.encoder)
        return np.concatenate(list(run_in_windows(blocks, encoded, hop, self._piece_frames, reach)))

    def _decode(self, tokens: Tokens) -> Samples:
        return np.asarray(self._model.decode(audio_codes=self._batch(tokens)).audio_values.flatten().cpu())


class _XcodecConfig(BaseModel):
    sample_rate: int = 16_000
    codebook_size: int = 1024
    target_bandwidths: list[float] = [4.0]
    acoustic_model_config: _DacConfig = _DacConfig(downsampling_ratios=[8, 5, 4, 2])


class Xcodec(_Pretrained):
    """N samples give about N / hop frames. Every frame attends to the whole clip, so a clip cannot go in pieces."""

    kind = "xcodec"
    class_name = "XcodecModel"
    max_seconds = 120

    def __init__(self, checkpoint: Checkpoint, settings: CodecSettings) -> None:
        self.checkpoint = checkpoint
        it = parse_codec_config(_XcodecConfig, checkpoint)
        hop = math.prod(it.acoustic_model_config.downsampling_ratios)
        self.geometry = _by_bandwidth(it.sample_rate, hop, it.codebook_size, it.target_bandwidths).first(
            settings.codebooks
        )

    def _encode(self, blocks: Iterable[Samples]) -> Tokens:
        samples = read_whole_clip(blocks, self.geometry.sample_rate_hz, self.max_seconds, "X-Codec")
        return self._tokens(self._model.encode(self._a_frame_at_least(samples)).audio_codes[0])

    def _decode(self, tokens: Tokens) -> Samples:
        return np.asarray(self._model.decode(self._batch(tokens)).audio_values.flatten().cpu())
