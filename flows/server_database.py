"""Choose where the Prefect servers that audiotok starts keep their SQLite database."""

import logging
import os
import tempfile
from pathlib import Path

import psutil
from prefect.settings import get_current_settings

from audiotok.errors import AudiotokError

# A file system counts as a network one if the name of its type starts with one of these.
_NETWORK_FILESYSTEMS = (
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


def _is_on_network_filesystem(path: Path) -> bool:
    real_path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real_path.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # The deepest mount holds the path. Of two mounts at the same point, the later one hides the earlier one.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    is_overlay = "overlay" in mount.fstype  # such as fuse.fuse-overlayfs, which is a container's local disk
    return mount.fstype.startswith(_NETWORK_FILESYSTEMS) and not is_overlay


def database_environment() -> dict[str, str]:
    """Return environment variables that move a server's database to a local disk, or {} if it can stay where it is.

    By default, Prefect keeps an SQLite database in its home folder. SQLite's write-ahead log does not work if that
    folder is on a network file system.
    """
    settings = get_current_settings()
    url = settings.server.database.connection_url
    uses_default_database = url and url.get_secret_value().endswith(f"{settings.home}/prefect.db")
    if not uses_default_database or not _is_on_network_filesystem(settings.home):
        return {}

    folder = Path(tempfile.gettempdir(), f"audiotok-prefect-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise AudiotokError(f"{folder} is another user's. Set PREFECT_HOME to a folder on a local disk.")
    logging.getLogger("audiotok").info("%s is on a network, so Prefect's database is in %s.", settings.home, folder)
    return {"PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{folder}/prefect.db"}
