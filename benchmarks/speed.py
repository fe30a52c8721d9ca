"""Compare each stage with its baseline, on the same real clips and cores, in one run.

Usage: python -m benchmarks.speed FOLDER [FOLDER ...] [--only mel mimi precision nano snac clap]
Each folder has a metadata.csv with the column file_name, and either text or label. Mimi's second baseline is Kyutai's
encoder. Its pinned versions differ from audiotok's, so install it with:
pip install --no-deps moshi einops sentencepiece sphn
"""

import argparse
import csv
import os
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

import audiotok
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.model_files import ModelUnavailable
from audiotok.models.networks.conv import PlainConv
from benchmarks.timing import split_into_batches, time_methods
from tests.support import snacs
from tests.support.nemo import seeded_nano, write_archive
from tests.support.references import agreement, diffusers_mel, mimi_tokens
from tests.support.seeded import save_mimi

CODEBOOKS = 8
CORES = torch.get_num_threads()
MIMI_RATE_HZ = 24_000
LONG_FILE_RATE_HZ = 44_100

Rows = list[tuple[Path, str]]  # each clip's audio file and caption
Clips = list[np.ndarray]


def read_metadata(folders: list[Path]) -> Rows:
    rows = []
    for folder in folders:
        with (folder / "metadata.csv").open(encoding="utf-8") as table:
            rows += [(folder / row["file_name"], row.get("text") or row["label"]) for row in csv.DictReader(table)]
    return rows


def try_download(model: str) -> Path | None:
    """Return the local folder of a model from the hub, or None if the model is not available."""
    try:
        return find_checkpoint(model).folder()
    except (ModelUnavailable, ConnectionError):
        print(f"The hub does not serve {model} here.")
        return None


def mimi_folder(scratch: Path) -> Path:
    """Return a folder with Mimi's published weights if they are available, and with seeded weights otherwise."""
    return try_download("kyutai/mimi") or save_mimi(scratch / "mimi")


def decode_clips(rows: Rows, rate_hz: int) -> tuple[Clips, float]:
    """Return the clips' samples, and their total length in seconds."""
    clips = [audiotok.read_audio(path, rate_hz)[0] for path, _ in rows]
    return clips, sum(map(len, clips)) / rate_hz


def peak_gflops() -> float:
    """Return the best speed of a float32 matmul with the current threads, by either oneDNN or torch's own library."""
    size = 1536
    matrix = torch.randn(size, size)
    timings = []
    for matmul in (PlainConv(matrix), matrix.matmul):
        timings += timeit.repeat(partial(matmul, matrix), number=1, repeat=20)
    return 2 * size**3 / min(timings) / 1e9


def measure_mel(rows: Rows, scratch: Path) -> None:
    """Compare mel images with diffusers' `Mel`, on the clips and on long files at 44.1 kHz that are made of them."""
    compare_mel("the clips", [path for path, _ in rows] * 3)
    clips, _ = decode_clips(rows[::8], LONG_FILE_RATE_HZ)
    for seconds in (30, 180):
        for suffix in ("wav", "flac"):
            path = scratch / f"long.{suffix}"
            soundfile.write(path, np.resize(np.concatenate(clips), seconds * LONG_FILE_RATE_HZ), LONG_FILE_RATE_HZ)
            compare_mel(f"a {suffix} file of {seconds} s", [path] * 60)


def compare_mel(title: str, paths: list[Path]) -> None:
    baseline = diffusers_mel()
    with threadpool_limits(1):
        times, images = time_methods(
            split_into_batches(paths, 20),
            theirs=lambda batch: [baseline(path) for path in batch],
            ours=lambda batch: [audiotok.mel_image(path) for path in batch],
        )
    image_pairs = zip(images["theirs"], images["ours"], strict=True)
    max_error = max(np.abs(theirs.astype(int) - ours).max() for theirs, ours in image_pairs)
    print(
        f"mel, {title}, 1 core: diffusers {len(paths) / times['theirs']:.0f} a second, ours "
        f"{len(paths) / times['ours']:.0f}: {times['theirs'] / times['ours']:.2f}x. "
        f"{agreement(images['theirs'], images['ours']):.4%} of bytes equal, none off by more than {max_error}."
    )


def encode_on_cores(cores: int, encode: Callable[[Clips], list[Any]], clips: Clips) -> list[Any]:
    torch.set_num_threads(cores)
    return encode(clips)


