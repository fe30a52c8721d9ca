"""An export's folder. New files are drafted aside and swapped in at the end, and only our own are ever removed."""

import fcntl
import hashlib
import math
import os
import re
import shutil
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
LOOKUPS_BEFORE_LISTING, TRANSFER_THREADS = 32, 8
_DRAFTS = ".audiotok-drafts"
_SWAPPING = ".audiotok-swapping.json"  # holds our files' digests while layout.json is away
_S3_DIGEST_KEY = "audiotok-xxh3"


def safe_file_name(text: str) -> str:
    """Make a user's text safe as part of a file's name, keeping different texts different."""
    name = re.sub(r'[\x00-\x1f/\\%:*?"<>|]|^\.', lambda match: f"%{ord(match[0]):02X}", text)
    return name if len(name.encode()) <= 120 else f"{name[:24]}-{digest_of(text)[:12]}"


def read_layout(uri: str) -> dict[str, Any] | None:
    try:
        layout = files.read_json(f"{uri}/layout.json")
    except ValueError:
        layout = {}
    if layout is not None and not (isinstance(layout, dict) and {"checksum", "files"} <= layout.keys()):
        raise AudiotokError(f"{uri}/layout.json was not written by audiotok. Export to another folder, or remove it.")
    return layout


class ForeignFileError(AudiotokError):
    """An export would replace or remove a file that is not as audiotok wrote it."""


def foreign_file_error(uri: str, verb: str = "replace") -> ForeignFileError:
    return ForeignFileError(
        f"The export would {verb} {uri}, which it did not write, or which has been edited since. Nothing was written. "
        "Export to another place, or move that file away."
    )


def xxh3_of_file(uri: str) -> str:
    """Return the XXH3 digest of a file. SHA-256 would take longer than the fastest exports take to write it."""
    with files.open_read(uri) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class _Sizes:
    """Of what lies in a folder: None for nothing, and -1 for a folder. On S3, many are asked for by one listing."""

    def __init__(self, uri: str) -> None:
        self._uri, self._asked = uri, 0
        self._listed: dict[str, int] | None = None

    def __getitem__(self, name: str) -> int | None:
        self._asked += 1
        if self._asked == LOOKUPS_BEFORE_LISTING and self._uri.startswith("s3://"):
            self._listed = {uri: size for uri, (size, _) in files.list_s3(f"{self._uri}/")}
        if self._listed is not None:
            return self._listed.get(f"{self._uri}/{name}")
        kind = files.path_type(uri := f"{self._uri}/{name}")
        return None if kind is None else files.stat(uri)[0] if kind == "file" else -1


def read_layout_if_complete(uri: str, identity: dict[str, Any]) -> dict[str, Any] | None:
    layout = read_layout(uri)
    if layout is None or any(layout.get(key) != value for key, value in identity.items()):
        return None
    sizes = _Sizes(uri)
    return layout if all(sizes[name] == it["bytes"] for name, it in layout["files"].items()) else None


def _folders_of(name: str) -> list[str]:
    """From the innermost."""
    return list(map(str, PurePosixPath(name).parents))[:-1]


