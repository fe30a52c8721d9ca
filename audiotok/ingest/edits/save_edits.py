"""Change an edits file atomically, without losing what another tab, program or editor has saved meanwhile."""

import fcntl
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from audiotok.errors import AudiotokError
from audiotok.ingest.edits.edits_table import EditsTable, TableRow
from audiotok.ingest.edits.read_edits import (
    Edit,
    canonical_id,
    edits_in_rows,
    id_of_row,
    parse_table,
    read_content,
)
from audiotok.io import files
from audiotok.io.user_values import short_repr


class CellChange(NamedTuple):
    """A change to one field of one clip's edit. None stands for an empty cell."""

    id: str
    field: Literal["action", "text", "speaker"]
    old: str | None  # what its author last saw in the file
    new: str | None


class EditConflict(AudiotokError):
    """Someone else has changed a cell since the author of this change last saw it."""


def save_changes(uri: str, changes: Sequence[CellChange]) -> None:
    """Make all the changes or none. Raise EditConflict if a cell has neither its old nor its new value."""
    target = uri if files.is_remote(uri) else os.path.realpath(uri)  # A link to the file stays a link.
    with _locked_folder(target):
        while True:
            content = read_content(target)
            table = parse_table(content, uri)
            _change_table(table, changes, uri)
            text = table.to_text()
            # Excel takes a file for UTF-8 only if it has a byte-order mark.
            new_content = text.encode("utf-8" if text.isascii() else "utf-8-sig")
            new_table = parse_table(new_content, uri)
            edits_in_rows(uri, new_table.names, new_table.rows)  # Nothing is saved that a run would refuse.
            if _replace_if_unchanged(target, content, new_content):
                return


@contextmanager
def _locked_folder(uri: str) -> Iterator[None]:
    """Lock a file's folder against other audiotok processes. On S3, which has no such lock, do nothing.

    A lock on the file itself would be lost when the file is replaced.
    """
    if files.is_remote(uri):
        yield
        return
    os.makedirs(os.path.dirname(uri), exist_ok=True)
    descriptor = os.open(os.path.dirname(uri), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _change_table(table: EditsTable, changes: Sequence[CellChange], uri: str) -> None:
    edit_by_id = edits_in_rows(uri, table.names, table.rows).by_id
    rows_by_id = defaultdict(list)
    for row in table.rows:
        rows_by_id[id_of_row(row)].append(row)
    for change in changes:
        clip_id = canonical_id(change.id)
        current = getattr(edit_by_id.get(clip_id, Edit()), change.field)
        if current == change.new:
            continue
        if current != change.old:
            raise EditConflict(
                f"The {change.field} of {clip_id} was changed elsewhere to {short_repr(current or '')}, so this change "
                "was not saved."
            )
        if not rows_by_id[clip_id]:
            table.rows.append(TableRow(0, {}))
            table.set_cell(table.rows[-1], "id", clip_id)
            rows_by_id[clip_id].append(table.rows[-1])
        first_row, *later_rows = rows_by_id[clip_id]
        table.set_cell(first_row, change.field, change.new or "")
        for row in later_rows:
            if row.cells.get(change.field):
                table.set_cell(row, change.field, "")


def _replace_if_unchanged(uri: str, old_content: bytes, new_content: bytes) -> bool:
    """Replace the file, unless an editor, which takes no lock, has saved it since `old_content` was read."""
    with files.staging_path(uri) as staged:
        with staged.open("wb") as file:
            file.write(new_content)
            file.flush()
            os.fsync(file.fileno())  # This is the slow part, so it comes before the check.
        if old_content and not files.is_remote(uri):
            shutil.copymode(uri, staged)
        if read_content(uri) != old_content:
            return False
        files.put_atomically(staged, uri)
    return True
