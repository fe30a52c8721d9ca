"""How many near copies of real clips are found, and whether any two different clips are taken for one.

Usage: python -m benchmarks.duplicates FOLDER [FOLDER ...]
"""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from audiotok.audio.decode import decode
from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.io.database import open_database
from audiotok.steps.merge.near_duplicates import MAX_BITS_APART, group_near_duplicates, search_near_duplicates
from audiotok.steps.probe.probe_stages import measure_audio
from tests.support.copies import COPIES, copy


def row(name, path):
    facts = measure_audio(decode(str(path)))
    return {"content": name, "seconds": facts["seconds"], "soundprint": facts["soundprint"]}


def bits_apart(one, other):
    return (int.from_bytes(one["soundprint"]) ^ int.from_bytes(other["soundprint"])).bit_count()


def main(folders, scratch):
    paths = sorted(path for folder in folders for path in Path(folder).rglob("*") if path.suffix in MEDIA_SUFFIXES)
    originals = [row(f"{at} original", path) for at, path in enumerate(paths)]
    copies = {
        kind: [row(f"{at} {kind}", copy(it, scratch / "a", kind)) for at, it in enumerate(paths)] for kind in COPIES
    }
    nearest = sorted(
        (bits_apart(a, b), paths[i].name, paths[j].name)
        for i, a in enumerate(originals)
        for j, b in enumerate(originals[:i])
    )
    print(f"{len(paths)} clips. The limit is {MAX_BITS_APART} bits; the nearest different clips: {nearest[:3]}")
    rng = np.random.default_rng(0)
    for crowd in (0, 1_000_000):  # of random prints, which get between a clip and its copy in every sort
        others = [{"content": f"x{at} other", "seconds": 5.0, "soundprint": rng.bytes(64)} for at in range(crowd)]
        # Each kind in turn, since a copy that is like another copy would be found through that one.
        found, wrong, started = Counter(), 0, time.perf_counter()
        for kind in COPIES if not crowd else ["24k.opus"]:
            table = pa.Table.from_pylist([it for it in originals + copies[kind] + others if it["soundprint"]])
            with open_database() as db:
                db.load("given", table.schema, table.to_batches())
                groups = defaultdict(list)
                for it in group_near_duplicates(db, "FROM given", search_near_duplicates(db, "FROM given")).to_pylist():
                    groups[it["sound"]].append(it["content"].split()[0])
            found[kind] = sum(len(group) - len(set(group)) for group in groups.values())
            wrong += sum(len(set(group)) > 1 for group in groups.values())
        shares = ", ".join(f"{kind} {count / len(paths):.1%}" for kind, count in found.items())
        print(f"Among {crowd:,} others, in {time.perf_counter() - started:.0f} s: {shares}. Wrong groups: {wrong}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], Path(folder))
