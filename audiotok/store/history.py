"""List, pin and roll back a store's versions."""

from contextlib import suppress
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.store.damage import known_damaged_shards
from audiotok.store.diff import changes_since
from audiotok.store.leases import hold_lease, new_run_id
from audiotok.store.versions import Store, Version

PINNED_FOLDER = "pinned"


def list_versions(store: Store) -> list[dict[str, Any]]:
    pinned = store.numbers(PINNED_FOLDER)
    return [
        {
            "version": version.number,
            **{key: version.manifest.get(key) for key in ("created", "rows", "hours", "rolled_back_to")},
            **{table: sum(version.manifest[table].values()) for table in ("clips", "pairs")},
            "pinned": version.number in pinned,
        }
        for version in map(store.version, store.numbers())
    ]


def pin(store: Store, number: int) -> None:
    """Keep a version from `gc`."""
    with hold_lease(store.uri, new_run_id()):
        files.write_json(store.manifest_uri(store.version(number).number, PINNED_FOLDER), {})


def unpin(store: Store, number: int) -> None:
    files.remove(store.manifest_uri(store.version(number).number, PINNED_FOLDER))


def roll_back(store: Store, number: int) -> Version:
    """Publish an old version again under the next number. While that is the current one, the store is held."""
    with hold_lease(store.uri, new_run_id()):
        old = store.version(number)
        if missing := old.missing():
            raise AudiotokError(f"Cannot roll back to version {number}: {missing[0]} is gone.")
        if damaged := known_damaged_shards(old):
            raise AudiotokError(f"Cannot roll back to version {number}: {damaged[0]} is damaged.")
        while True:
            next_number, last = store.next_number(), store.current()
            draft = Version(store.uri, next_number, old.manifest | {"rolled_back_to": number})
            with suppress(FileExistsError):  # a run took that number
                return store.commit(draft.number, draft.manifest | {"changes": changes_since(last, draft)})


def rollback_warning(version: Version) -> str | None:
    if not (number := version.manifest.get("rolled_back_to")):
        return None
    return (
        f"The store is held: version {version.number} is a rollback to version {number}. Runs export it and publish "
        "nothing new. To publish again, run once with --override-gates."
    )