def mimi_gflop_per_second(model: transformers.MimiModel) -> float:
    """Return the GFLOP that transformers' Mimi needs for one second of audio."""
    seconds = 10
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.encode(torch.zeros(1, 1, seconds * MIMI_RATE_HZ), num_quantizers=CODEBOOKS)
    return counter.get_total_flops() / (seconds * 1e9)


def measure_mimi(rows: Rows, scratch: Path) -> None:
    """Compare Mimi with transformers' and Kyutai's encoders, on one core and on all cores."""
    os.environ["NO_TORCH_COMPILE"] = "1"
    from moshi.models import loaders

    clips, seconds = decode_clips(rows[::4], MIMI_RATE_HZ)
    folder = mimi_folder(scratch)
    model = transformers.MimiModel.from_pretrained(folder).eval()
    codec = audiotok.load_codec(folder, CODEBOOKS)
    kyutai = loaders.get_mimi(None, num_codebooks=CODEBOOKS)  # random weights take the same time as real ones

    @torch.inference_mode()
    def encode_with_moshi(batch: Clips) -> list[torch.Tensor]:
        return [kyutai.encode(torch.tensor(clip)[None, None]) for clip in batch]

    encoders: dict[str, Callable[[Clips], list[Any]]] = {
        "transformers": lambda batch: mimi_tokens(model, batch, CODEBOOKS),
        "moshi": encode_with_moshi,
        "ours": codec.encode,
    }
    core_counts = sorted({1, CORES})
    methods = {}
    for cores in core_counts:
        for name, encode in encoders.items():
            methods[f"{name} {cores}"] = partial(encode_on_cores, cores, encode)
    times, tokens = time_methods(split_into_batches(clips, 16 * CORES), **methods)

    for cores in core_counts:
        speeds = {name: seconds / times[f"{name} {cores}"] for name in encoders}
        listed_speeds = ", ".join(f"{name} {speed:.1f}x" for name, speed in speeds.items())
        ratio = speeds["ours"] / max(speeds["transformers"], speeds["moshi"])
        scaling = times["ours 1"] / times[f"ours {cores}"]
        equal_fraction = agreement(tokens[f"ours {cores}"], tokens["transformers 1"])
        print(
            f"Mimi, {len(clips)} clips, {seconds:.0f} s, {cores} cores: {listed_speeds} real time: "
            f"{ratio:.2f}x the faster, and {scaling:.2f}x one core. {equal_fraction:.4%} of tokens equal."
        )

    torch.set_num_threads(1)
    gflop = mimi_gflop_per_second(model)
    peak = peak_gflops()
    effective_gflops = gflop * seconds / times["ours 1"]
    tokens_alone = [codec.encode([clip])[0] for clip in clips[:8]]
    is_batch_invariant = agreement(tokens_alone, tokens[f"ours {CORES}"][:8]) == 1
    print(
        f"A second of audio is {gflop:.2f} GFLOP by direct arithmetic, so one core does as if {effective_gflops:.0f} "
        f"GFLOP/s: {effective_gflops / peak:.0%} of its peak of {peak:.0f}. "
        f"Identical alone and in a batch: {is_batch_invariant}."
    )


def measure_precision(rows: Rows, scratch: Path) -> None:
    """Measure how many of Mimi's tokens in half precision equal its float32 tokens."""
    clips, seconds = decode_clips(rows[::16], MIMI_RATE_HZ)
    folder = mimi_folder(scratch)
    torch.set_num_threads(CORES)
    float32_tokens = audiotok.load_codec(folder, CODEBOOKS).encode(clips)
    for precision in ("float16", "bfloat16"):
        tokens = audiotok.load_codec(folder, CODEBOOKS, precision=precision).encode(clips)
        print(f"Mimi, {precision}, {seconds:.0f} s: {agreement(tokens, float32_tokens):.2%} of tokens equal float32's.")


def measure_nanocodec(rows: Rows, scratch: Path) -> None:
    """Compare NanoCodec with a plain PyTorch implementation, at full size with seeded weights."""
    baseline, config, tensors = seeded_nano(base_channels=24)
    codec = audiotok.load_codec(write_archive(scratch / "full.nemo", config, tensors))
    clips, seconds = decode_clips(rows[::16], 22_050)
    torch.set_num_threads(1)
    times, tokens = time_methods(
        split_into_batches(clips, 4),
        theirs=lambda batch: [baseline.tokens(clip) for clip in batch],
        ours=codec.encode,
    )
    print(
        f"NanoCodec, seeded, {len(clips)} clips, {seconds:.0f} s, 1 core: plain {seconds / times['theirs']:.2f}x real "
        f"time, ours {seconds / times['ours']:.2f}x: {times['theirs'] / times['ours']:.2f}x. "
        f"{agreement(tokens['theirs'], tokens['ours']):.4%} of tokens equal."
    )


