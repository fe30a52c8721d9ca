"""Mimi's causal convolution stack: samples in, steps at 25 Hz out."""

import math

import torch
from torch import Tensor

from audiotok.codecs.layers import Conv, Weights, elu

# The end of each convolution's last input, which its next piece starts from: one clip's whole state.
Tails = dict[Conv, Tensor]

# The first stages run a tile at a time on CPU, so that their wide activations stay in the cache.
# The later ones hold most of the weights, so they take a whole piece and read those weights once.
TILED_STAGES = 2
TILE_STEPS = 2


def _causal(conv: Conv, x: Tensor, tails: Tails, *, activate: bool = True, real: int | None = None) -> Tensor:
    """ELU, then `conv` over the clip's past. Rows from `real` on lie past the clip's end and count as zeros."""
    overlap = conv.taps - conv.stride
    padded = x.new_empty(overlap + len(x), x.shape[1])
    if activate:
        elu(x, out=padded[overlap:])
    else:
        padded[overlap:] = x
    if real is not None and real < len(x):
        padded[overlap + real :] = 0
    if overlap:
        padded[:overlap] = tails.get(conv, 0)
        tails[conv] = padded[-overlap:].clone()
    return conv(padded)


class Seanet:
    def __init__(self, weights: Weights, strides: list[int], piece_samples: int) -> None:
        self._tile_samples = TILE_STEPS * math.prod(strides) if weights.device.type == "cpu" else piece_samples

        def conv(name: str, stride: int = 1) -> Conv:
            prefix = f"encoder.layers.{name}.conv"
            return Conv(weights[f"{prefix}.weight"], weights[f"{prefix}.bias"], stride)

        self._first = conv("0")
        stages = []
        for stage, stride in enumerate(strides):
            layer = 3 * stage + 1
            block = conv(f"{layer}.block.1"), conv(f"{layer}.block.3")
            stages.append((*block, conv(f"{layer + 2}", stride)))
        self._early, self._late = stages[:TILED_STAGES], stages[TILED_STAGES:]
        self._early_stride = math.prod(strides[:TILED_STAGES])
        self._last = conv(f"{3 * len(strides) + 2}")

    def __call__(self, samples: Tensor, real: int, tails: Tails) -> Tensor:
        """Encode a clip's next piece, of which the first `real` samples are audio. Returns [steps, width]."""
        tiles = []
        for start in range(0, len(samples), self._tile_samples):
            tile = _causal(self._first, samples[start : start + self._tile_samples, None], tails, activate=False)
            tiles.append(self._run(self._early, tile, max(real - start, 0), tails))
        x = self._run(self._late, torch.cat(tiles), math.ceil(real / self._early_stride), tails)
        return _causal(self._last, x, tails)

    @staticmethod
    def _run(stages: list[tuple[Conv, Conv, Conv]], x: Tensor, real: int, tails: Tails) -> Tensor:
        for narrow, widen, down in stages:
            x += _causal(widen, _causal(narrow, x, tails), tails)
            # The reference pads every strided layer's own input with zeros; padding the audio gives another last frame.
            x = _causal(down, x, tails, real=real)
            real = math.ceil(real / down.stride)
        return x
