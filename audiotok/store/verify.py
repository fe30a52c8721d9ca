"""Implement `audiotok verify`: check a store's files against the digests that were recorded when they were written.

A version's files are its manifest, its tables, and the shards (Parquet files of stage results) that it points at.

A version is one published state of a dataset. Its manifest is a JSON file that records the digest (hash) of each table.
A shard's digest is part of its file name.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from audiotok.io import files
from audiotok.store.damage import check_file, report_damage
from audiotok.store.shards import digest_in_name, is_shard, list_shards
from audiotok.store.versions import Store

THREADS = 8


def verify_store(store: Store, number: int | None = None) -> dict[str, Any]:
    """Check every file of version `number`, or if that is None, of all versions and all other shards too.

    Return the version numbers, the count of files checked, and the problems found. Damaged shards are also marked in
    the store, so that the next run checks them and computes their results again.

    Each problem is `{"file": URI, "problem": "damaged" or "missing", "versions": the numbers of those that need it}`.
    """
    numbers = store.numbers() if number is None else [store.version(number).number]
    with ThreadPoolExecutor(THREADS) as threads:
        verifier = _Verifier(store, threads)
        for version_number in numbers:
            verifier.check_version(version_number)
        if number is None:
            verifier.check_files({uri: digest_in_name(uri) for uri in list_shards(store.uri)}, needed_by=[])

    problems = []
    for uri, affected_versions in sorted(verifier.affected_versions.items()):
        problem = verifier.problems[uri]
        problems.append({"file": uri, "problem": problem, "versions": affected_versions})
        if problem == "damaged" and is_shard(uri):
            with suppress(*files.storage_errors()):  # the store may be read-only or full
                report_damage(uri)
    return {"versions": numbers, "files": len(verifier.problems), "problems": problems}


class _Verifier:
    """A checker of files that remembers its findings, so that a file shared by several versions is read only once."""

    def __init__(self, store: Store, threads: ThreadPoolExecutor) -> None:
        self._store = store
        self._threads = threads
        self.problems: dict[str, str | None] = {}  # for each checked URI: "damaged", "missing", or None if intact
        self.affected_versions: dict[str, list[int]] = {}  # for each URI with a problem: the versions that need it

    def check_version(self, number: int) -> None:
        """Check a version's manifest, then its tables, then its shards, and record the problems on this object.

        The manifest lists the tables, and the table "shards" lists the shards. If either is damaged, the files that it
        lists are not checked.
        """
        manifest_uri = self._store.manifest_uri(number)
        version = self._store.version_if_intact(number)
        if version is None:
            if files.path_type(manifest_uri):  # otherwise `gc` has just removed this version
                self.problems[manifest_uri] = "damaged"
                self.affected_versions[manifest_uri] = [number]
            return
        self.problems[manifest_uri] = None
        table_digests = {version.table(name): digest for name, digest in version.manifest["digests"].items()}
        self.check_files(table_digests, needed_by=[number])
        if not self.problems[version.table("shards")]:
            self.check_files({uri: digest_in_name(uri) for uri in version.shards()}, needed_by=[number])

    def check_files(self, digest_by_uri: dict[str, str], needed_by: list[int]) -> None:
        """Check the files that are not checked yet, and record the results in `problems` and `affected_versions`.

        `digest_by_uri` has each file's expected digest. `needed_by` has the numbers of the versions that need the
        files.
        """
        unchecked = [uri for uri in digest_by_uri if uri not in self.problems]
        problems = self._threads.map(check_file, unchecked, [digest_by_uri[uri] for uri in unchecked])
        self.problems.update(zip(unchecked, problems, strict=True))
        for uri in digest_by_uri:
            if self.problems[uri]:
                self.affected_versions.setdefault(uri, []).extend(needed_by)
