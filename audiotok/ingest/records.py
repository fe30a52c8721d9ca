"""What ingest writes: a record for each use of a piece of audio, or for each row that cannot be read."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from operator import attrgetter
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from audiotok.errors import AudiotokError, BadInput
from audiotok.io import files
from audiotok.io.digests import digest_of

REVISION = 1  # raise it when the same table would give other records
GROUP_RECORDS = 20_000
GROUP_CHARACTERS = 16 << 20

# A "side" is half of a vote. A "take" is a candidate for mining; a "scored take" is ranked by `clap_score`.
Role = Literal["clip", "side", "take", "scored take"]


@dataclass(slots=True)
class Record:
    row: int  # counts from 1, leaving out the header and empty rows
    role: Role = "clip"
    audio: str = ""  # as the table spells it
    uri: str | None = None
    cell: str | None = None
    start_s: float | None = None
    end_s: float | None = None
    window_s: float | None = None
    ready_made: bool = False  # the file holds tokens, not audio
    archive_key: str | None = None
    captioned: bool = False  # the source has a place for a caption, so it should not be empty
    captions: list[str] = field(default_factory=list)  # for all but clips, the prompt
    speaker: str | None = None
    group_name: str | None = None
    split: str | None = None
    extras: str = "{}"  # the other columns, as JSON
    vote: str | None = None  # shared by the two sides of one vote
    won: bool | None = None
    shown_as: str | None = None  # "A" or "B"
    reason: str | None = None
    detail: str | None = None

    def refuse(self, fault: BadInput) -> "Record":
        self.reason, self.detail = fault.reason, fault.detail
        return self


_NOT_TEXT = {
    "row": pa.int64(),
    "captions": pa.list_(pa.string()),
    **dict.fromkeys(("start_s", "end_s", "window_s"), pa.float64()),
    **dict.fromkeys(("ready_made", "captioned", "won"), pa.bool_()),
}
SCHEMA = pa.schema([(name, _NOT_TEXT.get(name, pa.string())) for name in Record.__dataclass_fields__])


def _jsonable(value: object) -> object:
    return float(value) if isinstance(value, Decimal) else str(value)


to_json = json.JSONEncoder(ensure_ascii=False, default=_jsonable).encode


class Reader(ABC):
    """One source or pair table. Making it checks that it can be read, and raises AudiotokError if not."""

    name: str
    notes: list[str]  # choices that the run should mention
    columns: list[str]  # the other columns, which travel in `extras`
    aliases: dict[str, str]  # a column that became `audio` or `captions`, and which

    @abstractmethod
    def inputs(self) -> Any:
        """JSON that changes whenever the records would."""

    @abstractmethod
    def records(self) -> Iterator[Record]: ...

    def key(self, limit: int | None) -> str:
        return digest_of(REVISION, self.inputs(), limit)


def write_records(reader: Reader, uri: str, limit: int | None = None) -> None:
    """Stream a reader into Parquet, up to row `limit`."""
    values = attrgetter(*SCHEMA.names)
    key = reader.key(limit)
    with files.writing(uri) as file, pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
        group: list[tuple[Any, ...]] = []
        characters = 0
        for record in reader.records():
            if limit is not None and record.row > limit:
                break
            if len(group) == GROUP_RECORDS or characters > GROUP_CHARACTERS:
                writer.write_table(pa.table(list(zip(*group, strict=True)), schema=SCHEMA))
                group, characters = [], 0
            group.append(values(record))
            characters += len(record.audio) + len(record.extras) + sum(map(len, record.captions))
        if not group:
            raise AudiotokError(f"{reader.name} has no rows.")
        if reader.key(limit) != key:
            raise AudiotokError(f"{reader.name} changed while it was being read. Run again when it is whole.")
        writer.write_table(pa.table(list(zip(*group, strict=True)), schema=SCHEMA))
