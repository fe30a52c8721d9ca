"""Measure Mimi, NanoCodec and SNAC on a GPU, and check their tokens against float32 tokens from the CPU.

There are two baselines on the same GPU: the reference model on one clip at a time, and on padded batches. The command
generates its own seeded weights and audio, and exits with status 1 if a check of the tokens fails.

Usage, in a checkout: python -m benchmarks.gpu
It needs only torch, transformers, NumPy, safetensors, snac and lazy_loader (which the audiotok package imports).
`--flow HOURS` also runs that much audio from files to a published version, which needs a full install of audiotok.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import MimiModel

from audiotok.models.networks.kernel_selection import build_fastest
from audiotok.models.networks.mimi.encoder import MimiEncoder
from audiotok.models.networks.nano_encoder import NanoEncoder
from audiotok.models.networks.packs import ChunkedEncoder, check_fused_encoder
from audiotok.models.networks.snac.encoder import SnacEncoder
from audiotok.models.networks.weights import Weights
from benchmarks.timing import time_methods
from tests.support import snacs
from tests.support.nemo import LEVELS, seeded_nano
from tests.support.references import agreement, mimi_tokens
from tests.support.seeded import TINY_MIMI, babble, save_mimi

CODEBOOKS = 8
BATCH_SECONDS = 240  # the audio in one padded batch, including the padding
MIN_AGREEMENT = 0.999  # the fraction of float32 tokens that must equal those from the CPU


@dataclass
class CodecUnderTest:
    """A codec with seeded weights: audiotok's encoder, and the reference model to compare it with."""

    name: str
    rate_hz: int
    samples_per_frame: int
    weight_readers: dict[str, Callable[[], Any]]
    build_encoder: Callable[[Weights], ChunkedEncoder]
    # Each device needs a new reference model: transformers' Mimi keeps its codebooks on the device of its first call.
    load_reference: Callable[[], Any]
    # These two take the reference model first.
    encode_one_by_one: Callable[[Any, list[np.ndarray]], list[np.ndarray]]
    encode_batch: Callable[[Any, torch.Tensor], np.ndarray]  # [clips, samples] -> [clips, frames, codebooks]


def weight_readers(tensors: dict[str, torch.Tensor]) -> dict[str, Callable[[], Any]]:
    """Return the tensors in the form that `Weights` takes: for each name, a function that returns an array."""
    return {name: tensor.numpy for name, tensor in tensors.items()}


def make_mimi(folder: Path, narrow: bool) -> CodecUnderTest:
    sizes = TINY_MIMI if narrow else {}
    save_mimi(folder, **sizes)
    config = MimiModel.config_class.from_pretrained(folder)

    def encode_batch(reference: Any, audio: torch.Tensor) -> np.ndarray:
        return reference.encode(audio[:, None], num_quantizers=CODEBOOKS).audio_codes.mT.cpu().numpy()

    return CodecUnderTest(
        name="Mimi",
        rate_hz=24_000,
        samples_per_frame=1920,
        weight_readers=weight_readers(load_file(folder / "model.safetensors")),
        build_encoder=lambda weights: MimiEncoder(weights, config, CODEBOOKS),
        load_reference=lambda: MimiModel.from_pretrained(folder).eval(),
        encode_one_by_one=lambda reference, clips: mimi_tokens(reference, clips, CODEBOOKS),
        encode_batch=encode_batch,
    )


def make_nanocodec(narrow: bool) -> CodecUnderTest:
    base_channels = 2 if narrow else 24
    _, archive_config, tensors = seeded_nano(base_channels=base_channels)
    config = SimpleNamespace(
        **archive_config["audio_encoder"],
        in_kernel_size=7,
        out_kernel_size=7,
        resblock_kernel_sizes=[3, 7, 11],
        resblock_dilation_sizes=[1, 3, 5],
        activation="lrelu",
        pad_mode="reflect",
    )
    quantizer = SimpleNamespace(levels=LEVELS, eps=1e-3)
    return CodecUnderTest(
        name="NanoCodec",
        rate_hz=22_050,
        samples_per_frame=1764,
        weight_readers=weight_readers(tensors),
        build_encoder=lambda weights: NanoEncoder(weights, config, quantizer, codebooks=4),
        load_reference=lambda: seeded_nano(base_channels=base_channels)[0],
        encode_one_by_one=lambda reference, clips: [reference.tokens(clip) for clip in clips],
        encode_batch=lambda reference, audio: reference.tokens(audio),
    )


