"""Define `Record`, the common form to which the rows of every source are converted.

A record is one use of an audio file, or one row that could not be read. A row gives one record, except that a vote
between two clips gives two.
"""

from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from audiotok.errors import BadInput

# A "clip" is an ordinary training clip, and a "side" is one of the two clips in a preference vote. A "take" is one of
# several clips for a prompt, from which preference pairs are mined by score.
Role = Literal["clip", "side", "take"]


@dataclass(slots=True)
class Record:
    """One use of an audio file by a source's row. The fields are the columns of the cached tables of records."""

    row: int  # counts from 1, and leaves out the header and empty rows
    role: Role = "clip"

    # Where the audio is.
    audio: str = ""  # the path as the table spells it
    uri: str | None = None  # the absolute path of the audio file, or of the archive or table that contains it
    folder: str | None = None  # the folder of the row's table, if the source has tables in several folders
    cell: str | None = None  # where the audio is inside `uri`, if that is an archive or a table

    # Which part of the audio is meant.
    start_s: float | None = None
    end_s: float | None = None
    in_samples: bool = False  # `start_s` and `end_s` still count samples, since the sample rate is not known yet
    channel: int | None = None
    window_s: float | None = None  # the length of the windows into which the audio is to be cut

    ready_made: bool = False  # the file holds tokens, not audio
    archive_key: str | None = None  # the name of the array, in a token file that holds several

    captioned: bool = False  # the source has a place for a caption, so the caption should not be empty
    captions: list[str] = field(default_factory=list)  # for a side or a take, the prompt
    speaker: str | None = None
    group_name: str | None = None  # clips of one group go to the same split
    split: str | None = None
    extras: str = "{}"  # the row's other columns, as a JSON object

    # These are for preference votes.
    vote: str | None = None  # an id that the two sides of one vote share
    won: bool | None = None
    shown_as: str | None = None  # "A" or "B"

    # Where the audio is that the row's `reference` column names. Only the speaker stage opens it.
    reference_uri: str | None = None
    reference_cell: str | None = None

    # These are set if the record is rejected.
    reason: str | None = None
    detail: str | None = None

    def reject(self, error: BadInput) -> "Record":
        """Mark this record as rejected because of `error`, and return it."""
        self.reason = error.reason
        self.detail = error.detail
        return self


_NON_STRING_TYPES = {
    "row": pa.int64(),
    "start_s": pa.float64(),
    "end_s": pa.float64(),
    "in_samples": pa.bool_(),
    "channel": pa.int64(),
    "window_s": pa.float64(),
    "ready_made": pa.bool_(),
    "captioned": pa.bool_(),
    "captions": pa.list_(pa.string()),
    "won": pa.bool_(),
}
SCHEMA = pa.schema([(name, _NON_STRING_TYPES.get(name, pa.string())) for name in Record.__dataclass_fields__])
