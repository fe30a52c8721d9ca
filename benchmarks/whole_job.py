"""Time the whole job, from recordings to an export, beside a plain script of the same models' own packages.

The job cuts the recordings, and then runs Whisper, DNSMOS and Mimi on the clips. Each side is a new process that may
use all the cores. Its start-up is measured on one short recording, and the figures are given with and without it.

Usage: python -m benchmarks.whole_job FOLDER [--readers N] [--model WHISPER]
FOLDER has a metadata.csv, whose LibriSpeech sentences are joined into one recording for each reader.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

import audiotok
from benchmarks.resource_usage import measure_python
from benchmarks.speech import RATE_HZ, find_whisper
from benchmarks.speed import CODEBOOKS, mimi_folder
from benchmarks.timing import split_into_batches
from tests.support.references import agreement, librispeech, word_error_rate

SENTENCES_PER_READER = 10
START_UP_SECONDS = 4  # the length of the recording on which start-up is measured


class JobTimes(NamedTuple):
    script_seconds: float
    audiotok_seconds: float


def time_job(folder: Path, recordings: list[np.ndarray], whisper: Path, mimi: Path) -> JobTimes:
    """Write the recordings to `folder`, and run audiotok and then the script on them."""
    (folder / "recordings").mkdir(parents=True)
    for index, samples in enumerate(recordings):
        soundfile.write(folder / f"recordings/{index}.flac", samples, RATE_HZ)
    recipe = {
        "store": "store",
        "sources": [{"audio": "recordings", "cut": {}}],
        "device": "cpu",
        "stages": {
            "transcribe": {"model": str(whisper), "language": "en"},
            "quality": {},
            "codec": {"model": str(mimi), "codebooks": CODEBOOKS},
        },
        "exports": [{"format": "jsonl", "to": "out"}],
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    ours = measure_python("-m", "audiotok", "run", folder / "recipe.yaml")

    spans: dict[str, list[tuple[float, float]]] = {}
    for clip in audiotok.open_dataset(folder / "store"):
        spans.setdefault(clip["audio"], []).append((clip["start_s"], clip["end_s"]))
    (folder / "spans.json").write_text(json.dumps(spans))
    theirs = measure_python("-m", "benchmarks.whole_job_script", folder, whisper, mimi)
    return JobTimes(theirs.seconds, ours.seconds)


def describe_agreement(folder: Path, whisper: Path) -> str:
    """Return a sentence that compares the results of the two sides."""
    sides: list[list[Any]] = [
        list(audiotok.open_dataset(folder / "store")),
        [json.loads(line) for line in (folder / "script.jsonl").read_text().splitlines()],
    ]
    equal_tokens = agreement(*([np.array(clip["tokens"]) for clip in side] for side in sides))
    different_words = word_error_rate(whisper, *([clip["transcript"] for clip in side] for side in sides))
    score_error = np.abs(np.subtract(*([clip["dnsmos"] for clip in side] for side in sides))).max()
    return (
        f"In {len(sides[0])} clips, {equal_tokens:.2%} of the tokens are equal, {different_words:.1%} of the words "
        f"differ, and DNSMOS differs by at most {score_error:.4f}."
    )


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--readers", type=int, default=sys.maxsize, help="take only the first N recordings")
    parser.add_argument("--model", default="openai/whisper-base")
    args = parser.parse_args()
    whisper = find_whisper(args.model).folder()
    mimi = mimi_folder(scratch)
    sentences, _ = librispeech(args.folder, every=1)
    recordings = [np.concatenate(batch) for batch in split_into_batches(sentences, SENTENCES_PER_READER)]
    recordings = recordings[: args.readers]

    short_recording = recordings[0][: START_UP_SECONDS * RATE_HZ]
    time_job(scratch / "warm-up", [short_recording], whisper, mimi)
    start_up = time_job(scratch / "start-up", [short_recording], whisper, mimi)
    job = time_job(scratch / "job", recordings, whisper, mimi)
    script_work, audiotok_work = np.subtract(job, start_up)
    print(
        f"{sum(map(len, recordings)) / RATE_HZ:.0f} s of speech: the script takes {job.script_seconds:.0f} s and "
        f"audiotok {job.audiotok_seconds:.0f} s: {job.script_seconds / job.audiotok_seconds:.2f}x. Without their "
        f"start-up of {start_up.script_seconds:.0f} s and {start_up.audiotok_seconds:.0f} s: "
        f"{script_work / audiotok_work:.2f}x. {describe_agreement(scratch / 'job', whisper)}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_folder:
        main(Path(temporary_folder))
