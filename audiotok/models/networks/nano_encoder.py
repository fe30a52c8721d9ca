"""NanoCodec's encoder: a HiFi-GAN generator in reverse, followed by finite scalar quantization (FSQ).

The encoder runs on a *pack*, which is a list of chunks of one or more clips. The network is not causal, so the chunks
of a long clip overlap. A *frame* is the stretch of audio that gives one token in each codebook. Activations are
[time, channels], and a *row* is one position in time. Every `config` here has the arguments of NeMo's HiFiGANEncoder.

A *stage* is a set of residual branches with the downsampling layer that follows them. A *tile* is a short stretch of
rows that is computed at one time. `JoinedChunks` lays chunks end to end in one tensor, with a *margin* of spare rows
around each chunk for the padding. A `NanoConv` returns `after((conv(before(x)) + sum(add)) / divisor)`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from audiotok.audio.chunking import Samples, context_windows
from audiotok.models.networks.conv import Activation
from audiotok.models.networks.nano_layers import JoinedChunks, NanoConv, build_activation
from audiotok.models.networks.packs import CausalState, ChunkedEncoder, PackChunk
from audiotok.models.networks.transfers import allocate_host_buffer, copy_to_device
from audiotok.models.networks.weights import Weights

CHUNK_FRAMES = 256  # not counting the context on either side
TILE_CELLS = 1 << 17  # On a CPU, a stage runs on tiles of about this many values, which stay in the cache.
MIN_TILE_TO_OVERLAP_RATIO = 32  # limits the share of the work that is repeated where tiles overlap


def stage_context_rows(config: Any) -> int:
    """Return how many rows on either side can affect the output of a stage's residual branches."""
    half_kernel = max(config.resblock_kernel_sizes) // 2
    # Each residual unit has one dilated convolution and one without dilation.
    total_dilation = sum(dilation + 1 for dilation in config.resblock_dilation_sizes)
    return int(half_kernel * total_dilation)


