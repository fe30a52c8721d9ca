"""Reading tokens: open_dataset against Hugging Face datasets on our own Parquet export of the same version.

Usage: python -m benchmarks.loader [CLIPS]. Each clip has 200 frames of 8 codebooks, and a mel image.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import audiotok
from benchmarks.racing import race
from benchmarks.serving import own_server
from tests.support.corpus import Corpus


def main(corpus, clips):
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    rng = np.random.default_rng(0)
    corpus.clip("long.wav", samples=rng.normal(0, 0.1, 16_000 * (clips // 100 + 6)))
    corpus.table(
        "clips.csv", "file_name,text,start,end", [["long.wav", at, at / 100, at / 100 + 5] for at in range(clips)]
    )
    stages = {"codec": {"model": "dmel", "codebooks": 8}, "mel": {"x_res": 32, "y_res": 32}}
    corpus.run(workers=None, stages=stages, exports=[{"format": "parquet", "to": "out"}])
    datasets.disable_progress_bars()
    theirs = datasets.load_dataset(str(corpus.root / "out"), split="train", cache_dir=corpus.root / "cache")
    theirs = theirs.select_columns("tokens").with_format("numpy")

    def ours():
        return audiotok.open_dataset(corpus.store, columns=["tokens"])  # anew, so that its caches start empty

    ours().stream()  # imports torch
    order = rng.permutation(clips)[: clips // 4].tolist()
    ways = {
        "in order": (lambda: theirs, ours),
        "at random": (lambda: map(theirs.__getitem__, order), lambda: map(ours().__getitem__, order)),
        "shuffled stream": (lambda: theirs.shuffle(seed=0), lambda: ours().stream()),
    }
    for name, (one, other) in ways.items():
        seconds, tokens = race(
            [[0]],
            theirs=lambda _, it=one: [clip["tokens"] for clip in it()],
            ours=lambda _, it=other: [clip["tokens"] for clip in it()],
        )
        same = sorted(int(it.sum()) for it in tokens["ours"]) == sorted(int(it.sum()) for it in tokens["theirs"])
        rates = {who: len(tokens[who]) / seconds[who] for who in seconds}
        print(
            f"{name}: datasets {rates['theirs']:,.0f} clips a second, ours {rates['ours']:,.0f}: "
            f"{rates['ours'] / rates['theirs']:.2f}x. Same: {same}"
        )


if __name__ == "__main__":
    with own_server(), tempfile.TemporaryDirectory() as folder:
        main(Corpus(Path(folder)), int(sys.argv[1]) if sys.argv[1:] else 20_000)
