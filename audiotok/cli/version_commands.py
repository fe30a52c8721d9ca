"""The commands that maintain a store's versions: `versions`, `diff`, `rollback`, `pin`, `verify` and `gc`.

A store is the folder in which runs keep their results. A version is a numbered snapshot of the dataset that a run
published there. A shard is a file of results, which several versions may share. A version's manifest is the JSON file
that describes it. A digest is a hash of a file's bytes, and `gc` stands for garbage collection.
"""

import json
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from audiotok.cli.run_commands import AsJson
from audiotok.cli.store_commands import StorePath, escape_unprintable
from audiotok.errors import AudiotokError

VersionArgument = Annotated[int, typer.Argument(metavar="N", help="The version's number.")]


def versions(store: StorePath, as_json: AsJson = False) -> None:
    """List a store's versions. The last is the current one."""
    from audiotok.store.history import list_versions
    from audiotok.store.versions import Store

    summaries = list_versions(Store.existing(store))
    if as_json:
        print(json.dumps({"versions": summaries}))
        return
    print(f"version  {'created (UTC)':<16}{'clips':>12}{'pairs':>12}{'rejected':>12}{'hours':>12}")
    for summary in summaries:
        print(_format_version(summary, is_current=summary is summaries[-1]))


def _format_version(summary: dict[str, Any], is_current: bool) -> str:
    """Return one line of the table that `audiotok versions` prints.

    `summary` has the `version` number, the ISO time when it was `created`, its `clips`, `pairs` and `hours`, its counts
    of `rows`, whether it is `pinned`, and the number of the version that it was `rolled_back_to`, if any.
    """
    labels = []
    if is_current:
        labels.append("current")
    if summary["rolled_back_to"]:
        labels.append(f"rollback to {summary['rolled_back_to']}")
        if is_current:
            labels.append("held")  # After a rollback, runs do not publish until the user allows it.
    if summary["pinned"]:
        labels.append("pinned")

    created = summary["created"][:16].replace("T", " ")  # as in 2025-01-31 02:00
    rejected = summary["rows"]["rejected"]
    counts = f"{summary['clips']:>12,}{summary['pairs']:>12,}{rejected:>12,}{summary['hours']:>12,.2f}"
    return f"{summary['version']:>7}  {created}{counts}  {', '.join(labels)}".rstrip()


