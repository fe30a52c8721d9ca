"""The publish step, which writes a new version to the store unless the current version has the same contents.

The input is a staged version, whose tables are complete in the run's scratch folder. Gates are the quality checks that
can refuse to publish it. Publishing is optimistic: if another run publishes at the same time, this run compares itself
with that run's version and tries again.

- A *version* is one published state of the dataset. Its *manifest* is the JSON file that describes it.
- The *recipe* is the user's settings. A copy of it is in the manifest.
- A *shard* is a file of computed results, such as tokens. `gc` is the command that deletes unneeded shards.
- A *rollback* is an old version that the user has published again.
- A run is *superseded* if another run read the inputs later and has already finished.
"""

import posixpath
from typing import Any

from attrs import frozen

from audiotok.io import files
from audiotok.io.database import Database
from audiotok.io.digests import digest_of
from audiotok.steps.publish.gates import GateTripped, check_gates, refuse_empty
from audiotok.steps.publish.ledger import StagedVersion, check_row_counts
from audiotok.steps.publish.version_contents import (
    PublishConfig,
    build_manifest,
    check_results,
    referenced_shards,
    version_checksum,
    write_tables,
)
from audiotok.store import concurrent_runs
from audiotok.store.damage import known_damaged_shards
from audiotok.store.diff import changes_since
from audiotok.store.recompute_markers import existing_markers
from audiotok.store.rejects import save_rejects
from audiotok.store.table_cache import WANTED_SHARDS_FILE
from audiotok.store.versions import Store, Version

_LAST_RUN_FILE = "last-run.json"
# The keys of a recipe that decide which rows the dataset has. A change to any of them may shrink it on purpose.
_ROW_SELECTION_KEYS = ("sources", "filters", "duplicates", "pairs", "plugins")


@frozen
class PublishResult:
    """The result of the publish step."""

    version: Version  # the version to export
    reused: bool  # the version already existed, so this run published nothing
    superseded: bool = False  # this run published nothing because another run read the inputs later


def publish_version(staged: StagedVersion, config: PublishConfig, override_gates: bool = False) -> PublishResult:
    """Check the staged version, and publish it unless the store's current version can be used instead.

    If a gate refuses, the run's rejected rows are saved in the store, and GateTripped says how to list them.
    """
    check_row_counts(staged)
    with staged.open_database() as db:
        check_results(db, config)
        publisher = _Publisher(db, staged, config, override_gates)
        try:
            while True:
                if result := publisher.try_publish():
                    return result
        except GateTripped as error:
            if not staged.reject_counts:
                raise
            command = save_rejects(config.store, config.run_id, staged.ledger.path)
            raise GateTripped(f"{error} To list this run's rejected rows: {command}") from None


