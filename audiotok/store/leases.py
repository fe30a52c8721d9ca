"""Track which processes are using a store, so that `audiotok gc` never removes what a run needs.

A lease is a JSON file in the store's `leases` folder, which its process rewrites regularly. Its keys are `machine`,
`pid`, `collecting` (True for `gc`), and the Unix times `started` and `renewed`.

Each process first writes its own lease and then reads the others. So if a run and a `gc` start together, at least one
of them sees the other: the run waits, or `gc` removes only what no run can need.

`audiotok gc` deletes the files that a store no longer needs. A lease is live while its process is running. A shard is a
Parquet file of computed results, and its name starts with the id of the run that wrote it.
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
EXPIRY_SECONDS = 900  # applies to other machines' leases; on this machine we can check the process itself
_GC_POLL_SECONDS = 5
_START_TIME_MARGIN_SECONDS = 1  # the system reports a process's start time only roughly

_RUN_ID_PREFIX = re.compile(r"(\d{20})-[0-9a-f]{8}")  # the group is the run's start time in nanoseconds

log = logging.getLogger("audiotok")


def new_run_id() -> str:
    """Return a new id for a run, which also names its lease, shards and tables. Ids sort by time."""
    return f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}"


def order_after_stored_runs(run_id: str, store_uri: str) -> str:
    """Return `run_id`, with its timestamp raised if needed to sort after every run that has files in the store.

    When an input has two stored results, the result of the run with the later id is used. Without this function, a run
    on a machine whose clock was ahead would outrank all the runs that follow it.
    """
    table_folder_names = files.list_names(f"{store_uri}/tables")
    shard_names = [uri.rpartition("/")[2] for uri in FolderWalk(f"{store_uri}/results")]
    latest_ns = 0
    for name in (*table_folder_names, *shard_names):
        if match := _RUN_ID_PREFIX.match(name):
            latest_ns = max(latest_ns, int(match[1]))
    started_ns, _, random_part = run_id.partition("-")
    return f"{max(int(started_ns), latest_ns + 1):020d}-{random_part}"


def _machine_id() -> str:
    """Return a name that two processes share only if they can see each other's process ids."""
    # Containers may have the same host name but separate PID namespaces.
    namespace_link = "/proc/self/ns/pid"
    namespace = os.readlink(namespace_link) if os.path.islink(namespace_link) else ""
    return f"{socket.gethostname()} {namespace}"


def _is_live(lease: dict[str, Any]) -> bool:
    """Return True if the lease's process is still running or, where that is unknown, renewed the lease recently."""
    if lease["machine"] == _machine_id():
        try:
            process = psutil.Process(lease["pid"])
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            # The system reuses pids, so only a process that started before the lease can be its owner. Its lease is
            # live even if the machine was suspended for hours and the lease was not renewed.
            if process.create_time() <= lease["started"] + _START_TIME_MARGIN_SECONDS:
                return True
        except psutil.NoSuchProcess:
            return False
    # The lease is from another machine, or its pid may now belong to a different process.
    return bool(time.time() - lease["renewed"] < EXPIRY_SECONDS)


def _read_lease(uri: str) -> dict[str, Any] | None:
    """Return the lease in this file, or None if there is none.

    On a full disk, `gc` can only create an empty file. So an empty file with a recent time counts as a lease of `gc`.
    """
    if lease := files.read_json_or_empty(uri):
        return lease
    try:
        modified = files.modified_time(uri)
    except FileNotFoundError:
        return None
    if time.time() - modified >= 2 * RENEW_SECONDS:
        return None
    return {"machine": "", "collecting": True, "started": modified, "renewed": modified}


def live_leases(store_uri: str) -> dict[str, dict[str, Any]]:
    """Return the leases of the processes that are using the store now, by file name."""
    live_lease_by_name = {}
    for name in files.list_names(f"{store_uri}/leases"):
        lease = _read_lease(f"{store_uri}/leases/{name}")
        if lease and _is_live(lease):
            live_lease_by_name[name] = lease
    return live_lease_by_name


def _write_lease(uri: str, lease: dict[str, Any]) -> None:
    """Write or renew a lease. On a full disk, `gc` only touches the file, since it must still be able to free space."""
    try:
        files.write_json(uri, lease | {"renewed": time.time()})
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        if not (lease["collecting"] and is_disk_full):
            raise
        Path(uri).touch()


def _wait_for_gc(store_uri: str) -> None:
    """Block until no `audiotok gc` holds a lease on the store."""
    while any(lease["collecting"] for lease in live_leases(store_uri).values()):
        log.info("Waiting for `audiotok gc` to end.")
        time.sleep(_GC_POLL_SECONDS)


@contextmanager
def hold_lease(store_uri: str, name: str, *, collecting: bool = False) -> Iterator[None]:
    """Hold a lease on the store during the `with` block, and renew it from a background thread.

    `gc` passes `collecting=True`. Every other caller first waits until no `gc` is running.
    """
    uri = f"{store_uri}/leases/{name}"
    lease = {"machine": _machine_id(), "pid": os.getpid(), "collecting": collecting, "started": time.time()}
    released = threading.Event()

    def renew_until_released() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(*files.storage_errors()):
                _write_lease(uri, lease)

    _write_lease(uri, lease)
    renewer = threading.Thread(target=renew_until_released, daemon=True)
    renewer.start()
    try:
        if not collecting:
            _wait_for_gc(store_uri)
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(*files.storage_errors()):  # a lease that is left behind expires by itself
            files.remove(uri)
