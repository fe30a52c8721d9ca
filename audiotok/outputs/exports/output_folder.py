"""The folder that an export writes to, locally or on S3.

New files are first written to a staging folder, where they are called drafts. When all are complete, they are moved
into the destination. This is called the swap. So a failed export leaves the previous one intact. `layout.json` is
written last, and lists each file with its size and its digest (a hash of its bytes).

- An exported file is one that an earlier export wrote.
- A foreign file is one that a user wrote or edited. It is never replaced or removed.
- A stale file is an exported file that the new export does not have.
- The journal lists the exported files and their possible digests during a swap, when there is no layout.json. It
  remains if the export is killed.
- A file's name is its path relative to the destination.
- A file's entry is its dict in layout.json. It has the size as `bytes`, and perhaps a `signature`, which is a hash of
  everything that the file is made from.
"""

import fcntl
import hashlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.io.scratch import scratch_folder
from audiotok.io.thread_pool import bounded_thread_pool

DATASET_CARD_FILE = "README.md"
LOOKUPS_BEFORE_LISTING = 32  # After this many single lookups on S3, the whole folder is listed instead.
TRANSFER_THREADS = 8

_STAGING_FOLDER = ".audiotok-drafts"
_JOURNAL_FILE = ".audiotok-swapping.json"
_S3_DIGEST_KEY = "audiotok-xxh3"  # in the metadata of each uploaded object
# This matches a control character, a character that some file system forbids, the % sign, or a leading dot.
_UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f/\\%:*?"<>|]|^\.')
_MAX_NAME_BYTES = 120
_IS_FOLDER = -1  # what `_FileSizes` returns in place of a size


def safe_file_name(text: str) -> str:
    """Percent-encode and shorten a user's text for use in a file's name. Different texts give different names."""
    name = _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", text)
    if len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    return f"{name[:24]}-{digest_of(text)[:12]}"


def read_layout(uri: str) -> dict[str, Any] | None:
    """Return a folder's layout.json, or None if it has none. Raise if audiotok did not write that file."""
    try:
        layout = files.read_json(f"{uri}/layout.json")
    except ValueError:  # Invalid JSON is reported below.
        layout = {}
    if layout is None:
        return None
    if not isinstance(layout, dict) or "checksum" not in layout or "files" not in layout:
        raise AudiotokError(f"{uri}/layout.json was not written by audiotok. Export to another folder, or remove it.")
    return layout


def read_layout_if_complete(uri: str, identity: dict[str, Any]) -> dict[str, Any] | None:
    """Return a folder's layout.json if it has the values in `identity` and each listed file has its recorded size.

    Otherwise return None. `identity` has the keys of layout.json that say what was exported, such as `version` and
    `options`.
    """
    layout = read_layout(uri)
    if layout is None or any(layout.get(key) != value for key, value in identity.items()):
        return None
    sizes = _FileSizes(uri)
    is_complete = all(sizes[name] == entry["bytes"] for name, entry in layout["files"].items())
    return layout if is_complete else None


class ForeignFileError(AudiotokError):
    """An export would replace or remove a file that audiotok did not write, or that has been edited since."""


def foreign_file_error(uri: str, verb: str = "replace") -> ForeignFileError:
    message = (
        f"The export would {verb} {uri}, which it did not write, or which has been edited since. Nothing was written. "
        "Export to another place, or move that file away."
    )
    if uri.endswith(f"/{DATASET_CARD_FILE}"):
        message += " To give a dataset card a licence or a text, set the export's `card`, as in {license: cc-by-4.0}."
    return ForeignFileError(message)


def xxh3_of_file(uri: str) -> str:
    """Return the XXH3 digest of a file. SHA-256 would take longer than the fastest exports take to write the file."""
    with files.open_read(uri) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class _FileSizes:
    """A lookup of the sizes of a folder's files. On S3, after many lookups, one listing answers all the rest."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._lookup_count = 0
        self._listed_sizes: dict[str, int] | None = None  # by URI, once the folder has been listed

    def __getitem__(self, name: str) -> int | None:
        """Return a file's size in bytes, _IS_FOLDER if the name is a folder, or None if nothing has this name."""
        uri = f"{self._uri}/{name}"
        self._lookup_count += 1
        if self._lookup_count == LOOKUPS_BEFORE_LISTING and self._uri.startswith("s3://"):
            self._listed_sizes = {listed_uri: size for listed_uri, (size, _) in files.list_s3(f"{self._uri}/")}
        if self._listed_sizes is not None:
            return self._listed_sizes.get(uri)

        path_type = files.path_type(uri)
        if path_type is None:
            return None
        return _size_of(uri) if path_type == "file" else _IS_FOLDER


