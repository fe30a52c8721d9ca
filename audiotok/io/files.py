"""Files by URI: an absolute path or a URL. A file written here is seen whole or not at all.

Users' names may hold `*` or `[`, so only `matching` calls an fsspec method that expands patterns.
"""

import errno
import json
import os
import posixpath
import re
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from audiotok.errors import AudiotokError, FileChanged

FileStat = tuple[int, str]  # a file's size, and a mark that changes when the file is rewritten

BLOCK_BYTES = 4 << 20  # what one request reads ahead
LOCK_SECONDS = 30.0
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EINVAL)
_URL = re.compile(r"[a-z][a-z0-9]+://")
_UNTIDY = re.compile(r"/(?:[/.]|\Z)")
_SECRET = re.compile(r"^\w+://[^/]*:.*@|[?&](X-Amz-Signature|AWSAccessKeyId)=", re.IGNORECASE)
NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)  # any other error may be an outage


def is_remote(uri: str) -> bool:
    return _URL.match(uri) is not None


def resolve(location: str, folder: str) -> str:
    """Give the URI of a location that, if relative, starts at `folder`."""
    if folder[:1] == "/" != folder[-1] and not _UNTIDY.search(joined := f"{folder}/{location}"):
        return joined  # as nearly every row of a table is
    location = location.removeprefix("file://")
    if is_remote(location):
        return location.rstrip("/")
    if location.startswith("/") or not is_remote(folder):
        return os.path.abspath(os.path.join(folder, location))
    protocol, path = folder.split("://", 1)
    return f"{protocol}://{posixpath.normpath(posixpath.join(path, location))}"


def absolute(location: str | os.PathLike[str], folder: str = "") -> str:
    """Give the URI of a location that a person typed, which may start with `~`."""
    if _SECRET.search(str(location)):
        raise AudiotokError(
            "A URL holds credentials, which would end up in manifests and logs. Name the bucket alone, as in "
            "s3://bucket/folder, and use the usual AWS settings."
        )
    return resolve(os.path.expanduser(location), folder)


