"""Read a WebDataset shard as a table with one row for each sample.

A shard is a tar. A sample is a run of neighbouring members that share a key, such as `a/01.flac` and `a/01.json`.
Text members are parsed into cells. Audio is not read: its cell is an `EmbeddedAudio`, which says where it is.
A member is a file in the tar, and its suffix is what follows the key and its dot. A row is a dict from column name to
cell, and a `BadInput` takes the place of a row or a cell that cannot be read.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import BadInput
from audiotok.ingest.cells import EmbeddedAudio, Row, TableKind, malformed_row
from audiotok.ingest.formats.json_tables import parse_json
from audiotok.ingest.formats.row_stream import ReadOptions, Rows, RowStream, peek_head, unique_keys, valid_rows
from audiotok.ingest.formats.text_files import text_codec_name
from audiotok.io import archives
from audiotok.io.archives import tars
from audiotok.io.archives.members import ArchiveMember, TruncatedArchive

_KEY_PATTERN = re.compile(r"(?:.*/)?[^.]*", re.DOTALL)
_TEXT_SUFFIXES = (".json", ".txt", ".lab", ".cls")
_TRANSCRIPT_COLUMNS = ("txt", "normalized.txt", "lab")  # in order of preference

# The members of one sample, each with its content. The content is None unless it is a text member that was read.
SampleMembers = list[tuple[ArchiveMember, bytes | None]]


@contextmanager
def open_shard(uri: str, options: ReadOptions) -> Iterator[RowStream]:
    """Open a shard as a stream of rows. Its columns are "audio" and those that its first rows have."""
    with archives.open_archive(uri) as tar:
        head, rows = peek_head(_read_rows(tar, uri, text_codec_name(options.encoding)))
        first_rows = valid_rows(head)
        names = unique_keys([{"audio": None}, *first_rows])
        audio_columns = ["audio"]
        for row in first_rows:
            for column, cell in row.items():
                if isinstance(cell, EmbeddedAudio) and column not in audio_columns:
                    audio_columns.append(column)
        yield RowStream(names, rows, audio_columns, kind=TableKind.SHARD, sample=first_rows)


def _sample_key(member_name: str) -> str:
    """Return a member's path up to the first dot of its base name: "a/01" for "a/01.normalized.txt"."""
    match = _KEY_PATTERN.match(member_name)
    return match[0] if match else member_name


def _read_rows(tar: BinaryIO, uri: str, encoding: str) -> Rows:
    """Yield a row for each sample. If the tar is truncated, one BadInput stands for all that is lost."""
    current_key = ""
    current_members: SampleMembers = []
    try:
        # The walk reads the content of only those members whose name passes this test.
        for member, content in tars.walk(tar, lambda name: name.lower().endswith(_TEXT_SUFFIXES)):
            member_key = _sample_key(member.name)
            if current_members and member_key != current_key:
                yield _sample_to_row(current_key, current_members, uri, encoding)
                current_members = []
            current_key = member_key
            current_members.append((member, content))
    except TruncatedArchive as truncation:
        # The last sample is kept, unless the member that was cut short belongs to it.
        if current_members and _sample_key(truncation.name) != current_key:
            yield _sample_to_row(current_key, current_members, uri, encoding)
        yield BadInput(truncation.error.reason, f"{uri}: {truncation.error.detail}")
        return
    if current_members:
        yield _sample_to_row(current_key, current_members, uri, encoding)


def _sample_to_row(key: str, members: SampleMembers, uri: str, encoding: str) -> Row | BadInput:
    """Return the row for one sample.

    The keys of a JSON member become columns. Any other text member becomes a column named for its suffix. One audio
    member becomes the column "audio". If there are several, each is named for its suffix and the recipe must pick one.
    A transcript member such as `01.txt` is renamed to the column "text". Return a BadInput if the sample has no audio,
    or if one of its text members cannot be read.
    """
    row: Row = {}
    audio_by_suffix: Row = {}
    for member, content in members:
        name = member.name
        suffix = name[len(key) + 1 :]
        if name.lower().endswith(MEDIA_SUFFIXES):
            if member.error:
                audio_by_suffix[suffix] = BadInput(member.error.reason, f"{name}: {member.error.detail}")
            else:
                audio_by_suffix[suffix] = EmbeddedAudio(name, member.cell)
        elif name.lower().endswith(_TEXT_SUFFIXES):
            json_or_text = _parse_text_member(member, content, encoding)
            if isinstance(json_or_text, BadInput):
                return BadInput(json_or_text.reason, f"{uri}/{name}: {json_or_text.detail}")
            row |= json_or_text if isinstance(json_or_text, dict) else {suffix: json_or_text}

    if not audio_by_suffix:
        first_member, _ = members[0]
        return BadInput("missing_audio", f"{uri} has no audio beside {first_member.name}")

    for column in _TRANSCRIPT_COLUMNS:
        if column in row and "text" not in row:
            row["text"] = row.pop(column)

    if len(audio_by_suffix) == 1:
        row["audio"] = next(iter(audio_by_suffix.values()))
    else:
        row |= audio_by_suffix
        # This error rejects the row only if the recipe does not choose another column for the audio.
        row["audio"] = malformed_row(f"{key} has several sounds. Set columns.audio to one of {list(audio_by_suffix)}")
    return row


def _parse_text_member(member: ArchiveMember, content: bytes | None, encoding: str) -> object:
    """Return the value of a JSON member or the text of another member, or a BadInput if it cannot be read."""
    if member.error:
        return member.error
    if content is None:
        return malformed_row(f"it is past the limit of {tars.MAX_READ_BYTES:,} bytes")
    try:
        text = content.decode(encoding)
    except UnicodeError:
        encoding_name = encoding.removesuffix("-sig")
        return malformed_row(f"it is not {encoding_name} text. Set the source's `encoding` in the recipe")
    return parse_json(text) if member.name.lower().endswith(".json") else text.strip()
