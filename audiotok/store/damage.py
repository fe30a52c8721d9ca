"""Find the shards that no longer have the digest in their names, without reading all of them each night."""

import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from audiotok.io import files
from audiotok.io.digests import digest_file
from audiotok.store.shards import recorded_digest

SAMPLE_BYTES = 64 << 20  # of a local folder's shards that look unchanged, drawn anew for each run
THREADS = 8


def _suspects_folder(shard_or_folder: str) -> str:
    return f"{shard_or_folder.rpartition('/results/')[0]}/cache/suspects"


def report_damage(shard: str) -> None:
    """Have the next run check a shard."""
    files.write_json(f"{_suspects_folder(shard)}/{shard.rpartition('/')[2]}", {})


def problem_of(uri: str, digest: str) -> str | None:
    try:
        return None if digest_file(uri) == digest else "damaged"
    except FileNotFoundError:
        return "missing"


def find_damaged(
    folder: str, listed: Mapping[str, files.Stamp], checked: Mapping[str, files.Stamp], *, remove: bool
) -> set[str]:
    """Read those that are new or rewritten since they were `checked`, those that were reported, and a sample."""
    reported = listed.keys() & set(files.names(_suspects_folder(folder)))
    suspects = reported | {name for name, stamp in listed.items() if checked.get(name) != stamp}
    if not files.is_remote(folder):
        rest = random.sample(sorted(listed.keys() - suspects), len(listed) - len(suspects))
        totals = accumulate(listed[name][0] for name in rest)
        suspects |= {name for name, total in zip(rest, totals, strict=True) if total - listed[name][0] < SAMPLE_BYTES}
    with ThreadPoolExecutor(THREADS) as threads:
        problems = threads.map(lambda name: problem_of(f"{folder}/{name}", recorded_digest(name)), suspects)
        damaged = {name for name, problem in zip(suspects, problems, strict=True) if problem}
    for uri in (*(f"{folder}/{it}" for it in damaged), *(f"{_suspects_folder(folder)}/{it}" for it in reported)):
        if remove:
            files.remove(uri)
    return damaged
