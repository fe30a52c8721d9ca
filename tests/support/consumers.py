"""Read each export as the program that it is meant for does."""

import csv
import gzip
import json
import sys
from types import SimpleNamespace

import datasets
import pytest


def load_dataset(folder):
    """Return each split's rows, as `datasets` reads them. A clip's audio is its path or its bytes, undecoded."""
    # `datasets` imports torchcodec to store a path, though only decoding uses it.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchcodec.encoders", SimpleNamespace(AudioEncoder=None))
        loaded = datasets.load_dataset(str(folder))
    return {name: split.data.to_pylist() for name, split in loaded.items()}


def piper_rows(split_folder):
    """Piper takes the first column for the file, the last for the text, and of three, the second for the speaker."""
    with (split_folder / "metadata.csv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="|"))
    return [(split_folder / "wavs" / f"{row[0]}.wav", row[1] if len(row) == 3 else None, row[-1]) for row in rows]


def jsonl_rows(split_folder):
    return [json.loads(line) for path in sorted(split_folder.iterdir()) for line in gzip.open(path)]