def filesystem(uri: str) -> fsspec.AbstractFileSystem:
    if not is_remote(uri):
        return fsspec.filesystem("file")
    try:
        return fsspec.filesystem(uri.split("://")[0], use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise AudiotokError(f"Cannot open {uri}: {error}") from error


def storage_errors() -> tuple[type[Exception], ...]:
    """What storage raises when it is out. botocore's errors are not OSErrors."""
    from botocore.exceptions import BotoCoreError

    return OSError, BotoCoreError


def path_type(uri: str) -> str | None:
    """Give "file", "directory" or None. fsspec's own `exists` and `isfile` take an outage for absence."""
    try:
        with _absent_if_unlisted(uri):
            return str(filesystem(uri).info(uri)["type"])
    except IsADirectoryError:
        return "directory"
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextmanager
def _absent_if_unlisted(uri: str) -> Iterator[None]:
    """Under a policy that is limited to a prefix, S3 refuses to say that a key is not there. A listing still tells."""
    try:
        yield
    except PermissionError as refusal:
        if not is_remote(uri):
            raise
        if next(list_s3(f"{uri}/"), None):
            raise IsADirectoryError(uri) from refusal
        first = None
        with suppress(PermissionError):  # it is the prefix itself
            first = next(list_s3(uri), None)
        if first and first[0] == uri:
            raise PermissionError(f"S3 refuses to let {uri} be read") from refusal
        raise FileNotFoundError(uri) from refusal


def list_names(folder: str) -> list[str]:
    """List a folder's finished entries in order. A folder that is not there has none."""
    try:
        found = filesystem(folder).ls(folder, detail=False) if is_remote(folder) else os.listdir(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in NOT_FOUND_ERRNOS:
            return []
        raise
    return sorted(name for name in map(posixpath.basename, found) if not name.startswith("."))


def _as_uri(path: str, like: str) -> str:
    return f"{like.split('://')[0]}://{path}" if is_remote(like) else path


def list_with_prefix(prefix: str) -> list[str]:
    folder, start = posixpath.split(prefix)
    if is_remote(prefix):
        return [uri for uri, _ in list_s3(prefix)]
    return [f"{folder}/{name}" for name in list_names(folder) if name.startswith(start)]


def list_s3(prefix: str) -> Iterator[tuple[str, FileStat]]:
    """The files on S3 whose URIs start so, at any depth. It takes a request for each thousand, as they are wanted."""
    bucket, _, start = prefix.removeprefix("s3://").partition("/")
    more: dict[str, str] | None = {}
    while more is not None:
        try:
            page = filesystem(prefix).call_s3("list_objects_v2", Bucket=bucket, Prefix=start, **more)
        except FileNotFoundError:
            return
        for entry in page.get("Contents", []):
            if not entry["Key"].endswith("/"):
                yield f"s3://{bucket}/{entry['Key']}", (entry["Size"], entry["ETag"])
        more = {"ContinuationToken": page["NextContinuationToken"]} if page["IsTruncated"] else None


def expand_glob(pattern: str) -> list[str]:
    if not set(pattern) & set("*?["):
        return [pattern] if path_type(pattern) else []
    return sorted(_as_uri(path, pattern) for path in filesystem(pattern).glob(pattern))


def remove(uri: str) -> None:
    with suppress(FileNotFoundError):
        filesystem(uri).rm_file(uri)


def open_read(uri: str) -> BufferedReader:
    if not is_remote(uri):
        return open(uri, "rb")
    with _absent_if_unlisted(uri):
        file: BufferedReader = filesystem(uri).open(uri, "rb", block_size=BLOCK_BYTES)
    return file


@contextmanager
def staging_path(uri: str) -> Iterator[Path]:
    """Give a fresh hidden path from which `place` can put a file at `uri` in one step."""
    folder = Path(tempfile.gettempdir()) if is_remote(uri) else Path(uri).parent
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".draft-{uuid.uuid4().hex}"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def put_atomically(
    draft: Path, uri: str, *, create_only: bool = False, s3_metadata: dict[str, str] | None = None
) -> None:
    """Put a finished local file at `uri`. With `create_only`, raise FileExistsError if one is there."""
    if is_remote(uri):
        options = {"Metadata": s3_metadata} if s3_metadata and uri.startswith("s3://") else {}
        try:
            filesystem(uri).put_file(str(draft), uri, mode="create" if create_only else "overwrite", **options)
        except OSError as error:  # servers differ in how they say that another writer won
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise FileExistsError(uri) from error
            raise
        return
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    Path(uri).parent.mkdir(parents=True, exist_ok=True)
    try:
        (os.link if create_only else os.replace)(draft, uri)
    except OSError as error:
        if not create_only or error.errno not in _NO_LINKS:
            raise
        with _turn_at(Path(uri)):
            if os.path.lexists(uri):
                raise FileExistsError(uri) from None
            os.replace(draft, uri)


@contextmanager
def _turn_at(path: Path) -> Iterator[None]:
    """A lock for file systems that have no hard links, and seldom any other lock. It is held for one rename."""
    lock, waiting_since = path.with_name(f".lock-{path.name}"), time.monotonic()
    while True:
        with suppress(FileExistsError):
            lock.mkdir()
            break
        if time.monotonic() - waiting_since > LOCK_SECONDS:  # its holder was killed
            break
        time.sleep(0.05)
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            lock.rmdir()


@contextmanager
def atomic_write(uri: str, *, create_only: bool = False) -> Iterator[BinaryIO]:
    with staging_path(uri) as draft:
        with draft.open("wb") as file:
            yield file
        put_atomically(draft, uri, create_only=create_only)


def read_json(uri: str) -> Any:
    """Give None where there is no such file."""
    try:
        with open_read(uri) as file:
            return json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_json_or_empty(uri: str) -> dict[str, Any]:
    """For a JSON object that a run can do without. One that is gone or damaged is empty."""
    try:
        found = read_json(uri)
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def write_json(uri: str, value: object, *, create_only: bool = False) -> None:
    with atomic_write(uri, create_only=create_only) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def stat(uri: str) -> FileStat:
    with _absent_if_unlisted(uri):
        return _listed_stamp(filesystem(uri).info(uri)) if is_remote(uri) else to_file_stat(os.stat(uri))


def modified_time(uri: str) -> float:
    """In seconds since the epoch."""
    return float(filesystem(uri).modified(uri).timestamp())


def s3_metadata(uri: str) -> dict[str, str]:
    """Return what `place` stored with a file. It is empty for a file that is not on S3."""
    return dict(filesystem(uri).metadata(uri)) if uri.startswith("s3://") else {}


def check_unchanged(uri: str, listed: FileStat) -> None:
    """A result is stored under the digest that the run took, so it must come from those same bytes."""
    try:
        unchanged = stat(uri) == listed
    except FileNotFoundError:
        unchanged = False
    if not unchanged:
        raise FileChanged(FileChanged.REASON, f"{uri} changed during the run. The next run takes it as it is then.")


def to_file_stat(status: os.stat_result) -> FileStat:
    return status.st_size, str(status.st_mtime_ns)  # fsspec would round the time to a float


def stat_folder(folder: str) -> dict[str, FileStat]:
    """The stamps of a folder's files by name, from one listing."""
    if not is_remote(folder):
        stamps = {}
        for name in list_names(folder):
            with suppress(FileNotFoundError):
                stamps[name] = stat(f"{folder}/{name}")
        return stamps
    try:
        entries = filesystem(folder).ls(folder, detail=True)
    except FileNotFoundError:
        return {}
    return {posixpath.basename(entry["name"]): _listed_stamp(entry) for entry in entries if entry["type"] == "file"}


def _listed_stamp(entry: dict[str, Any]) -> FileStat:
    return entry["size"], str(entry.get("ETag") or entry.get("mtime"))
