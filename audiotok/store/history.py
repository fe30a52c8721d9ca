"""List, pin and roll back the published versions of a store.

A version is one published state of a dataset, and its manifest is the JSON file that describes it. A pinned version is
never removed by `audiotok gc`. A lease is a file that stops `gc` from removing versions while it is held. A shard is a
Parquet file of computed results, such as tokens, that a version needs.
"""

from contextlib import suppress
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.store.damage import known_damaged_shards
from audiotok.store.diff import changes_since
from audiotok.store.leases import hold_lease, new_run_id
from audiotok.store.versions import Store, Version

PINNED_FOLDER = "pinned"  # holds an empty marker file for each pinned version


def list_versions(store: Store) -> list[dict[str, Any]]:
    """Return a summary of each version, oldest first."""
    pinned = store.numbers(PINNED_FOLDER)
    summaries = []
    for number in store.numbers():
        manifest = store.version(number).manifest
        summaries.append(
            {
                "version": number,
                "created": manifest.get("created"),
                "rows": manifest.get("rows"),
                "hours": manifest.get("hours"),
                "rolled_back_to": manifest.get("rolled_back_to"),
                # The manifest has these two counts for each split.
                "clips": sum(manifest["clips"].values()),
                "pairs": sum(manifest["pairs"].values()),
                "pinned": number in pinned,
            }
        )
    return summaries


def pin(store: Store, number: int) -> None:
    """Protect a version from `audiotok gc`."""
    with hold_lease(store.uri, new_run_id()):
        version = store.version(number)  # raises if there is no such version
        files.write_json(store.manifest_uri(version.number, PINNED_FOLDER), {})


def unpin(store: Store, number: int) -> None:
    """Allow `audiotok gc` to remove a pinned version again."""
    version = store.version(number)  # raises if there is no such version
    files.remove(store.manifest_uri(version.number, PINNED_FOLDER))


def roll_back(store: Store, number: int) -> Version:
    """Publish an old version again under the next free number, and return the new version.

    While a rollback is the current version, the store is "held": runs export that version and publish nothing new.
    Raise AudiotokError if a file of the old version is missing, or if one of its shards is known to be damaged.
    """
    with hold_lease(store.uri, new_run_id()):
        target = store.version(number)
        if missing := target.missing():
            raise AudiotokError(f"Cannot roll back to version {number}: {missing[0]} is gone.")
        if damaged := known_damaged_shards(target):
            raise AudiotokError(f"Cannot roll back to version {number}: {damaged[0]} is damaged.")
        manifest = target.manifest | {"rolled_back_to": number}
        while True:
            new_number = store.next_number()
            current = store.current()
            changes = changes_since(current, Version(store.uri, new_number, manifest))
            with suppress(FileExistsError):  # a run took that number first, so try the next
                return store.commit(new_number, manifest | {"changes": changes})


def rollback_warning(version: Version) -> str | None:
    """Return a warning that runs publish nothing new if this version is a rollback, and otherwise None."""
    target_number = version.manifest.get("rolled_back_to")
    if not target_number:
        return None
    return (
        f"The store is held: version {version.number} is a rollback to version {target_number}. Runs export it and "
        "publish nothing new. To publish again, run once with --override-gates."
    )
