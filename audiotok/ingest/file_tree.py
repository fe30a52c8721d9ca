"""All that lies in a folder or an archive, or under a pattern, as it was when it was listed."""

import posixpath

from audiotok.errors import BadInput
from audiotok.ingest import archive_paths
from audiotok.ingest.table_files import glob_root
from audiotok.io import archives, files
from audiotok.io.folder_walk import FolderWalk


class FileTree:
    def __init__(self, location: str) -> None:
        self.archives: dict[str, archive_paths.Archive] = {}  # by each member's path
        self.lost: dict[str, BadInput] = {}  # what could not be listed
        self.repeated: list[str] = []
        self._stamps: dict[str, files.FileStat] = {}
        if archive := archive_paths.find_archive(location):
            self.root = location if location in archive.folders else glob_root(location)
            self.all_files = {it for it in self._enter(archive) if it.startswith(f"{self.root}/")}
        else:
            self.root = glob_root(location)
            self.all_files = set(walk := FolderWalk(self.root))
            self.repeated, self._stamps = walk.repeated, walk.file_stats
            denied = BadInput("unreadable_folder", "no permission to list it, so any clips in it are left out")
            self.lost = dict.fromkeys(sorted(walk.unreadable), denied)
        self.chosen = (
            self.all_files if self.root == location else self.all_files.intersection(archive_paths.glob_paths(location))
        )
        for uri in sorted(self.chosen) if archives.is_archive(location) and not archive else ():  # as in *.zip
            if inner := archive_paths.find_archive(uri):
                self.chosen.remove(uri)
                self.chosen.update(members := self._enter(inner))
                self.all_files.update(members)

    def _enter(self, archive: archive_paths.Archive) -> list[str]:
        self.archives |= dict.fromkeys(archive.members, archive)
        if archive.cut:
            self.lost[archive.uri] = archive.cut.error
        return list(archive.members)

    def stamp(self, uri: str) -> files.FileStat:
        return self.archives[uri].stamp if uri in self.archives else self._stamps.get(uri) or files.stat(uri)

    def relative(self, uri: str) -> str:
        return uri[len(self.root) :].lstrip("/") or posixpath.basename(uri)
