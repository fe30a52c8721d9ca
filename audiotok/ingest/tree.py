"""All that lies in a folder or an archive, or under a pattern, as it was when it was listed."""

import posixpath

from audiotok.errors import BadInput
from audiotok.ingest import paths
from audiotok.ingest.parts import fixed_part
from audiotok.io import archives, files
from audiotok.io.walking import Walk


class Tree:
    def __init__(self, location: str) -> None:
        self.archives: dict[str, paths.Archive] = {}  # by each member's path
        self.lost: dict[str, BadInput] = {}  # what could not be listed
        self.repeated: list[str] = []
        self._stamps: dict[str, files.Stamp] = {}
        if archive := paths.archive_at(location):
            self.root = location if location in archive.folders else fixed_part(location)
            self.everything = {it for it in self._enter(archive) if it.startswith(f"{self.root}/")}
        else:
            self.root = fixed_part(location)
            self.everything = set(walk := Walk(self.root))
            self.repeated, self._stamps = walk.repeated, walk.stamps
            denied = BadInput("unreadable_folder", "no permission to list it, so any clips in it are left out")
            self.lost = dict.fromkeys(sorted(walk.unreadable), denied)
        self.chosen = (
            self.everything if self.root == location else self.everything.intersection(paths.matching(location))
        )
        for uri in sorted(self.chosen) if archives.is_archive(location) and not archive else ():  # as in *.zip
            if inner := paths.archive_at(uri):
                self.chosen.remove(uri)
                self.chosen.update(members := self._enter(inner))
                self.everything.update(members)

    def _enter(self, archive: paths.Archive) -> list[str]:
        self.archives |= dict.fromkeys(archive.members, archive)
        if archive.cut:
            self.lost[archive.uri] = archive.cut.fault
        return list(archive.members)

    def stamp(self, uri: str) -> files.Stamp:
        return self.archives[uri].stamp if uri in self.archives else self._stamps.get(uri) or files.stamp(uri)

    def relative(self, uri: str) -> str:
        return uri[len(self.root) :].lstrip("/") or posixpath.basename(uri)