def diff(
    store: StorePath,
    old: Annotated[int | None, typer.Argument(metavar="[OLD]", help="[default: the one before NEW]")] = None,
    new: Annotated[int | None, typer.Argument(metavar="[NEW]", help="[default: the current one]")] = None,
    examples: Annotated[int, typer.Option(min=0, metavar="N", help="List N examples of each kind of change.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show the clips, pairs, edits and settings that differ between two versions."""
    from audiotok.store.diff import CHANGE_KINDS, diff_versions
    from audiotok.store.versions import Store

    opened_store = Store(store)
    new_version = opened_store.version(new)
    old_version = opened_store.before(new_version) if old is None else opened_store.version(old)
    if not old_version:
        raise AudiotokError(f"{opened_store.uri} has no version before {new_version.number} to compare it with.")
    # "clips" and "pairs" each have a count for each of `CHANGE_KINDS`, and "examples". "settings" is a list of changes.
    changes = diff_versions(old_version, new_version, examples)
    if as_json:
        print(json.dumps(changes))
        return

    print(f"Version {old_version.number} to {new_version.number}")
    for table_name in ("clips", "pairs"):
        has_rows = old_version.manifest[table_name] or new_version.manifest[table_name]
        if has_rows:
            counts = ", ".join(f"{changes[table_name][kind]:,} {kind}" for kind in CHANGE_KINDS)
            print(f"{table_name}: {counts}")
        for example in changes[table_name]["examples"]:
            print(escape_unprintable(f"  {example['change']:<8} {example['id']} ({example['detail']})"))
    if edits := changes.get("edits"):
        print(f"edits: {edits['changed']:,} changed")
        for example in edits["examples"]:
            print(escape_unprintable(f"  {example['id']}: {example['detail']}"))
    print(f"settings: {len(changes['settings'])} changed")
    for setting in changes["settings"]:
        print(escape_unprintable(f"  {setting['key']}: {json.dumps(setting['from'])} to {json.dumps(setting['to'])}"))


def rollback(store: StorePath, number: VersionArgument) -> None:
    """Publish an old version again, and stop later runs from replacing it."""
    from audiotok.store.history import roll_back, rollback_warning
    from audiotok.store.versions import Store

    restored = roll_back(Store.existing(store), number)
    print(rollback_warning(restored))


def pin(
    store: StorePath,
    number: VersionArgument,
    remove: Annotated[bool, typer.Option("--remove", help="Unpin it.")] = False,
) -> None:
    """Protect a version from being removed by gc."""
    from audiotok.store import history
    from audiotok.store.versions import Store

    if remove:
        history.unpin(Store.existing(store), number)
        print(f"Version {number} is not pinned.")
    else:
        history.pin(Store.existing(store), number)
        print(f"Version {number} is pinned.")


def verify(
    store: StorePath,
    version: Annotated[int | None, typer.Option(metavar="N", help="Check only this version's files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check every file of a store against its recorded digest."""
    from audiotok.store.verify import verify_store
    from audiotok.store.versions import Store

    verification = verify_store(Store.existing(store), version)
    # Each problem names a file, says whether it is missing or damaged, and lists the versions that need it.
    problems = verification["problems"]
    if as_json:
        print(json.dumps(verification))
    elif problems:
        for problem in problems:
            print(f"{problem['problem']}: {problem['file']} (versions: {_format_numbers(problem['versions'])})")
    else:
        version_count = len(verification["versions"])
        print(f"All {verification['files']:,} files are as they were written (versions: {version_count:,}).")
        print("There is nothing to do.")

    if problems:
        raise AudiotokError(
            f"{len(problems):,} of {verification['files']:,} files are missing or damaged. Run the recipe: it "
            "computes what is lost and publishes a whole version. Only a backup can mend the versions named."
        )


def gc(
    store: StorePath,
    keep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Also remove all but the N newest and the pinned versions.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be removed, and remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove crash leftovers and, with --keep, old versions and their shards."""
    from audiotok.store.garbage_collection import collect_garbage
    from audiotok.store.versions import Store

    gc_summary = collect_garbage(Store.existing(store), keep, dry_run=dry_run)
    if as_json:
        print(json.dumps(gc_summary))
        return

    _print_removed(gc_summary, dry_run)
    if dry_run and gc_summary["files"]:
        print("Nothing was removed. Run it again without --dry-run.")
    if keep is None and len(gc_summary["kept"]) > 1:
        print("To free the space of old versions as well, say how many to keep, as with --keep 3.")
    if gc_summary["busy"]:
        print("A run is using the store, so versions, shards and cached tables stay. Run gc again when it has ended.")


def _print_removed(gc_summary: dict[str, Any], dry_run: bool) -> None:
    """Print the files and versions that garbage collection removed, or in a dry run, would remove.

    `gc_summary` has the URIs of the `files`, their total `bytes`, their counts by kind (`kinds`), and the numbers of
    the removed `versions` and of the `kept` versions.
    """
    totals = f"{len(gc_summary['files']):,} files, {gc_summary['bytes'] / 1e6:,.1f} MB"
    if gc_summary["kinds"]:
        counts = ", ".join(f"{count:,} {file_kind}" for file_kind, count in gc_summary["kinds"].items())
        totals += f" ({counts})"
    removed_versions = _format_numbers(gc_summary["versions"])
    kept_versions = _format_numbers(gc_summary["kept"])

    if dry_run:
        for uri in gc_summary["files"]:
            print(uri)
        print(f"Would remove {totals}.")
        print(f"Versions to remove: {removed_versions}. Kept: {kept_versions}.")
    else:
        print(f"Removed {totals}.")
        print(f"Versions removed: {removed_versions}. Kept: {kept_versions}.")


def _format_numbers(numbers: Iterable[int]) -> str:
    """Return a list such as "1, 2, 5", or "none" if there are no numbers."""
    return ", ".join(str(number) for number in numbers) or "none"
