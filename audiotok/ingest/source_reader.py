"""What reads a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from audiotok.ingest.record import Record


@dataclass(frozen=True)
class SourceChunk:
    """A stretch of a source that is read, and cached, by itself."""

    cache_inputs: Any  # JSON that changes whenever its records would
    records: Callable[[], Iterator[Record]]
    blocks: Callable[[], Iterator["SourceChunk"]] | None = None  # the same records, in parts that outlast most edits
    audio_bytes: int = 0  # where it holds its own audio, and shares no clip with another piece


class SourceReader(ABC):
    """Of one source or pair table. Making it checks that it can be read, and raises AudiotokError if not."""

    listed_at: float | None = None  # when it saw its inputs, if that was before they are read

    def __init__(self, name: str) -> None:
        self.name = name
        self.notes: list[str] = []  # choices that the run should mention
        self.warnings: list[str] = []
        self.taken: dict[str, str] = {}  # what it took for each role
        self.columns: list[str] = []  # the other columns, which travel in `extras`
        self.aliases: dict[str, str] = {}  # a column that became `audio` or `captions`, and which
        # Reading adds to these two. Rows are counted where they come in, so that the count can check the records.
        self.rows_read = 0
        self.read_warnings: list[str] = []

    def describe_roles(self) -> str:
        return "; ".join(f"{role}: {what}" for role, what in self.taken.items()) + "."

    @abstractmethod
    def chunks(self) -> list[SourceChunk]:
        """Reading one numbers its rows on from `rows_read`."""

    def records(self) -> Iterator[Record]:
        self.rows_read, self.read_warnings = 0, []
        for piece in self.chunks():
            yield from piece.records()
