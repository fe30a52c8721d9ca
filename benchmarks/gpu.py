"""Mimi, NanoCodec and SNAC on a GPU: speed against two plain ways on the same card, and agreement with float32 on CPU.

Usage, in a checkout, with only torch, transformers, NumPy, safetensors and snac: python -m benchmarks.gpu
It makes its own seeded weights and audio, and exits with 1 if a check of the tokens fails.
`--flow HOURS` also takes that much audio from files to a published version, and needs all of audiotok.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import MimiModel

from audiotok.models.networks import nano_encoder
from audiotok.models.networks.kernel_selection import build_fastest
from audiotok.models.networks.mimi import encoder as mimi
from audiotok.models.networks.packs import check_fused_encoder
from audiotok.models.networks.snac import encoder as snac
from audiotok.models.networks.weights import Weights
from benchmarks.racing import race
from tests.support import snacs
from tests.support.nemo import LEVELS, seeded_nano
from tests.support.references import agreement, mimi_tokens
from tests.support.seeded import TINY_MIMI, babble, save_mimi

CODEBOOKS = 8
BATCH_SECONDS = 240  # of a padded batch


@dataclass
class Model:
    name: str
    rate: int
    hop: int
    readers: dict
    build: Callable  # our encoder, from its weights
    load: Callable  # the plain model, afresh: transformers' Mimi keeps its codebooks on the device of its first call
    loop: Callable  # from the plain model and some clips to their tokens
    batch: Callable  # from the plain model and [clips, samples] to [clips, frames, codebooks]


def seeded_models(folder, narrow):
    save_mimi(folder, **TINY_MIMI if narrow else {})
    config = MimiModel.config_class.from_pretrained(folder)
    yield Model(
        "Mimi",
        24_000,
        1920,
        {key: tensor.numpy for key, tensor in load_file(folder / "model.safetensors").items()},
        lambda weights: mimi.MimiEncoder(weights, config, CODEBOOKS),
        lambda: MimiModel.from_pretrained(folder).eval(),
        lambda plain, clips: mimi_tokens(plain, clips, CODEBOOKS),
        lambda plain, audio: plain.encode(audio[:, None], num_quantizers=CODEBOOKS).audio_codes.mT.cpu().numpy(),
    )
    width = 2 if narrow else 24
    _, archive, tensors = seeded_nano(base_channels=width)
    kernels = {"in_kernel_size": 7, "out_kernel_size": 7, "resblock_kernel_sizes": [3, 7, 11]}
    usual = {"resblock_dilation_sizes": [1, 3, 5], "activation": "lrelu", "pad_mode": "reflect"}
    settings = SimpleNamespace(**archive["audio_encoder"], **kernels, **usual)
    yield Model(
        "NanoCodec",
        22_050,
        1764,
        {key: tensor.numpy for key, tensor in tensors.items()},
        lambda weights: nano_encoder.NanoEncoder(weights, settings, SimpleNamespace(levels=LEVELS, eps=1e-3), 4),
        lambda: seeded_nano(base_channels=width)[0],
        lambda plain, clips: list(map(plain.tokens, clips)),
        lambda plain, audio: plain.tokens(audio),
    )
    if not find_spec("snac"):
        print("Leaving out SNAC, whose baseline needs: pip install snac")
        return
    load = partial(snacs.save_snac, folder / "snac", **snacs.NARROW if narrow else {})
    sizes = SimpleNamespace(**snacs.FULL_SIZE[24])
    slots = [(0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (2, 2), (2, 3)]
    yield Model(
        "SNAC",
        24_000,
        2048,
        {key: tensor.numpy for key, tensor in load().state_dict().items()},
        lambda weights: snac.SnacEncoder(weights, sizes, slots),
        load,
        snacs.snac_tokens,
        lambda plain, audio: snacs.in_frames(plain.encode(audio[:, None])),
    )


def mixed_clips(count, rate):
    rng, audio = np.random.default_rng(0), babble(60, rate).numpy()
    lengths = (rng.lognormal(np.log(6), 0.6, count).clip(0.5, 30) * rate).astype(int)
    return [
        audio[start : start + length]
        for start, length in zip(rng.integers(30 * rate, size=count), lengths, strict=True)
    ]


@torch.inference_mode()
def in_padded_batches(model, plain, clips, device):
    """Sorted by length, as a careful script would. The padding changes each shorter clip's last frames."""
    waiting, tokens = sorted(range(len(clips)), key=lambda at: -len(clips[at])), {}
    while waiting:
        count = max(BATCH_SECONDS * model.rate // len(clips[waiting[0]]), 1)
        batch, waiting = waiting[:count], waiting[count:]
        audio = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(clips[at]) for at in batch], batch_first=True)
        for at, padded in zip(batch, model.batch(plain, audio.to(device)), strict=True):
            tokens[at] = padded[: -(-len(clips[at]) // model.hop)]
    return [tokens[at] for at in range(len(clips))]


def encoding(encoder):
    return lambda clips: list(encoder.encode([clip] for clip in clips))


def compare(model, given):
    def build(fused, precision="float32"):
        return model.build(Weights(model.name, model.readers, given.device, precision, packed=True, fused=fused))

    clips = mixed_clips(given.clips, model.rate)
    checked, seconds = clips[: given.checked], sum(map(len, clips)) / model.rate
    on_cpu, plain = model.loop(model.load(), checked), model.load().to(given.device)
    default, warnings = build_fastest(model.name, given.device, build, check_fused_encoder)
    encoders = {"ours": default} | {f"plain path, {it}": build(False, it) for it in given.precisions}
    times, tokens = race(
        [clips],
        loop=lambda clips: model.loop(plain, clips),
        batches=lambda clips: in_padded_batches(model, plain, clips, given.device),
        **{name: encoding(encoder) for name, encoder in encoders.items()},
    )
    print(f"{model.name}, {len(clips)} clips, {seconds:.0f} s.", *warnings)
    passed = not warnings
    for name, time in times.items():
        ours, steadiness = tokens[name][: len(checked)], ""
        equal = agreement(ours, on_cpu)
        if encoder := encoders.get(name):
            alone = [encoding(encoder)([clip])[0] for clip in checked]
            encoder.pack_frames //= 4
            steady = agreement(ours, alone) == agreement(ours, encoding(encoder)(checked)) == 1
            steadiness = f" Identical alone and in smaller packs: {steady}."
            passed &= steady and (equal >= 0.999 or name.endswith("16"))
        print(
            f"  {name}: {seconds / time:.0f}x real time, {times['loop'] / time:.2f}x the loop, "
            f"{times['batches'] / time:.2f}x padded batches. {equal:.3%} of tokens equal float32 on CPU.{steadiness}"
        )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--checked", type=int, default=30, help="how many of the clips the CPU encodes too")
    parser.add_argument("--precisions", nargs="*", default=["float32", "float16"], help="of the plain path")
    parser.add_argument("--narrow", action="store_true", help="tiny models, to try the command itself")
    parser.add_argument("--flow", type=float, metavar="HOURS", help="100 is enough for an H100")
    given = parser.parse_args()
    if given.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To run the same code on the CPU: --device cpu --narrow --clips 8")
    print(torch.cuda.get_device_name(given.device) if given.device.startswith("cuda") else given.device)
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [compare(model, given) for model in seeded_models(Path(scratch, "mimi"), given.narrow)]
        if given.flow:
            from benchmarks.feed import whole_flow

            torch.cuda.empty_cache()
            whole_flow(Path(scratch), {"model": f"{scratch}/mimi", "codebooks": CODEBOOKS}, given.flow, given.device)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
