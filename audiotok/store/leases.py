"""Who is using a store, so that `gc` never takes what a run needs.

Each writes its own lease and then reads the others'. So of a run and a `gc` that start together, at least one sees the
other: the run waits, or `gc` holds back.
"""

import errno
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from audiotok.io import files
from audiotok.io.folder_walk import FolderWalk

RENEW_SECONDS = 60
EXPIRY_SECONDS = 900  # for a lease from another machine; on this one, the process itself is looked for

_STARTS_WITH_ID = re.compile(r"(\d{20})-[0-9a-f]{8}")

log = logging.getLogger("audiotok")


def new_run_id() -> str:
    """Names a run, its lease, its shards and its tables. Ids sort by time."""
    return f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"


def order_after_stored_runs(run_id: str, store: str) -> str:
    """Return this id, moved past that of every run whose results or tables are stored.

    Of two results for one input, the one whose run has the later id counts. So a run on a clock that was ahead would
    otherwise outrank all later ones.
    """
    names = [*files.list_names(f"{store}/tables"), *(uri.rpartition("/")[2] for uri in FolderWalk(f"{store}/results"))]
    latest = max((int(found[1]) for found in map(_STARTS_WITH_ID.match, names) if found), default=0)
    started, _, random_part = run_id.partition("-")
    return f"{max(int(started), latest + 1):020d}-{random_part}"


def _machine() -> str:
    namespace = "/proc/self/ns/pid"  # containers may share a host's name, and not see each other's processes
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"


def _is_live(lease: dict[str, Any]) -> bool:
    if lease["machine"] == _machine():
        try:
            process = psutil.Process(lease["pid"])
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            if process.create_time() <= lease["started"] + 1:  # the same one, though it may have slept for hours
                return True
        except psutil.NoSuchProcess:
            return False
    return bool(time.time() - lease["renewed"] < EXPIRY_SECONDS)


def _read(uri: str) -> dict[str, Any] | None:
    """An empty file is the lease of a `gc` on a full disk."""
    if lease := files.read_json_or_empty(uri):
        return lease
    try:
        renewed = files.modified_time(uri)
    except FileNotFoundError:
        return None
    is_fresh = time.time() - renewed < 2 * RENEW_SECONDS
    return {"machine": "", "collecting": True, "started": renewed, "renewed": renewed} if is_fresh else None


def live_leases(store: str) -> dict[str, dict[str, Any]]:
    leases = {name: _read(f"{store}/leases/{name}") for name in files.list_names(f"{store}/leases")}
    return {name: lease for name, lease in leases.items() if lease and _is_live(lease)}


@contextmanager
def hold_lease(store: str, name: str, *, collecting: bool = False) -> Iterator[None]:
    uri, ended = f"{store}/leases/{name}", threading.Event()
    lease = {"machine": _machine(), "pid": os.getpid(), "collecting": collecting, "started": time.time()}

    def renew() -> None:
        try:
            files.write_json(uri, lease | {"renewed": time.time()})
        except OSError as error:
            if not collecting or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            Path(uri).touch()

    def keep_renewing() -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(*files.storage_errors()):
                renew()

    renew()
    renewing = threading.Thread(target=keep_renewing, daemon=True)
    renewing.start()
    try:
        while not collecting and any(other["collecting"] for other in live_leases(store).values()):
            log.info("Waiting for `audiotok gc` to end.")
            time.sleep(5)
        yield
    finally:
        ended.set()
        renewing.join()
        with suppress(*files.storage_errors()):  # it lapses by itself
            files.remove(uri)
