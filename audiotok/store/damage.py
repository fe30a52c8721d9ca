"""Find the shards that no longer have the digest in their names, without reading all of them each night.

No run takes results from a damaged shard. But it stays while a version needs it, since only the damaged row group is
lost to that version's readers.
"""

import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

from audiotok.io import files
from audiotok.io.digests import digest_file
from audiotok.store.shards import digest_in_name
from audiotok.store.versions import Store, Version

SAMPLE_BYTES = 64 << 20  # of a local folder's shards that look unchanged, drawn anew for each run
THREADS = 8
_SUSPECTS, _KNOWN = "cache/suspects", "cache/damaged"  # each holds a note for a shard, under the shard's name


def _store_of(shard_or_folder: str) -> str:
    return shard_or_folder.rpartition("/results/")[0]


def report_damage(shard: str) -> None:
    """Have the next run check a shard."""
    files.write_json(f"{_store_of(shard)}/{_SUSPECTS}/{shard.rpartition('/')[2]}", {})


def check_file(uri: str, digest: str) -> str | None:
    try:
        return None if digest_file(uri) == digest else "damaged"
    except FileNotFoundError:
        return "missing"


class DamagedShards(NamedTuple):
    """The names of a folder's damaged shards."""

    all: set[str]
    new: set[str]  # those that no earlier run had found


def find_damaged_shards(
    folder: str, listed: Mapping[str, files.FileStat], checked: Mapping[str, files.FileStat], *, heal: bool
) -> DamagedShards:
    """Read those that are new or rewritten since they were `checked`, those that were reported, and a sample.

    With `heal`, note what was found in the store, and remove the damaged shards that no version needs.
    """
    store = _store_of(folder)
    reported = listed.keys() & set(files.list_names(f"{store}/{_SUSPECTS}"))
    noted = listed.keys() & set(files.list_names(f"{store}/{_KNOWN}"))
    known = {
        name
        for name in noted
        if files.read_json_or_empty(f"{store}/{_KNOWN}/{name}").get("stamp") == list(listed[name])
    }
    changed = {name for name, stamp in listed.items() if checked.get(name) != stamp}
    suspects = reported | ((changed | noted) - known)
    if not files.is_remote(folder):
        suspects |= _sample({name: listed[name] for name in listed.keys() - suspects - known})

    with ThreadPoolExecutor(THREADS) as threads:
        problems = threads.map(lambda name: check_file(f"{folder}/{name}", digest_in_name(name)), suspects)
        found = {name for name, problem in zip(suspects, problems, strict=True) if problem}
    if heal:
        _set_aside(folder, {name: listed[name] for name in found})
        for name in noted & (suspects - found):  # it was restored from a backup
            files.remove(f"{store}/{_KNOWN}/{name}")
        for name in reported:
            files.remove(f"{store}/{_SUSPECTS}/{name}")
    return DamagedShards(found | (known - suspects), found - known)


def _sample(stamps: Mapping[str, files.FileStat]) -> set[str]:
    names = random.sample(sorted(stamps), len(stamps))
    totals = accumulate(stamps[name][0] for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total - stamps[name][0] < SAMPLE_BYTES}


def _set_aside(folder: str, damaged: Mapping[str, files.FileStat]) -> None:
    if not damaged:
        return
    store = Store(_store_of(folder))
    needed = _needed_by_a_version(store, {f"{folder}/{name}" for name in damaged})
    for name, stamp in damaged.items():
        if f"{folder}/{name}" in needed:
            files.write_json(f"{store.uri}/{_KNOWN}/{name}", {"stamp": stamp})
        else:
            files.remove(f"{folder}/{name}")
            files.remove(f"{store.uri}/{_KNOWN}/{name}")


def _needed_by_a_version(store: Store, shards: set[str]) -> set[str]:
    needed: set[str] = set()
    for version in map(store.version_if_intact, store.numbers()):
        if version and version.is_readable("shards"):
            needed |= shards & version.shards()
        else:  # a backup may yet mend this version, and nothing says which shards it has
            return shards
    return needed


def known_damaged_shards(version: Version) -> list[str]:
    """Return those of a version's shards that a run found damaged, and that still are."""
    noted = set(files.list_names(f"{version.store}/{_KNOWN}"))
    suspects = sorted(uri for uri in version.shards() if uri.rpartition("/")[2] in noted) if noted else []
    return [uri for uri in suspects if check_file(uri, digest_in_name(uri))]