def measure_snac(rows: Rows, scratch: Path) -> None:
    """Compare SNAC with the `snac` package at each sample rate, at full size with seeded weights."""
    for khz in snacs.FULL_SIZE:
        folder = scratch / str(khz)
        baseline = snacs.save_snac(folder, khz)
        codec = audiotok.load_codec(folder)
        clips, seconds = decode_clips(rows[::32], codec.geometry.sample_rate_hz)
        torch.set_num_threads(1)
        times, tokens = time_methods(
            split_into_batches(clips, 4), theirs=partial(snacs.snac_tokens, baseline), ours=codec.encode
        )
        equal_fraction = agreement(tokens["theirs"], tokens["ours"])
        distinct_codes = len(np.unique(np.concatenate(tokens["ours"])))
        print(
            f"SNAC at {khz} kHz, seeded, {len(clips)} clips, {seconds:.0f} s, 1 core: the makers' "
            f"{seconds / times['theirs']:.2f}x real time, ours {seconds / times['ours']:.2f}x: "
            f"{times['theirs'] / times['ours']:.2f}x. {equal_fraction:.4%} of tokens equal, and "
            f"{distinct_codes} codes occur."
        )


def clap_folder(scratch: Path) -> Path:
    """Return a folder with CLAP. If it is not available, build one whose text encoder has RoBERTa's weights."""
    if folder := try_download("laion/clap-htsat-unfused"):
        return folder
    print("Using ClapModel with the weights of roberta-base as its text tower.")
    roberta = try_download("FacebookAI/roberta-base")
    folder = scratch / "clap"
    model = transformers.ClapModel(transformers.ClapConfig(text_config={"layer_norm_eps": 1e-5}))
    model.text_model.load_state_dict(transformers.RobertaModel.from_pretrained(roberta).state_dict(), strict=False)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(roberta).save_pretrained(folder)
    return folder


def measure_clap(rows: Rows, scratch: Path) -> None:
    """Compare text embeddings with transformers, which pads every caption to 32 tokens."""
    folder = clap_folder(scratch)
    model = transformers.ClapModel.from_pretrained(folder).eval()
    embedder = audiotok.load_embedder(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def embed_padded(captions: list[str]) -> list[np.ndarray]:
        hidden_states = []
        for batch in split_into_batches(captions, 32):
            tokens = tokenizer(batch, max_length=32, padding="max_length", truncation=True, return_tensors="pt")
            output = model.text_model(**tokens)
            model.text_projection(output.pooler_output)  # audiotok computes this too, so it must be timed
            hidden_states += list(output.last_hidden_state.numpy())
        return hidden_states

    torch.set_num_threads(1)
    captions = [caption for _, caption in rows]
    times, hidden_states = time_methods(
        split_into_batches(captions, 512),
        theirs=embed_padded,
        ours=lambda batch: list(embedder.encode_text(batch)[0]),
    )
    mean_tokens = np.mean([embedder.count_tokens(caption) for caption in captions])
    is_close = np.allclose(hidden_states["ours"], hidden_states["theirs"], rtol=1e-3, atol=1e-4)
    print(
        f"CLAP text, {len(captions)} captions of {mean_tokens:.1f} tokens, "
        f"1 core: transformers {len(captions) / times['theirs']:.1f} a second, ours "
        f"{len(captions) / times['ours']:.1f}: {times['theirs'] / times['ours']:.2f}x. "
        f"Equal within float16: {is_close}."
    )


BENCHMARKS = {
    "mel": measure_mel,
    "mimi": measure_mimi,
    "precision": measure_precision,
    "nano": measure_nanocodec,
    "snac": measure_snac,
    "clap": measure_clap,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--captions", type=Path, help="a Clotho table; CLAP then uses its first 1024 captions")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            rows = read_metadata(args.folders)
            if name == "clap" and args.captions:
                with args.captions.open(encoding="utf-8") as table:
                    rows = [(Path(), row["caption_1"]) for row in csv.DictReader(table)][:1024]  # no audio is read
            BENCHMARKS[name](rows, Path(scratch))


if __name__ == "__main__":
    main()
