"""Open a store, and read and commit its numbered versions.

A version is one published state of a dataset. It consists of a JSON manifest and some Parquet tables, which point at
shards (Parquet files of stage results). The manifest is written last, and never over an existing file. So a version is
either complete or absent, and two runs cannot publish the same number.

A store is the folder or S3 prefix that holds all these files. A stage is a computation that runs on every clip, such as
a codec. A recipe is the user's settings. A digest is a hash of some content. These keys of a manifest are used here:

- `tables` is the folder of the version's tables, "tables/RUN_ID". `digests` has each table's digest, by name.
- `stages` describes each stage, and `stage_columns` describes the columns that the stages computed.
- `digest` is the digest of the rest of the manifest, and shows whether the manifest is intact.
"""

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
from audiotok.io.parquet_batches import BATCH_ROWS as BATCH_ROWS  # released plug-ins import it from here
from audiotok.io.parquet_batches import read_batches
from audiotok.store.stage_columns import LEGACY_COLUMNS, Column, find_column
from audiotok.version import __version__

FORMAT = 1  # the newest store format that this code can read, and the format that it writes
TAKEN_FOLDER = "taken"  # holds an empty marker file for every version number that was ever published
_MARKER_FILE = "audiotok.json"  # marks a folder as a store, and holds the store's format


def manifest_digest(manifest: dict[str, Any]) -> str:
    """Return the digest of a manifest's contents, leaving out the `digest` key where that value is stored."""
    return digest_of({key: value for key, value in manifest.items() if key != "digest"})


def _missing_files(uris: set[str]) -> list[str]:
    """Return the sorted URIs of the files that do not exist. Each folder is listed once."""
    folders = {uri.rpartition("/")[0] for uri in uris}
    existing = {f"{folder}/{name}" for folder in folders for name in files.list_names(folder)}
    return sorted(uris - existing)


