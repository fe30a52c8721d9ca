"""Find and read sidecar files, which are the files beside a recording that say something about it.

A sidecar is in the same folder as its recording, which may be local, on S3, or inside a zip or a plain tar.
`sidecar_names.py` has the rules for its name.

A recording or a sidecar is located by a *path* and a *cell*. The path is a file's URI. If that file is an archive or a
table, the cell says where in it the content is. A *member* is a file inside an archive.
"""

import codecs
import os
import posixpath
from typing import BinaryIO, NamedTuple

from audiotok.errors import BadInput
from audiotok.ingest import archive_paths
from audiotok.ingest.sidecar_names import SidecarIndex, SidecarKind, SidecarName, choose_sidecar, index_by_folder
from audiotok.io import archives, files

MAX_SIDECAR_BYTES = 32 << 20
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_ENCODING_BY_BYTE_ORDER_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


class SidecarFile(NamedTuple):
    """The location of a sidecar file."""

    name: str  # The file's name without its folder, for messages.
    path: str  # The URI of the file, or of the archive that it is in.
    cell: str | None  # Where the file is in that archive, or None for a file of its own.
    stat: files.FileStat  # The size and etag of `path`.
    uri: str  # The file's whole name, such as /data/talks.zip/talk.srt.


class SidecarFinder:
    """A finder of the sidecar files of many recordings, which lists each folder and archive only once."""

    def __init__(self) -> None:
        self._indexes: dict[str, SidecarIndex] = {}  # By the URI of the folder, which may be inside an archive.
        self._remote_stats: dict[str, dict[str, files.FileStat]] = {}  # {a folder on S3: {a file's name: its stat}}
        self._archives: dict[str, archive_paths.Archive] = {}  # By URI.
        self._member_uris: dict[str, dict[str, str]] = {}  # {an archive's URI: {cell: the member's URI}}

    def find(self, path: str, cell: str | None, kind: SidecarKind, language: str | None = None) -> SidecarFile | None:
        """Return the best sidecar of one kind for the recording at `path` and `cell`, or None if it has none.

        `language` is the language tag that is wanted, if any. Raise BadInput with the kind's reason if there are
        several languages to choose from, or if the sidecar is not a file that can be read.
        """
        chosen = choose_sidecar(self.find_all(path, cell, kind), kind, language)
        if not chosen:
            return None
        folder, name = posixpath.split(chosen.uri)
        if cell:
            archive = self._archives[path]
            return SidecarFile(name, path, archive.cell_of(chosen.uri), archive.stamp, chosen.uri)
        if files.is_remote(folder):
            return SidecarFile(name, chosen.uri, None, self._remote_stats[folder][name], chosen.uri)
        if problem := _why_unreadable(chosen.uri):
            raise BadInput(kind.reason, f"{name} {problem}")
        return SidecarFile(name, chosen.uri, None, files.stat(chosen.uri), chosen.uri)

    def find_all(self, path: str, cell: str | None, kind: SidecarKind) -> list[SidecarName]:
        """Return all of a recording's sidecars of one kind. A recording inside a table or a gzipped tar has none."""
        uri = self._index_archive(path).get(cell) if cell else path
        if not uri:
            return []
        folder, name = posixpath.split(uri)
        if folder not in self._indexes:
            self._indexes[folder] = SidecarIndex(folder, self._list_folder(folder))
        return self._indexes[folder].find_all(name, kind)

    def _list_folder(self, folder: str) -> list[str]:
        """Return the names in a folder. On S3 the listing also gives each file's stat, which saves a request."""
        if not files.is_remote(folder):
            return files.list_names(folder)
        self._remote_stats[folder] = files.stat_folder(folder)
        return list(self._remote_stats[folder])

    def _index_archive(self, path: str) -> dict[str, str]:
        """Index an archive's folders on first use, and return its members' URIs by cell. Other files have none."""
        if path not in self._member_uris:
            self._member_uris[path] = {}
            can_seek = archives.is_archive(path) and not archives.is_compressed_tar(path)
            if archive := archive_paths.find_archive(path) if can_seek else None:
                self._archives[path] = archive
                self._member_uris[path] = {member.cell: uri for uri, member in archive.members.items()}
                self._indexes |= index_by_folder(archive.members)
        return self._member_uris[path]


def _why_unreadable(path: str) -> str | None:
    """Return the end of a sentence that says why a local file cannot be read, or None if it can."""
    if os.path.isdir(path):
        return "is a folder"
    if not os.path.exists(path):
        return "is a link to nothing"
    if not os.path.isfile(path):
        return "is not a regular file"
    if not os.access(path, os.R_OK):
        return "may not be read: change its permissions"
    return None


def read_sidecar_text(file: BinaryIO, kind: SidecarKind, encoding: str) -> str:
    """Return the text of an open sidecar file. A byte-order mark wins over `encoding`, and is left out.

    Raise BadInput with the kind's reason if the file is too large, or is in another encoding.
    """
    content = file.read(MAX_SIDECAR_BYTES + 1)  # The extra byte shows that a file is too large.
    if len(content) > MAX_SIDECAR_BYTES:
        raise BadInput(kind.reason, f"it is past the limit of {MAX_SIDECAR_BYTES >> 20} MiB")
    marked_encodings = (name for mark, name in _ENCODING_BY_BYTE_ORDER_MARK.items() if content.startswith(mark))
    encoding = next(marked_encodings, encoding)
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        detail = f"it is not {encoding} text. Save it as UTF-8, or set the source's `encoding`."
        raise BadInput(kind.reason, detail) from None
