"""Remove what crashes left behind and, when asked, old versions with the shards that only they need."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.folder_walk import FolderWalk
from audiotok.store.history import PINNED_FOLDER
from audiotok.store.leases import hold_lease, live_leases, new_run_id
from audiotok.store.shards import holds_arrays, list_shards
from audiotok.store.table_cache import CHECKSUM_SUFFIX, WANTED_SHARDS_FILE
from audiotok.store.versions import TAKEN_FOLDER, Store, Version

_OURS = ("cache", "leases", "models", PINNED_FOLDER, TAKEN_FOLDER, "results", "tables", "versions")
_CACHED = re.compile(rf"(index-\w+|blocks|ingest|near|pairs)-[0-9a-f]{{32}}\.parquet({re.escape(CHECKSUM_SUFFIX)})?")
_KINDS = {"cache": "cached", "leases": "dead leases", "results": "shards", "tables": "tables", "versions": "manifests"}
_RUN_ID = re.compile(r"\d{20}-[0-9a-f]{8}")


def _drafts(store: str, before: float) -> Iterator[str]:
    """Half-written files. On S3 a file appears whole or not at all, so there are none."""
    if files.is_remote(store):
        return
    root = Path(store)
    for draft in (*root.glob(".draft-*"), *(it for name in _OURS for it in (root / name).rglob(".draft-*"))):
        with suppress(FileNotFoundError):
            if draft.stat().st_mtime < before:
                yield str(draft)


def _unneeded_shards(store: Store, kept: list[Version]) -> list[str]:
    """Beside the versions' own, two kinds stay, as work towards the next version.

    They are those that the last run wanted and did not publish, and those written since the current version was begun.
    """
    if damaged := next((version for version in kept if not version.is_readable("shards")), None):
        raise AudiotokError(
            f"{damaged.table('shards')} is missing or damaged, so it is not known what version {damaged.number} needs, "
            "and nothing was removed. Run the recipe, and then gc with a --keep that leaves that version out."
        )
    wanted = files.read_json_or_empty(f"{store.uri}/{WANTED_SHARDS_FILE}").get("shards", [])
    needed = {f"{store.uri}/{path}" for path in wanted}.union(*(version.shards() for version in kept))
    current = kept[-1].manifest
    begun = _time_of(current["tables"].removeprefix("tables/"))
    since = datetime.fromisoformat(current["created"]).timestamp() if "rolled_back_to" in current else begun
    unneeded = defaultdict(list)
    for uri in list_shards(store.uri):
        folder, _, name = uri.rpartition("/")
        if uri not in needed and _time_of(name) < since and files.modified_time(uri) < since:
            unneeded[folder].append(uri)
    # No version points at results that have no array, but they are small, and spare a run from computing them again.
    return [uri for uris in unneeded.values() if any(map(holds_arrays, uris[:3])) for uri in uris]


def _time_of(name: str) -> float:
    """When the run that made it started."""
    return int(name.partition("-")[0]) / 1e9


def _stale_cache(store: Store) -> list[str]:
    used = files.read_json_or_empty(f"{store.uri}/last-run.json").get("cache")
    names = filter(_CACHED.fullmatch, files.list_names(f"{store.uri}/cache"))
    return [f"{store.uri}/cache/{name}" for name in names if used and name.removesuffix(CHECKSUM_SUFFIX) not in used]


def collect_garbage(store: Store, keep: int | None = None, *, dry_run: bool = False) -> dict[str, Any]:
    """`keep` is how many of the newest versions stay, beside the pinned ones. With None, all do."""
    own = new_run_id()
    with nullcontext() if dry_run else hold_lease(store.uri, own, collecting=True):
        # In this order: a run whose tables are listed either still has its lease, or has its manifest if it ever will.
        tables = [name for name in files.list_names(f"{store.uri}/tables") if _RUN_ID.fullmatch(name)]
        leases = list(filter(_RUN_ID.fullmatch, files.list_names(f"{store.uri}/leases")))
        live = live_leases(store.uri)
        busy = bool(live.keys() - {own})
        kept = versions = list(map(store.version, store.numbers()))
        if keep and not busy:
            pinned = store.numbers(PINNED_FOLDER)
            kept = [version for version in versions[:-keep] if version.number in pinned] + versions[-keep:]
        removed = sorted({version.number for version in versions} - {version.number for version in kept})
        in_use = {version.manifest["tables"].removeprefix("tables/") for version in kept} | live.keys()
        folders = [f"{store.uri}/tables/{name}" for name in tables if name not in in_use]

        garbage = list(map(store.manifest_uri, removed))  # first, so that a killed gc leaves no version half there
        garbage += [uri for folder in folders for uri in FolderWalk(folder)]
        garbage += [f"{store.uri}/leases/{name}" for name in leases if name not in live]
        garbage += _drafts(store.uri, min(it["started"] - 2 for it in live.values()) if busy else math.inf)
        if not busy:
            garbage += _stale_cache(store) + (_unneeded_shards(store, kept) if keep and kept else [])
        size = 0
        for uri in garbage:
            with suppress(FileNotFoundError):
                size += files.stat(uri)[0]
            if not dry_run:
                files.remove(uri)
        for folder in () if dry_run or files.is_remote(store.uri) else folders:
            with suppress(OSError):
                os.rmdir(folder)
    places = (uri.removeprefix(f"{store.uri}/").partition("/")[0] for uri in garbage if "/.draft-" not in uri)
    kinds = Counter(_KINDS[place] for place in places) + Counter(
        {"half-written": sum("/.draft-" in it for it in garbage)}
    )
    about = {"versions": removed, "kept": [version.number for version in kept], "busy": busy, "dry_run": dry_run}
    return {"files": garbage, "bytes": size, "kinds": dict(kinds), **about}
