"""Each stage against its baseline, on the same real clips and cores, in one run.

Usage: python -m benchmarks.speed FOLDER [FOLDER ...] [--only mel mimi precision nano snac clap]
Each folder has a metadata.csv with the columns file_name and text or label. Mimi's second baseline is Kyutai's encoder,
whose pins differ from ours: pip install --no-deps moshi einops sentencepiece sphn
"""

import argparse
import csv
import os
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

import audiotok
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.model_files import ModelUnavailable
from audiotok.models.networks.conv import PlainConv
from benchmarks.racing import in_groups, race
from tests.support import snacs
from tests.support.nemo import seeded_nano, write_archive
from tests.support.references import agreement, diffusers_mel, mimi_tokens
from tests.support.seeded import save_mimi

CODEBOOKS = 8
CORES = torch.get_num_threads()


def real_clips(folders):
    rows = []
    for folder in folders:
        with (folder / "metadata.csv").open(encoding="utf-8") as table:
            rows += [(folder / row["file_name"], row.get("text") or row["label"]) for row in csv.DictReader(table)]
    return rows


def served(model):
    try:
        return find_checkpoint(model).folder()
    except (ModelUnavailable, ConnectionError):
        print(f"The hub does not serve {model} here.")


def mimi_folder(scratch):
    return served("kyutai/mimi") or save_mimi(scratch / "mimi")


def decoded(rows, rate):
    clips = [audiotok.read_audio(path, rate)[0] for path, _ in rows]
    return clips, sum(map(len, clips)) / rate


def peak_gflops():
    """The best that one core's float32 matrix product does, by torch's own library or by oneDNN."""
    square = torch.randn(1536, 1536)
    ways = PlainConv(square), square.matmul
    return 2 * 1536**3 / min(min(timeit.repeat(lambda it=it: it(square), number=1, repeat=20)) for it in ways) / 1e9


def mel(rows, _scratch):
    image, paths = diffusers_mel(), [path for path, _ in rows] * 3
    with threadpool_limits(1):
        times, images = race(
            in_groups(paths, 20),
            theirs=lambda group: list(map(image, group)),
            ours=lambda group: list(map(audiotok.mel_image, group)),
        )
    worst = max(np.abs(a.astype(int) - b).max() for a, b in zip(*images.values(), strict=True))
    print(
        f"mel, {len(rows)} files, 1 core: diffusers {len(paths) / times['theirs']:.0f} a second, ours "
        f"{len(paths) / times['ours']:.0f}: {times['theirs'] / times['ours']:.2f}x. "
        f"{agreement(*images.values()):.4%} of bytes equal, none off by more than {worst}."
    )


def mimi(rows, scratch):
    os.environ["NO_TORCH_COMPILE"] = "1"
    from moshi.models import loaders

    (clips, seconds), folder = decoded(rows[::4], 24_000), mimi_folder(scratch)
    model, codec = transformers.MimiModel.from_pretrained(folder).eval(), audiotok.load_codec(folder, CODEBOOKS)
    kyutai = loaders.get_mimi(None, num_codebooks=CODEBOOKS)  # random weights, which cost the same

    def on_cores(cores, work):
        return lambda group: torch.set_num_threads(cores) or work(group)

    ways = {
        "transformers": lambda group: mimi_tokens(model, group, CODEBOOKS),
        "moshi": torch.inference_mode()(lambda group: [kyutai.encode(torch.tensor(it)[None, None]) for it in group]),
        "ours": codec.encode,
    }
    counts = sorted({1, CORES})
    times, tokens = race(
        in_groups(clips, 16 * CORES),
        **{f"{name} {n}": on_cores(n, work) for n in counts for name, work in ways.items()},
    )
    for n in counts:
        speeds = {name: seconds / times[f"{name} {n}"] for name in ways}
        print(
            f"Mimi, {len(clips)} clips, {seconds:.0f} s, {n} cores: "
            + ", ".join(f"{name} {speed:.1f}x" for name, speed in speeds.items())
            + f" real time: {speeds['ours'] / max(speeds['transformers'], speeds['moshi']):.2f}x the faster, and "
            f"{times['ours 1'] / times[f'ours {n}']:.2f}x one core. "
            f"{agreement(tokens[f'ours {n}'], tokens['transformers 1']):.4%} of tokens equal."
        )
    torch.set_num_threads(1)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.encode(torch.zeros(1, 1, 240_000), num_quantizers=CODEBOOKS)
    each, peak = counter.get_total_flops() / 1e10, peak_gflops()
    reached = each * seconds / times["ours 1"]
    alone = agreement([codec.encode([clip])[0] for clip in clips[:8]], tokens[f"ours {CORES}"][:8]) == 1
    print(
        f"A second of audio is {each:.2f} GFLOP by direct arithmetic, so one core does as if {reached:.0f} GFLOP/s: "
        f"{reached / peak:.0%} of its peak of {peak:.0f}. Identical alone and in a batch: {alone}."
    )