def make_snac(folder: Path, narrow: bool) -> CodecUnderTest:
    sizes = snacs.NARROW if narrow else {}
    load_reference = partial(snacs.save_snac, folder, **sizes)
    config = SimpleNamespace(**snacs.FULL_SIZE[24])
    slots = [(0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (2, 2), (2, 3)]  # (level, index) of each token in a frame
    return CodecUnderTest(
        name="SNAC",
        rate_hz=24_000,
        samples_per_frame=2048,
        weight_readers=weight_readers(load_reference().state_dict()),
        build_encoder=lambda weights: SnacEncoder(weights, config, slots),
        load_reference=load_reference,
        encode_one_by_one=snacs.snac_tokens,
        encode_batch=lambda reference, audio: snacs.in_frames(reference.encode(audio[:, None])),
    )


def seeded_codecs(folder: Path, narrow: bool) -> Iterator[CodecUnderTest]:
    """Yield the three codecs, at full size or, with `narrow`, tiny. Mimi's files are saved in `folder`."""
    yield make_mimi(folder, narrow)
    yield make_nanocodec(narrow)
    if find_spec("snac"):
        yield make_snac(folder / "snac", narrow)
    else:
        print("Leaving out SNAC, whose baseline needs: pip install snac")


def make_clips(count: int, rate_hz: int) -> list[np.ndarray]:
    """Return synthetic clips of 0.5 to 30 s, with a median length of 6 s."""
    rng = np.random.default_rng(0)
    audio = babble(60, rate_hz).numpy()
    seconds = rng.lognormal(np.log(6), 0.6, count).clip(0.5, 30)
    lengths = (seconds * rate_hz).astype(int)
    starts = rng.integers(30 * rate_hz, size=count)
    return [audio[start : start + length] for start, length in zip(starts, lengths, strict=True)]


@torch.inference_mode()
def encode_in_padded_batches(
    codec: CodecUnderTest, reference: Any, clips: list[np.ndarray], device: str
) -> list[np.ndarray]:
    """Encode the clips in batches of similar length. The padding changes the last frames of each shorter clip."""
    remaining = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
    tokens = {}
    while remaining:
        longest = len(clips[remaining[0]])
        batch_size = max(BATCH_SECONDS * codec.rate_hz // longest, 1)
        batch = remaining[:batch_size]
        remaining = remaining[batch_size:]
        audio = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(clips[index]) for index in batch], batch_first=True)
        for index, padded in zip(batch, codec.encode_batch(reference, audio.to(device)), strict=True):
            frames = -(-len(clips[index]) // codec.samples_per_frame)  # rounded up
            tokens[index] = padded[:frames]
    return [tokens[index] for index in range(len(clips))]


def encode(encoder: ChunkedEncoder, clips: list[np.ndarray]) -> list[Any]:
    return list(encoder.encode([clip] for clip in clips))


def is_batch_invariant(encoder: ChunkedEncoder, clips: list[np.ndarray], tokens: list[np.ndarray]) -> bool:
    """Return True if the clips give the same `tokens` alone and in smaller packs. This shrinks the encoder's packs.

    A pack holds the chunks of audio that audiotok encodes together.
    """
    alone = [encode(encoder, [clip])[0] for clip in clips]
    encoder.pack_frames //= 4
    in_smaller_packs = encode(encoder, clips)
    return bool(agreement(tokens, alone) == agreement(tokens, in_smaller_packs) == 1)


def compare(codec: CodecUnderTest, args: argparse.Namespace) -> bool:
    """Print each method's speed and its agreement with the CPU. Return True if audiotok's encoders pass the checks."""

    def build(fused: bool, precision: str = "float32") -> ChunkedEncoder:
        weights = Weights(codec.name, codec.weight_readers, args.device, precision, packed=True, fused=fused)
        return codec.build_encoder(weights)

    clips = make_clips(args.clips, codec.rate_hz)
    checked_clips = clips[: args.checked]
    audio_seconds = sum(map(len, clips)) / codec.rate_hz
    cpu_tokens = codec.encode_one_by_one(codec.load_reference(), checked_clips)
    reference = codec.load_reference().to(args.device)
    fastest, warnings = build_fastest(codec.name, args.device, build, check_fused_encoder)
    encoders = {"ours": fastest}
    for precision in args.precisions:
        encoders[f"plain path, {precision}"] = build(fused=False, precision=precision)
    times, tokens = time_methods(
        [clips],
        loop=partial(codec.encode_one_by_one, reference),
        batches=partial(encode_in_padded_batches, codec, reference, device=args.device),
        **{name: partial(encode, encoder) for name, encoder in encoders.items()},
    )

    print(f"{codec.name}, {len(clips)} clips, {audio_seconds:.0f} s.", *warnings)
    passed = not warnings
    for name, seconds in times.items():
        checked_tokens = tokens[name][: len(checked_clips)]
        equal_fraction = agreement(checked_tokens, cpu_tokens)
        message = (
            f"  {name}: {audio_seconds / seconds:.0f}x real time, {times['loop'] / seconds:.2f}x the loop, "
            f"{times['batches'] / seconds:.2f}x padded batches. {equal_fraction:.3%} of tokens equal float32 on CPU."
        )
        if name in encoders:
            is_invariant = is_batch_invariant(encoders[name], checked_clips, checked_tokens)
            message += f" Identical alone and in smaller packs: {is_invariant}."
            is_half_precision = name.endswith("16")
            passed &= is_invariant and (equal_fraction >= MIN_AGREEMENT or is_half_precision)
        print(message)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--checked", type=int, default=30, help="how many of the clips the CPU also encodes")
    parser.add_argument(
        "--precisions", nargs="*", default=["float32", "float16"], help="precisions to measure without Triton kernels"
    )
    parser.add_argument("--narrow", action="store_true", help="use tiny models, to test the command itself")
    parser.add_argument("--flow", type=float, metavar="HOURS", help="also time the flow; 100 is enough for an H100")
    args = parser.parse_args()
    uses_gpu = args.device.startswith("cuda")
    if uses_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To run the same code on the CPU: --device cpu --narrow --clips 8")
    print(torch.cuda.get_device_name(args.device) if uses_gpu else args.device)
    with tempfile.TemporaryDirectory() as scratch:
        mimi_folder = Path(scratch, "mimi")
        passed = [compare(codec, args) for codec in seeded_codecs(mimi_folder, args.narrow)]
        if args.flow:
            from benchmarks.feed import measure_whole_flow  # this needs a full install

            torch.cuda.empty_cache()
            settings = {"model": str(mimi_folder), "codebooks": CODEBOOKS}
            measure_whole_flow(Path(scratch), settings, args.flow, args.device)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
