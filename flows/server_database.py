"""Where the servers that audiotok starts keep Prefect's database."""

import logging
import os
import tempfile
from pathlib import Path

import psutil
from prefect.settings import get_current_settings

from audiotok.errors import AudiotokError

_NETWORK = (
    "9p",
    "afs",
    "beegfs",
    "ceph",
    "cifs",
    "fuse.",
    "glusterfs",
    "gpfs",
    "lustre",
    "nfs",
    "panfs",
    "smb",
    "weka",
)


def _is_on_network(path: Path) -> bool:
    mounts = [it for it in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(it.mountpoint)]
    nearest = max(reversed(mounts), key=lambda it: len(it.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK) and "overlay" not in nearest.fstype


def database_environment() -> dict[str, str]:
    """The environment for a server. SQLite's write-ahead log does not work on a network home, so it goes elsewhere."""
    settings = get_current_settings()
    url = settings.server.database.connection_url
    if not (url and url.get_secret_value().endswith(f"{settings.home}/prefect.db") and _is_on_network(settings.home)):
        return {}
    folder = Path(tempfile.gettempdir(), f"audiotok-prefect-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise AudiotokError(f"{folder} is another user's. Set PREFECT_HOME to a folder on a local disk.")
    logging.getLogger("audiotok").info("%s is on a network, so Prefect's database is in %s.", settings.home, folder)
    return {"PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{folder}/prefect.db"}
