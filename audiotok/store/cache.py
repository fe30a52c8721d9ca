"""Tables that a step could make again, kept in the store under the key of their inputs.

Each has its digest beside it. One that lacks that, or differs from it, counts as absent, and so is made again.
"""

from audiotok.io import files
from audiotok.io.digests import digest_file

SEAL = ".json"
WANTED = "cache/wanted.json"  # the shards that the last run needed, and that no version of its lists


def seal(uri: str) -> None:
    files.write_json(uri + SEAL, {"digest": digest_file(uri)})


def is_whole(uri: str) -> bool:
    try:
        return bool(recorded := files.read_note(uri + SEAL)) and recorded.get("digest") == digest_file(uri)
    except FileNotFoundError:
        return False


class Cache:
    def __init__(self, store: str, drafts: str | None = None) -> None:
        """With `drafts`, new tables go to that folder, and the store is only read."""
        self.used: set[str] = set()  # by this run; `gc` spares these
        self._store = store
        self._drafts = drafts

    def locate(self, step: str, key: str, forced: bool) -> tuple[str, bool]:
        """Where a table belongs, and whether it is there. Whoever writes one then seals it."""
        self.used.add(name := f"{step}-{key}.parquet")
        uri = f"{self._store}/cache/{name}"
        there = not forced and is_whole(uri)
        return uri if there or not self._drafts else f"{self._drafts}/{name}", there
