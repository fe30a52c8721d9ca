"""An export's folder. New files are drafted aside and swapped in at the end, and only our own are ever removed."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from audiotok.errors import AudiotokError
from audiotok.io import files
from audiotok.io.digests import digest_of
from audiotok.io.scratch import scratch_folder
from audiotok.io.threads import in_threads

CARD = "README.md"
FEW_FILES, UPLOADS = 32, 8
_DRAFTS = ".audiotok-drafts"
_SWAPPING = ".audiotok-swapping.json"  # names our files while layout.json is away


def file_name(text: str) -> str:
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


def not_ours(uri: str) -> AudiotokError:
    return AudiotokError(
        f"The export would replace {uri}, which it did not write, or which has been edited since. Nothing was written. "
        "Export to another place, or move that file away."
    )


class _Sizes:
    """Of what lies in a folder: None for nothing, and -1 for a folder. On S3, many are asked for by one listing."""

    def __init__(self, uri: str) -> None:
        self._uri, self._asked = uri, 0
        self._listed: dict[str, int] | None = None

    def __getitem__(self, name: str) -> int | None:
        self._asked += 1
        if self._asked == FEW_FILES and self._uri.startswith("s3://"):
            self._listed = {uri: size for uri, (size, _) in files.listing(f"{self._uri}/")}
        if self._listed is not None:
            return self._listed.get(f"{self._uri}/{name}")
        kind = files.kind(uri := f"{self._uri}/{name}")
        return None if kind is None else files.stamp(uri)[0] if kind == "file" else -1


def whole_layout(uri: str, identity: dict[str, Any]) -> dict[str, Any] | None:
    layout = read_layout(uri)
    if layout is None or any(layout.get(key) != value for key, value in identity.items()):
        return None
    sizes = _Sizes(uri)
    return layout if all(sizes[name] == it["bytes"] for name, it in layout["files"].items()) else None


def _folders_of(name: str) -> list[str]:
    """From the innermost."""
    return list(map(str, PurePosixPath(name).parents))[:-1]


class Folder:
    def __init__(self, uri: str, format: str, drafts: Path) -> None:
        self._uri, self._format, self._drafts = uri, format, drafts
        self._files: dict[str, dict[str, Any]] = {}
        self._look()

    def _look(self) -> None:
        """Find which files are ours. A swap's list goes only once layout.json is back, so it is read first."""
        try:
            swapping = files.read_json(f"{self._uri}/{_SWAPPING}") or []
        except ValueError:
            swapping = []
        layout, self._sizes = read_layout(self._uri) or {}, _Sizes(self._uri)
        if layout.get("format", self._format) != self._format:
            raise AudiotokError(
                f"{self._uri}/layout.json is that of a {layout['format']} export, which a {self._format} export would "
                "remove. Give each export a folder of its own."
            )
        self._old: dict[str, dict[str, Any]] = layout.get("files", {})
        if CARD in self._old and self._sizes[CARD] != self._old[CARD]["bytes"]:
            del self._old[CARD]  # people edit a dataset's card, and then it is theirs
        self._ours = {*self._old, *swapping}

    def draft(self, name: str, **about: Any) -> Path:
        """Give the path at which to write a file. `about` goes into layout.json."""
        if name in self._files:
            raise AudiotokError(f"Two splits would both be written to {self._uri}/{name}. Rename one of them.")
        if name not in self._ours and self._sizes[name] is not None:
            self._look()  # S3 has no locks, so another run may have just put it there
            if name not in self._ours:
                raise not_ours(f"{self._uri}/{name}")
        if not (self._drafts / name).parent.exists():
            for inner in _folders_of(name):
                if self._sizes[inner] not in (None, -1):
                    raise not_ours(f"{self._uri}/{inner}")
            (self._drafts / name).parent.mkdir(parents=True)
        self._files[name] = about
        return self._drafts / name

    def keep(self, name: str, signature: str) -> bool:
        """Keep the file that is there, if it was made from the same rows."""
        entry = self._old.get(name, {})
        if same := entry.get("signature") == signature and self._sizes[name] == entry["bytes"]:
            self._files[name] = entry
        return same

    def signature(self) -> str:
        """Of the files so far."""
        return digest_of({name: about.get("signature") for name, about in sorted(self._files.items())})

    def commit(self, layout: dict[str, Any]) -> None:
        drafted = [name for name, about in self._files.items() if "bytes" not in about]
        for name in drafted:
            self._files[name]["bytes"] = (self._drafts / name).stat().st_size
        files.write_json(f"{self._uri}/{_SWAPPING}", sorted(self._ours | self._files.keys()))
        files.remove(f"{self._uri}/layout.json")
        with in_threads(UPLOADS) as start:
            for name in drafted:
                start(files.place, self._drafts / name, f"{self._uri}/{name}")
        for name in self._ours - self._files.keys():
            if ".." not in name.split("/"):
                files.remove(f"{self._uri}/{name}")
                for inner in () if files.is_remote(self._uri) else _folders_of(name):
                    with suppress(OSError):  # it is not empty
                        Path(self._uri, inner).rmdir()
        files.write_json(f"{self._uri}/layout.json", {**layout, "files": dict(sorted(self._files.items()))})
        files.remove(f"{self._uri}/{_SWAPPING}")


@contextmanager
def open_folder(uri: str, format: str) -> Iterator[Folder]:
    with ExitStack() as stack:
        if files.is_remote(uri):
            drafts = Path(stack.enter_context(scratch_folder()))
        else:
            if files.kind(uri) == "file":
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
        yield Folder(uri, format, drafts)
