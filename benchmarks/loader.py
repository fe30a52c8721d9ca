"""Compare how fast `audiotok.open_dataset` and Hugging Face `datasets` read the same tokens.

`datasets` reads audiotok's Parquet export. Each clip has 200 frames of 8 codebooks, and a mel image.

Usage: python -m benchmarks.loader [CLIPS]
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import audiotok
from benchmarks.temporary_server import temporary_prefect_server
from benchmarks.timing import time_methods
from tests.support.corpus import Corpus

OpenClips = Callable[[], Iterable[Any]]


def build_dataset(corpus: Corpus, clips: int, rng: np.random.Generator) -> None:
    """Publish and export a dataset whose clips are 5 s spans of one recording. A new span starts every 10 ms."""
    corpus.clip("long.wav", samples=rng.normal(0, 0.1, 16_000 * (clips // 100 + 6)))
    rows = [["long.wav", index, index / 100, index / 100 + 5] for index in range(clips)]
    corpus.table("clips.csv", "file_name,text,start,end", rows)
    stages = {"codec": {"model": "dmel", "codebooks": 8}, "mel": {"x_res": 32, "y_res": 32}}
    corpus.run(workers=None, stages=stages, exports=[{"format": "parquet", "to": "out"}])


def compare(order: str, open_baseline: OpenClips, open_ours: OpenClips) -> None:
    """Print how fast both sides read their clips in one order, and whether they read the same tokens."""
    seconds, tokens = time_methods(
        [[0]],  # one dummy batch, since each side reads all its clips in one call
        baseline=lambda _: [clip["tokens"] for clip in open_baseline()],
        ours=lambda _: [clip["tokens"] for clip in open_ours()],
    )
    checksums = {side: sorted(int(array.sum()) for array in arrays) for side, arrays in tokens.items()}
    rates = {side: len(tokens[side]) / seconds[side] for side in seconds}
    print(
        f"{order}: datasets {rates['baseline']:,.0f} clips a second, ours {rates['ours']:,.0f}: "
        f"{rates['ours'] / rates['baseline']:.2f}x. Same: {checksums['ours'] == checksums['baseline']}"
    )


def main(corpus: Corpus, clips: int) -> None:
    os.environ["HF_DATASETS_OFFLINE"] = "1"  # `datasets` reads this on import
    import datasets

    rng = np.random.default_rng(0)
    build_dataset(corpus, clips, rng)
    datasets.disable_progress_bars()
    baseline = datasets.load_dataset(str(corpus.root / "out"), split="train", cache_dir=corpus.root / "cache")
    baseline = baseline.select_columns("tokens").with_format("numpy")

    def open_ours() -> Any:
        """Open the dataset again, so that its caches start empty."""
        return audiotok.open_dataset(corpus.store, columns=["tokens"])

    open_ours().stream()  # this imports torch, which must not be timed
    indices = rng.permutation(clips)[: clips // 4].tolist()

    def read_at_random(dataset: Any) -> Iterable[Any]:
        return (dataset[index] for index in indices)

    compare("in order", lambda: baseline, open_ours)
    compare("at random", lambda: read_at_random(baseline), lambda: read_at_random(open_ours()))
    compare("shuffled stream", lambda: baseline.shuffle(seed=0), lambda: open_ours().stream())


if __name__ == "__main__":
    with temporary_prefect_server(), tempfile.TemporaryDirectory() as folder:
        main(Corpus(Path(folder)), int(sys.argv[1]) if len(sys.argv) > 1 else 20_000)
