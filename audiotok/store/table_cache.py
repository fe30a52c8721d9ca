"""Keep tables that a step could make again in the store's `cache` folder, under a key made from their inputs.

Each table has a checksum file beside it. A table with a missing or wrong checksum counts as absent, and is made again.

A step is one part of a run, such as "ingest" or "pairs". The store is the folder where audiotok keeps its results.
"""

from audiotok.io import files
from audiotok.io.digests import digest_file

CHECKSUM_SUFFIX = ".json"
# This file lists the shards (files of computed results) that the last run used, but that are not in the current
# published version. `audiotok gc` keeps them.
WANTED_SHARDS_FILE = "cache/wanted.json"


def write_checksum(uri: str) -> None:
    """Write the checksum file for the finished file at `uri`."""
    files.write_json(uri + CHECKSUM_SUFFIX, {"digest": digest_file(uri)})


def matches_checksum(uri: str) -> bool:
    """Return True if the file at `uri` and its checksum file both exist and agree."""
    try:
        checksum = files.read_json_or_empty(uri + CHECKSUM_SUFFIX)
        return bool(checksum) and checksum.get("digest") == digest_file(uri)
    except FileNotFoundError:
        return False


class TableCache:
    """The cached tables of one store, with a record of which ones were asked for."""

    def __init__(self, store: str, dry_run_folder: str | None = None) -> None:
        """Use the cache of `store`. With `dry_run_folder`, new tables go there, and the store is only read."""
        self.used: set[str] = set()  # the file names that this run needs, which `audiotok gc` must keep
        self._store = store
        self._dry_run_folder = dry_run_folder

    def locate(self, step: str, key: str, recompute: bool) -> tuple[str, bool]:
        """Return a table's URI, and True if an intact table is there. With `recompute`, it always counts as absent.

        If the table is absent, the caller writes it to that URI and then calls `write_checksum`.
        """
        name = f"{step}-{key}.parquet"
        self.used.add(name)
        uri = f"{self._store}/cache/{name}"
        if not recompute and matches_checksum(uri):
            return uri, True
        if self._dry_run_folder:
            return f"{self._dry_run_folder}/{name}", False
        return uri, False
