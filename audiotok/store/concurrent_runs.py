"""Of two runs that race, the one that read its inputs later decides what is current.

Only what has appeared since a run started can outrun it, so a machine with a wrong clock cannot block a store for good.
"""

from typing import NamedTuple

from audiotok.io import files
from audiotok.store.leases import live_leases
from audiotok.store.versions import Store, Version


class StoreSnapshot(NamedTuple):
    newest: int  # version
    confirmed_at: float  # when the last run to find it unchanged, beside another run, had read its inputs


def _confirmed_at(store: Store) -> float:
    return float(files.read_json_or_empty(f"{store.uri}/confirmed.json").get("read_at", 0))


def take_snapshot(store: Store) -> StoreSnapshot:
    return StoreSnapshot(max(store.numbers(), default=0), _confirmed_at(store))


def is_superseded(store: Store, last: Version, at_start: StoreSnapshot, read_at: float) -> bool:
    if last.number > at_start.newest and last.manifest.get("read_at", 0) > read_at:
        return True
    return at_start.confirmed_at != _confirmed_at(store) > read_at


def confirm_unchanged(store: Store, run_id: str, read_at: float) -> None:
    """A run that has nothing to publish must still stop a slower one from publishing what has since been undone."""
    if live_leases(store.uri).keys() - {run_id}:
        files.write_json(f"{store.uri}/confirmed.json", {"read_at": read_at})