def encoder_context_frames(config: Any) -> int:
    """Return how many frames on either side can affect a frame's tokens."""
    context_samples = config.in_kernel_size // 2
    samples_per_row = 1
    for stride in config.down_sample_rates:
        # Each stage adds the rows that its branches and its strided convolution see, converted to samples.
        context_samples += (stage_context_rows(config) + stride) * samples_per_row
        samples_per_row *= stride
    return int(math.ceil(context_samples / samples_per_row) + config.out_kernel_size // 2)


class _ResidualUnit(NamedTuple):
    """The layers of `x + skip_conv(skip_activation(input_conv(input_activation(x))))`, under NeMo's names."""

    input_activation: Activation
    input_conv: NanoConv
    skip_activation: Activation
    skip_conv: NanoConv

    def hidden(self, x: Tensor, joined: JoinedChunks) -> Tensor:
        """Return `skip_activation(input_conv(input_activation(x)))`, which is the input of `skip_conv`."""
        return self.input_conv(x, joined, before=self.input_activation, after=self.skip_activation)


def _build_residual_unit(
    weights: Weights, config: Any, name: str, channels: int, taps: int, dilation: int
) -> _ResidualUnit:
    """Build the residual unit that the checkpoint calls `name`. `taps` is the kernel size of both its convolutions."""
    shape = (channels, channels, taps)
    return _ResidualUnit(
        build_activation(weights, config.activation, f"{name}.input_activation"),
        NanoConv(weights, f"{name}.input_conv", shape, dilation=dilation),
        build_activation(weights, config.activation, f"{name}.skip_activation"),
        NanoConv(weights, f"{name}.skip_conv", shape),
    )


class _NanoStage:
    """The mean of parallel branches of residual units, followed by a strided convolution that doubles the channels.

    There is one branch for each kernel size, usually three. A branch has one residual unit for each dilation.
    """

    def __init__(self, weights: Weights, config: Any, index: int) -> None:
        """Build the layers of stage number `index`, and choose the sizes of its margins and tiles."""
        channels = config.base_channels * 2**index
        stride = config.down_sample_rates[index]
        self._branches: list[list[_ResidualUnit]] = []
        for branch_index, taps in enumerate(config.resblock_kernel_sizes):
            prefix = f"res_layers.{index}.res_blocks.{branch_index}.res_blocks"
            branch = [
                _build_residual_unit(weights, config, f"{prefix}.{unit_index}", channels, taps, dilation)
                for unit_index, dilation in enumerate(config.resblock_dilation_sizes)
            ]
            self._branches.append(branch)
        self._activation = build_activation(weights, config.activation, f"activations.{index}")
        downsample_shape = (2 * channels, channels, 2 * stride)
        self._downsample = NanoConv(weights, f"down_sample_conv_layers.{index}", downsample_shape, stride)

        # The margin around each chunk must hold the widest padding, and keep every chunk aligned to the stride.
        unit_paddings = [unit.input_conv.padding for branch in self._branches for unit in branch]
        widest_padding = max(self._downsample.padding, *unit_paddings)
        self._margin = math.ceil(widest_padding / stride) * stride
        self._pad_mode = config.pad_mode

        # These two sizes for `run_in_tiles` count rows of the stage's output.
        self._overlap_rows = math.ceil(stage_context_rows(config) / stride + 1)
        self._tile_rows = max(TILE_CELLS // channels // stride, MIN_TILE_TO_OVERLAP_RATIO * self._overlap_rows)

    def __call__(self, chunks: list[Tensor]) -> list[Tensor]:
        """Apply the stage to each chunk [time, channels], and return chunks [time / stride, 2 * channels].

        The result is `downsample(activation(mean of the branches))`. All the chunks are computed in one joined tensor.
        """
        joined = JoinedChunks(chunks, self._margin, self._pad_mode)
        branch_sum: list[Tensor] = []  # empty at first, and then one tensor: the sum of the branches so far
        for branch in self._branches:
            *earlier_units, last_unit = branch
            x = joined.x
            for unit in earlier_units:
                x = unit.skip_conv(unit.hidden(x, joined), joined, add=[x])
            hidden = last_unit.hidden(x, joined)
            # To save passes over memory, a branch's last convolution also adds the earlier branches. In the last
            # branch, it then turns the sum into a mean and applies the stage's activation.
            is_last_branch = branch is self._branches[-1]
            divisor = len(self._branches) if is_last_branch else 1
            activation = self._activation if is_last_branch else None
            branch_sum = [last_unit.skip_conv(hidden, joined, add=[x, *branch_sum], divisor=divisor, after=activation)]
        [activated_mean] = branch_sum
        return joined.split(self._downsample(activated_mean, joined), self._downsample.stride)

    def run_in_tiles(self, x: Tensor) -> Tensor:
        """Apply the stage to a single chunk in overlapping tiles, so that the activations stay in the CPU's cache."""
        stride = self._downsample.stride
        outputs = []
        # `start` and the overlaps count output rows. A tile's overlap is computed and then discarded.
        for start in range(0, len(x) // stride, self._tile_rows):
            left_overlap = min(start, self._overlap_rows)
            input_start = (start - left_overlap) * stride
            input_end = (start + self._tile_rows + self._overlap_rows) * stride
            [tile] = self([x[input_start:input_end]])
            outputs.append(tile[left_overlap : left_overlap + self._tile_rows])
        return torch.cat(outputs)


class NanoEncoder(ChunkedEncoder):
    """NanoCodec's encoder for the first `codebooks` codebooks. `quantizer` has FSQ's `levels` and `eps`."""

    def __init__(self, weights: Weights, config: Any, quantizer: Any, codebooks: int) -> None:
        super().__init__(weights)
        self._config = config
        self._codebooks = codebooks
        self._fsq_eps = quantizer.eps
        self._fsq_levels = torch.tensor(quantizer.levels, device=self.device)
        self.hop = math.prod(config.down_sample_rates)  # samples per frame
        self._first_conv = NanoConv(weights, "pre_conv", (config.base_channels, 1, config.in_kernel_size))
        self._stages = [_NanoStage(weights, config, index) for index in range(len(config.down_sample_rates))]
        self._last_activation = build_activation(weights, config.activation, "post_activation")
        channels = config.base_channels * 2 ** len(self._stages)
        self._last_conv = NanoConv(weights, "post_conv", (config.encoded_dim, channels, config.out_kernel_size))

    def cut(self, blocks: Iterable[Samples]) -> Iterator[PackChunk]:
        """Cut one clip into overlapping chunks.

        Each chunk has its samples, its length in frames, and the slice of those frames that gives the clip's tokens.
        """
        context_frames = encoder_context_frames(self._config)
        for window, kept_frames in context_windows(blocks, self.hop, CHUNK_FRAMES, context_frames):
            yield PackChunk(window, math.ceil(len(window) / self.hop), kept_frames)

    def latents(self, pack: list[PackChunk], state: CausalState) -> Tensor:
        """Return the latents [frames, width] of a pack. `state` is not used."""
        chunks = self._apply_conv(self._first_conv, self._copy_audio_to_device(pack))
        for stage in self._stages:
            chunks = stage(chunks) if self.packed else [stage.run_in_tiles(chunk) for chunk in chunks]
        return torch.cat(self._apply_conv(self._last_conv, chunks, before=self._last_activation))

    def _copy_audio_to_device(self, pack: list[PackChunk]) -> list[Tensor]:
        """Return each chunk's audio [samples, 1] on the device, padded with zeros to whole frames.

        The chunks are first gathered in one host buffer, so that a single transfer copies them all.
        """
        padded_lengths = [chunk.frames * self.hop for chunk in pack]
        buffer = allocate_host_buffer(sum(padded_lengths), self.device)
        audio = buffer.numpy()
        start = 0
        for chunk, padded_length in zip(pack, padded_lengths, strict=True):
            audio_end = start + len(chunk.samples)
            audio[start:audio_end] = chunk.samples
            audio[audio_end : start + padded_length] = 0
            start += padded_length
        return list(copy_to_device(buffer, self.device)[:, None].split(padded_lengths))

    def _apply_conv(self, conv: NanoConv, chunks: list[Tensor], before: Activation | None = None) -> list[Tensor]:
        """Apply the activation `before` and one convolution to each of the chunks, in a single call."""
        joined = JoinedChunks(chunks, conv.padding, self._config.pad_mode)
        return joined.split(conv(joined.x, joined, before=before))

    def quantize(self, latents: Tensor) -> Tensor:
        """Turn latents [frames, width] into tokens [frames, codebooks] by finite scalar quantization.

        Each codebook has a few latent values. Value i is bounded by tanh and rounded to a *digit* from 0 to
        `levels[i] - 1`. The token is the mixed-radix number with those digits, the first digit being the lowest.
        """
        levels = self._fsq_levels
        latents = latents.view(len(latents), -1, len(levels))[:, : self._codebooks]  # [frames, codebooks, digits]
        scale = (levels - 1) / 2 * (1 - self._fsq_eps)
        offset = torch.where(levels % 2 == 0, 0.5, 0)  # An even number of levels is not symmetric around zero.
        bounded = scale * (latents + (offset / scale).tan()).tanh() - offset
        digits = bounded.round().long() + levels // 2
        place_values = levels.cumprod(0) // levels  # For example, the levels [8, 5, 5] give [1, 8, 40].
        return torch.sum(digits * place_values, dim=2)
