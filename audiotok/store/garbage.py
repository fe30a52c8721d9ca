"""Remove what crashes left behind and, when asked, old versions with the shards that only they need."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from audiotok.io import files
from audiotok.store.history import PINNED
from audiotok.store.leases import leased, live_leases, new_id
from audiotok.store.shards import holds_arrays, stored_shards
from audiotok.store.versions import Store, Version

_OURS = ("cache", "models", PINNED, "results", "tables", "versions")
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
    """Shards that are newer than the current version stay: they are a stopped run's work towards the next."""
    needed = set().union(*(version.shards() for version in kept))
    published_ns = datetime.fromisoformat(kept[-1].manifest["created"]).timestamp() * 1e9
    unneeded = defaultdict(list)
    for uri in stored_shards(store.uri):
        folder, _, name = uri.rpartition("/")
        if uri not in needed and int(name.partition("-")[0]) < published_ns:
            unneeded[folder].append(uri)
    # No version points at results that have no array, but they are small, and spare a run from computing them again.
    return [uri for uris in unneeded.values() if any(map(holds_arrays, uris[:3])) for uri in uris]


def _stale_cache(store: Store) -> list[str]:
    used = (files.read_json(f"{store.uri}/last-run.json") or {}).get("cache")
    names = [
        name for name in files.names(f"{store.uri}/cache") if name.startswith(("index-", "ingest-", "near-", "pairs-"))
    ]
    return [f"{store.uri}/cache/{name}" for name in names if used and name not in used]


def collect(store: Store, keep: int | None = None, *, dry_run: bool = False) -> dict[str, Any]:
    """`keep` is how many of the newest versions stay, beside the pinned ones. With None, all do."""
    own = new_id()
    with nullcontext() if dry_run else leased(store.uri, own, collecting=True):
        # In this order: a run whose tables are listed either still has its lease, or has its manifest if it ever will.
        tables = [name for name in files.names(f"{store.uri}/tables") if _RUN_ID.fullmatch(name)]
        leases = list(filter(_RUN_ID.fullmatch, files.names(f"{store.uri}/leases")))
        live = live_leases(store.uri)
        busy = bool(live.keys() - {own})
        kept = versions = list(map(store.version, store.numbers()))
        if keep and not busy:
            pinned = store.numbers(PINNED)
            kept = [version for version in versions[:-keep] if version.number in pinned] + versions[-keep:]
        removed = sorted({version.number for version in versions} - {version.number for version in kept})
        in_use = {version.manifest["tables"].removeprefix("tables/") for version in kept} | live.keys()
        folders = [f"{store.uri}/tables/{name}" for name in tables if name not in in_use]

        garbage = list(map(store.manifest_uri, removed))  # first, so that a killed gc leaves no version half there
        garbage += [uri for folder in folders for uri in files.below(folder)]
        garbage += [f"{store.uri}/leases/{name}" for name in leases if name not in live]
        garbage += _drafts(store.uri, min(it["started"] - 2 for it in live.values()) if busy else math.inf)
        if not busy:
            garbage += _stale_cache(store) + (_unneeded_shards(store, kept) if keep and kept else [])
        size = 0
        for uri in garbage:
            with suppress(FileNotFoundError):
                size += files.stamp(uri)[0]
            if not dry_run:
                files.remove(uri)
        for folder in () if dry_run or files.is_remote(store.uri) else folders:
            with suppress(OSError):
                os.rmdir(folder)
    return {"files": garbage, "bytes": size, "versions": removed, "busy": busy, "dry_run": dry_run}