def precision(rows, scratch):
    (clips, seconds), folder = decoded(rows[::16], 24_000), mimi_folder(scratch)
    torch.set_num_threads(CORES)
    exact = audiotok.load_codec(folder, CODEBOOKS).encode(clips)
    for name in ("float16", "bfloat16"):
        tokens = audiotok.load_codec(folder, CODEBOOKS, precision=name).encode(clips)
        print(f"Mimi, {name}, {seconds:.0f} s: {agreement(tokens, exact):.2%} of tokens equal float32's.")


def nano(rows, scratch):
    plain, *archive = seeded_nano(base_channels=24)
    codec = audiotok.load_codec(write_archive(scratch / "full.nemo", *archive))
    clips, seconds = decoded(rows[::16], 22_050)
    torch.set_num_threads(1)
    times, tokens = race(in_groups(clips, 4), plain=lambda group: list(map(plain.tokens, group)), ours=codec.encode)
    print(
        f"NanoCodec, seeded, {len(clips)} clips, {seconds:.0f} s, 1 core: plain {seconds / times['plain']:.2f}x real "
        f"time, ours {seconds / times['ours']:.2f}x: {times['plain'] / times['ours']:.2f}x. "
        f"{agreement(*tokens.values()):.4%} of tokens equal."
    )


def snac(rows, scratch):
    for khz in snacs.FULL_SIZE:
        plain, codec = snacs.save_snac(scratch / str(khz), khz), audiotok.load_codec(scratch / str(khz))
        clips, seconds = decoded(rows[::32], codec.geometry.sample_rate_hz)
        torch.set_num_threads(1)
        times, tokens = race(in_groups(clips, 4), theirs=partial(snacs.snac_tokens, plain), ours=codec.encode)
        print(
            f"SNAC at {khz} kHz, seeded, {len(clips)} clips, {seconds:.0f} s, 1 core: the makers' "
            f"{seconds / times['theirs']:.2f}x real time, ours {seconds / times['ours']:.2f}x: "
            f"{times['theirs'] / times['ours']:.2f}x. {agreement(*tokens.values()):.4%} of tokens equal, and "
            f"{len(np.unique(np.concatenate(tokens['ours'])))} codes occur."
        )


def clap(rows, scratch):
    if not (folder := served("laion/clap-htsat-unfused")):
        print("Using ClapModel with the weights of roberta-base as its text tower.")
        roberta, folder = served("FacebookAI/roberta-base"), scratch / "clap"
        model = transformers.ClapModel(transformers.ClapConfig(text_config={"layer_norm_eps": 1e-5}))
        model.text_model.load_state_dict(transformers.RobertaModel.from_pretrained(roberta).state_dict(), strict=False)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(roberta).save_pretrained(folder)
    model, embedder = transformers.ClapModel.from_pretrained(folder).eval(), audiotok.load_embedder(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.inference_mode()
    def padded(captions):
        sequences = []
        for batch in in_groups(captions, 32):
            tokens = tokenizer(batch, max_length=32, padding="max_length", truncation=True, return_tensors="pt")
            output = model.text_model(**tokens)
            model.text_projection(output.pooler_output)
            sequences += list(output.last_hidden_state.numpy())
        return sequences

    torch.set_num_threads(1)
    captions = [text for _, text in rows]
    times, hidden = race(in_groups(captions, 512), theirs=padded, ours=lambda it: list(embedder.encode_text(it)[0]))
    print(
        f"CLAP text, {len(captions)} captions of {np.mean(list(map(embedder.count_tokens, captions))):.1f} tokens, "
        f"1 core: transformers {len(captions) / times['theirs']:.1f} a second, ours "
        f"{len(captions) / times['ours']:.1f}: {times['theirs'] / times['ours']:.2f}x. Equal within float16: "
        f"{np.allclose(hidden['ours'], hidden['theirs'], rtol=1e-3, atol=1e-4)}."
    )


def main():
    parts = {part.__name__: part for part in (mel, mimi, precision, nano, snac, clap)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--captions", type=Path, help="a Clotho table, whose first 1024 captions CLAP takes instead")
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.only:
            rows = real_clips(given.folders)
            if name == "clap" and given.captions:
                with given.captions.open(encoding="utf-8") as table:
                    rows = [(None, row["caption_1"]) for row in csv.DictReader(table)][:1024]
            parts[name](rows, Path(scratch))


if __name__ == "__main__":
    main()
