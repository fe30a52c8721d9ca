"""The commands that look after a store's versions."""

import json
from typing import Annotated

import typer

from audiotok.cli.run_commands import AsJson
from audiotok.cli.store_commands import StorePath, escape_unprintable
from audiotok.errors import AudiotokError

VersionArgument = Annotated[int, typer.Argument(metavar="N", help="The version's number.")]


def versions(store: StorePath, as_json: AsJson = False) -> None:
    """List a store's versions. The last is the current one."""
    from audiotok.store.history import list_versions
    from audiotok.store.versions import Store

    listed = list_versions(Store.existing(store))
    if as_json:
        print(json.dumps({"versions": listed}))
        return
    print(f"version  {'created (UTC)':<16}{'clips':>12}{'pairs':>12}{'rejected':>12}{'hours':>12}")
    for it in listed:
        current, back = it is listed[-1], it["rolled_back_to"]
        notes = {"current": current, f"rollback to {back}": back, "held": current and back, "pinned": it["pinned"]}
        counts = f"{it['clips']:>12,}{it['pairs']:>12,}{it['rows']['rejected']:>12,}{it['hours']:>12,.2f}"
        created = it["created"][:16].replace("T", " ")
        print(f"{it['version']:>7}  {created}{counts}  {', '.join(filter(notes.get, notes))}".rstrip())


def diff(
    store: StorePath,
    old: Annotated[int | None, typer.Argument(metavar="[OLD]", help="[default: the one before NEW]")] = None,
    new: Annotated[int | None, typer.Argument(metavar="[NEW]", help="[default: the current one]")] = None,
    examples: Annotated[int, typer.Option(min=0, metavar="N", help="List so many of each kind of change.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show the clips, pairs and settings that differ between two versions."""
    from audiotok.store.diff import CHANGE_KINDS, diff_versions
    from audiotok.store.versions import Store

    opened = Store(store)
    after = opened.version(new)
    if not (before := opened.before(after) if old is None else opened.version(old)):
        raise AudiotokError(f"{opened.uri} has no version before {after.number} to compare it with.")
    found = diff_versions(before, after, examples)
    if as_json:
        print(json.dumps(found))
        return
    print(f"Version {before.number} to {after.number}")
    for table in ("clips", "pairs"):
        if before.manifest[table] or after.manifest[table]:
            print(f"{table}: " + ", ".join(f"{found[table][kind]:,} {kind}" for kind in CHANGE_KINDS))
        for it in found[table]["examples"]:
            print(escape_unprintable(f"  {it['change']:<8} {it['id']} ({it['detail']})"))
    print(f"settings: {len(found['settings'])} changed")
    for it in found["settings"]:
        print(escape_unprintable(f"  {it['key']}: {json.dumps(it['from'])} to {json.dumps(it['to'])}"))


def rollback(store: StorePath, number: VersionArgument) -> None:
    """Publish an old version again, and hold the store there."""
    from audiotok.store.history import roll_back, rollback_warning
    from audiotok.store.versions import Store

    print(rollback_warning(roll_back(Store.existing(store), number)))


def pin(
    store: StorePath,
    number: VersionArgument,
    remove: Annotated[bool, typer.Option("--remove", help="Unpin it.")] = False,
) -> None:
    """Keep a version from gc."""
    from audiotok.store import history
    from audiotok.store.versions import Store

    (history.unpin if remove else history.pin)(Store.existing(store), number)
    print(f"Version {number} is {'not ' if remove else ''}pinned.")


def verify(
    store: StorePath,
    version: Annotated[int | None, typer.Option(metavar="N", help="Only this version's files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check every file of a store against its recorded digest."""
    from audiotok.store.verify import verify_store
    from audiotok.store.versions import Store

    found = verify_store(Store.existing(store), version)
    if as_json:
        print(json.dumps(found))
    for it in () if as_json else found["problems"]:
        print(f"{it['problem']}: {it['file']} (versions: {', '.join(map(str, it['versions'])) or 'none'})")
    if found["problems"]:
        raise AudiotokError(
            f"{len(found['problems']):,} of {found['files']:,} files are missing or damaged. Run the recipe: it "
            "computes what is lost and publishes a whole version. Only a backup can mend the versions named."
        )
    if not as_json:
        print(f"All {found['files']:,} files are as they were written (versions: {len(found['versions']):,}).")
        print("There is nothing to do.")


def gc(
    store: StorePath,
    keep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Also remove all but the N newest and the pinned versions.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would go, and remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove crash leftovers and, with --keep, old versions and their shards."""
    from audiotok.store.garbage_collection import collect_garbage
    from audiotok.store.versions import Store

    found = collect_garbage(Store.existing(store), keep, dry_run=dry_run)
    if as_json:
        print(json.dumps(found))
        return
    for uri in found["files"] if dry_run else ():
        print(uri)
    removed, kept = (", ".join(map(str, found[key])) or "none" for key in ("versions", "kept"))
    verb = "Would remove" if dry_run else "Removed"
    what = ", ".join(f"{count:,} {name}" for name, count in found["kinds"].items())
    print(f"{verb} {len(found['files']):,} files, {found['bytes'] / 1e6:,.1f} MB{f' ({what})' if what else ''}.")
    print(f"Versions {'to remove' if dry_run else 'removed'}: {removed}. Kept: {kept}.")
    if dry_run and found["files"]:
        print("Nothing was removed. Run it again without --dry-run.")
    if keep is None and len(found["kept"]) > 1:
        print("To free the space of old versions as well, say how many to keep, as with --keep 3.")
    if found["busy"]:
        print("A run is using the store, so versions, shards and cached tables stay. Run gc again when it has ended.")
