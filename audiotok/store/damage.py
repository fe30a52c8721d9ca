"""Find damaged shards without reading every shard on every run.

A shard is a Parquet file of one stage's results, and its name ends in the digest of its bytes. It is damaged if its
bytes no longer have that digest. No run takes results from a damaged shard. But the file stays while a published
version needs it, because that version's readers lose only the damaged row group.

A version is one published state of the dataset. A `FileStat` is the tuple (size in bytes, etag). The etag is a string
that changes when the file is rewritten. A shard's URI has the form `STORE/results/STAGE_FOLDER/NAME`.
"""

import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from audiotok.io import files
from audiotok.io.digests import digest_file
from audiotok.store.shards import digest_in_name, shard_name
from audiotok.store.versions import Store, Version

SAMPLE_BYTES = 64 << 20  # each run checks this much of a local folder's unchanged-looking shards, chosen at random
THREADS = 8
# Each of these folders holds one small JSON marker file per shard, named like the shard.
_REPORTED_FOLDER = "cache/suspects"  # shards that the next run must check
_DAMAGED_FOLDER = "cache/damaged"  # shards that were found damaged, and that a version still needs


def _store_uri(results_uri: str) -> str:
    """Return the URI of the store that contains this shard or this folder of shards."""
    return results_uri.rpartition("/results/")[0]


def report_damage(shard_uri: str) -> None:
    """Leave a marker file that makes the next run check this shard."""
    files.write_json(f"{_store_uri(shard_uri)}/{_REPORTED_FOLDER}/{shard_name(shard_uri)}", {})


def check_file(uri: str, digest: str) -> str | None:
    """Return None if the file has this digest, and otherwise the problem: "damaged" or "missing"."""
    try:
        return None if digest_file(uri) == digest else "damaged"
    except FileNotFoundError:
        return "missing"


class DamagedShards(NamedTuple):
    """The file names of the damaged shards in one folder."""

    all: set[str]
    new: set[str]  # the shards that no earlier run had found damaged


def find_damaged_shards(
    folder: str, listed: Mapping[str, files.FileStat], checked: Mapping[str, files.FileStat], *, heal: bool
) -> DamagedShards:
    """Check the shards that are new, rewritten or reported, and a random sample of the rest of a local folder.

    `listed` maps each shard's name to its size and etag now. `checked` has the same from when the shards were last
    checked. A shard that is marked as damaged, and has not changed since, counts as damaged without being read.

    With `heal`, damaged shards that no version needs are removed, and the other damaged shards are marked. The reports
    from `report_damage` are deleted, and so are the marks of shards that are intact again.
    """
    store_uri = _store_uri(folder)
    reported = listed.keys() & set(files.list_names(f"{store_uri}/{_REPORTED_FOLDER}"))
    marked_damaged = listed.keys() & set(files.list_names(f"{store_uri}/{_DAMAGED_FOLDER}"))
    known_damaged = {name for name in marked_damaged if _is_unchanged_since_marked(store_uri, name, listed[name])}
    changed = {name for name, stat in listed.items() if checked.get(name) != stat}

    to_check = reported | ((changed | marked_damaged) - known_damaged)
    if not files.is_remote(folder):
        unchanged = listed.keys() - to_check - known_damaged
        to_check |= _random_sample({name: listed[name] for name in unchanged})
    found_damaged = _check_shards(folder, to_check)

    if heal:
        _mark_or_remove(folder, {name: listed[name] for name in found_damaged})
        restored_from_backup = marked_damaged & (to_check - found_damaged)
        for name in restored_from_backup:
            files.remove(f"{store_uri}/{_DAMAGED_FOLDER}/{name}")
        for name in reported:
            files.remove(f"{store_uri}/{_REPORTED_FOLDER}/{name}")
    return DamagedShards(all=found_damaged | (known_damaged - to_check), new=found_damaged - known_damaged)


def _is_unchanged_since_marked(store_uri: str, name: str, stat: files.FileStat) -> bool:
    """Return True if a shard has the same size and etag as when it was marked as damaged."""
    marker = files.read_json_or_empty(f"{store_uri}/{_DAMAGED_FOLDER}/{name}")
    # The marker's "stamp" is the shard's [size, etag] at the time when it was marked.
    return marker.get("stamp") == list(stat)


def _random_sample(stat_by_name: Mapping[str, files.FileStat]) -> set[str]:
    """Pick shards at random until their sizes add up to `SAMPLE_BYTES`, and return their names."""
    sample = set()
    total_bytes = 0
    for name in random.sample(sorted(stat_by_name), len(stat_by_name)):
        if total_bytes >= SAMPLE_BYTES:
            break
        sample.add(name)
        size, _etag = stat_by_name[name]
        total_bytes += size
    return sample


def _check_shards(folder: str, names: set[str]) -> set[str]:
    """Read these shards in parallel, and return the names of the damaged or missing ones."""

    def check(name: str) -> str | None:
        return check_file(f"{folder}/{name}", digest_in_name(name))

    with ThreadPoolExecutor(THREADS) as threads:
        problems = threads.map(check, names)
        return {name for name, problem in zip(names, problems, strict=True) if problem}


def _mark_or_remove(folder: str, damaged_stat_by_name: Mapping[str, files.FileStat]) -> None:
    """Mark each damaged shard that a version still needs, and delete the other damaged shards."""
    if not damaged_stat_by_name:
        return
    store = Store(_store_uri(folder))
    needed_uris = _needed_by_a_version(store, {f"{folder}/{name}" for name in damaged_stat_by_name})
    for name, stat in damaged_stat_by_name.items():
        shard_uri = f"{folder}/{name}"
        marker_uri = f"{store.uri}/{_DAMAGED_FOLDER}/{name}"
        if shard_uri in needed_uris:
            files.write_json(marker_uri, {"stamp": stat})
        else:
            files.remove(shard_uri)
            # An earlier run may have marked this shard. Removing a file that does not exist is not an error.
            files.remove(marker_uri)


def _needed_by_a_version(store: Store, shard_uris: set[str]) -> set[str]:
    """Return the subset of these shards that any published version needs, or may need."""
    needed: set[str] = set()
    for number in store.numbers():
        version = store.version_if_intact(number)
        if version is None or not version.is_readable("shards"):
            # This version's list of shards cannot be read. It may yet be restored from a backup, so keep every shard.
            return shard_uris
        needed |= shard_uris & version.shards()
    return needed


def known_damaged_shards(version: Version) -> list[str]:
    """Return the URIs of a version's shards that a run marked as damaged, and that are still damaged."""
    marked = set(files.list_names(f"{version.store}/{_DAMAGED_FOLDER}"))
    if not marked:
        return []
    marked_uris = sorted(uri for uri in version.shards() if shard_name(uri) in marked)
    return [uri for uri in marked_uris if check_file(uri, digest_in_name(uri))]
