"""Search, filter and sort the accepted and the rejected clips of one version, as the edits file changes them.

A version is one published state of a dataset. An edit is *pending* if it was added, changed or removed since the
version was published. A clip's `position` is its number in this index. The page asks for audio only by position, so it
cannot name a file.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel, Field

from audiotok.errors import AudiotokError
from audiotok.ingest.edits.read_edits import Edit
from audiotok.io import files
from audiotok.io.database import Database, sql_identifier, sql_literal
from audiotok.io.downloads import local_copy
from audiotok.io.scratch_tables import OrderedTable
from audiotok.recipe.filters.clip_ids import SPAN_SUFFIX
from audiotok.steps.publish.score_limits import Score, score_histogram
from audiotok.store.edit_changes import published_edits
from audiotok.store.versions import Version

PAGE_CLIPS = 50
MAX_LISTED_VALUES = 500  # of one column, for the page's menus
MEMORY_LIMIT = "4GB"  # Past this, DuckDB keeps part of the index on disk.

_EDITS_SCHEMA = pa.schema({"id": pa.string(), **dict.fromkeys(Edit._fields, pa.string()), "is_pending": pa.bool_()})
# Each clip with its `own` edit, and the edit of its `whole` recording. An edit with a text applies only to its own id.
# The joins use a hash of the id, which is quicker than the id itself.
_EDITED_CLIPS_SQL = """
    SELECT
        clips.*,
        own.action AS own_action, own.text AS own_text, own.speaker AS own_speaker,
        coalesce(own.action, whole.action) AS action,
        coalesce(own.speaker, whole.speaker, clips.speaker) AS current_speaker,
        coalesce(own.is_pending, false) OR coalesce(whole.is_pending, false) AS is_pending,
        coalesce(coalesce(own.action, whole.action) = 'keep', false) AS is_kept,
        own.searched_text AS searched_edit
    FROM clips
    LEFT JOIN edits AS own ON clips.id_hash = own.id_hash
    LEFT JOIN (FROM edits WHERE text IS NULL) AS whole ON clips.recording_hash = whole.id_hash"""
_CONDITION_BY_STATUS = {
    "accepted": "reject_reason IS NULL",
    "rejected": "reject_reason IS NOT NULL",
    "edited": "coalesce(action, own_text, own_speaker) IS NOT NULL OR is_pending",
    "pending": "is_pending",
}


class ClipQuery(BaseModel):
    """The view that the page asks for. An empty text means any."""

    search: str = Field("", max_length=500)  # words that must all be in the captions, the transcript or the id
    speaker: str = ""
    source: str = ""
    split: str = ""
    status: Literal["", "accepted", "rejected", "edited", "pending"] = ""
    reason: str = ""
    sort: str = ""  # the name of a score, or empty for the dataset's order
    descending: bool = False
    page: int = Field(0, ge=0, lt=10**9)


def _folded_sql(text_sql: str) -> str:
    """Return SQL for a text in the form in which it is searched, with no capitals and no accents."""
    return f"strip_accents(lower({text_sql}))"


class ClipIndex:
    """One version's clips in a database. It is thread-safe."""

    def __init__(self, version: Version, scores: Sequence[Score], scratch: str) -> None:
        self.version = version
        self.scores = scores
        self.has_rejected_audio = "rejected" in version.manifest["digests"]
        self._published = published_edits(version)
        self._edits: Mapping[str, Edit] | None = None
        self._lock = threading.Lock()
        self._db = Database(scratch)
        self._load_clips()
        self.show_edits({})

    def _load_clips(self) -> None:
        """Create the table `clips`, with the accepted clips first."""
        version = self.version
        scalars = [column for column in version.columns if not column.is_array]
        transcript = next((column for column in scalars if column.field == "transcript"), None)
        tokens = version.column("tokens")
        shared_columns = [
            "id, source, audio, cell, start_s, end_s, speaker, split, seconds, rms, captions",
            *(f"{sql_identifier(column.name)} AS {column.in_records}" for column in scalars),
            f"{tokens.stage}_at AS tokens_at" if tokens and tokens.is_array else "NULL AS tokens_at",
            f"{sql_identifier(transcript.name) if transcript else 'NULL'}::VARCHAR AS transcript",
        ]
        rejection = '"reject reason" AS reject_reason, "reject detail" AS reject_detail, "is broken" AS is_broken'
        offset = sum(version.manifest["clips"].values())
        rejected_table = "rejected" if self.has_rejected_audio else "ledger"
        rejected_sql = f"SELECT position + {offset} AS position, {', '.join(shared_columns)}, {rejection} FROM others"
        if not self.has_rejected_audio:  # audiotok 0.1 kept only the ledger, which does not say where audio is.
            source_names = [sql_literal(source) for source in version.manifest["constants"]]
            rejected_sql = f"""
                SELECT
                    position + {offset} AS position, source || '/' || audio AS id, source, []::VARCHAR[] AS captions,
                    reason AS reject_reason, detail AS reject_detail, broken AS is_broken
                FROM others
                WHERE reason IS NOT NULL AND source IN ({", ".join(source_names) or "NULL"})"""

        searched_text = _folded_sql("concat_ws(' ', array_to_string(captions, ' '), transcript, id)")
        with self._local_table("clips") as accepted, self._local_table(rejected_table) as others:
            self._db.attach("accepted", OrderedTable(accepted, ""))
            self._db.attach("others", OrderedTable(others, ""))
            self._db.rows(f"SET memory_limit = '{MEMORY_LIMIT}'")
            self._db.create(
                "clips",
                f"""
                SELECT
                    *,
                    hash(nfc_normalize(id)) AS id_hash,
                    hash(regexp_replace(nfc_normalize(id), ?, '')) AS recording_hash,
                    {searched_text} AS searched_text
                FROM (SELECT position, {", ".join(shared_columns)} FROM accepted UNION ALL BY NAME {rejected_sql})""",
                SPAN_SUFFIX.pattern,
            )

    def _local_table(self, name: str) -> AbstractContextManager[str]:
        uri = self.version.table(name)
        if not files.path_type(uri):
            raise AudiotokError(f"{uri} is missing. Run the recipe, which publishes a whole version.")
        return local_copy(uri, files.stat(uri))

    def show_edits(self, edits: Mapping[str, Edit]) -> None:
        """Show the clips with these edits, which are given by id, in place of the earlier edits."""
        with self._lock:
            if edits is self._edits:
                return
            self._db.load_rows("listed_edits", _EDITS_SCHEMA, self._edit_rows(edits))
            self._db.create(
                "edits", f"SELECT *, hash(id) AS id_hash, {_folded_sql('text')} AS searched_text FROM listed_edits"
            )
            self._db.view("edited_clips", _EDITED_CLIPS_SQL)
            self._edits = edits

    def _edit_rows(self, edits: Mapping[str, Edit]) -> Iterator[tuple[Any, ...]]:
        """Yield a row for each edit in the file, and an empty one for each published edit that was since removed."""
        for clip_id in edits.keys() | self._published.keys():
            edit = edits.get(clip_id, Edit())
            published = Edit(*map(self._published.get(clip_id, {}).get, Edit._fields))
            yield clip_id, *edit, edit != published

    def count_pending(self) -> int:
        with self._lock:
            return int(self._db.value("SELECT count(*) FROM edits WHERE is_pending"))

    def common_values(self) -> dict[str, list[tuple[str, int]]]:
        """Return the commonest speakers, sources, splits and reasons, each with its number of clips."""
        columns = {"speaker": "current_speaker", "source": "source", "split": "split", "reason": "reject_reason"}
        with self._lock:
            return {
                name: self._db.rows(f"""
                    SELECT {column}, count(*) FROM edited_clips WHERE {column} IS NOT NULL
                    GROUP BY ALL ORDER BY count(*) DESC, {column} LIMIT {MAX_LISTED_VALUES}""")
                for name, column in columns.items()
            }

    def search(self, query: ClipQuery) -> dict[str, Any]:
        """Return the `count` and the `seconds` of the clips that match, and one page of those `clips`."""
        conditions = [_CONDITION_BY_STATUS.get(query.status, "true")]
        parameters: list[str] = []
        for column, value in (
            ("current_speaker", query.speaker),
            ("source", query.source),
            ("split", query.split),
            ("reject_reason", query.reason),
        ):
            if value:
                conditions.append(f"{column} = ?")
                parameters.append(value)
        for word in query.search.split():
            conditions.append(
                f"contains(searched_text, {_folded_sql('?')}) OR contains(searched_edit, {_folded_sql('?')})"
            )
            parameters += [word, word]
        sort_value = self.score_named(query.sort).sql if query.sort else "position"
        order = f"sort_value {'DESC' if query.descending else 'ASC'} NULLS LAST, position"
        where = " AND ".join(f"({condition})" for condition in conditions)
        with self._lock:
            matches = f"SELECT position, seconds, {sort_value} AS sort_value FROM edited_clips WHERE {where}"
            self._db.create("matches", matches, *parameters)
            [(count, seconds)] = self._db.rows("SELECT count(*), coalesce(sum(seconds), 0) FROM matches")
            page = f"SELECT position FROM matches ORDER BY {order} LIMIT {PAGE_CLIPS} OFFSET {query.page * PAGE_CLIPS}"
            positions = [position for (position,) in self._db.rows(page)]
        return {"count": count, "seconds": seconds, "clips": self.clips_at(positions)}

    def clips_at(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        """Return all that is known about these clips, in this order. A position that no clip has is left out."""
        listed = ", ".join(str(int(position)) for position in positions) or "NULL"
        scores = ", ".join(f"{score.sql}::DOUBLE" for score in self.scores)
        with self._lock:
            clips = self._db.dicts(f"SELECT *, [{scores}] AS scores FROM edited_clips WHERE position IN ({listed})")
        clip_by_position = {clip["position"]: clip for clip in clips}
        return [clip_by_position[position] for position in positions if position in clip_by_position]

    def clips_of_speaker(self, speaker: str) -> list[tuple[str, str | None]]:
        """Return the id of each clip of a speaker, and the speaker that its own edit gives.

        A span that `cut` rejected, which has a start and no `rms`, is left out. An edit would turn it into a clip.
        """
        query = """
            SELECT id, own_speaker FROM edited_clips
            WHERE current_speaker = ? AND (rms IS NOT NULL OR start_s IS NULL)
            ORDER BY position"""
        with self._lock:
            return self._db.rows(query, speaker)

    def score_named(self, name: str) -> Score:
        for score in self.scores:
            if score.name == name:
                return score
        raise AudiotokError(f"Version {self.version.number} has no score '{name}'.")

    def histogram(self, name: str) -> dict[str, Any] | None:
        with self._lock:
            return score_histogram(self._db, "edited_clips", self.score_named(name), self.scores)
