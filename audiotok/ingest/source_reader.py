"""Define `SourceReader`, the base class of everything that reads a source into records.

A source is one entry of the recipe's `sources` or `pairs`: a table, or a folder of audio. A record is one use of an
audio file by one of its rows. A source is read in chunks, and each chunk's records are cached in the store, so an edit
to the source means that only the changed chunks are read again. The recipe is the user's YAML file, and the store is
the folder where audiotok keeps its results.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from audiotok.ingest.record import Record


@dataclass(frozen=True)
class SourceChunk:
    """A part of a source that is read and cached on its own, such as one shard or one block of lines."""

    cache_inputs: Any  # a JSON value that changes whenever the chunk's records would
    records: Callable[[], Iterator[Record]]  # reads the chunk
    # If set, this splits the chunk into smaller ones with the same records. Most of them survive an edit to the file.
    blocks: Callable[[], Iterator["SourceChunk"]] | None = None
    # The chunk's size, if it contains its own audio and shares no clip with another chunk. Otherwise 0.
    audio_bytes: int = 0
    container: str | None = None  # the URI of the chunk's file, if that file contains its own audio


class SourceReader(ABC):
    """A reader of one source. Its constructor checks that the source can be read, and raises AudiotokError if not.

    A subclass implements `chunks`. Readers are passed to Prefect tasks, so they must be picklable: they may hold no
    lambda, closure, generator, lock or open file.
    """

    # When the reader listed its files, in Unix seconds. It is None if the files are only looked at as they are read.
    listed_at: float | None = None
    has_references = False  # The source has a column of audio files with which its clips' voices are compared.

    def __init__(self, name: str) -> None:
        self.name = name
        self.notes: list[str] = []  # guesses that the run's summary should mention
        self.warnings: list[str] = []
        self.roles: dict[str, str] = {}  # in words, what was used as the "audio", the "captions" and so on
        self.columns: list[str] = []  # the source's other columns, which are kept in `Record.extras`
        self.aliases: dict[str, str] = {}  # "audio" or "captions", for each column that became that field of a record

        # Reading adds to these two. Rows are counted as they come in, so that a row with no record can be detected.
        self.rows_read = 0
        self.read_warnings: list[str] = []

    def describe_roles(self) -> str:
        """Return a sentence such as "layout: a table; audio: file_name; captions: text."."""
        return "; ".join(f"{role}: {description}" for role, description in self.roles.items()) + "."

    @abstractmethod
    def chunks(self) -> list[SourceChunk]:
        """Return the source's chunks, in order. Reading a chunk numbers its rows from `rows_read + 1`."""

    def records(self) -> Iterator[Record]:
        """Yield every record of the source, from its first row and without using the cache."""
        self.rows_read = 0
        self.read_warnings = []
        for chunk in self.chunks():
            yield from chunk.records()
