"""The overall speech quality score of DNSMOS P.835 (Reddy et al., 2022), equal to that of Microsoft's script.

The script scores windows of 9 s that start a second apart, so it computes most spectrogram frames nine times. Nearly
all of that work is in the first four layers, called the *trunk* here, which see only four frames on either side. So
this version computes the trunk once for each *tile* of one second, and the windows share the tiles. Only the edges of
each window are computed again. On a CPU, the convolutions use Winograd's method.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.audio.chunking import Samples
from audiotok.models.networks.numba_jit import FloatArray
from audiotok.models.networks.precision import exact_float32
from audiotok.models.networks.winograd_2d import SingleChannelConvRelu, WinogradConvRelu
from audiotok.models.tensors import open_tensors

RATE_HZ = 16_000
HOP = 160  # samples from one spectrogram frame to the next; a frame is twice as long
WINDOW_SECONDS = 9.01
WINDOW_FRAMES = 900
CONTEXT_FRAMES = 4  # how far the trunk sees on either side
TILE_FRAMES = 100  # one second, which is also the step from one window to the next
WINDOWS_AT_ONCE = 32  # how many windows share one spectrogram, which bounds the memory for a long clip
_WINDOW_SAMPLES = int(WINDOW_SECONDS * RATE_HZ)
_TRUNK_LAYERS = 4
# These are the script's polynomials from a raw score to the final one, in the order of `DnsmosScores`.
_CALIBRATIONS = (
    (-0.08397278, 1.22083953, 0.0052439),
    (-0.13166888, 1.60915514, -0.39604546),
    (-0.06766283, 1.11546468, 0.04602535),
)


class DnsmosScores(NamedTuple):
    """The network's three outputs, each from 1 to 5. A high `background` means little noise."""

    speech: float
    background: float
    overall: float


