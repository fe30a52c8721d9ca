"""Files by URI: an absolute path or a URL. A file written here is seen whole or not at all.

Users' names may hold `*` or `[`, so only `matching` calls an fsspec method that expands patterns.
"""

import errno
import json
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from audiotok.errors import AudiotokError

_URL = re.compile(r"[a-z][a-z0-9]+://")
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)  # any other error may be an outage


def is_remote(uri: str) -> bool:
    return _URL.match(uri) is not None


def resolve(location: str, folder: str) -> str:
    """Give the URI of a location that, if relative, starts at `folder`."""
    location = location.removeprefix("file://")
    if is_remote(location):
        return location.rstrip("/")
    if location.startswith("/") or not is_remote(folder):
        return os.path.abspath(os.path.join(folder, location))
    protocol, path = folder.split("://", 1)
    return f"{protocol}://{posixpath.normpath(posixpath.join(path, location))}"


def absolute(location: str | os.PathLike[str], folder: str = "") -> str:
    """Give the URI of a location that a person typed, which may start with `~`."""
    return resolve(os.path.expanduser(location), folder)


def filesystem(uri: str) -> fsspec.AbstractFileSystem:
    if not is_remote(uri):
        return fsspec.filesystem("file")
    try:
        return fsspec.filesystem(uri.split("://")[0], use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise AudiotokError(f"Cannot open {uri}: {error}") from error


def kind(uri: str) -> str | None:
    """Give "file", "directory" or None. fsspec's own `exists` and `isfile` take an outage for absence."""
    try:
        return str(filesystem(uri).info(uri)["type"])
    except (FileNotFoundError, NotADirectoryError):
        return None


def names(folder: str) -> list[str]:
    """List a folder's finished entries in order. A folder that is not there has none."""
    try:
        found = filesystem(folder).ls(folder, detail=False) if is_remote(folder) else os.listdir(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in ABSENT:
            return []
        raise
    return sorted(name for name in map(posixpath.basename, found) if not name.startswith("."))


def _as_uri(path: str, like: str) -> str:
    return f"{like.split('://')[0]}://{path}" if is_remote(like) else path


def below(folder: str) -> Iterator[str]:
    """Every file under a folder, at any depth, but for hidden ones."""
    if is_remote(folder):
        uris = (_as_uri(path, folder) for path in filesystem(folder).find(folder))
    else:
        uris = (os.path.join(at, name) for at, _, found in os.walk(folder, followlinks=True) for name in found)
    return (uri for uri in uris if "/." not in uri[len(folder) :])


def matching(pattern: str) -> list[str]:
    return sorted(_as_uri(path, pattern) for path in filesystem(pattern).glob(pattern))


def remove(uri: str) -> None:
    with suppress(FileNotFoundError):
        filesystem(uri).rm_file(uri)


def reading(uri: str) -> BufferedReader:
    file: BufferedReader = filesystem(uri).open(uri, "rb") if is_remote(uri) else open(uri, "rb")  # noqa: SIM115
    return file


@contextmanager
def local_copy(uri: str) -> Iterator[str]:
    if not is_remote(uri):
        yield uri
        return
    with tempfile.NamedTemporaryFile() as copy:
        filesystem(uri).get_file(uri, copy.name)
        yield copy.name


def draft_path(uri: str) -> Path:
    """Give a fresh hidden path from which `place` can put a file at `uri` in one step."""
    folder = Path(tempfile.gettempdir()) if is_remote(uri) else Path(uri).parent
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f".draft-{uuid.uuid4().hex}"


def place(draft: Path, uri: str, *, create_only: bool = False) -> None:
    """Put a finished local file at `uri`. With `create_only`, raise FileExistsError if one is there."""
    if is_remote(uri):
        filesystem(uri).put_file(str(draft), uri, mode="create" if create_only else "overwrite")
        return
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    Path(uri).parent.mkdir(parents=True, exist_ok=True)
    (os.link if create_only else os.replace)(draft, uri)


@contextmanager
def writing(uri: str, *, create_only: bool = False) -> Iterator[BinaryIO]:
    draft = draft_path(uri)
    try:
        with draft.open("wb") as file:
            yield file
        place(draft, uri, create_only=create_only)
    finally:
        draft.unlink(missing_ok=True)


def read_json(uri: str) -> Any:
    """Give None where there is no such file."""
    try:
        with reading(uri) as file:
            return json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_json(uri: str, value: object, *, create_only: bool = False) -> None:
    with writing(uri, create_only=create_only) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def stamp(uri: str) -> tuple[int, str]:
    """Give a file's size, and a mark that changes when the file is rewritten, without opening it."""
    return _listed_stamp(filesystem(uri).info(uri)) if is_remote(uri) else status_stamp(os.stat(uri))


def status_stamp(status: os.stat_result) -> tuple[int, str]:
    return status.st_size, str(status.st_mtime_ns)  # fsspec would round the time to a float


def stamps_in(remote_folder: str) -> dict[str, tuple[int, str]]:
    """The stamps of a folder's files by name, from one listing."""
    try:
        entries = filesystem(remote_folder).ls(remote_folder, detail=True)
    except FileNotFoundError:
        return {}
    return {posixpath.basename(entry["name"]): _listed_stamp(entry) for entry in entries if entry["type"] == "file"}


def _listed_stamp(entry: dict[str, Any]) -> tuple[int, str]:
    return entry["size"], str(entry.get("ETag") or entry.get("mtime"))
