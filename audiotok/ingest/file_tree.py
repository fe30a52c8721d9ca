"""List all the files in a folder or an archive, or under a glob pattern.

An archive is a zip or a plain tar, and a member is a file inside it. An etag is a string that changes when a file does.
"""

import posixpath

from audiotok.errors import BadInput
from audiotok.ingest import archive_paths
from audiotok.io import archives, files
from audiotok.io.folder_walk import FolderWalk
from audiotok.io.glob_patterns import glob_root


class FileTree:
    """A snapshot of the files under a location. A file inside an archive has a path such as `clips.zip/a.wav`.

    `root` is the location itself, or for a glob pattern, the folder above its first wildcard. `all_files` holds every
    file under the root. `selected_files` holds only those that match the pattern, or all of them if there is none.
    """

    def __init__(self, location: str) -> None:
        self.archives: dict[str, archive_paths.Archive] = {}  # the archive of each file that is inside one
        self.listing_errors: dict[str, BadInput] = {}  # by the folder or archive that could not be listed in full
        self.skipped_links: list[str] = []  # symbolic links to folders that are listed under another path
        self._file_stats: dict[str, files.FileStat] = {}  # sizes and etags that the listing gave, by path

        archive = archive_paths.find_archive(location)
        if archive:
            self.root = location if location in archive.folders else glob_root(location)
            self.all_files = {path for path in self._index_archive(archive) if path.startswith(f"{self.root}/")}
        else:
            self.root = glob_root(location)
            self.all_files = self._walk_root()

        is_glob = self.root != location
        self.selected_files = self.all_files
        if is_glob:
            self.selected_files = self.all_files.intersection(archive_paths.glob_paths(location))
        if archives.is_archive(location) and not archive:  # a pattern such as *.zip
            self._expand_selected_archives()

    def _walk_root(self) -> set[str]:
        """Return all the files under the root folder. Also set `skipped_links`, `listing_errors` and `_file_stats`."""
        walk = FolderWalk(self.root)
        paths = set(walk)
        self.skipped_links = walk.repeated
        self._file_stats = walk.file_stats
        no_permission = BadInput("unreadable_folder", "no permission to list it, so any clips in it are left out")
        self.listing_errors = dict.fromkeys(sorted(walk.unreadable), no_permission)
        return paths

    def _index_archive(self, archive: archive_paths.Archive) -> list[str]:
        """Add an archive's members to `self.archives`, and return their paths. Record an error if it is cut short."""
        self.archives |= dict.fromkeys(archive.members, archive)
        if archive.truncation:
            self.listing_errors[archive.uri] = archive.truncation.error
        return list(archive.members)

    def _expand_selected_archives(self) -> None:
        """Replace each archive among the selected files with the files inside it."""
        for uri in sorted(self.selected_files):
            if archive := archive_paths.find_archive(uri):
                member_paths = self._index_archive(archive)
                self.selected_files.remove(uri)
                self.selected_files.update(member_paths)
                self.all_files.update(member_paths)

    def stat(self, uri: str) -> files.FileStat:
        """Return a file's size and etag. For a file inside an archive, return those of the archive."""
        if uri in self.archives:
            return self.archives[uri].stamp
        return self._file_stats.get(uri) or files.stat(uri)

    def relative(self, uri: str) -> str:
        """Return a path relative to the root. For the root itself, return its base name."""
        return uri[len(self.root) :].lstrip("/") or posixpath.basename(uri)