def _size_of(uri: str) -> int:
    size, _ = files.stat(uri)
    return size


def _parent_folders(name: str) -> list[str]:
    """Return the folders of a relative path, innermost first. For "a/b/c.wav" they are "a/b" and "a"."""
    return [str(parent) for parent in PurePosixPath(name).parents[:-1]]


class OutputFolder:
    """An export that is being written. Add each file with `draft` or `keep`, and then call `commit`.

    `uri` is the destination, and `drafts` is a local staging folder. File names are relative to the destination.
    """

    def __init__(self, uri: str, format: str, drafts: Path) -> None:
        self._uri = uri
        self._format = format
        self._staging_folder = drafts
        # These two are keyed by file name, and go into the new layout.json.
        # A drafted file's entry gets its "bytes" only in `commit`.
        self._new_entries: dict[str, dict[str, Any]] = {}
        self._new_digests: dict[str, str] = {}
        self._read_previous_export()

    def _read_previous_export(self) -> None:
        """Read the destination's layout.json and journal, to learn which files are exported ones, and their digests.

        Raise if the destination holds an export of another format.
        """
        # Another run's swap removes its journal only after writing layout.json. Reading in this order misses neither.
        try:
            journal = files.read_json(f"{self._uri}/{_JOURNAL_FILE}") or {}
        except ValueError:
            journal = {}
        layout = read_layout(self._uri) or {}
        if layout.get("format", self._format) != self._format:
            raise ForeignFileError(
                f"{self._uri}/layout.json is that of a {layout['format']} export, which a {self._format} export would "
                "remove. Give each export a folder of its own."
            )

        self._sizes = _FileSizes(self._uri)
        self._old_entries: dict[str, dict[str, Any]] = layout.get("files", {})
        self._old_digests: dict[str, str] = layout.get("xxh3", {})  # audiotok 0.1 recorded no digests.
        self._old_layout_time = self._read_layout_time()

        # Map each exported file to the digests that it may have. The set is empty if none was recorded.
        self._digests_by_exported_file: dict[str, set[str]] = {name: set() for name in (*self._old_entries, *journal)}
        for name in self._old_entries.keys() & self._old_digests.keys():
            self._digests_by_exported_file[name].add(self._old_digests[name])
        if isinstance(journal, dict):  # The journal of audiotok 0.1 is a list of names.
            for name, digests in journal.items():
                self._digests_by_exported_file[name].update(digests)

    def _read_layout_time(self) -> float:
        """Return when layout.json was last modified, which is used to detect edits to files with no recorded digest.

        Return infinity if every file has a digest, or if layout.json is missing.
        """
        all_have_digests = self._old_entries.keys() <= self._old_digests.keys()
        if all_have_digests:
            return math.inf
        try:
            return files.modified_time(f"{self._uri}/layout.json")
        except FileNotFoundError:  # Another run is swapping its files in.
            return math.inf

    def _looks_unedited(self, name: str) -> bool:
        """Return True if a file with no recorded digest has its recorded size, and is no newer than layout.json."""
        if name not in self._old_entries:  # Only the journal lists it, so there is nothing to compare with.
            return True
        uri = f"{self._uri}/{name}"
        has_recorded_size: bool = _size_of(uri) == self._old_entries[name]["bytes"]
        return has_recorded_size and files.modified_time(uri) <= self._old_layout_time

    def draft(self, name: str, **about: Any) -> Path:
        """Add a file to the export, and return the local path at which to write it.

        The keyword arguments become the file's entry in layout.json. Pass `signature=` to let a later export `keep` it.

        Raise if the name has been added already, or if a foreign file has this name or the name of one of its folders.
        """
        if name in self._new_entries:
            raise AudiotokError(f"Two splits would both be written to {self._uri}/{name}. Rename one of them.")
        if self.holds_foreign(name):
            self._read_previous_export()  # S3 has no locks, so another run may have just exported this file.
            if name not in self._digests_by_exported_file:
                raise foreign_file_error(f"{self._uri}/{name}")

        path = self._staging_folder / name
        if not path.parent.exists():
            for parent in _parent_folders(name):
                is_file = self._sizes[parent] not in (None, _IS_FOLDER)
                if is_file:
                    raise foreign_file_error(f"{self._uri}/{parent}")
            path.parent.mkdir(parents=True)
        self._new_entries[name] = about
        return path

    def scratch(self) -> "tempfile.TemporaryDirectory[str]":
        """Return a temporary folder beside the drafts, where there is room for as much data as the export has."""
        return tempfile.TemporaryDirectory(prefix=".scratch-", dir=self._staging_folder)

    def holds_foreign(self, name: str) -> bool:
        """Return True if the destination has a file of this name that no export wrote."""
        return name not in self._digests_by_exported_file and self._sizes[name] is not None

    def keep(self, name: str, signature: str) -> bool:
        """Keep a file of the previous export if it has this signature. Return False if it must be written again.

        A signature is a hash of everything that the file is made from.
        """
        entry = self._old_entries.get(name, {})
        if entry.get("signature") != signature or self._sizes[name] != entry["bytes"]:
            return False
        if name in self._old_digests:
            self._new_digests[name] = self._old_digests[name]
        elif not self._looks_unedited(name):
            return False
        self._new_entries[name] = entry
        return True

    def signature(self) -> str:
        """Return a hash of the names and signatures of all files that have been drafted or kept so far."""
        return digest_of({name: entry.get("signature") for name, entry in sorted(self._new_entries.items())})

    def commit(self, layout: dict[str, Any]) -> None:
        """Move the drafts into the destination, remove stale files, and write layout.json.

        `layout` is that file's content, to which the entries and the digests of all files are added. If a user has
        edited a file that would be replaced or removed, raise before anything changes.
        """
        # So far, only the entries of kept files have a size.
        drafted_names = [name for name, entry in self._new_entries.items() if "bytes" not in entry]
        stale_names = self._stale_files()
        self._record_sizes_and_digests(drafted_names)
        current_digests = self._check_unedited([*drafted_names, *stale_names])

        self._write_journal(current_digests)
        files.remove(f"{self._uri}/layout.json")  # Without it, readers know that the export is incomplete.
        with bounded_thread_pool(TRANSFER_THREADS) as submit:
            for name in drafted_names:
                submit(self._move_into_place, name)
        for name in stale_names:
            self._remove(name)

        listing = {"files": dict(sorted(self._new_entries.items())), "xxh3": dict(sorted(self._new_digests.items()))}
        files.write_json(f"{self._uri}/layout.json", layout | listing)
        files.remove(f"{self._uri}/{_JOURNAL_FILE}")

    def _stale_files(self) -> list[str]:
        """Return the exported files that the new export does not have. Names that lead outside it are ignored."""
        unused = self._digests_by_exported_file.keys() - self._new_entries.keys()
        return sorted(name for name in unused if ".." not in name.split("/"))

    def _record_sizes_and_digests(self, drafted_names: list[str]) -> None:
        """Record the size and digest of each drafted file, and of each kept file that has no digest yet."""

        def record(name: str, uri: str) -> None:
            self._new_entries[name]["bytes"] = _size_of(uri)
            self._new_digests[name] = xxh3_of_file(uri)

        # A kept file's entry comes from the previous layout.json, so it already has its size.
        kept_names = [name for name, entry in self._new_entries.items() if "bytes" in entry]
        kept_without_digest = [name for name in kept_names if name not in self._new_digests]
        with bounded_thread_pool() as submit:
            for name in drafted_names:
                submit(record, name, str(self._staging_folder / name))
            for name in kept_without_digest:
                submit(record, name, f"{self._uri}/{name}")

    def _check_unedited(self, names: list[str]) -> dict[str, str]:
        """Raise if a user has edited any exported file with one of these names, or has put a folder in its place.

        Return the current digest of each of those files that exists, by name.
        """
        current_digests: dict[str, str] = {}

        def read_digest(name: str) -> None:
            with suppress(FileNotFoundError, NotADirectoryError):
                current_digests[name] = xxh3_of_file(f"{self._uri}/{name}")

        with bounded_thread_pool(TRANSFER_THREADS) as submit:
            for name in names:
                if name not in self._digests_by_exported_file:
                    continue
                if self._sizes[name] == _IS_FOLDER:
                    raise foreign_file_error(f"{self._uri}/{name}")
                submit(read_digest, name)

        for name, digest in sorted(current_digests.items()):
            if not self._is_unedited(name, digest):
                verb = "replace" if name in self._new_entries else "remove"
                raise foreign_file_error(f"{self._uri}/{name}", verb)
        return current_digests

    def _is_unedited(self, name: str, current_digest: str) -> bool:
        """Return True if an exported file still has bytes that an export wrote, or that this export will write.

        A file with no recorded digest is judged by its size and its modification time.
        """
        known_digests = self._digests_by_exported_file[name]
        if current_digest in known_digests or current_digest == self._new_digests.get(name):
            return True
        # On S3 two runs may swap at the same time, so layout.json may come from one and this file from the other.
        if files.s3_metadata(f"{self._uri}/{name}").get(_S3_DIGEST_KEY) == current_digest:
            return True
        return not known_digests and self._looks_unedited(name)

    def _write_journal(self, current_digests: dict[str, str]) -> None:
        """Write the journal, which maps each file's name to every digest that the file may have during the swap.

        Those are its recorded digests, its digest now (from `current_digests`), and the digest of its new content.
        """
        possible_digests = {name: set(digests) for name, digests in self._digests_by_exported_file.items()}
        for name, digest in [*current_digests.items(), *self._new_digests.items()]:
            possible_digests.setdefault(name, set()).add(digest)
        journal = {name: sorted(possible_digests[name]) for name in sorted(possible_digests)}
        files.write_json(f"{self._uri}/{_JOURNAL_FILE}", journal)

    def _move_into_place(self, name: str) -> None:
        """Move a draft to the destination in one step. On S3, its digest is saved in the object's metadata."""
        s3_metadata = {_S3_DIGEST_KEY: self._new_digests[name]}
        files.put_atomically(self._staging_folder / name, f"{self._uri}/{name}", s3_metadata=s3_metadata)

    def _remove(self, name: str) -> None:
        """Remove a file from the destination, and any of its local parent folders that become empty."""
        files.remove(f"{self._uri}/{name}")
        if files.is_remote(self._uri):
            return
        for parent in _parent_folders(name):
            with suppress(OSError):  # The folder is not empty.
                Path(self._uri, parent).rmdir()


