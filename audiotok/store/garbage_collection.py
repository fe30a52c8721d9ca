"""Implement `audiotok gc`: remove what crashed runs left behind and, if asked, old versions and their shards.

A shard is a Parquet file of one stage's results. A lease is a file that shows that a run is using the store. While
another process holds a lease, the store is "busy", and no version, shard or cached table is removed.

A version is one published state of the dataset. It has a JSON file, called its manifest, and Parquet tables in the
folder `tables/RUN_ID`. A pinned version is one that the user has protected from `gc`. A rollback is an old version that
was published again. A run's id is its start time in nanoseconds, then "-" and a random suffix.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.folder_walk import FolderWalk
from audiotok.store.history import PINNED_FOLDER
from audiotok.store.leases import hold_lease, live_leases, new_run_id
from audiotok.store.recompute_markers import existing_markers
from audiotok.store.shards import holds_arrays, list_shards
from audiotok.store.table_cache import CHECKSUM_SUFFIX, WANTED_SHARDS_FILE
from audiotok.store.versions import TAKEN_FOLDER, Store, Version

# A store may share its folder with a user's own files, so only names that audiotok itself uses are ever removed.
_STORE_FOLDERS = ("cache", "leases", "models", PINNED_FOLDER, TAKEN_FOLDER, "results", "tables", "versions")
# This matches a cached table, such as "pairs-DIGEST.parquet", and its checksum file.
_CACHED_TABLE_NAME = re.compile(
    rf"(index-\w+|blocks|ingest|near|pairs)-[0-9a-f]{{32}}\.parquet({re.escape(CHECKSUM_SUFFIX)})?"
)
_RUN_ID = re.compile(r"\d{20}-[0-9a-f]{8}")
_PARTIAL_FILE_PREFIX = ".draft-"  # a file has such a name until it is completely written

_LABEL_BY_FOLDER = {
    "cache": "cached",
    "leases": "dead leases",
    "results": "shards",
    "tables": "tables",
    "versions": "manifests",
}
_MTIME_MARGIN_SECONDS = 2  # some file systems round modification times
_SHARDS_INSPECTED = 3  # per folder, to learn whether its stage stores arrays; one shard could be damaged


class _Garbage(NamedTuple):
    """Everything that one `gc` removes, and the versions that it keeps."""

    uris: list[str]  # the files, in the order in which to remove them
    table_folders: list[str]  # folders that are empty once those files are gone
    removed_versions: list[int]
    kept_versions: list[int]
    busy: bool  # another process holds a lease


def collect_garbage(store: Store, keep: int | None = None, *, dry_run: bool = False) -> dict[str, Any]:
    """Remove the files that the store no longer needs, and return a summary. With `dry_run`, only list them.

    The newest `keep` versions stay, and so do pinned versions. If `keep` is None, all versions stay.

    The summary has the URIs of the removed "files", their total "bytes", their counts by label ("kinds"), the numbers
    of the removed "versions" and of the "kept" versions, and the flags "busy" and "dry_run".
    """
    gc_lease_name = new_run_id()
    with nullcontext() if dry_run else hold_lease(store.uri, gc_lease_name, collecting=True):
        garbage = _find_garbage(store, keep, gc_lease_name)
        total_bytes = 0
        for uri in garbage.uris:
            with suppress(FileNotFoundError):
                size, _etag = files.stat(uri)
                total_bytes += size
            if not dry_run:
                files.remove(uri)
        if not dry_run and not files.is_remote(store.uri):
            for folder in garbage.table_folders:
                with suppress(OSError):
                    os.rmdir(folder)
    return {
        "files": garbage.uris,
        "bytes": total_bytes,
        "kinds": _count_by_label(store, garbage.uris),
        "versions": garbage.removed_versions,
        "kept": garbage.kept_versions,
        "busy": garbage.busy,
        "dry_run": dry_run,
    }


def _find_garbage(store: Store, keep: int | None, gc_lease_name: str) -> _Garbage:
    """List what can be removed from the store. `gc_lease_name` is the name of this process's own lease.

    The garbage is the manifests of old versions, the tables that no kept version or live run uses, dead leases and
    half-written files. If the store is not busy, it also includes unused cached tables and unneeded shards.
    """
    # List tables, then leases, then versions. In this order, a run whose tables are listed either still has its lease,
    # or has already written its manifest, or never will.
    runs_with_tables = _list_run_ids(f"{store.uri}/tables")
    lease_names = _list_run_ids(f"{store.uri}/leases")
    live_lease_by_name = live_leases(store.uri)
    versions = [store.version(number) for number in store.numbers()]

    busy = bool(live_lease_by_name.keys() - {gc_lease_name})
    kept_versions = _newest_and_pinned(store, versions, keep) if keep and not busy else versions
    kept_numbers = [version.number for version in kept_versions]
    removed_numbers = sorted({version.number for version in versions} - set(kept_numbers))
    runs_in_use = {version.run_id for version in kept_versions} | live_lease_by_name.keys()
    table_folders = [f"{store.uri}/tables/{run_id}" for run_id in runs_with_tables if run_id not in runs_in_use]

    # Manifests go first, so that a `gc` that is killed leaves no version with only some of its files.
    uris = [store.manifest_uri(number) for number in removed_numbers]
    for folder in table_folders:
        uris += FolderWalk(folder)
    uris += [f"{store.uri}/leases/{name}" for name in lease_names if name not in live_lease_by_name]
    if busy:
        earliest_start = min(lease["started"] for lease in live_lease_by_name.values())
        uris += _partial_files(store.uri, modified_before=earliest_start - _MTIME_MARGIN_SECONDS)
    else:
        uris += _partial_files(store.uri, modified_before=math.inf)
        uris += _unused_cached_tables(store)
        if keep and kept_versions:
            unneeded_shards = _unneeded_shards(store, kept_versions)
            # Markers go first, because a marker without its shard would make a run distrust the stage's older results.
            uris += existing_markers(unneeded_shards) + unneeded_shards
    return _Garbage(uris, table_folders, removed_numbers, kept_numbers, busy)


def _list_run_ids(folder: str) -> list[str]:
    """Return the names in a folder that are run ids."""
    return [name for name in files.list_names(folder) if _RUN_ID.fullmatch(name)]


def _newest_and_pinned(store: Store, versions: list[Version], keep: int) -> list[Version]:
    """Return the last `keep` of these versions and any earlier pinned versions, oldest first."""
    pinned = store.numbers(PINNED_FOLDER)
    older_pinned = [version for version in versions[:-keep] if version.number in pinned]
    return older_pinned + versions[-keep:]


def _partial_files(store_uri: str, modified_before: float) -> Iterator[str]:
    """Yield the half-written files that were last modified before this Unix time.

    S3 has no such files, because an object appears there complete or not at all.
    """
    if files.is_remote(store_uri):
        return
    root = Path(store_uri)
    pattern = f"{_PARTIAL_FILE_PREFIX}*"
    paths = list(root.glob(pattern))
    for folder in _STORE_FOLDERS:
        paths += (root / folder).rglob(pattern)
    for path in paths:
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < modified_before:
                yield str(path)


def _unused_cached_tables(store: Store) -> list[str]:
    """Return the URIs of the cached tables that the last run did not use, and of their checksum files."""
    used_names = files.read_json_or_empty(f"{store.uri}/last-run.json").get("cache")
    if not used_names:
        return []
    cached_names = [name for name in files.list_names(f"{store.uri}/cache") if _CACHED_TABLE_NAME.fullmatch(name)]
    return [
        f"{store.uri}/cache/{name}" for name in cached_names if name.removesuffix(CHECKSUM_SUFFIX) not in used_names
    ]


def _unneeded_shards(store: Store, kept: list[Version]) -> list[str]:
    """Return the URIs of the shards that can be removed when only the `kept` versions stay.

    Shards that were written since the current version's run started also stay, as work towards the next version.
    """
    needed = _needed_shards(store, kept)
    current_version_start = _start_time_of_version(kept[-1])
    candidates_by_folder = defaultdict(list)
    for uri in list_shards(store.uri):
        folder, _, name = uri.rpartition("/")
        if uri in needed:
            continue
        # A shard's name starts with the id of the run that wrote it.
        if _start_time_of_run(name) < current_version_start and files.modified_time(uri) < current_version_start:
            candidates_by_folder[folder].append(uri)

    # Each folder holds one stage's shards. No version lists the shards of a stage that stores no arrays, such as a
    # score. Those shards are never removed, because they are small and would have to be computed again.
    unneeded = []
    for uris in candidates_by_folder.values():
        if any(holds_arrays(uri) for uri in uris[:_SHARDS_INSPECTED]):
            unneeded += uris
    return unneeded


def _needed_shards(store: Store, kept: list[Version]) -> set[str]:
    """Return the URIs of the `kept` versions' shards, and of the shards that the last run used but did not publish.

    Raise AudiotokError if a kept version's list of shards cannot be read.
    """
    for version in kept:
        if not version.is_readable("shards"):
            raise AudiotokError(
                f"{version.table('shards')} is missing or damaged, so it is not known what version {version.number} "
                "needs, and nothing was removed. Run the recipe, and then gc with a --keep that leaves that version "
                "out."
            )
    unpublished = files.read_json_or_empty(f"{store.uri}/{WANTED_SHARDS_FILE}").get("shards", [])
    needed = {f"{store.uri}/{path}" for path in unpublished}
    for version in kept:
        needed |= version.shards()
    return needed


def _start_time_of_version(version: Version) -> float:
    """Return the Unix time at which this version's run started, or for a rollback, the time of the rollback."""
    if "rolled_back_to" in version.manifest:
        return datetime.fromisoformat(version.manifest["created"]).timestamp()
    return _start_time_of_run(version.run_id)


def _start_time_of_run(name: str) -> float:
    """Return the Unix time at which a run started, given its id or a file name that starts with its id."""
    nanoseconds = int(name.partition("-")[0])
    return nanoseconds / 1e9


def _count_by_label(store: Store, uris: list[str]) -> dict[str, int]:
    """Count these files by the label that `audiotok gc` prints for them, such as "shards" or "half-written"."""
    fully_written_uris = [uri for uri in uris if f"/{_PARTIAL_FILE_PREFIX}" not in uri]
    counts: Counter[str] = Counter()
    for uri in fully_written_uris:
        top_folder = uri.removeprefix(f"{store.uri}/").partition("/")[0]
        counts[_LABEL_BY_FOLDER[top_folder]] += 1
    if partial_count := len(uris) - len(fully_written_uris):
        counts["half-written"] = partial_count
    return dict(counts)
