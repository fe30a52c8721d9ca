"""DNSMOS P.835's overall score (Reddy et al., 2022), as Microsoft's script gives it.

The script scores 9 s windows a second apart, so it works out most frames nine times. But the first four layers, which
are nearly all of the work, see only four frames each way. So here the windows share them, except at their own edges.
"""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from audiotok.audio.chunking import Samples
from audiotok.models.networks.precision import exact_float32
from audiotok.models.tensors import open_tensors

RATE_HZ, HOP = 16_000, 160
WINDOW_SECONDS, WINDOW_FRAMES = 9.01, 900
CONTEXT_FRAMES = 4  # frames
TILE_FRAMES = 100  # a second, and the step from one window to the next
WINDOWS_AT_ONCE = 32
_CALIBRATION = (-0.06766283, 1.11546468, 0.04602535)


def window_starts(samples: int) -> list[int]:
    """In seconds. The script's rounding leaves some windows a sample short, and it passes over those."""
    seconds = range(int(samples // RATE_HZ - WINDOW_SECONDS) + 1)
    return [at for at in seconds if int((at + WINDOW_SECONDS) * RATE_HZ) - at * RATE_HZ >= _WINDOW_SAMPLES]


_WINDOW_SAMPLES = int(WINDOW_SECONDS * RATE_HZ)


class Dnsmos:
    def __init__(self, graph: Path, device: str) -> None:
        tensors = open_tensors([graph])

        def tensor(ending: str) -> Tensor:
            [found] = (it for name, it in tensors.items() if f"/{name}".endswith(f"/{ending}:0"))
            return torch.tensor(found.read(), device=device)

        self._device = device
        self._waves = torch.cat([tensor(f"stft-{part}/kernel")[:, :, 0] for part in ("real", "imag")])
        self._floor = float(tensor("Maximum/x"))
        self._convs = [
            (tensor(f"{name}/kernel").contiguous(memory_format=torch.channels_last), tensor(f"{name}/bias"))
            for name in ("conv2d", *(f"conv2d_{nth}" for nth in range(1, 7)))
        ]
        self._dense = [
            (tensor(f"{name}/MatMul/ReadVariableOp/resource"), tensor(f"{name}/BiasAdd/ReadVariableOp/resource"))
            for name in ("dense", "dense_1", "dense_3")
        ]

    def score(self, samples: Samples) -> float:
        while len(samples) < _WINDOW_SAMPLES:
            samples = np.concatenate([samples, samples])
        scores = []
        with torch.inference_mode(), exact_float32():
            for _, starts in groupby(window_starts(len(samples)), lambda at: at // WINDOWS_AT_ONCE):
                scores += self._raw_scores(samples, list(starts))
        return float(np.polyval(_CALIBRATION, scores).mean())

    def _raw_scores(self, samples: Samples, starts: Sequence[int]) -> list[float]:
        heard = torch.tensor(samples[starts[0] * RATE_HZ : starts[-1] * RATE_HZ + _WINDOW_SAMPLES], device=self._device)
        real, imaginary = (heard.unfold(0, 2 * HOP, HOP) @ self._waves.T).chunk(2, dim=1)
        logs = (real.square() + imaginary.square()).clamp(min=self._floor).log10()  # [frames, bins]
        tiles: dict[int, Tensor] = {}
        scores = []
        for first in ((at - starts[0]) * TILE_FRAMES for at in starts):
            end = first + WINDOW_FRAMES
            for at in range(first, end, TILE_FRAMES):
                if at not in tiles:
                    tiles[at] = self._trunk(logs, at, at + TILE_FRAMES)
            x = torch.cat([tiles[at] for at in range(first, end, TILE_FRAMES)], dim=2)
            x[:, :, : CONTEXT_FRAMES // 2] = self._trunk(logs[first:], 0, CONTEXT_FRAMES)
            x[:, :, -CONTEXT_FRAMES // 2 :] = self._trunk(logs[:end], end - CONTEXT_FRAMES, end)
            scores.append(self._head(x))
        return scores

    def _layer(self, x: Tensor, nth: int) -> Tensor:
        return functional.conv2d(x, *self._convs[nth], padding=1).relu_()

    def _trunk(self, logs: Tensor, start: int, end: int) -> Tensor:
        """The first four layers and their pooling, for some of the frames: [1, channels, frames / 2, bins / 2]."""
        before = min(start, CONTEXT_FRAMES)
        x = logs[None, start - before : end + CONTEXT_FRAMES, :, None].permute(0, 3, 1, 2)
        for nth in range(4):
            x = self._layer(x, nth)
        return functional.max_pool2d(x[:, :, before : before + end - start], 2)

    def _head(self, x: Tensor) -> float:
        for nth in (4, 5):
            x = functional.max_pool2d(self._layer(x, nth), 2)
        x = self._layer(x, 6).amax(dim=(2, 3))
        for weight, bias in self._dense:
            x = x.relu() @ weight + bias
        return float(x[0, 2])  # after those of the speech and of the background