def window_starts(samples: int) -> list[int]:
    """Return the start, in seconds, of each window that Microsoft's script scores in a clip of that many samples.

    Float rounding in the script makes some windows one sample too short. It skips those windows, so we do too.
    """
    num_windows = int(samples // RATE_HZ - WINDOW_SECONDS) + 1
    starts = []
    for second in range(num_windows):
        length = int((second + WINDOW_SECONDS) * RATE_HZ) - second * RATE_HZ
        if length >= _WINDOW_SAMPLES:
            starts.append(second)
    return starts


class Dnsmos:
    """The DNSMOS network in torch, with weights that are read from Microsoft's ONNX file `graph`."""

    def __init__(self, graph: Path, device: str) -> None:
        """Read the weights of the STFT, the seven convolutions and the three dense layers onto `device`."""
        tensors = open_tensors([graph])

        def read(suffix: str) -> Tensor:
            """Return the one tensor whose path in the graph ends with `suffix`."""
            [match] = (tensor for name, tensor in tensors.items() if f"/{name}".endswith(f"/{suffix}:0"))
            return torch.tensor(match.read(), device=device)

        self._device = device
        real_basis = read("stft-real/kernel")[:, :, 0]
        imaginary_basis = read("stft-imag/kernel")[:, :, 0]
        self._stft_basis = torch.cat([real_basis, imaginary_basis])  # [2 * bins, samples per frame]
        self._power_floor = float(read("Maximum/x"))
        self._convs = [  # (weight, bias) of each
            (read(f"{name}/kernel").contiguous(memory_format=torch.channels_last), read(f"{name}/bias"))
            for name in ("conv2d", "conv2d_1", "conv2d_2", "conv2d_3", "conv2d_4", "conv2d_5", "conv2d_6")
        ]
        self._cpu_convs: dict[int, Callable[[FloatArray], FloatArray]] = {}  # by layer
        if device == "cpu":
            for layer, (weight, bias) in enumerate(self._convs):
                conv_class = WinogradConvRelu if layer else SingleChannelConvRelu
                self._cpu_convs[layer] = conv_class(weight.numpy(), bias.numpy())
        self._dense_layers = [
            (read(f"{name}/MatMul/ReadVariableOp/resource"), read(f"{name}/BiasAdd/ReadVariableOp/resource"))
            for name in ("dense", "dense_1", "dense_3")
        ]

    def score(self, samples: Samples) -> float:
        """Return the overall score of a mono 16 kHz clip."""
        return self.all_scores(samples).overall

    def all_scores(self, samples: Samples) -> DnsmosScores:
        """Return the mean scores of the windows of a mono 16 kHz clip. A short clip is repeated to fill a window."""
        while len(samples) < _WINDOW_SAMPLES:
            samples = np.concatenate([samples, samples])
        raw_scores = []
        with torch.inference_mode(), exact_float32():
            # Score up to WINDOWS_AT_ONCE consecutive windows in each call.
            for _, starts in groupby(window_starts(len(samples)), key=lambda second: second // WINDOWS_AT_ONCE):
                raw_scores += self._raw_scores(samples, list(starts))
        calibrated = map(np.polyval, _CALIBRATIONS, np.transpose(raw_scores))
        return DnsmosScores(*(float(scores.mean()) for scores in calibrated))

    def _raw_scores(self, samples: Samples, start_seconds: Sequence[int]) -> list[list[float]]:
        """Return the uncalibrated scores of the window that starts at each of `start_seconds`, which are in order.

        The trunk runs once for each tile. Each window then joins its nine tiles, and runs the remaining layers on them.
        """
        first_sample = start_seconds[0] * RATE_HZ
        end_sample = start_seconds[-1] * RATE_HZ + _WINDOW_SAMPLES
        spectrogram = self._log_power_spectrogram(samples[first_sample:end_sample])
        edge_rows = CONTEXT_FRAMES // 2  # The trunk's pooling halves the number of frames.
        tile_by_first_frame: dict[int, Tensor] = {}  # the trunk's output, by the tile's first frame
        scores = []
        for second in start_seconds:
            start_frame = (second - start_seconds[0]) * TILE_FRAMES
            end_frame = start_frame + WINDOW_FRAMES
            tile_starts = range(start_frame, end_frame, TILE_FRAMES)
            for tile_start in tile_starts:
                if tile_start not in tile_by_first_frame:
                    tile_by_first_frame[tile_start] = self._trunk(spectrogram, tile_start, tile_start + TILE_FRAMES)
            features = torch.cat([tile_by_first_frame[tile_start] for tile_start in tile_starts], dim=2)
            # The shared tiles saw audio outside this window. Compute both edges again, with zero padding there.
            features[:, :, :edge_rows] = self._trunk(spectrogram[start_frame:], 0, CONTEXT_FRAMES)
            features[:, :, -edge_rows:] = self._trunk(spectrogram[:end_frame], end_frame - CONTEXT_FRAMES, end_frame)
            scores.append(self._head(features))
        return scores

    def _log_power_spectrogram(self, samples: Samples) -> Tensor:
        """Return the network's input features, [frames, bins]."""
        frames = torch.tensor(samples, device=self._device).unfold(0, 2 * HOP, HOP)
        real, imaginary = (frames @ self._stft_basis.T).chunk(2, dim=1)
        return (real.square() + imaginary.square()).clamp(min=self._power_floor).log10()

    def _conv_relu(self, x: Tensor, layer: int) -> Tensor:
        """Apply one convolution and its ReLU to `x` [1, channels, frames, bins], which is in channels-last layout."""
        if layer in self._cpu_convs:
            image = self._cpu_convs[layer](x[0].permute(1, 2, 0).numpy())
            return torch.from_numpy(image)[None].permute(0, 3, 1, 2)
        weight, bias = self._convs[layer]
        return functional.conv2d(x, weight, bias, padding=1).relu_()

    def _trunk(self, spectrogram: Tensor, start: int, end: int) -> Tensor:
        """Run the first four layers and their pooling for the frames from `start` to `end`.

        Neighbouring frames serve as context, where `spectrogram` has any. Return [1, channels, frames / 2, bins / 2].
        """
        left_context = min(start, CONTEXT_FRAMES)
        x = spectrogram[None, start - left_context : end + CONTEXT_FRAMES, :, None]
        x = x.permute(0, 3, 1, 2)  # [1, 1, frames, bins], in channels-last layout
        for layer in range(_TRUNK_LAYERS):
            x = self._conv_relu(x, layer)
        return functional.max_pool2d(x[:, :, left_context : left_context + end - start], 2)

    def _head(self, x: Tensor) -> list[float]:
        """Run the remaining layers on the trunk's output for one window, and return the three raw scores."""
        for layer in (4, 5):
            x = functional.max_pool2d(self._conv_relu(x, layer), 2)
        x = self._conv_relu(x, 6).amax(dim=(2, 3))
        for weight, bias in self._dense_layers:
            x = x.relu() @ weight + bias
        return x[0].tolist()
