"""Decide which of two overlapping runs on one store may publish: the run that read its inputs later.

A run is superseded when another run, with newer inputs, has published a version or has confirmed that the current
version is up to date. Only what happens after a run starts can supersede it. So a timestamp from a machine with a wrong
clock cannot block the store forever.

A version is one published state of the dataset, and its manifest is the JSON file that describes it. A lease is a file
that shows that a run is using the store. `read_at` is always the Unix time at which a run read its inputs.
"""

from typing import NamedTuple

from audiotok.io import files
from audiotok.store.leases import live_leases
from audiotok.store.versions import Store, Version

_CONFIRMATION_FILE = "confirmed.json"


class StoreSnapshot(NamedTuple):
    """The state of a store when a run starts."""

    newest_version: int  # 0 if there is none
    confirmed_read_at: float  # see `_confirmed_read_at`


def _confirmed_read_at(store: Store) -> float:
    """Return the Unix time at which the last run to call `confirm_unchanged` read its inputs, or 0 if none has."""
    confirmation = files.read_json_or_empty(f"{store.uri}/{_CONFIRMATION_FILE}")
    return float(confirmation.get("read_at", 0))


def take_snapshot(store: Store) -> StoreSnapshot:
    """Return the store's present state, which `is_superseded` later compares with."""
    return StoreSnapshot(max(store.numbers(), default=0), _confirmed_read_at(store))


def is_superseded(store: Store, latest: Version, at_start: StoreSnapshot, read_at: float) -> bool:
    """Return True if, since this run started, a run with newer inputs has published or confirmed a version.

    `latest` is the store's current version, and `read_at` is the Unix time at which this run read its inputs.
    """
    published_since_start = latest.number > at_start.newest_version
    if published_since_start and latest.manifest.get("read_at", 0) > read_at:
        return True
    confirmed_read_at = _confirmed_read_at(store)
    confirmed_since_start = confirmed_read_at != at_start.confirmed_read_at
    return confirmed_since_start and confirmed_read_at > read_at


def confirm_unchanged(store: Store, run_id: str, read_at: float) -> None:
    """Record that the current version matches the inputs as they were at `read_at`, if any other run is active.

    A slower run may have read an edit that the user has since undone. This record stops that run from publishing.
    """
    other_runs = live_leases(store.uri).keys() - {run_id}
    if other_runs:
        files.write_json(f"{store.uri}/{_CONFIRMATION_FILE}", {"read_at": read_at})
