"""Every file under a folder, each once."""

import os
from collections import deque
from collections.abc import Iterator

from audiotok.io import files


class FolderWalk:
    """Hidden files are left out. Once it has been gone through, it says what it could not go into."""

    def __init__(self, folder: str) -> None:
        self.unreadable: list[str] = []
        self.repeated: list[str] = []  # links to folders that it had been in already
        self.file_stats: dict[str, files.FileStat] = {}  # on S3, where a listing gives them
        self._folder = folder

    def __iter__(self) -> Iterator[str]:
        if files.is_remote(self._folder):
            for uri, stamp in files.list_s3(f"{self._folder}/"):
                if "/." not in uri[len(self._folder) :]:
                    self.file_stats[uri] = stamp
                    yield uri
            return
        seen: set[str] = set()
        waiting = deque([self._folder])  # links wait longest, so that a file goes by its own path where it has one
        while waiting:
            if (real := os.path.realpath(folder := waiting.popleft())) in seen:
                self.repeated.append(folder)
                continue
            seen.add(real)
            for entry in self._entries(folder):
                if entry.is_symlink() and os.path.isdir(entry.path):
                    waiting.append(entry.path)
                elif entry.is_dir(follow_symlinks=False):
                    waiting.appendleft(entry.path)
                else:
                    yield entry.path

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                return sorted((it for it in entries if not it.name.startswith(".")), key=lambda it: it.name)
        except PermissionError:
            self.unreadable.append(folder)
        except OSError as error:
            if error.errno not in files.NOT_FOUND_ERRNOS:
                raise
        return []
