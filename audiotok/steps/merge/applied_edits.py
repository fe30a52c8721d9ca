"""List a run's edits for the published version, and warn of those that did not do what they say.

The table `records` has a row for each use of a piece of audio. Its `verdict` is null unless it was rejected, and the
edit step has added the columns `edit_ids`, `is_kept` and `has_edited_text`.
"""

from collections.abc import Iterator

import pyarrow as pa

from audiotok.ingest.edits.read_edits import Edit, Edits
from audiotok.io.database import Database
from audiotok.io.scratch_tables import OrderedTable

MAX_LISTED_EDITS = 5
_SCHEMA = pa.schema({"id": pa.string(), **dict.fromkeys(Edit._fields, pa.string()), "line": pa.int64()})


def write_edits_table(db: Database, edits: Edits, scratch: str) -> OrderedTable:
    """Write the version's table of edits, and leave it in the database as `edits`.

    The written table has no line numbers, and is sorted by id. So reordering the edits file does not change it.
    """
    db.load_rows("listed_edits", _SCHEMA, ((key, *edit, edits.line_by_id[key]) for key, edit in edits.by_id.items()))
    db.create("edits", "SELECT *, id IN (SELECT unnest(edit_ids) FROM records) AS matched FROM listed_edits")
    return db.to_ordered_parquet("SELECT * EXCLUDE (line), id AS position FROM edits", scratch)


def edit_warnings(db: Database, edits: Edits) -> Iterator[str]:
    """Yield warnings about the edits that match nothing, and about kept or corrected clips that are still rejected."""
    unmatched = db.rows("SELECT line, id FROM edits WHERE NOT matched ORDER BY line")
    if unmatched:
        valid_id = db.value("SELECT arg_min(id, position) FROM records")
        yield f"Edits that match no clip: {_list_lines(edits, unmatched)}. An id looks like {valid_id}."
    still_rejected = db.rows("""
        SELECT DISTINCT line, edits.id || ' is rejected as ' || verdict.reason
        FROM records JOIN edits ON edits.id = edit_ids[1]
        WHERE verdict IS NOT NULL
            AND (edits.action = 'keep' OR (has_edited_text AND edits.action IS NULL))
            AND edits.id = nfc_normalize(records.id)
        ORDER BY line""")
    if still_rejected:
        yield f"Clips that an edit keeps or corrects, but that are rejected: {_list_lines(edits, still_rejected)}."


def _list_lines(edits: Edits, lines: list[tuple[int, str]]) -> str:
    listed = [f"line {line} ({about})" for line, about in lines[:MAX_LISTED_EDITS]]
    if len(lines) > MAX_LISTED_EDITS:
        listed.append(f"and {len(lines) - MAX_LISTED_EDITS:,} more")
    return f"{len(lines):,}, in {edits.uri}: {', '.join(listed)}"
