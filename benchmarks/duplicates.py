"""Measure how many near copies of real clips are found, and whether any different clips are reported as copies.

Usage: python -m benchmarks.duplicates FOLDER [FOLDER ...]
"""

import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from audiotok.audio.decode import decode
from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.io.database import open_database
from audiotok.steps.merge.near_duplicates import MAX_BITS_APART, group_near_duplicates, search_near_duplicates
from audiotok.steps.probe.probe_stages import measure_audio
from tests.support.copies import COPIES, copy

FINGERPRINT_BYTES = 64

# One input of the search. `soundprint` is the acoustic fingerprint. `content` is normally the audio's digest. Here it
# is a label such as "12 original", whose first word is the same for a clip and all its copies.
Row = dict[str, Any]


def fingerprint_row(label: str, path: Path) -> Row:
    stats = measure_audio(decode(str(path)))
    return {"content": label, "seconds": stats["seconds"], "soundprint": stats["soundprint"]}


def hamming_distance(first: Row, second: Row) -> int:
    return (int.from_bytes(first["soundprint"]) ^ int.from_bytes(second["soundprint"])).bit_count()


def find_groups(rows: list[Row]) -> list[list[str]]:
    """Return the groups of near duplicates. Each member of a group is given as the first word of its label."""
    table = pa.Table.from_pylist([row for row in rows if row["soundprint"]])
    groups = defaultdict(list)
    with open_database() as db:
        db.load("given", table.schema, table.to_batches())
        search = search_near_duplicates(db, "FROM given")
        for member in group_near_duplicates(db, "FROM given", search).to_pylist():
            groups[member["sound"]].append(member["content"].split()[0])
    return list(groups.values())


def print_recall(originals: list[Row], copies: dict[str, list[Row]], distractors: list[Row]) -> None:
    """Print the fraction of each kind of copy that is found, and how many groups mix different clips."""
    recalls = []
    wrong_groups = 0
    started = time.perf_counter()
    # Each kind is searched separately. Otherwise a copy could be found through its likeness to another copy.
    for kind, rows in copies.items():
        groups = find_groups(originals + rows + distractors)
        found = sum(len(group) - len(set(group)) for group in groups)
        recalls.append(f"{kind} {found / len(originals):.1%}")
        wrong_groups += sum(len(set(group)) > 1 for group in groups)
    seconds = time.perf_counter() - started
    print(f"Among {len(distractors):,} others, in {seconds:.0f} s: {', '.join(recalls)}. Wrong groups: {wrong_groups}.")


def main(folders: list[str], scratch: Path) -> None:
    paths = sorted(path for folder in folders for path in Path(folder).rglob("*") if path.suffix in MEDIA_SUFFIXES)
    originals = [fingerprint_row(f"{index} original", path) for index, path in enumerate(paths)]
    copies = {}
    for kind in COPIES:
        copies[kind] = [
            fingerprint_row(f"{index} {kind}", copy(path, scratch / "a", kind)) for index, path in enumerate(paths)
        ]
    nearest = sorted(
        (hamming_distance(originals[i], originals[j]), paths[i].name, paths[j].name)
        for i in range(len(paths))
        for j in range(i)
    )
    print(f"{len(paths)} clips. The limit is {MAX_BITS_APART} bits; the nearest different clips: {nearest[:3]}")
    print_recall(originals, copies, distractors=[])

    # The search compares neighbours in several sort orders. Random fingerprints come between a clip and its copy.
    rng = np.random.default_rng(0)
    distractors = [
        {"content": f"x{index} other", "seconds": 5.0, "soundprint": rng.bytes(FINGERPRINT_BYTES)}
        for index in range(1_000_000)
    ]
    print_recall(originals, {"24k.opus": copies["24k.opus"]}, distractors)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], Path(folder))
