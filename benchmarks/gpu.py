"""Mimi and NanoCodec on a GPU: speed against the per-clip loop on the same card, and agreement with float32 on CPU.

Usage, in a checkout, with only torch, transformers, NumPy and safetensors: python -m benchmarks.gpu
It makes its own seeded weights and audio, and exits with 1 if a check of the tokens fails.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import MimiModel

from audiotok.encoders import nano
from audiotok.encoders.layers import Weights
from audiotok.encoders.mimi import encoder as mimi
from benchmarks.racing import race
from tests.nemo import LEVELS, seeded_nano
from tests.references import agreement, mimi_tokens
from tests.seeded import TINY_MIMI, babble, save_mimi

CODEBOOKS = 8


def mixed_clips(count, rate):
    rng, audio = np.random.default_rng(0), babble(60, rate).numpy()
    lengths = (rng.lognormal(np.log(6), 0.6, count).clip(0.5, 30) * rate).astype(int)
    return [
        audio[start : start + length]
        for start, length in zip(rng.integers(30 * rate, size=count), lengths, strict=True)
    ]


def compare(name, model, tokens_of, tensors, build, rate, given):
    def packed(precision):
        readers = {key: tensor.numpy for key, tensor in tensors.items()}
        encoder = build(Weights(name, readers, given.device, precision, packed=True))
        return encoder, lambda clips: list(encoder.encode([clip] for clip in clips))

    clips = mixed_clips(given.clips, rate)
    checked, seconds = clips[: given.checked], sum(map(len, clips)) / rate
    on_cpu = tokens_of(checked)
    model.to(given.device)
    encoders = {precision: packed(precision) for precision in given.precisions}
    times, tokens = race([clips], loop=tokens_of, **{precision: work for precision, (_, work) in encoders.items()})
    print(f"{name}, {len(clips)} clips, {seconds:.0f} s. The per-clip loop: {seconds / times['loop']:.0f}x real time.")
    passed = True
    for precision, (encoder, work) in encoders.items():
        ours = tokens[precision][: len(checked)]
        alone = [work([clip])[0] for clip in checked]
        encoder.pack_frames //= 4
        equal, steady = agreement(ours, on_cpu), agreement(ours, alone) == agreement(ours, work(checked)) == 1
        print(
            f"  {precision}: {seconds / times[precision]:.0f}x real time, {times['loop'] / times[precision]:.2f}x the "
            f"loop. {equal:.3%} of tokens equal float32 on CPU. Identical alone and in smaller packs: {steady}."
        )
        passed &= steady and (equal >= 0.999 or precision != "float32")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--checked", type=int, default=30, help="how many of the clips the CPU encodes too")
    parser.add_argument("--precisions", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--narrow", action="store_true", help="tiny models, to try the command itself")
    given = parser.parse_args()
    if given.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To run the same code on the CPU: --device cpu --narrow --clips 8")
    print(torch.cuda.get_device_name(given.device) if given.device.startswith("cuda") else given.device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_mimi(Path(scratch), **TINY_MIMI if given.narrow else {})
        model = MimiModel.from_pretrained(folder).eval()
        passed = compare(
            "Mimi",
            model,
            lambda clips: mimi_tokens(model, clips, CODEBOOKS),
            load_file(folder / "model.safetensors"),
            lambda weights: mimi.Encoder(weights, model.config, CODEBOOKS),
            24_000,
            given,
        )
    plain, config, tensors = seeded_nano(base_channels=2 if given.narrow else 24)
    kernels = {"in_kernel_size": 7, "out_kernel_size": 7, "resblock_kernel_sizes": [3, 7, 11]}
    usual = {"resblock_dilation_sizes": [1, 3, 5], "activation": "lrelu", "pad_mode": "reflect"}
    settings, quantizer = (
        SimpleNamespace(**config["audio_encoder"], **kernels, **usual),
        SimpleNamespace(levels=LEVELS, eps=1e-3),
    )
    passed &= compare(
        "NanoCodec",
        plain,
        lambda clips: list(map(plain.tokens, clips)),
        tensors,
        lambda weights: nano.Encoder(weights, settings, quantizer, 4),
        22_050,
        given,
    )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
