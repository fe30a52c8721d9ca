"""A store's numbered versions. A manifest is written last and create-only, so a version is whole or absent."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok import files
from audiotok.errors import AudiotokError

FORMAT = 1
BATCH_ROWS = 2048


def read_batches(uri: str, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    with files.reading(uri) as file:
        yield from pq.ParquetFile(file, pre_buffer=False).iter_batches(BATCH_ROWS, columns=columns, use_threads=False)


@dataclass(frozen=True)
class Version:
    store: str
    number: int
    manifest: dict[str, Any]

    @property
    def stages(self) -> dict[str, dict[str, Any]]:
        return dict(self.manifest["stages"])

    def table(self, name: str) -> str:
        """The URI of "clips", "pairs" or "ledger"."""
        return f"{self.store}/{self.manifest['tables']}/{name}.parquet"

    def rows(self, table: str, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        for batch in read_batches(self.table(table), columns):
            yield from batch.to_pylist()

    def place(self, stage: str, at: dict[str, Any]) -> tuple[str, int]:
        """The shard's URI and the row in it, for a cell of a `STAGE_at` column."""
        return f"{self.store}/{self.manifest['stages'][stage]['folder']}/{at['shard']}", at["row"]


class Store:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.uri = files.absolute(location)
        if files.kind(self.uri) == "file":
            raise AudiotokError(f"{self.uri} is a file, so it cannot be a store.")
        self._marker = files.read_json(f"{self.uri}/audiotok.json")
        if self._marker and self._marker["format"] > FORMAT:
            raise AudiotokError(
                f"{self.uri} is a store of format {self._marker['format']}, and this audiotok reads up to {FORMAT}. "
                "Upgrade audiotok."
            )

    def create(self) -> None:
        if not self._marker:
            files.write_json(f"{self.uri}/audiotok.json", {"format": FORMAT})

    def numbers(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in files.names(f"{self.uri}/versions"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def current(self) -> Version | None:
        numbers = self.numbers()
        return self.version(numbers[-1]) if numbers else None

    def version(self, number: int | None = None) -> Version:
        """The version of that number, or the current one."""
        if number is not None and (manifest := files.read_json(self._manifest(number))):
            return Version(self.uri, number, manifest)
        if not (numbers := self.numbers()):
            state = "has no published version yet" if self._marker else "is not an audiotok store"
            raise AudiotokError(f"{self.uri} {state}.")
        if number is not None:
            raise AudiotokError(f"{self.uri} has no version {number}; its newest is {numbers[-1]}.")
        return self.version(numbers[-1])

    def commit(self, number: int, manifest: dict[str, Any]) -> Version:
        """Raise FileExistsError if another run has taken the number."""
        files.write_json(self._manifest(number), manifest, create_only=True)
        return Version(self.uri, number, manifest)

    def _manifest(self, number: int) -> str:
        return f"{self.uri}/versions/{number:06d}.json"
