"""Find the subtitles that lie beside a recording, in its folder or its archive."""

import posixpath
import re
from collections import defaultdict
from typing import NamedTuple

from audiotok.errors import BadInput
from audiotok.ingest import archive_paths
from audiotok.ingest.cells import MEDIA_SUFFIXES, SUBTITLE_SUFFIXES
from audiotok.io import archives, files

_LANGUAGE = re.compile(r"[a-z]{2,3}(?:[-_][a-z0-9]+)*")


class SubtitleFile(NamedTuple):
    name: str
    path: str
    cell: str | None
    stamp: files.FileStat


class _Folder:
    def __init__(self, names: list[str]) -> None:
        self._found: dict[str, dict[str, str]] = defaultdict(dict)  # by a recording's stem or name, then by language
        stems = {
            archive_paths.fold_name(posixpath.splitext(it)[0]) for it in names if it.lower().endswith(MEDIA_SUFFIXES)
        }
        for name in sorted((it for it in names if it.lower().endswith(SUBTITLE_SUFFIXES)), key=str.lower):
            self._found[stem := archive_paths.fold_name(name[:-4])].setdefault("", name)
            of, _, language = stem.rpartition(".")
            if stem not in stems and _LANGUAGE.fullmatch(language):
                self._found[of].setdefault(language, name)

    def of(self, recording: str, wanted: str | bool) -> str | None:
        name = archive_paths.fold_name(recording)
        found = self._found.get(name) or self._found.get(posixpath.splitext(name)[0], {})
        if isinstance(wanted, str):
            alike = (it for language, it in sorted(found.items()) if re.split("[-_]", language)[0] == wanted.lower())
            return found.get(wanted.lower()) or next(alike, found.get(""))
        if "" not in found and len({re.split("[-_]", language)[0] for language in found}) > 1:
            raise BadInput(
                "bad_subtitles",
                f"it has subtitles in several languages ({', '.join(sorted(found))}). "
                f"Name the spoken one, as in `cut: {{subtitles: {min(found)}}}`.",
            )
        return found[min(found)] if found else None


class SubtitleFinder:
    """Each folder and archive is listed once."""

    def __init__(self) -> None:
        self._folders: dict[str, _Folder] = {}
        self._members: dict[str, dict[str, str]] = {}  # of each archive, by their cells

    def of(self, path: str, cell: str | None, wanted: str | bool) -> SubtitleFile | None:
        """`wanted` is a language, or whether any will do."""
        if not wanted or (cell and (archives.is_compressed_tar(path) or not archives.is_archive(path))):
            return None
        if cell and (archive := archive_paths.find_archive(path)):
            if path not in self._members:
                self._members[path] = {member.cell: uri for uri, member in archive.members.items()}
                self._folders[path] = _Folder(list(archive.members))
            name = self._folders[path].of(self._members[path].get(cell, ""), wanted)
            return SubtitleFile(posixpath.basename(name), path, archive.cell_of(name), archive.stamp) if name else None
        folder, own = posixpath.split(path)
        if folder not in self._folders:
            self._folders[folder] = _Folder(files.list_names(folder))
        if not (name := self._folders[folder].of(own, wanted)):
            return None
        try:
            return SubtitleFile(name, f"{folder}/{name}", None, files.stat(f"{folder}/{name}"))
        except FileNotFoundError:
            raise BadInput("bad_subtitles", f"{name} is a link to nothing") from None
