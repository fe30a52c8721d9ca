"""Check a store's files against the digests that were recorded as they were written."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from audiotok.io import files
from audiotok.store.damage import check_file, report_damage
from audiotok.store.shards import SHARD_NAME, digest_in_name, list_shards
from audiotok.store.versions import Store

THREADS = 8


def verify_store(store: Store, number: int | None = None) -> dict[str, Any]:
    """Read all of one version's files, or of every version's and every other shard. A shared file is read once.

    It leaves word of each damaged shard for the next run.
    """
    found: dict[str, str | None] = {}
    users: dict[str, list[int]] = {}
    numbers = store.numbers() if number is None else [store.version(number).number]
    with ThreadPoolExecutor(THREADS) as threads:

        def check(digests: dict[str, str], *needed_by: int) -> None:
            new = [uri for uri in digests if uri not in found]
            found.update(zip(new, threads.map(check_file, new, map(digests.__getitem__, new)), strict=True))
            for uri in filter(found.get, digests):
                users.setdefault(uri, []).extend(needed_by)

        for at in numbers:
            if (version := store.version_if_intact(at)) is None:
                if files.path_type(uri := store.manifest_uri(at)):  # or else `gc` has just removed it
                    found[uri], users[uri] = "damaged", [at]
                continue
            found[store.manifest_uri(at)] = None
            check({version.table(name): digest for name, digest in version.manifest["digests"].items()}, at)
            if not found[version.table("shards")]:
                check({uri: digest_in_name(uri) for uri in version.shards()}, at)
        if number is None:
            check({uri: digest_in_name(uri) for uri in list_shards(store.uri)})
    for uri in (uri for uri in users if found[uri] == "damaged" and SHARD_NAME.fullmatch(uri.rpartition("/")[2])):
        with suppress(*files.storage_errors()):  # a store may be read-only, or full
            report_damage(uri)
    problems = [{"file": uri, "problem": found[uri], "versions": users[uri]} for uri in sorted(users)]
    return {"versions": numbers, "files": len(found), "problems": problems}
