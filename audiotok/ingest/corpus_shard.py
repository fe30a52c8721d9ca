"""Divide a corpus into shards, so that several machines can each compute one. This is the option `--shard I/N`.

These shards are parts of the corpus. They are unrelated to the store's files of results, and to WebDataset's tars.

A row's shard follows from a hash of the path of the file that holds its audio. So the clips of one recording or one
archive are in one shard, and a file stays in its shard when other files are added, removed or reordered.
"""

import re
from typing import Self

import xxhash
from attrs import frozen

from audiotok.errors import AudiotokError

FILE_HASH = "file_hash"  # In a run of one shard, this column of the records has the result of `file_hash`.
MAX_SHARDS = 1_000_000


def file_hash(uri: str | None, project_folder: str) -> int:
    """Return the hash that decides the shard of a file, or of a row that names no file.

    A file inside `project_folder` is hashed by its relative path, so the folder's mount point does not matter.
    """
    path = (uri or "").removeprefix(f"{project_folder}/")
    return xxhash.xxh32_intdigest(path.encode(errors="surrogatepass"))


@frozen
class CorpusShard:
    """One of `count` disjoint parts of a corpus. `index` counts from 0."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a shard that is written as "3/8". Raise AudiotokError for any other text."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(text))
        if not match:
            raise AudiotokError(f"The shard is {text!r}. Write it as I/N, such as 0/8 for the first of 8 shards.")
        index = int(match[1])
        count = int(match[2])
        if not 1 <= count <= MAX_SHARDS:
            raise AudiotokError(f"The shard is {index}/{count}, but there must be 1 to {MAX_SHARDS:,} shards.")
        if index >= count:
            raise AudiotokError(
                f"There is no shard {index}/{count}. Shards count from 0, so the last one is {count - 1}/{count}."
            )
        return cls(index, count)

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def holds(self, hash_of_file: int) -> bool:
        return hash_of_file % self.count == self.index
