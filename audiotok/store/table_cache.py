"""Tables that a step could make again, kept in the store under the key of their inputs.

Each has its digest beside it. One that lacks that, or differs from it, counts as absent, and so is made again.
"""

from audiotok.io import files
from audiotok.io.digests import digest_file

CHECKSUM_SUFFIX = ".json"
WANTED_SHARDS_FILE = "cache/wanted.json"  # the shards that the last run needed, and that no version of its lists


def write_checksum(uri: str) -> None:
    files.write_json(uri + CHECKSUM_SUFFIX, {"digest": digest_file(uri)})


def matches_checksum(uri: str) -> bool:
    try:
        return bool(recorded := files.read_json_or_empty(uri + CHECKSUM_SUFFIX)) and recorded.get(
            "digest"
        ) == digest_file(uri)
    except FileNotFoundError:
        return False


class TableCache:
    def __init__(self, store: str, drafts: str | None = None) -> None:
        """With `drafts`, new tables go to that folder, and the store is only read."""
        self.used: set[str] = set()  # by this run; `gc` spares these
        self._store = store
        self._drafts = drafts

    def locate(self, step: str, key: str, recompute: bool) -> tuple[str, bool]:
        """Where a table belongs, and whether it is there. Whoever writes one then seals it."""
        self.used.add(name := f"{step}-{key}.parquet")
        uri = f"{self._store}/cache/{name}"
        there = not recompute and matches_checksum(uri)
        return uri if there or not self._drafts else f"{self._drafts}/{name}", there