@dataclass(frozen=True)
class Version:
    """One published version of a dataset."""

    store: str  # the store's URI
    number: int
    manifest: dict[str, Any]

    @property
    def run_id(self) -> str:
        """Return the id of the run that wrote this version's tables."""
        return str(self.manifest["tables"]).removeprefix("tables/")

    @property
    def stages(self) -> dict[str, dict[str, Any]]:
        """Return each stage's description by name: its settings, its model and the `folder` of its shards."""
        return dict(self.manifest["stages"])

    @cached_property
    def columns(self) -> list[Column]:
        """Return the descriptions of the columns that the version's stages computed."""
        if "stage_columns" not in self.manifest:  # the first release did not record them
            return [column for column in LEGACY_COLUMNS if column.stage in self.stages]
        return [Column(**description) for description in self.manifest["stage_columns"]]

    def column(self, field: str) -> Column | None:
        """Return the column that holds a stage's output `field`, such as "tokens", or None if there is none."""
        return find_column(self.columns, field)

    @property
    def gain(self) -> Column | None:
        """Return the column with the gain in dB that brings each clip to the recipe's `loudness`, if that is set."""
        if self.manifest["recipe"].get("loudness") is None:
            return None
        return self.column("gain_db")

    def table(self, name: str) -> str:
        """Return the URI of one of the version's tables.

        The names are "clips", "pairs", "ledger", "duplicates", "figures" and "shards". Only some versions have
        "recordings" (if any were cut), "edits" (if there were any) and "rejected" (unless audiotok 0.1 wrote them).
        """
        return f"{self.store}/{self.manifest['tables']}/{name}.parquet"

    def rows(self, table: str, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
        """Yield each row of one of the version's tables as a dict."""
        for batch in read_batches(self.table(table), columns):
            yield from batch.to_pylist()

    def place(self, stage: str, at: dict[str, Any]) -> tuple[str, int]:
        """Return the shard's URI and the row number of one of a stage's results.

        `at` is the result's location as the version's `STAGE_at` column gives it: `{"shard": file name, "row": row}`.
        """
        folder = self.manifest["stages"][stage]["folder"]
        return f"{self.store}/{folder}/{at['shard']}", at["row"]

    def shards(self) -> set[str]:
        """Return the URIs of all the shards that this version needs."""
        # The table "shards" has one column, `shard`, which is a path relative to the store.
        return {f"{self.store}/{row['shard']}" for row in self.rows("shards")}

    def is_readable(self, *tables: str) -> bool:
        """Return True if each of the named tables exists and has the digest that the manifest records."""
        try:
            return all(digest_file(self.table(name)) == self.manifest["digests"][name] for name in tables)
        except FileNotFoundError:
            return False

    def missing(self) -> list[str]:
        """Return the URIs of the version's missing tables, or if there are none, of its missing shards.

        This only lists folders, so it does not detect damaged files.
        """
        table_uris = {self.table(name) for name in self.manifest["digests"]}
        return _missing_files(table_uris) or _missing_files(self.shards())


class Store:
    """A folder or S3 prefix that holds stage results and published versions. It need not exist yet."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.uri = files.absolute(location)
        if files.path_type(self.uri) == "file":
            raise AudiotokError(f"{self.uri} is a file, so it cannot be a store.")
        self._marker = files.read_json_or_empty(f"{self.uri}/{_MARKER_FILE}")
        if self._marker.get("format", 0) > FORMAT:
            raise AudiotokError(
                f"{self.uri} is a store of format {self._marker['format']}, and this audiotok reads up to {FORMAT}. "
                "Upgrade audiotok."
            )

    @classmethod
    def existing(cls, location: str | os.PathLike[str]) -> "Store":
        """Open a store, or raise AudiotokError if there is none at this location."""
        store = cls(location)
        if not store._marker and not store.numbers():
            raise AudiotokError(f"{store.uri} is not an audiotok store.")
        return store

    def create(self) -> None:
        """Mark the location as a store, unless it is already marked."""
        if not self._marker:
            files.write_json(f"{self.uri}/{_MARKER_FILE}", {"format": FORMAT})

    def numbers(self, folder: str = "versions") -> list[int]:
        """Return the sorted version numbers that have a file in `folder`. By default these are all stored versions."""
        stems = [name.removesuffix(".json") for name in files.list_names(f"{self.uri}/{folder}")]
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def current(self) -> Version | None:
        """Return the newest version whose manifest is intact, which is the version that a run builds on."""
        for number in reversed(self.numbers()):
            if version := self.version_if_intact(number):
                return version
        return None

    def version_if_intact(self, number: int) -> Version | None:
        """Return the version with this number, or None if its manifest is missing or damaged."""
        manifest = files.read_json_or_empty(self.manifest_uri(number))
        if manifest.get("digest") != manifest_digest(manifest):
            return None
        return Version(self.uri, number, manifest)

    def next_number(self) -> int:
        """Return the number for the next version. A number is never reused, even after its version is removed.

        Call this before `current`. If the current version's number is then not lower, another run has published between
        the two calls, and both must be repeated.
        """
        return max([0, *self.numbers(), *self.numbers(TAKEN_FOLDER)]) + 1

    def mark_taken(self, number: int) -> None:
        """Record that this version number has been used, so that `next_number` never returns it again."""
        marker_uri = self.manifest_uri(number, TAKEN_FOLDER)
        if not files.path_type(marker_uri):
            files.write_json(marker_uri, {})

    def version(self, number: int | None = None) -> Version:
        """Return the version with this number, or by default the newest. Raise AudiotokError if it cannot be read."""
        if number is not None:
            version = self.version_if_intact(number)
            if version:
                return version
        # Either no number was given, or that version cannot be read and the error must say why.
        numbers = self.numbers()
        if not numbers:
            state = "has no published version yet" if self._marker else "is not an audiotok store"
            raise AudiotokError(f"{self.uri} {state}.")
        if number is None:
            return self.version(numbers[-1])
        if number in numbers:
            raise AudiotokError(
                f"{self.manifest_uri(number)} is damaged. Restore it from a copy, or delete it. "
                "A run publishes a whole version in its place."
            )
        raise AudiotokError(f"{self.uri} has no version {number}; its newest is {numbers[-1]}.")

    def before(self, version: Version) -> Version | None:
        """Return the newest stored version that is older than `version`, or None if there is none."""
        earlier = [number for number in self.numbers() if number < version.number]
        return self.version(earlier[-1]) if earlier else None

    def commit(self, number: int, manifest: dict[str, Any]) -> Version:
        """Publish a version by writing its manifest. Raise FileExistsError if another run has taken this number.

        Three keys are added to the manifest: the time (`created`), the release of audiotok (`audiotok_version`, which
        audiotok 0.1 did not write) and the manifest's own `digest`. None of them affects the manifest's `checksum`,
        which identifies the dataset's contents.
        """
        manifest = manifest | {"created": datetime.now(UTC).isoformat(), "audiotok_version": __version__}
        manifest["digest"] = manifest_digest(manifest)
        files.write_json(self.manifest_uri(number), manifest, create_only=True)
        # The version is now published. If the marker cannot be written, the next run writes it.
        with suppress(*files.storage_errors()):
            self.mark_taken(number)
        return Version(self.uri, number, manifest)

    def manifest_uri(self, number: int, folder: str = "versions") -> str:
        """Return the URI of a version's manifest, or with another `folder`, of the version's marker file there."""
        return f"{self.uri}/{folder}/{number:06d}.json"
