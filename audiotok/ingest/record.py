"""A record is one use of a piece of audio, or a row that cannot be read. A row gives one, or for a vote, two."""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

import pyarrow as pa

from audiotok.errors import BadInput

Role = Literal["clip", "side", "take"]  # a side is half of a vote, and a take is a candidate for mining


@dataclass(slots=True)
class Record:
    row: int  # counts from 1, leaving out the header and empty rows
    role: Role = "clip"
    audio: str = ""  # as the table spells it
    uri: str | None = None
    folder: str | None = None  # of its table, where a source's tables lie in several
    cell: str | None = None
    start_s: float | None = None
    end_s: float | None = None
    in_samples: bool = False  # and so not yet in seconds
    channel: int | None = None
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
    **dict.fromkeys(("row", "channel"), pa.int64()),
    "captions": pa.list_(pa.string()),
    **dict.fromkeys(("start_s", "end_s", "window_s"), pa.float64()),
    **dict.fromkeys(("in_samples", "ready_made", "captioned", "won"), pa.bool_()),
}
SCHEMA = pa.schema([(name, _NOT_TEXT.get(name, pa.string())) for name in Record.__dataclass_fields__])


def _jsonable(value: object) -> object:
    return float(value) if isinstance(value, Decimal) else str(value)


to_json = json.JSONEncoder(ensure_ascii=False, default=_jsonable).encode
