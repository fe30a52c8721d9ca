"""A store's numbered versions. A manifest is written last and create-only, so a version is whole or absent."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_file, digest_of
from audiotok.io.parquet_batches import BATCH_ROWS as BATCH_ROWS  # it was released under this module
from audiotok.io.parquet_batches import read_batches
from audiotok.store.stage_columns import LEGACY_COLUMNS, Column, find_column

FORMAT = 1
TAKEN_FOLDER = "taken"  # the folder of every number that was ever published


def manifest_digest(manifest: dict[str, Any]) -> str:
    return digest_of({key: value for key, value in manifest.items() if key != "digest"})


@dataclass(frozen=True)
class Version:
    store: str
    number: int
    manifest: dict[str, Any]

    @property
    def stages(self) -> dict[str, dict[str, Any]]:
        return dict(self.manifest["stages"])

    @cached_property
    def columns(self) -> list[Column]:
        if "stage_columns" not in self.manifest:
            return [column for column in LEGACY_COLUMNS if column.stage in self.stages]
        return [Column(**column) for column in self.manifest["stage_columns"]]

    def column(self, field: str) -> Column | None:
        return find_column(self.columns, field)

    @property
    def gain(self) -> Column | None:
        """What brings each clip to the recipe's `loudness`."""
        return self.column("gain_db") if self.manifest["recipe"].get("loudness") is not None else None

    def table(self, name: str) -> str:
        """The URI of "clips", "pairs", "ledger", "duplicates", "figures", "shards" or, if any was cut, "recordings"."""
        return f"{self.store}/{self.manifest['tables']}/{name}.parquet"

    def rows(self, table: str, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        for batch in read_batches(self.table(table), columns):
            yield from batch.to_pylist()

    def place(self, stage: str, at: dict[str, Any]) -> tuple[str, int]:
        """The shard's URI and the row in it, for a cell of a `STAGE_at` column."""
        return f"{self.store}/{self.manifest['stages'][stage]['folder']}/{at['shard']}", at["row"]

    def shards(self) -> set[str]:
        return {f"{self.store}/{row['shard']}" for row in self.rows("shards")}

    def is_readable(self, *tables: str) -> bool:
        try:
            return all(digest_file(self.table(name)) == self.manifest["digests"][name] for name in tables)
        except FileNotFoundError:
            return False

    def missing(self) -> list[str]:
        """The files that it needs and that are gone, by listings alone."""

        def gone(uris: set[str]) -> list[str]:
            folders = {uri.rpartition("/")[0] for uri in uris}
            return sorted(uris - {f"{folder}/{name}" for folder in folders for name in files.list_names(folder)})

        return gone(set(map(self.table, self.manifest["digests"]))) or gone(self.shards())


class Store:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.uri = files.absolute(location)
        if files.path_type(self.uri) == "file":
            raise AudiotokError(f"{self.uri} is a file, so it cannot be a store.")
        self._marker = files.read_json_or_empty(f"{self.uri}/audiotok.json")
        if self._marker.get("format", 0) > FORMAT:
            raise AudiotokError(
                f"{self.uri} is a store of format {self._marker['format']}, and this audiotok reads up to {FORMAT}. "
                "Upgrade audiotok."
            )

    @classmethod
    def existing(cls, location: str | os.PathLike[str]) -> "Store":
        if not ((store := cls(location))._marker or store.numbers()):
            raise AudiotokError(f"{store.uri} is not an audiotok store.")
        return store

    def create(self) -> None:
        if not self._marker:
            files.write_json(f"{self.uri}/audiotok.json", {"format": FORMAT})

    def numbers(self, folder: str = "versions") -> list[int]:
        stems = (name.removesuffix(".json") for name in files.list_names(f"{self.uri}/{folder}"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def current(self) -> Version | None:
        """For a run to build on: the newest version whose manifest is whole."""
        return next(filter(None, map(self.version_if_intact, reversed(self.numbers()))), None)

    def version_if_intact(self, number: int) -> Version | None:
        manifest = files.read_json_or_empty(self.manifest_uri(number))
        return Version(self.uri, number, manifest) if manifest.get("digest") == manifest_digest(manifest) else None

    def next_number(self) -> int:
        """Ask before `current`, and again if that is no lower. A number stays taken when its manifest is gone."""
        return max([0, *self.numbers(), *self.numbers(TAKEN_FOLDER)]) + 1

    def mark_taken(self, number: int) -> None:
        if not files.path_type(uri := self.manifest_uri(number, TAKEN_FOLDER)):
            files.write_json(uri, {})

    def version(self, number: int | None = None) -> Version:
        """The version of that number, or the current one."""
        if number is not None and (version := self.version_if_intact(number)):
            return version
        if number in (numbers := self.numbers()):
            raise AudiotokError(
                f"{self.manifest_uri(number)} is damaged. Restore it from a copy, or delete it. "
                "A run publishes a whole version in its place."
            )
        if not numbers:
            state = "has no published version yet" if self._marker else "is not an audiotok store"
            raise AudiotokError(f"{self.uri} {state}.")
        if number is not None:
            raise AudiotokError(f"{self.uri} has no version {number}; its newest is {numbers[-1]}.")
        return self.version(numbers[-1])

    def before(self, version: Version) -> Version | None:
        earlier = [number for number in self.numbers() if number < version.number]
        return self.version(earlier[-1]) if earlier else None

    def commit(self, number: int, manifest: dict[str, Any]) -> Version:
        """Raise FileExistsError if another run has taken the number."""
        manifest = manifest | {"created": datetime.now(UTC).isoformat()}
        manifest["digest"] = manifest_digest(manifest)
        files.write_json(self.manifest_uri(number), manifest, create_only=True)
        with suppress(*files.storage_errors()):  # it is published, and the next run marks it
            self.mark_taken(number)
        return Version(self.uri, number, manifest)

    def manifest_uri(self, number: int, folder: str = "versions") -> str:
        return f"{self.uri}/{folder}/{number:06d}.json"
