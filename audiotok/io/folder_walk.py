"""List every file under a local or remote folder."""

import os
from collections import deque
from collections.abc import Iterator

from audiotok.io import files


class FolderWalk:
    """An iterable over the URIs of all files under a folder, except hidden ones.

    It follows symbolic links, but visits each folder only once. Its attributes are filled in during the iteration.
    """

    def __init__(self, folder: str) -> None:
        self.unreadable: list[str] = []  # Folders that were skipped for lack of permission.
        self.repeated: list[str] = []  # Links that were skipped because their folder had been visited already.
        self.file_stats: dict[str, files.FileStat] = {}  # By URI. Only filled on S3, where the listing gives them.
        self._root = folder

    def __iter__(self) -> Iterator[str]:
        return self._walk_s3() if files.is_remote(self._root) else self._walk_local()

    def _walk_s3(self) -> Iterator[str]:
        """Yield the URIs of the files that are not hidden, and record each one's size and etag in `file_stats`."""
        for uri, stat in files.list_s3(f"{self._root}/"):
            is_hidden = "/." in uri.removeprefix(self._root)
            if not is_hidden:
                self.file_stats[uri] = stat
                yield uri

    def _walk_local(self) -> Iterator[str]:
        """Yield the files' paths, and record in `repeated` each folder that is reached a second time.

        Real folders go to the front of the queue, and links to folders go to its back. So a file that can be reached
        both ways is yielded under its real path.
        """
        visited: set[str] = set()
        queue = deque([self._root])
        while queue:
            folder = queue.popleft()
            real_path = os.path.realpath(folder)
            if real_path in visited:
                self.repeated.append(folder)
                continue
            visited.add(real_path)
            for entry in self._list_entries(folder):
                if entry.is_symlink() and os.path.isdir(entry.path):
                    queue.append(entry.path)
                elif entry.is_dir(follow_symlinks=False):
                    queue.appendleft(entry.path)
                else:
                    yield entry.path

    def _list_entries(self, folder: str) -> list[os.DirEntry[str]]:
        """Return a folder's entries that are not hidden, sorted by name.

        The list is empty if the folder is missing, or if permission is denied, which is recorded in `unreadable`.
        """
        try:
            with os.scandir(folder) as entries:
                visible = [entry for entry in entries if not entry.name.startswith(".")]
        except PermissionError:
            self.unreadable.append(folder)
            return []
        except OSError as error:
            if error.errno not in files.NOT_FOUND_ERRNOS:
                raise
            return []
        return sorted(visible, key=lambda entry: entry.name)
