"""The publish step: write a version, unless the current one holds the same."""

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
from audiotok.store.rejects import save_rejects
from audiotok.store.table_cache import WANTED_SHARDS_FILE
from audiotok.store.versions import Store, Version


@frozen
class PublishResult:
    version: Version  # the one to export
    reused: bool  # this run did not make it
    superseded: bool = False  # by a run that read its inputs later


def publish_version(draft: StagedVersion, publishing: PublishConfig, override_gates: bool = False) -> PublishResult:
    check_row_counts(draft)
    with draft.open_database() as db:
        check_results(db, publishing)
        publisher = _Publisher(db, draft, publishing, override_gates)
        try:
            while not (published := publisher.attempt()):
                pass
        except GateTripped as error:
            if not draft.reject_counts:
                raise
            command = save_rejects(publishing.store, publishing.run_id, draft.ledger.path)
            raise GateTripped(f"{error} To list this run's rejected rows: {command}") from None
    return published


class _Publisher:
    def __init__(self, db: Database, draft: StagedVersion, publishing: PublishConfig, override_gates: bool) -> None:
        self._db, self._draft, self._publishing, self._override_gates = db, draft, publishing, override_gates
        self._store = publishing.store
        self._manifest = build_manifest(db, draft, publishing)
        self._shards = referenced_shards(db, draft, publishing.stages)
        self._last_run = files.read_json_or_empty(f"{self._store.uri}/last-run.json")

    def attempt(self) -> PublishResult | None:
        """None if another run has published meanwhile, so that ours must be held against its version."""
        store, publishing = self._store, self._publishing
        number, last = store.next_number(), store.current()
        if last and last.number >= number:
            return None
        held = last and last.manifest.get("rolled_back_to")
        _note_wanted(store, self._shards, last)
        if last and held and not self._override_gates:
            return PublishResult(last, reused=True)
        if last and self._is_outrun(last):
            return PublishResult(last, reused=True, superseded=True)
        refuse_empty(self._db)
        if last and not (publishing.recomputed or held) and _holds_the_same(store, last, self._manifest):
            store.mark_taken(last.number)
            concurrent_runs.confirm_unchanged(store, publishing.run_id, self._draft.merged.reading.started_at)
            published = PublishResult(last, reused=True) if store.next_number() == number else None
        else:
            published = self._commit(number, last)
        # Kept apart from the manifests, since a change of recipe that changes no row publishes nothing.
        this_run = {"choices": _choices(self._manifest), "cache": sorted(publishing.cache.used)}
        if published and this_run != self._last_run:
            files.write_json(f"{store.uri}/last-run.json", this_run)
        return published

    def _is_outrun(self, last: Version) -> bool:
        return concurrent_runs.is_superseded(
            self._store, last, self._publishing.store_at_start, self._draft.merged.reading.started_at
        )

    def _commit(self, number: int, last: Version | None) -> PublishResult | None:
        manifest = self._manifest
        if not self._override_gates:
            before = self._last_run.get("choices") or (last and _choices(last.manifest))
            check_gates(self._db, self._draft, self._publishing.gates, last, same_recipe=before == _choices(manifest))
        new = Version(self._store.uri, number, manifest)
        if "digests" not in manifest:
            write_tables(self._db, self._draft, self._publishing, new, self._shards)
        changes = changes_since(last, new)
        if last and self._is_outrun(last):
            return None
        try:
            version = self._store.commit(number, manifest | {"changes": changes})
        except FileExistsError:
            return None
        files.remove(f"{self._store.uri}/{WANTED_SHARDS_FILE}")
        return PublishResult(version, reused=False)


def _holds_the_same(store: Store, last: Version, manifest: dict[str, Any]) -> bool:
    """And is the newest, and whole."""
    if last.manifest["rows"] != manifest["rows"] or max(store.numbers()) != last.number:
        return False
    is_whole = last.is_readable(*last.manifest["digests"]) and not last.missing() and not known_damaged_shards(last)
    return is_whole and version_checksum(last) == manifest["checksum"]


def _choices(manifest: dict[str, Any]) -> str:
    """Name the parts of a recipe that may shrink a dataset on purpose. Where its files lie is not one."""

    def placeless(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: placeless(it) for key, it in value.items() if it is not None}
        if isinstance(value, list):
            return list(map(placeless, value))
        if not (isinstance(value, str) and (value.startswith("/") or files.is_remote(value))):
            return value
        return value.removeprefix(home) if f"{value}/".startswith(f"{home}/") else posixpath.basename(value)

    home = posixpath.dirname(manifest["recipe"]["store"])
    return digest_of(
        [placeless(manifest["recipe"][key]) for key in ("sources", "filters", "duplicates", "pairs", "plugins")]
    )


def _note_wanted(store: Store, shards: set[str], last: Version | None) -> None:
    """Whatever keeps this run from publishing, `gc` must spare what it would have."""
    listed = {row["shard"] for row in last.rows("shards")} if last and last.is_readable("shards") else set()
    wanted = {"shards": sorted(shards - listed)} if last and shards - listed else {}
    if wanted != files.read_json_or_empty(uri := f"{store.uri}/{WANTED_SHARDS_FILE}"):
        files.write_json(uri, wanted)