@contextmanager
def open_output_folder(uri: str, format: str) -> Iterator[OutputFolder]:
    """Open an export's destination for writing. Drafts that were not committed are deleted at the end.

    A local destination is locked meanwhile, and holds the staging folder. For S3, a temporary folder is used.
    """
    if files.is_remote(uri):
        with scratch_folder() as staging_folder:
            yield OutputFolder(uri, format, Path(staging_folder))
    else:
        with _lock_and_stage_locally(uri) as local_staging_folder:
            yield OutputFolder(uri, format, local_staging_folder)


@contextmanager
def _lock_and_stage_locally(folder: str) -> Iterator[Path]:
    """Create and lock a local destination, so that runs take turns, and yield an empty staging folder inside it."""
    if files.path_type(folder) == "file":
        raise AudiotokError(f"{folder} is a file; an export's `to` should name a folder.")
    os.makedirs(folder, exist_ok=True)
    with ExitStack() as cleanup:
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)  # Closing releases the lock.
        with suppress(OSError):  # Some network file systems have no locks.
            # `filelock` cannot lock a folder, and its lock file would be left among the exported files.
            fcntl.flock(descriptor, fcntl.LOCK_EX)

        staging_folder = Path(folder, _STAGING_FOLDER)
        shutil.rmtree(staging_folder, ignore_errors=True)  # A killed export may have left drafts behind.
        staging_folder.mkdir()
        cleanup.callback(shutil.rmtree, staging_folder, ignore_errors=True)
        yield staging_folder