class OutputFolder:
    def __init__(self, uri: str, format: str, drafts: Path) -> None:
        self._uri, self._format, self._drafts = uri, format, drafts
        self._files: dict[str, dict[str, Any]] = {}
        self._digests: dict[str, str] = {}
        self._look()

    def _look(self) -> None:
        """Find which files are ours. A swap's list goes only once layout.json is back, so it is read first."""
        try:
            swapping = files.read_json(f"{self._uri}/{_SWAPPING}") or {}
        except ValueError:
            swapping = {}
        layout, self._sizes = read_layout(self._uri) or {}, _Sizes(self._uri)
        if layout.get("format", self._format) != self._format:
            raise ForeignFileError(
                f"{self._uri}/layout.json is that of a {layout['format']} export, which a {self._format} export would "
                "remove. Give each export a folder of its own."
            )
        self._old: dict[str, dict[str, Any]] = layout.get("files", {})
        self._old_digests: dict[str, str] = layout.get("xxh3", {})  # earlier releases recorded none
        self._old_time = self._layout_time()
        self._ours: dict[str, set[str]] = {name: set() for name in (*self._old, *swapping)}  # each one's known digests
        for name in self._old.keys() & self._old_digests.keys():
            self._ours[name].add(self._old_digests[name])
        if isinstance(swapping, dict):
            for name, digests in swapping.items():
                self._ours[name].update(digests)

    def _layout_time(self) -> float:
        """Return when layout.json was written, if some of its files have no digest to go by."""
        if self._old.keys() <= self._old_digests.keys():
            return math.inf
        try:
            return files.modified_time(f"{self._uri}/layout.json")
        except FileNotFoundError:  # another run is swapping its files in
            return math.inf

    def _looks_unedited(self, name: str) -> bool:
        """Judge a file with no recorded digest by its size and its time. layout.json was written after it."""
        if name not in self._old:
            return True
        uri = f"{self._uri}/{name}"
        return files.stat(uri)[0] == self._old[name]["bytes"] and files.modified_time(uri) <= self._old_time

    def draft(self, name: str, **about: Any) -> Path:
        """Give the path at which to write a file. `about` goes into layout.json."""
        if name in self._files:
            raise AudiotokError(f"Two splits would both be written to {self._uri}/{name}. Rename one of them.")
        if name not in self._ours and self._sizes[name] is not None:
            self._look()  # S3 has no locks, so another run may have just put it there
            if name not in self._ours:
                raise foreign_file_error(f"{self._uri}/{name}")
        if not (self._drafts / name).parent.exists():
            for inner in _folders_of(name):
                if self._sizes[inner] not in (None, -1):
                    raise foreign_file_error(f"{self._uri}/{inner}")
            (self._drafts / name).parent.mkdir(parents=True)
        self._files[name] = about
        return self._drafts / name

    def holds_foreign(self, name: str) -> bool:
        """Return True if there is a file of this name that no export wrote."""
        return name not in self._ours and self._sizes[name] is not None

    def keep(self, name: str, signature: str) -> bool:
        """Keep the file that is there, if it was made from the same rows."""
        entry = self._old.get(name, {})
        if entry.get("signature") != signature or self._sizes[name] != entry["bytes"]:
            return False
        if name in self._old_digests:
            self._digests[name] = self._old_digests[name]
        elif not self._looks_unedited(name):
            return False
        self._files[name] = entry
        return True

    def signature(self) -> str:
        """Of the files so far."""
        return digest_of({name: about.get("signature") for name, about in sorted(self._files.items())})

    def commit(self, layout: dict[str, Any]) -> None:
        drafted = [name for name, about in self._files.items() if "bytes" not in about]
        self._describe_files(drafted)
        present = self._check_unedited([*drafted, *self._stale()])

        during_swap = {name: set(digests) for name, digests in self._ours.items()}
        for name, digest in [*present.items(), *self._digests.items()]:
            during_swap.setdefault(name, set()).add(digest)
        files.write_json(f"{self._uri}/{_SWAPPING}", {name: sorted(during_swap[name]) for name in sorted(during_swap)})
        files.remove(f"{self._uri}/layout.json")

        with bounded_thread_pool(TRANSFER_THREADS) as start:
            for name in drafted:
                start(self._move_into_place, name)
        for name in self._stale():
            self._remove(name)
        listing = {"files": dict(sorted(self._files.items())), "xxh3": dict(sorted(self._digests.items()))}
        files.write_json(f"{self._uri}/layout.json", layout | listing)
        files.remove(f"{self._uri}/{_SWAPPING}")

    def _stale(self) -> list[str]:
        return sorted(name for name in self._ours.keys() - self._files.keys() if ".." not in name.split("/"))

    def _describe_files(self, drafted: list[str]) -> None:
        """Record the size and digest of each new file, and the digest of each kept one that lacks it."""

        def describe(name: str, uri: str) -> None:
            self._files[name]["bytes"] = files.stat(uri)[0]
            self._digests[name] = xxh3_of_file(uri)

        kept = [name for name, about in self._files.items() if "bytes" in about and name not in self._digests]
        with bounded_thread_pool() as start:
            for name in drafted:
                start(describe, name, str(self._drafts / name))
            for name in kept:
                start(describe, name, f"{self._uri}/{name}")

    def _check_unedited(self, names: list[str]) -> dict[str, str]:
        """Raise unless each of our files that is about to go is as we wrote it. Return their digests."""
        present: dict[str, str] = {}

        def read(name: str) -> None:
            with suppress(FileNotFoundError, NotADirectoryError):
                present[name] = xxh3_of_file(f"{self._uri}/{name}")

        with bounded_thread_pool(TRANSFER_THREADS) as start:
            for name in names:
                if name in self._ours and self._sizes[name] == -1:
                    raise foreign_file_error(f"{self._uri}/{name}")
                if name in self._ours:
                    start(read, name)
        for name, digest in sorted(present.items()):
            if not self._is_ours(name, digest):
                raise foreign_file_error(f"{self._uri}/{name}", "replace" if name in self._files else "remove")
        return present

    def _is_ours(self, name: str, digest: str) -> bool:
        if digest in self._ours[name] or digest == self._digests.get(name):
            return True
        # On S3 two runs may swap at once, so layout.json may be one's and this file the other's.
        if files.s3_metadata(f"{self._uri}/{name}").get(_S3_DIGEST_KEY) == digest:
            return True
        return not self._ours[name] and self._looks_unedited(name)

    def _move_into_place(self, name: str) -> None:
        files.put_atomically(
            self._drafts / name, f"{self._uri}/{name}", s3_metadata={_S3_DIGEST_KEY: self._digests[name]}
        )

    def _remove(self, name: str) -> None:
        files.remove(f"{self._uri}/{name}")
        for inner in () if files.is_remote(self._uri) else _folders_of(name):
            with suppress(OSError):  # it is not empty
                Path(self._uri, inner).rmdir()


@contextmanager
def open_output_folder(uri: str, format: str) -> Iterator[OutputFolder]:
    with ExitStack() as stack:
        if files.is_remote(uri):
            drafts = Path(stack.enter_context(scratch_folder()))
        else:
            if files.path_type(uri) == "file":
                raise AudiotokError(f"{uri} is a file; an export's `to` should name a folder.")
            os.makedirs(uri, exist_ok=True)
            descriptor = os.open(uri, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)  # two runs take turns
            drafts = Path(uri, _DRAFTS)
            shutil.rmtree(drafts, ignore_errors=True)  # a killed export's
            drafts.mkdir()
            stack.callback(shutil.rmtree, drafts, ignore_errors=True)
        yield OutputFolder(uri, format, drafts)
