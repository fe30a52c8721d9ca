"""List, read and write files in the same way on a local disk and on S3.

A *URI* here is an absolute local path or a URL. Every write is atomic: a reader sees the whole file or no file.
Users' file names may contain `*` or `[`, so only `expand_glob` calls an fsspec method that expands patterns.

A file is written in two steps. It is *staged*, which means written under a hidden local name, and then renamed or
uploaded to its URI. A file's *stat* is its size and its *etag*, a string that changes when the file is rewritten.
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

# A file's (size in bytes, etag). The etag changes when the file is rewritten. On a local disk it is the file's mtime.
FileStat = tuple[int, str]

BLOCK_BYTES = 4 << 20  # How far one request for a remote file reads ahead.
LOCK_SECONDS = 30.0  # After waiting this long for a lock, assume that its holder was killed.
# These errors mean that a path does not exist. Any other error may mean that the storage is unreachable.
NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)

_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EINVAL)
_URL_SCHEME = re.compile(r"[a-z][a-z0-9]+://")
_MAY_NEED_NORMALIZING = re.compile(r"/(?:[/.]|\Z)")  # A path with `//`, `/.` or a final `/`.
# A URL with `user:password@`, or with the query parameters of a presigned S3 URL.
_URL_CREDENTIALS = re.compile(r"^\w+://[^/]*:.*@|[?&](X-Amz-Signature|AWSAccessKeyId)=", re.IGNORECASE)


def is_remote(uri: str) -> bool:
    """Return True for a URL such as `s3://bucket/file`, and False for a local path."""
    return _URL_SCHEME.match(uri) is not None


def resolve(location: str, folder: str) -> str:
    """Return the normalised URI of a path or URL. A relative path starts at `folder`, which may be remote."""
    # The fast path, for nearly every row of a table: a simple relative path in a local folder.
    if folder.startswith("/"):
        joined = f"{folder}/{location}"
        if not _MAY_NEED_NORMALIZING.search(joined):  # A URL or an absolute `location` gives `//`, so it matches.
            return joined

    location = location.removeprefix("file://")
    if is_remote(location):
        return location.rstrip("/")
    if location.startswith("/") or not is_remote(folder):
        return os.path.abspath(os.path.join(folder, location))
    protocol, folder_path = folder.split("://", 1)
    path = posixpath.normpath(posixpath.join(folder_path, location))
    return f"{protocol}://{path}"


def absolute(location: str | os.PathLike[str], folder: str = "") -> str:
    """Return the URI of a path or URL that a user typed. This expands `~`, and refuses a URL with credentials.

    A relative path starts at `folder`, or by default at the working directory.
    """
    if _URL_CREDENTIALS.search(str(location)):
        raise AudiotokError(
            "A URL holds credentials, which would end up in manifests and logs. Name the bucket alone, as in "
            "s3://bucket/folder, and use the usual AWS settings."
        )
    return resolve(os.path.expanduser(location), folder)


def filesystem(uri: str) -> fsspec.AbstractFileSystem:
    """Return the fsspec file system for a URI. It does not cache listings, so it sees what other processes write."""
    if not is_remote(uri):
        return fsspec.filesystem("file")
    protocol = uri.split("://")[0]
    try:
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise AudiotokError(f"Cannot open {uri}: {error}") from error


def storage_errors() -> tuple[type[Exception], ...]:
    """Return the exception types that a disk or S3 raises when it fails. botocore's errors are not OSErrors."""
    from botocore.exceptions import BotoCoreError

    return OSError, BotoCoreError


def path_type(uri: str) -> str | None:
    """Return "file", "directory", or None if the path does not exist.

    This raises if the storage is unreachable. fsspec's own `exists` and `isfile` would return False.
    """
    try:
        with _resolve_access_denied(uri):
            return str(filesystem(uri).info(uri)["type"])
    except IsADirectoryError:
        return "directory"
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextmanager
def _resolve_access_denied(uri: str) -> Iterator[None]:
    """Turn S3's "access denied" into FileNotFoundError or IsADirectoryError, where that is the real cause.

    Under an access policy that is limited to a prefix, S3 answers "access denied" for a key that does not exist.
    A listing still shows whether the key exists.
    """
    try:
        yield
    except PermissionError as error:
        if not is_remote(uri):
            raise
        has_children = next(list_s3(f"{uri}/"), None) is not None
        if has_children:
            raise IsADirectoryError(uri) from error
        first_listed_uri = None
        with suppress(PermissionError):  # Listing is denied too when `uri` is the policy's prefix without its slash.
            first_listed_uri, _ = next(list_s3(uri), (None, None))
        if first_listed_uri == uri:  # A listing is sorted, so the file itself comes first if it exists.
            raise PermissionError(f"S3 refuses to let {uri} be read") from error
        raise FileNotFoundError(uri) from error


