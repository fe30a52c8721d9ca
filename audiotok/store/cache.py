"""Tables that a step could make again, kept in the store under the key of their inputs."""

from audiotok.io import files


class Cache:
    def __init__(self, store: str, drafts: str | None = None) -> None:
        """With `drafts`, new tables go to that folder, and the store is only read."""
        self.used: set[str] = set()  # by this run; `gc` spares these
        self._store = store
        self._drafts = drafts

    def locate(self, step: str, key: str) -> tuple[str, bool]:
        """Where a table belongs, and whether it is there."""
        self.used.add(name := f"{step}-{key}.parquet")
        there = files.kind(uri := f"{self._store}/cache/{name}") is not None
        return uri if there or not self._drafts else f"{self._drafts}/{name}", there
