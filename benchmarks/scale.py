"""Measure how time and peak memory grow with the size of a corpus. The command generates its own corpora.

Usage: python -m benchmarks.scale {ingest,exports,pairs}
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from audiotok.outputs.exports import EXPORTS
from audiotok.store.versions import Store
from benchmarks.resource_usage import measure_python
from benchmarks.temporary_server import temporary_prefect_server

CODEBOOK_SIZES = [4000] + [2048] * 12
LONG_CLIP_FRAMES = 6016


def measure_command(label: str, *arguments: str | Path) -> None:
    """Run the `audiotok` command with these arguments, and print what it used."""
    usage = measure_python("-m", "audiotok", *arguments)
    print(f"{label}: {usage.seconds:.1f} s, {usage.memory_mb:.0f} MB, {usage.scratch_mb:.0f} MB on disk", flush=True)


def write_recipe(folder: Path, **keys: Any) -> Path:
    path = folder / "recipe.yaml"
    path.write_text(json.dumps({"store": "store", **keys}))
    return path


def measure_ingest(folder: Path) -> None:
    """Time `audiotok plan`, which reads and filters every row and looks for its audio. No audio file exists."""
    caption = "a dog barks, and a door slams somewhere down the long hall"
    for rows in (1_000_000, 10_000_000):
        with (folder / "clips.csv").open("w") as table:
            table.write("file_name,text,speaker,rating\n")
            for row in range(rows):
                table.write(f'{row // 1000}/{row}.wav,"{caption} {row}",s{row % 999},{row % 5}\n')
        measure_command(f"ingest, {rows:,} rows", "plan", write_recipe(folder, sources=[{"table": "clips.csv"}]))


def measure_exports(folder: Path) -> None:
    """Time a first run, a run with nothing new, and every export format. The clips are 0.25 s of noise."""
    rng = np.random.default_rng(0)
    stages = {"mel": {"x_res": 64, "y_res": 64}, "codec": {"model": "dmel", "codebooks": 8}}
    for clips in (100, 10_000, 100_000):
        for clip in range(clips):
            path = folder / f"{clip}.wav"
            if not path.exists():
                soundfile.write(path, rng.normal(0, 0.1, 4000), 16_000)
        rows = "".join(f"{clip}.wav,clip {clip}\n" for clip in range(clips))
        (folder / "clips.csv").write_text("path,text\n" + rows)
        votes = "".join(f"prompt {clip},{clip}.wav,{clip + 1}.wav\n" for clip in range(0, clips, 2))
        (folder / "votes.csv").write_text("prompt,chosen,rejected\n" + votes)
        store = f"store-{clips}"
        recipe = write_recipe(
            folder, store=store, sources=[{"table": "clips.csv"}], pairs={"table": "votes.csv"}, stages=stages
        )
        measure_command(f"first run, {clips:,} clips", "run", recipe)
        measure_command(f"run with nothing new, {clips:,} clips", "run", recipe)
        if clips == 100:  # the smallest corpus only shows the start-up time
            continue
        for name in EXPORTS:
            output = folder / f"{name}-{clips}"
            measure_command(f"{name}, {clips:,} clips", "export", folder / store, "--format", name, "--to", output)


def write_token_pairs(folder: Path, pairs: int, max_frames: int) -> Path:
    """Write pairs of clips as files of ready-made tokens, with a table of votes. Return the path of their recipe."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for clip in range(2 * pairs):
        frames = rng.integers(max_frames // 4, max_frames)
        np.save(folder / f"{clip}.npy", rng.integers(CODEBOOK_SIZES, size=(frames, len(CODEBOOK_SIZES)), dtype="i2"))
    rows = "".join(f"{clip},{clip % 2},prompt {clip // 2}\n" for clip in range(2 * pairs))
    (folder / "votes.csv").write_text("id,preference,prompt\n" + rows)
    tokens = {"frame_rate": 25, "codebook_sizes": CODEBOOK_SIZES, "files": [{"path": "{id}.npy"}]}
    exports = [{"format": "dpo", "to": "out"}]
    return write_recipe(folder, pairs={"table": "votes.csv", "tokens": tokens}, exports=exports)


def pack_row_by_row(folder: Path, rows: int, frames: int) -> Path:
    """Write the baseline's file as a typical script does: grow, reopen and flush the memory map for each row."""
    path = folder / "baseline.bin"
    path.touch()
    for row in range(rows):
        tokens = np.load(folder / f"{row}.npy")
        packed = np.memmap(path, "<u2", "r+", shape=(row + 1, frames, len(CODEBOOK_SIZES)))
        packed[row] = CODEBOOK_SIZES  # each codebook is padded with its own size
        packed[row, : len(tokens)] = tokens
        packed.flush()
    return path


def measure_pairs(folder: Path) -> None:
    """Time runs from a table of votes to a `dpo` export. Then compare the export alone with the baseline."""
    recipe = write_token_pairs(folder / "many", pairs=100_000, max_frames=100)
    measure_command("100,000 pairs of up to 100 frames, table to dpo", "run", recipe)
    recipe = write_token_pairs(folder / "long", pairs=2000, max_frames=LONG_CLIP_FRAMES)
    measure_command(f"2,000 pairs of up to {LONG_CLIP_FRAMES} frames, table to dpo", "run", recipe)

    version = Store(folder / "long" / "store").version()
    os.sync()
    for attempt in range(3):
        output = folder / f"ours-{attempt}"
        started = time.perf_counter()
        EXPORTS["dpo"](format="dpo", to=str(output), frames=LONG_CLIP_FRAMES).run(version)
        our_seconds = time.perf_counter() - started
        baseline_file = pack_row_by_row(folder / "long", rows=4000, frames=LONG_CLIP_FRAMES)
        baseline_seconds = time.perf_counter() - started - our_seconds
        is_same = baseline_file.read_bytes() == (output / "data_tr.bin").read_bytes()
        baseline_file.unlink()
        print(
            f"dpo, 4000 x {LONG_CLIP_FRAMES} x 13: row by row {baseline_seconds:.1f} s, ours {our_seconds:.1f} s: "
            f"{baseline_seconds / our_seconds:.2f}x. Same: {is_same}"
        )


BENCHMARKS = {"ingest": measure_ingest, "exports": measure_exports, "pairs": measure_pairs}

if __name__ == "__main__":
    with temporary_prefect_server(), tempfile.TemporaryDirectory() as scratch:
        BENCHMARKS[sys.argv[1]](Path(scratch))