def list_names(folder: str) -> list[str]:
    """Return the sorted names in a folder, or an empty list if the folder does not exist.

    Hidden names are left out. That includes the temporary files of writes that have not finished.
    """
    try:
        paths = filesystem(folder).ls(folder, detail=False) if is_remote(folder) else os.listdir(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in NOT_FOUND_ERRNOS:
            return []
        raise
    names = (posixpath.basename(path) for path in paths)
    return sorted(name for name in names if not name.startswith("."))


def list_with_prefix(prefix: str) -> list[str]:
    """Return the URIs that start with `prefix`. On a local disk, only the prefix's own folder is searched."""
    if is_remote(prefix):
        return [uri for uri, _ in list_s3(prefix)]
    folder, name_prefix = posixpath.split(prefix)
    return [f"{folder}/{name}" for name in list_names(folder) if name.startswith(name_prefix)]


def list_s3(prefix: str) -> Iterator[tuple[str, FileStat]]:
    """Yield `(uri, stat)` for each file on S3 whose URI starts with `prefix`, at any depth.

    This is lazy, and makes one request for each 1,000 files.
    """
    bucket, _, key_prefix = prefix.removeprefix("s3://").partition("/")
    continuation: dict[str, str] = {}
    while True:
        try:
            page = filesystem(prefix).call_s3("list_objects_v2", Bucket=bucket, Prefix=key_prefix, **continuation)
        except FileNotFoundError:
            return
        for entry in page.get("Contents", []):
            is_folder_marker = entry["Key"].endswith("/")
            if not is_folder_marker:
                yield f"s3://{bucket}/{entry['Key']}", (entry["Size"], entry["ETag"])
        if not page["IsTruncated"]:
            return
        continuation = {"ContinuationToken": page["NextContinuationToken"]}


def expand_glob(pattern: str) -> list[str]:
    """Return the sorted URIs that match a glob pattern. A pattern without wildcards matches itself, if it exists."""
    has_wildcard = any(character in pattern for character in "*?[")
    if not has_wildcard:
        return [pattern] if path_type(pattern) else []
    paths = filesystem(pattern).glob(pattern)
    if not is_remote(pattern):
        return sorted(paths)
    protocol = pattern.split("://")[0]  # fsspec leaves this out of the paths that it returns.
    return sorted(f"{protocol}://{path}" for path in paths)


def remove(uri: str) -> None:
    """Delete a file, if it exists."""
    with suppress(FileNotFoundError):
        filesystem(uri).rm_file(uri)


def open_read(uri: str) -> BufferedReader:
    """Open a local or remote file to read bytes. A remote file is fetched in blocks as it is read, with no cache."""
    if not is_remote(uri):
        return open(uri, "rb")
    with _resolve_access_denied(uri):
        file: BufferedReader = filesystem(uri).open(uri, "rb", block_size=BLOCK_BYTES)
    return file


@contextmanager
def staging_path(uri: str) -> Iterator[Path]:
    """Yield a new hidden local path at which to write a file, before `put_atomically` puts it at `uri`.

    Whatever is left at that path is deleted when the `with` block ends.
    """
    # A local file is staged in its final folder, because a rename is only atomic within one file system.
    folder = Path(tempfile.gettempdir()) if is_remote(uri) else Path(uri).parent
    folder.mkdir(parents=True, exist_ok=True)
    staged = folder / f".draft-{uuid.uuid4().hex}"
    try:
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def put_atomically(
    staged: Path, uri: str, *, create_only: bool = False, s3_metadata: dict[str, str] | None = None
) -> None:
    """Put a finished local file at `uri` in one atomic step.

    With `create_only`, raise FileExistsError if a file is already there. So of several racing writers, one wins.
    `s3_metadata` is stored with the file on S3, and is ignored elsewhere.
    """
    if is_remote(uri):
        _upload(staged, uri, create_only, s3_metadata)
        return
    with staged.open("rb") as file:
        os.fsync(file.fileno())
    Path(uri).parent.mkdir(parents=True, exist_ok=True)
    if create_only:
        _create_local(staged, uri)
    else:
        os.replace(staged, uri)


def _upload(staged: Path, uri: str, create_only: bool, s3_metadata: dict[str, str] | None) -> None:
    """Upload a local file. With `create_only`, raise FileExistsError if a file is already at `uri`."""
    options = {"Metadata": s3_metadata} if s3_metadata and uri.startswith("s3://") else {}
    mode = "create" if create_only else "overwrite"
    try:
        filesystem(uri).put_file(str(staged), uri, mode=mode, **options)
    except OSError as error:
        # S3 servers differ in the code by which they say that another writer was first.
        response = getattr(error.__cause__, "response", {})
        error_code = response.get("Error", {}).get("Code")
        if error_code in ("PreconditionFailed", "ConditionalRequestConflict"):
            raise FileExistsError(uri) from error
        raise


def _create_local(staged: Path, path: str) -> None:
    """Put a staged file at `path` atomically, or raise FileExistsError if a file is already there."""
    try:
        os.link(staged, path)  # Unlike a rename, a hard link fails if the path exists.
    except OSError as error:
        if error.errno not in _NO_HARD_LINK_ERRNOS:
            raise
        # This file system has no hard links. So check and then rename, under a lock that keeps other writers out.
        with _mkdir_lock(Path(path)):
            if os.path.lexists(path):
                raise FileExistsError(path) from None
            os.replace(staged, path)


@contextmanager
def _mkdir_lock(path: Path) -> Iterator[None]:
    """Lock a path by creating a hidden folder beside it. Hold the lock only for as long as one rename takes.

    This is for file systems without hard links, which seldom have any other kind of lock.
    If the folder still exists after `LOCK_SECONDS` of waiting, its holder is taken to be dead, and this goes ahead.
    `filelock.SoftFileLock` locks with a file, so it would not take over the folder that a killed audiotok 0.1 run left.
    """
    lock = path.with_name(f".lock-{path.name}")
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        with suppress(FileExistsError):
            lock.mkdir()
            break
        if time.monotonic() > deadline:  # The holder was killed, so take the lock over.
            break
        time.sleep(0.05)
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            lock.rmdir()


@contextmanager
def atomic_write(uri: str, *, create_only: bool = False) -> Iterator[BinaryIO]:
    """Yield a file to write bytes to. It appears at `uri` only when the `with` block ends without an error.

    With `create_only`, raise FileExistsError at that point if a file is already there.
    """
    with staging_path(uri) as staged:
        with staged.open("wb") as file:
            yield file
        put_atomically(staged, uri, create_only=create_only)


def read_json(uri: str) -> Any:
    """Parse a JSON file, or return None if it does not exist."""
    try:
        with open_read(uri) as file:
            return json.load(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_json_or_empty(uri: str) -> dict[str, Any]:
    """Parse a file that holds a JSON object. Return an empty dict if the file is missing or damaged."""
    try:
        parsed = read_json(uri)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def write_json(uri: str, value: object, *, create_only: bool = False) -> None:
    """Write a JSON file atomically. With `create_only`, raise FileExistsError if a file is already there."""
    with atomic_write(uri, create_only=create_only) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def stat(uri: str) -> FileStat:
    """Return a file's size and etag, or raise FileNotFoundError."""
    if not is_remote(uri):
        return to_file_stat(os.stat(uri))
    with _resolve_access_denied(uri):
        return _stat_from_fsspec(filesystem(uri).info(uri))


def modified_time(uri: str) -> float:
    """Return the time at which a file was last changed, in seconds since the epoch."""
    return float(filesystem(uri).modified(uri).timestamp())


def s3_metadata(uri: str) -> dict[str, str]:
    """Return the metadata that `put_atomically` stored with a file. It is empty for a file that is not on S3."""
    return dict(filesystem(uri).metadata(uri)) if uri.startswith("s3://") else {}


def check_unchanged(uri: str, listed_stat: FileStat) -> None:
    """Raise FileChanged if a file was rewritten or deleted after the run listed it with `listed_stat`.

    What is computed from a file, such as its tokens, is stored under the hash of the file's bytes. So it must be
    computed from the same bytes that were hashed.
    """
    try:
        is_unchanged = stat(uri) == listed_stat
    except FileNotFoundError:
        is_unchanged = False
    if not is_unchanged:
        raise FileChanged(FileChanged.REASON, f"{uri} changed during the run. The next run takes it as it is then.")


def to_file_stat(status: os.stat_result) -> FileStat:
    """Return a local file's size and etag. The etag is the mtime in nanoseconds, which fsspec would round."""
    return status.st_size, str(status.st_mtime_ns)


def stat_folder(folder: str) -> dict[str, FileStat]:
    """Return the size and etag of each file in a folder, by name. On S3 this takes a single listing."""
    if is_remote(folder):
        try:
            entries = filesystem(folder).ls(folder, detail=True)
        except FileNotFoundError:
            return {}
        file_entries = (entry for entry in entries if entry["type"] == "file")
        return {posixpath.basename(entry["name"]): _stat_from_fsspec(entry) for entry in file_entries}

    stat_by_name = {}
    for name in list_names(folder):
        with suppress(FileNotFoundError):  # The file was deleted after the listing.
            stat_by_name[name] = stat(f"{folder}/{name}")
    return stat_by_name


def _stat_from_fsspec(info: dict[str, Any]) -> FileStat:
    """Return the size and etag from fsspec's description of a file. Without an etag, the mtime is used."""
    return info["size"], str(info.get("ETag") or info.get("mtime"))
