"""Time and peak memory as the corpus grows tenfold, on corpora that it makes itself.

Usage: python -m benchmarks.scale {ingest,exports,pairs}
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from audiotok.outputs.exports import EXPORTS
from audiotok.store.versions import Store
from benchmarks.serving import own_server
from benchmarks.watching import watched

SIZES = [4000, *[2048] * 12]


def measured(label, *arguments):
    it = watched("-m", "audiotok", *arguments)
    print(f"{label}: {it.seconds:.1f} s, {it.memory_mb:.0f} MB, {it.scratch_mb:.0f} MB on disk", flush=True)


def recipe(folder, **keys):
    (folder / "recipe.yaml").write_text(json.dumps({"store": "store", **keys}))
    return folder / "recipe.yaml"


def ingest(folder):
    """`plan` reads, filters and looks for every row. No audio is there, so nothing else is timed."""
    for rows in (1_000_000, 10_000_000):
        with (folder / "clips.csv").open("w") as table:
            table.write("file_name,text,speaker,rating\n")
            caption = "a dog barks, and a door slams somewhere down the long hall"
            table.writelines(
                f'{row // 1000}/{row}.wav,"{caption} {row}",s{row % 999},{row % 5}\n' for row in range(rows)
            )
        measured(f"ingest, {rows:,} rows", "plan", recipe(folder, sources=[{"table": "clips.csv"}]))


def exports(folder):
    noise = np.random.default_rng(0)
    stages = {"mel": {"x_res": 64, "y_res": 64}, "codec": {"model": "dmel", "codebooks": 8}}
    for clips in (100, 10_000, 100_000):
        for clip in range(clips):
            if not (path := folder / f"{clip}.wav").exists():
                soundfile.write(path, noise.normal(0, 0.1, 4000), 16_000)
        (folder / "clips.csv").write_text("path,text\n" + "".join(f"{at}.wav,clip {at}\n" for at in range(clips)))
        votes = "".join(f"prompt {at},{at}.wav,{at + 1}.wav\n" for at in range(0, clips, 2))
        (folder / "votes.csv").write_text("prompt,chosen,rejected\n" + votes)
        keys = {"sources": [{"table": "clips.csv"}], "pairs": {"table": "votes.csv"}, "stages": stages}
        path = recipe(folder, store=f"store-{clips}", **keys)
        measured(f"first run, {clips:,} clips", "run", path)
        measured(f"run with nothing new, {clips:,} clips", "run", path)
        for name in EXPORTS if clips > 100 else ():
            to = folder / f"{name}-{clips}"
            measured(f"{name}, {clips:,} clips", "export", folder / f"store-{clips}", "--format", name, "--to", to)


def ready_made(folder, pairs, frames):
    rng = np.random.default_rng(0)
    folder.mkdir()
    for clip in range(2 * pairs):
        np.save(folder / f"{clip}.npy", rng.integers(SIZES, size=(rng.integers(frames // 4, frames), 13), dtype="i2"))
    rows = "".join(f"{clip},{clip % 2},prompt {clip // 2}\n" for clip in range(2 * pairs))
    (folder / "votes.csv").write_text("id,preference,prompt\n" + rows)
    tokens = {"frame_rate": 25, "codebook_sizes": SIZES, "files": [{"path": "{id}.npy"}]}
    return recipe(folder, pairs={"table": "votes.csv", "tokens": tokens}, exports=[{"format": "dpo", "to": "out"}])


def pack_row_by_row(folder, rows, frames):
    """The usual script: it grows, reopens and flushes the memory map for each row."""
    path = folder / "baseline.bin"
    path.touch()
    for row in range(rows):
        tokens = np.load(folder / f"{row}.npy")
        packed = np.memmap(path, "<u2", "r+", shape=(row + 1, frames, 13))
        packed[row] = SIZES
        packed[row, : len(tokens)] = tokens
        packed.flush()
    return path


def pairs(folder):
    measured("100,000 pairs of up to 100 frames, table to dpo", "run", ready_made(folder / "many", 100_000, 100))
    measured("2,000 pairs of up to 6016 frames, table to dpo", "run", ready_made(folder / "long", 2000, 6016))
    version = Store(folder / "long" / "store").version()
    os.sync()
    for attempt in range(3):
        started = time.perf_counter()
        EXPORTS["dpo"](format="dpo", to=str(folder / f"ours-{attempt}"), frames=6016).run(version)
        ours = time.perf_counter() - started
        baseline = pack_row_by_row(folder / "long", 4000, 6016)
        theirs = time.perf_counter() - started - ours
        same = baseline.read_bytes() == (folder / f"ours-{attempt}" / "data_tr.bin").read_bytes()
        baseline.unlink()
        print(
            f"dpo, 4000 x 6016 x 13: row by row {theirs:.1f} s, ours {ours:.1f} s: {theirs / ours:.2f}x. Same: {same}"
        )


if __name__ == "__main__":
    with own_server(), tempfile.TemporaryDirectory() as scratch:
        {"ingest": ingest, "exports": exports, "pairs": pairs}[sys.argv[1]](Path(scratch))