class _Publisher:
    """The state that all attempts to publish one staged version share."""

    def __init__(self, db: Database, staged: StagedVersion, config: PublishConfig, override_gates: bool) -> None:
        self._db = db
        self._staged = staged
        self._config = config
        self._override_gates = override_gates
        self._store = config.store
        self._read_at = staged.merged.ingest_totals.started_at  # the Unix time at which this run read its inputs
        self._manifest = build_manifest(db, staged, config)
        self._shard_paths = referenced_shards(db, staged, config.stages)
        self._last_run = files.read_json_or_empty(f"{self._store.uri}/{_LAST_RUN_FILE}")

    def try_publish(self) -> PublishResult | None:
        """Make one attempt to publish. Return None if another run published meanwhile, so that a retry is needed.

        The current version is returned, and nothing is published, if it is a rollback, if this run is superseded, or if
        it already has the same contents. Raise GateTripped if the new version is empty or a gate refuses it.
        """
        number = self._store.next_number()
        current = self._store.current()
        if current and current.number >= number:  # another run published between those two calls
            return None
        unpublished_shards = _record_unpublished_shards(self._store, self._shard_paths, current)

        # After a rollback, runs publish nothing until the user overrides the gates.
        is_rollback = bool(current and current.manifest.get("rolled_back_to"))
        if current and is_rollback and not self._override_gates:
            return PublishResult(current, reused=True)
        if current and self._is_superseded(current):
            return PublishResult(current, reused=True, superseded=True)
        refuse_empty(self._db)

        # An earlier run may have recomputed results and published nothing, as with `only`, `shard` or `limit`.
        has_recomputed_shards = bool(existing_markers([f"{self._store.uri}/{path}" for path in unpublished_shards]))
        must_publish = self._config.recomputed or has_recomputed_shards or is_rollback
        if current and not must_publish and _is_intact_and_identical(self._store, current, self._manifest):
            result = self._reuse(current, number)
        else:
            result = self._commit(number, current)
        if result:
            self._record_last_run()
        return result

    def _is_superseded(self, current: Version) -> bool:
        """Return True if a run that read the inputs later than this run has already finished."""
        return concurrent_runs.is_superseded(self._store, current, self._config.store_at_start, self._read_at)

    def _reuse(self, current: Version, next_number: int) -> PublishResult | None:
        """Record in the store that the `current` version is still up to date, and return it as this run's result.

        The record stops a slower run with older inputs from publishing. Return None if another run has published
        version `next_number` meanwhile.
        """
        self._store.mark_taken(current.number)  # in case the run that published it could not
        concurrent_runs.confirm_unchanged(self._store, self._config.run_id, self._read_at)
        if self._store.next_number() != next_number:
            return None
        return PublishResult(current, reused=True)

    def _commit(self, number: int, current: Version | None) -> PublishResult | None:
        """Check the gates, and write the tables and then the manifest. Return None if another run got there first."""
        if not self._override_gates:
            same_recipe = self._has_same_row_selection(current)
            check_gates(self._db, self._staged, self._config.gates, current, same_recipe=same_recipe)
        new_version = Version(self._store.uri, number, self._manifest)
        if "digests" not in self._manifest:  # otherwise an earlier attempt has written the tables and added this key
            write_tables(self._db, self._staged, self._config, new_version, self._shard_paths)
        changes = changes_since(current, new_version)
        if current and self._is_superseded(current):  # checked again, because the lines above can take long
            return None
        try:
            published = self._store.commit(number, self._manifest | {"changes": changes})
        except FileExistsError:
            return None
        files.remove(f"{self._store.uri}/{WANTED_SHARDS_FILE}")  # the new version now protects those shards from `gc`
        return PublishResult(published, reused=False)

    def _has_same_row_selection(self, current: Version | None) -> bool:
        """Return True if the recipe's settings that select rows (`_ROW_SELECTION_KEYS`) are the same as in the last
        run.

        If the store has no record of the last run, compare with the recipe of the `current` version instead.
        """
        previous_digest = self._last_run.get("choices")  # written by `_record_last_run`
        if not previous_digest and current:
            previous_digest = _row_selection_digest(current.manifest)
        return previous_digest == _row_selection_digest(self._manifest)

    def _record_last_run(self) -> None:
        """Record the digest of this run's recipe, for the `max_shrink` gate, and its cached tables, for `gc`.

        The manifests cannot hold this, because a change of recipe that changes no row publishes no manifest.
        """
        this_run = {"choices": _row_selection_digest(self._manifest), "cache": sorted(self._config.cache.used)}
        if this_run != self._last_run:
            files.write_json(f"{self._store.uri}/{_LAST_RUN_FILE}", this_run)


def _is_intact_and_identical(store: Store, current: Version, new_manifest: dict[str, Any]) -> bool:
    """Return True if `current` is the store's newest version, is intact, and has the contents of the new manifest."""
    if current.manifest["rows"] != new_manifest["rows"]:  # the counts of rows read, accepted and rejected
        return False
    if current.number != max(store.numbers()):  # a newer version exists, but its manifest is damaged
        return False
    table_names = list(current.manifest["digests"])  # the manifest has a digest for each table, by name
    if not current.is_readable(*table_names):
        return False
    if current.missing() or known_damaged_shards(current):  # both return lists of files
        return False
    return bool(version_checksum(current) == new_manifest["checksum"])


def _row_selection_digest(manifest: dict[str, Any]) -> str:
    """Return a digest of the parts of a manifest's recipe that decide which rows the dataset has.

    The digest ignores where the files are, so moving a project does not count as a change of recipe.
    """
    recipe = manifest["recipe"]
    project_folder = posixpath.dirname(recipe["store"])
    return digest_of([_strip_locations(recipe[key], project_folder) for key in _ROW_SELECTION_KEYS])


def _strip_locations(value: Any, project_folder: str) -> Any:
    """Return a copy of a JSON value in which absolute paths and URLs are shortened, and dicts have no None values.

    A path inside `project_folder` loses that prefix. Any other path is reduced to its last part.
    """
    if isinstance(value, dict):
        return {key: _strip_locations(child, project_folder) for key, child in value.items() if child is not None}
    if isinstance(value, list):
        return [_strip_locations(child, project_folder) for child in value]
    is_location = isinstance(value, str) and (value.startswith("/") or files.is_remote(value))
    if not is_location:
        return value
    if f"{value}/".startswith(f"{project_folder}/"):
        return value.removeprefix(project_folder)
    return posixpath.basename(value)


def _record_unpublished_shards(store: Store, shard_paths: set[str], current: Version | None) -> set[str]:
    """Record and return which of this run's shards (files of stage results) the `current` version does not list.

    `gc` keeps the recorded shards. So the run's work is not lost if something now stops it from publishing.
    """
    unpublished: set[str] = set()
    if current:  # without any version, `gc` removes no shards
        unpublished = set(shard_paths)
        if current.is_readable("shards"):
            unpublished -= {row["shard"] for row in current.rows("shards")}
    file_contents = {"shards": sorted(unpublished)} if unpublished else {}
    uri = f"{store.uri}/{WANTED_SHARDS_FILE}"
    if file_contents != files.read_json_or_empty(uri):
        files.write_json(uri, file_contents)
    return unpublished
