"""Build NanoCodec's encoder from plain torch modules with NeMo's names, and save it as a `.nemo` archive."""

import io
import json
import math
import tarfile
from itertools import product

import numpy as np
import torch
from torch import nn

from tests.support.seeded import babble

LEVELS = [9, 8, 8, 7]
MODULES = "nemo.collections.tts.modules.audio_codec_modules"


def group(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.ModuleList(member) if isinstance(member, list) else member)
    return module


class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, channels, 1) + 0.5)

    def forward(self, x):
        return x + torch.sin(self.alpha[0] * x) ** 2 / self.alpha[0]


class HalfSnake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.snake_act = Snake(channels // 2)

    def forward(self, x):
        first, second = x.chunk(2, dim=-2)
        return torch.cat([self.snake_act(first), nn.functional.leaky_relu(second, 0.01)], dim=-2)


ACTIVATIONS = {
    "lrelu": lambda _: nn.LeakyReLU(0.01),
    "elu": lambda _: nn.ELU(),
    "snake": Snake,
    "half_snake": HalfSnake,
}


class PlainEncoder(nn.Module):
    def __init__(self, down_sample_rates, base_channels=2, activation="lrelu", pad_mode="reflect", encoded_dim=16):
        super().__init__()

        def conv(inputs, outputs, taps, stride=1, dilation=1):
            padding = math.ceil(stride / 2) if stride > 1 else dilation * (taps - 1) // 2
            layer = nn.Conv1d(inputs, outputs, taps, stride, padding, dilation, padding_mode=pad_mode)
            nn.init.uniform_(layer.bias, -0.01, 0.01)
            layer = nn.utils.parametrizations.weight_norm(layer)
            nn.init.uniform_(layer.parametrizations.weight.original0, 0.6, 1.2)
            return group(conv=layer)

        def act(width):
            return group(activation=ACTIVATIONS[activation](width))

        def unit(width, taps, dilation):
            convs = {"input_conv": conv(width, width, taps, 1, dilation), "skip_conv": conv(width, width, taps)}
            return group(input_activation=act(width), skip_activation=act(width), **convs)

        *widths, last = [base_channels << stage for stage in range(len(down_sample_rates) + 1)]
        self.hop = math.prod(down_sample_rates)
        self.pre_conv, self.post_activation, self.post_conv = (
            conv(1, base_channels, 7),
            act(last),
            conv(last, encoded_dim, 7),
        )
        self.activations = nn.ModuleList(map(act, widths))
        self.res_layers = nn.ModuleList(
            group(res_blocks=[group(res_blocks=[unit(width, taps, it) for it in (1, 3, 5)]) for taps in (3, 7, 11)])
            for width in widths
        )
        self.down_sample_conv_layers = nn.ModuleList(
            conv(width, 2 * width, 2 * stride, stride) for width, stride in zip(widths, down_sample_rates, strict=True)
        )

    def forward(self, samples):
        """Encode one clip, or a batch."""
        x = self.pre_conv.conv(nn.functional.pad(samples, (0, -samples.shape[-1] % self.hop))[..., None, :])
        for layer, act, down in zip(self.res_layers, self.activations, self.down_sample_conv_layers, strict=True):
            outputs = []
            for branch in layer.res_blocks:
                y = x
                for it in branch.res_blocks:
                    y = y + it.skip_conv.conv(
                        it.skip_activation.activation(it.input_conv.conv(it.input_activation.activation(y)))
                    )
                outputs.append(y)
            x = down.conv(act.activation(sum(outputs) / 3))
        return self.post_conv.conv(self.post_activation.activation(x)).mT

    @torch.no_grad()
    def tokens(self, samples):
        latents = self(torch.as_tensor(samples).to(self.post_conv.conv.bias.device))
        latents = latents.double().cpu().numpy().reshape(*latents.shape[:-1], 4, len(LEVELS))
        digits = []
        for at, levels in enumerate(LEVELS):
            scale, offset = 0.999 * (levels - 1) / 2, 0.5 * (levels % 2 == 0)
            digits.append(np.round(scale * np.tanh(latents[..., at] + np.tan(offset / scale)) - offset) + levels // 2)
        return np.ravel_multi_index(np.array(digits, int), LEVELS, order="F")


def write_archive(path, config, weights, mode="w"):
    checkpoint = io.BytesIO()
    torch.save(weights, checkpoint)
    with tarfile.open(path, mode) as archive:
        for name, content in (
            ("model_config.yaml", json.dumps(config).encode()),
            ("model_weights.ckpt", checkpoint.getvalue()),
        ):
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@torch.no_grad()
def seeded_nano(**settings):
    """Return the plain encoder, and the config and weights of its archive."""
    torch.manual_seed(0)
    settings = {"down_sample_rates": [2, 3, 6, 7, 7], "base_channels": 2, "encoded_dim": 16} | settings
    encoder = PlainEncoder(**settings).eval()
    latents = encoder(babble(4, 22_050))  # centred and spread, so that the tokens vary
    encoder.post_conv.conv.parametrizations.weight.original0 /= latents.std(dim=0)[:, None, None]
    encoder.post_conv.conv.bias -= encoder(babble(4, 22_050)).mean(dim=0)
    config = {
        "sample_rate": 22_050,
        "samples_per_frame": encoder.hop,
        "audio_encoder": {"_target_": f"{MODULES}.HiFiGANEncoder", **settings},
        "vector_quantizer": {
            "_target_": f"{MODULES}.GroupFiniteScalarQuantizer",
            "num_groups": 4,
            "num_levels_per_group": LEVELS,
        },
    }
    return encoder, config, {f"audio_encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}


def decoder_weights(rates, width):
    """Return the config and seeded tensors of a CausalHiFiGANDecoder."""
    rng, tensors = np.random.default_rng(0), {}

    def conv(name, *shape, outputs=None):
        for part, size, low in (("weight_g", (shape[0], 1, 1), 0.3), ("weight_v", shape, -1)):
            tensors[f"{name}.conv.{part}"] = rng.uniform(low, 1, size)
        tensors[f"{name}.conv.bias"] = rng.uniform(-0.05, 0.05, outputs or shape[0])

    def snake(name, channels):
        tensors[f"{name}.activation.snake_act.alpha"] = rng.uniform(0.5, 1.5, (1, channels // 2, 1))

    config = {"_target_": f"{MODULES}.CausalHiFiGANDecoder", "input_dim": 16, "up_sample_rates": rates}
    config |= {"base_channels": width, "resblock_kernel_sizes": [3, 5], "resblock_dilation_sizes": [1, 3]}
    conv("pre_conv", width, 16, 7)
    for nth, rate in enumerate(rates):
        snake(f"activations.{nth}", width)
        conv(f"up_sample_conv_layers.{nth}", width, 1, 2 * rate, outputs=(width := width // 2))
        for (branch, taps), unit, part in product(enumerate((3, 5)), (0, 1), ("input", "skip")):
            snake((name := f"res_layers.{nth}.res_blocks.{branch}.res_blocks.{unit}.{part}") + "_activation", width)
            conv(f"{name}_conv", width, width, taps)
    snake("post_activation", width)
    conv("post_conv", 1, width, 3)
    weights = {f"audio_decoder.{name}": torch.tensor(it, dtype=torch.float32) for name, it in tensors.items()}
    return {"audio_decoder": config | {"activation": "half_snake"}}, weights


def save_nano(path):
    """Save an archive that has both an encoder and a decoder."""
    (_, config, weights), (more, its_weights) = seeded_nano(), decoder_weights([7, 7, 6, 3, 2], 64)
    return write_archive(path, config | more, weights | its_weights)
