"""The publish step: write a version, unless the current one holds the same."""

import posixpath
from contextlib import suppress
from typing import Any

from attrs import frozen

from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.publish.contents import Publishing, check_results, checksum_of, manifest_of, shards_of, write_tables
from audiotok.publish.gates import check_gates, refuse_empty
from audiotok.publish.ledger import Draft, check_account
from audiotok.store import rivals
from audiotok.store.cache import WANTED
from audiotok.store.diff import changes_since
from audiotok.store.versions import Store, Version


@frozen
class Published:
    version: Version  # the one to export
    reused: bool  # this run did not make it
    outrun: bool = False  # by a run that read its inputs later


def publish(draft: Draft, publishing: Publishing, override_gates: bool = False) -> Published:
    store = publishing.store
    check_account(draft)
    with draft.opened() as db:
        check_results(db, publishing)
        manifest = manifest_of(db, draft, publishing)
        last_run = files.read_note(f"{store.uri}/last-run.json")
        shards = shards_of(db, draft, publishing.stages)
        published = None
        while not published:
            number, last = store.next_number(), store.current()
            if last and last.number >= number:
                continue
            held = last and last.manifest.get("rolled_back_to")
            _note_wanted(store, shards, last)
            if last and held and not override_gates:
                return Published(last, reused=True)
            if last and rivals.is_outrun(store, last, publishing.at_start, draft.merged.reading.at):
                return Published(last, reused=True, outrun=True)
            refuse_empty(db)
            if last and not (publishing.forced or held) and _holds_the_same(store, last, manifest):
                store.mark_taken(last.number)
                rivals.confirm(store, publishing.run_id, draft.merged.reading.at)
                published = Published(last, reused=True) if store.next_number() == number else None
                continue
            if not override_gates:
                before = last_run.get("choices") or (last and _choices(last.manifest))
                check_gates(db, draft, publishing.gates, last, same_recipe=before == _choices(manifest))
            new = Version(store.uri, number, manifest)
            if "digests" not in manifest:
                write_tables(db, draft, publishing, new, shards)
            changes = changes_since(last, new)
            if last and rivals.is_outrun(store, last, publishing.at_start, draft.merged.reading.at):
                continue
            with suppress(FileExistsError):  # another run won: hold ours against its version
                published = Published(store.commit(number, manifest | {"changes": changes}), reused=False)
                files.remove(f"{store.uri}/{WANTED}")
    # Kept apart from the manifests, since a change of recipe that changes no row publishes nothing.
    if last_run != (this_run := {"choices": _choices(manifest), "cache": sorted(publishing.cache.used)}):
        files.write_json(f"{store.uri}/last-run.json", this_run)
    return published


def _holds_the_same(store: Store, last: Version, manifest: dict[str, Any]) -> bool:
    """And is the newest, and whole."""
    if last.manifest["rows"] != manifest["rows"] or max(store.numbers()) != last.number:
        return False
    is_whole = last.is_readable(*last.manifest["digests"]) and not last.missing()
    return is_whole and checksum_of(last) == manifest["checksum"]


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
    if wanted != files.read_note(uri := f"{store.uri}/{WANTED}"):
        files.write_json(uri, wanted)
