"""Mel and Mimi against their baselines, on the same clips and cores, in one run.

Usage: python -m benchmarks.speed FOLDER_OF_AUDIO [FOLDER ...]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from transformers import MimiModel

import audiotok
from audiotok.models.checkpoints import find_checkpoint
from audiotok.models.hub import ModelUnavailable
from audiotok.sources.cells import MEDIA_SUFFIXES
from tests.references import agreement, diffusers_mel, mimi_tokens
from tests.seeded import save_mimi


def race(baseline, ours, groups):
    """Take turns on each group, so that a slow spell of the machine falls on both. Gives each one's time and output."""
    seconds, outputs = [0.0, 0.0], [[], []]
    for work in (baseline, ours):
        work(groups[0][:2])  # to warm up
    for group in groups:
        for at, work in enumerate((baseline, ours)):
            started = time.perf_counter()
            outputs[at] += work(group)
            seconds[at] += time.perf_counter() - started
    return seconds, outputs


def in_groups(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def mel(paths):
    image = diffusers_mel()
    with threadpool_limits(1):
        (theirs, ours), images = race(
            lambda group: list(map(image, group)),
            lambda group: list(map(audiotok.mel_image, group)),
            in_groups(paths, 20),
        )
    worst = max(np.abs(a.astype(int) - b).max() for a, b in zip(*images, strict=True))
    print(
        f"mel, {len(paths)} files, 1 core: diffusers {len(paths) / theirs:.0f} a second, ours {len(paths) / ours:.0f}: "
        f"{theirs / ours:.2f}x. {agreement(*images):.4%} of bytes equal, none off by more than {worst}."
    )


def mimi(paths, folder, codebooks):
    clips = [audiotok.read_audio(path, 24_000)[0] for path in paths]
    seconds = sum(map(len, clips)) / 24_000
    model, codec = MimiModel.from_pretrained(folder).eval(), audiotok.load_codec(folder, codebooks)
    for cores in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(cores)
        groups = in_groups(clips, 16 * cores)
        (theirs, ours), tokens = race(lambda group: mimi_tokens(model, group, codebooks), codec.encode, groups)
        print(
            f"Mimi, {codebooks} codebooks, {len(clips)} clips, {seconds:.0f} s, {cores} cores: transformers "
            f"{seconds / theirs:.1f}x real time, ours {seconds / ours:.1f}x: {theirs / ours:.2f}x. "
            f"{agreement(*tokens):.4%} of tokens equal."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--every", type=int, default=4, help="give Mimi every so many of the files")
    parser.add_argument("--codebooks", type=int, default=8)
    given = parser.parse_args()
    paths = sorted(path for folder in given.folders for path in folder.rglob("*") if path.suffix in MEDIA_SUFFIXES)
    mel(paths)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = find_checkpoint("kyutai/mimi").folder()
        except (ModelUnavailable, ConnectionError):
            print("The hub does not serve kyutai/mimi: using seeded weights of the same size.")
            folder = save_mimi(Path(scratch))
        mimi(paths[:: given.every], folder, given.codebooks)


if __name__ == "__main__":
    main()
