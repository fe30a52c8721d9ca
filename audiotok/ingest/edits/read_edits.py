"""Read and check the edits of an edits file.

An *edit* is all that the file says about one id. That is the id of a clip, or that of a recording, which stands for all
the clips that are cut from it.
"""

import io
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import cell_text
from audiotok.ingest.edits.edits_table import COLUMNS, EditsTable, TableRow
from audiotok.ingest.formats import READERS, open_table
from audiotok.ingest.formats.row_stream import ReadOptions
from audiotok.ingest.sidecar_names import SidecarKind
from audiotok.ingest.sidecars import MAX_SIDECAR_BYTES, read_sidecar_text
from audiotok.io import files
from audiotok.io.spreadsheet_text import unescape_cell
from audiotok.io.user_values import normalize_name, short_repr

DROP = "drop"
KEEP = "keep"
_NOTE_COLUMNS = ("note", "notes", "comment", "comments")  # These are for people, and get no warning.
_SPREADSHEET_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|DIV/0!|NUM!|N/A|NULL!|ERROR!)|Err:\d{3}")
_SPAN = re.compile(r"@(?P<start>\d{1,9}(\.\d*)?)-(?P<end>\d{1,9}(\.\d*)?)$")
_FILE_KIND = SidecarKind((), "bad_edits", "edits")  # The edits file is no sidecar, but is decoded like one.


class Edit(NamedTuple):
    """What to do with a clip. A field that is None changes nothing."""

    action: str | None = None  # `DROP` or `KEEP`
    text: str | None = None
    speaker: str | None = None


@dataclass(frozen=True)
class Edits:
    """The content of one edits file."""

    uri: str
    by_id: dict[str, Edit] = field(default_factory=dict)  # The ids are as `canonical_id` gives them.
    line_by_id: dict[str, int] = field(default_factory=dict)  # the first line that names each id
    warnings: Sequence[str] = ()


def canonical_id(clip_id: str) -> str:
    """Return an id in one spelling, whatever form its accents have, and whether a time is typed as 3 or as 3.00."""
    composed = unicodedata.normalize("NFC", clip_id.strip())
    return _SPAN.sub(lambda span: f"@{float(span['start'])}-{float(span['end'])}", composed)


def split_span(clip_id: str) -> tuple[str, tuple[float, float] | None]:
    """Return an id without its last span, and that span's start and end in seconds, or None if it has none."""
    if span := _SPAN.search(clip_id):
        return clip_id[: span.start()], (float(span["start"]), float(span["end"]))
    return clip_id, None


def is_delimited(uri: str) -> bool:
    """Return True if the file's name stands for delimited text, which is the only form that audiotok can change."""
    suffix = posixpath.splitext(uri.lower())[1]
    return suffix != ".gz" and READERS.get(suffix, READERS[".csv"]) is READERS[".csv"]


def read_edits(uri: str) -> Edits:
    """Read an edits file. One that does not exist has no edits. Raise AudiotokError, with the line, for a bad one."""
    if not files.path_type(uri):
        return Edits(uri, warnings=[f"There is no edits file at {uri} yet, so no clip is edited."])
    if is_delimited(uri):
        table = parse_table(read_content(uri), uri)
        return edits_in_rows(uri, table.names, table.rows)
    options = ReadOptions("utf-8", score_header=lambda cells: "id" in map(normalize_name, cells))
    with open_table(uri, options) as stream:
        names = [normalize_name(name) for name in stream.names]
        return edits_in_rows(uri, names, list(_rows_of_other_format(uri, stream.rows)))


def read_content(uri: str) -> bytes:
    """Return the bytes of a delimited edits file, which are empty if it does not exist."""
    if files.path_type(uri) == "directory":
        raise AudiotokError(f"{uri} is a folder. `edits` should name a file, such as edits.csv.")
    try:
        with files.open_read(uri) as file:
            return file.read(MAX_SIDECAR_BYTES + 1)
    except FileNotFoundError:
        return b""


def parse_table(content: bytes, uri: str) -> EditsTable:
    """Decode and parse the bytes of a delimited edits file. `uri` is only for messages."""
    if len(content) > MAX_SIDECAR_BYTES:
        raise AudiotokError(f"{uri} is past the limit of {MAX_SIDECAR_BYTES >> 20} MiB.")
    try:
        text = read_sidecar_text(io.BytesIO(content), _FILE_KIND, "utf-8")
    except BadInput:
        raise AudiotokError(f"{uri} is not UTF-8 text. In a spreadsheet, save it as CSV UTF-8.") from None
    return EditsTable(text, uri)


def _rows_of_other_format(uri: str, rows: Iterable[dict[str, object] | BadInput]) -> Iterator[TableRow]:
    """Yield the rows of a workbook or of JSON. They are numbered as in a spreadsheet, whose first row is the header."""
    for number, row in enumerate(rows, 2):
        try:
            if isinstance(row, BadInput):
                raise row
            yield TableRow(number, {normalize_name(name): cell_text(row, name) for name in row})
        except BadInput as error:
            raise AudiotokError(f"{uri}, line {number}: {error.detail}.") from None


def id_of_row(row: TableRow) -> str:
    return canonical_id(_cell(row, "id"))


def _cell(row: TableRow, column: str) -> str:
    return unescape_cell(row.cells.get(column, "").strip().lstrip("\ufeff")).replace("\r\n", "\n")


def edits_in_rows(uri: str, names: Sequence[str], rows: Iterable[TableRow]) -> Edits:
    """Check the rows, and join those that name the same id. They may not contradict each other."""
    if names and "id" not in names:
        raise AudiotokError(f"{uri} has no column `id` (found: {', '.join(names)}).")
    unused = [name for name in names if name not in (*COLUMNS, *_NOTE_COLUMNS) and not name.startswith("#")]
    warnings = [
        f"{uri}: the column {short_repr(name)} has no effect. Edits use {', '.join(COLUMNS)}." for name in unused
    ]
    edits = Edits(uri, warnings=warnings)
    for row in rows:
        clip_id = id_of_row(row)
        if normalize_name(clip_id) == "id":  # The header is repeated where two files were joined.
            continue
        edit = _parse_edit(row, f"{uri}, line {row.line}")
        if not any(edit):
            continue
        if not clip_id:
            raise AudiotokError(f"{uri}, line {row.line} has no id.")
        earlier = edits.by_id.get(clip_id, Edit())
        first_line = edits.line_by_id.setdefault(clip_id, row.line)
        for name, old, new in zip(Edit._fields, earlier, edit, strict=True):
            if old and new and old != new:
                raise AudiotokError(
                    f"{uri}, line {row.line} gives {clip_id} another {name} than line {first_line} does. Keep one."
                )
        edits.by_id[clip_id] = Edit(*(old or new for old, new in zip(earlier, edit, strict=True)))
    return edits


def _parse_edit(row: TableRow, place: str) -> Edit:
    action = _cell(row, "action").lower()
    if action not in ("", DROP, KEEP):
        raise AudiotokError(f"{place}: action is {short_repr(action)}, and should be {DROP}, {KEEP} or empty.")
    for column in ("text", "speaker"):
        if _SPREADSHEET_ERROR.fullmatch(row.cells.get(column, "").strip()):
            raise AudiotokError(
                f"{place}: a spreadsheet took the {column} for a formula, and saved {_cell(row, column)}. "
                "Type it again, with an apostrophe before it."
            )
    speaker = unicodedata.normalize("NFC", _cell(row, "speaker"))
    return Edit(action or None, _cell(row, "text") or None, speaker or None)
