"""Build the warnings that need the whole corpus, each with a count and one example.

The queries read the table `records`, in which `position` is a row's place in the corpus and `verdict` is null unless
the row was rejected. They also read `repeated_captions`, which `merge_rows` creates.

That table has the `position` of each row that repeats a caption of its clip. A record's `id` names its clip. A stage is
a computation that runs on every clip. If its `warns` is true, its messages are in the column `STAGE_warning`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from audiotok.io.database import Database
from audiotok.recipe.filters.clip_ids import SPAN_SUFFIX
from audiotok.runtime.truncated_captions import truncation_warnings
from audiotok.stages.base import Stage


def collect_merge_warnings(db: Database, stages: Sequence[Stage[Any]], named_ids: Sequence[str]) -> list[str]:
    """Return the warnings about repaired files, from stages, about captions, and about unknown `named_ids`."""
    return [
        *_repair_warnings(db),
        *_stage_warnings(db, stages),
        *truncation_warnings(db, stages),
        *_repeated_caption_warnings(db),
        *_unmatched_id_warnings(db, named_ids),
    ]


def unheard_voice_warnings(db: Database, voice_names: Sequence[str]) -> list[str]:
    """Return a warning if any of the speaker stage's `voices` is the speaker of no clip."""
    if not voice_names:
        return []
    found_speakers = db.rows(
        "SELECT DISTINCT speaker FROM records WHERE list_contains(?::VARCHAR[], speaker)", list(voice_names)
    )
    unmatched = [name for name in voice_names if (name,) not in found_speakers]
    return [f"Voices that match no clip: {len(unmatched):,}, such as {unmatched[0]}."] if unmatched else []


def _count_messages(db: Database, column: str) -> list[tuple[str, int, str]]:
    """Return (message, count, id of the first example) for each distinct value in a column of the accepted records."""
    return db.rows(f"""
        SELECT {column}, count(*), arg_min(id, position)
        FROM records
        WHERE {column} IS NOT NULL AND verdict IS NULL
        GROUP BY {column}
        ORDER BY {column}""")


def _repair_warnings(db: Database) -> Iterator[str]:
    """Yield one warning for each kind of repair that the decoder made to a damaged audio file."""
    for repair, count, example_id in _count_messages(db, "repair"):
        yield f"Clips whose file needed repair: {count:,}, such as {example_id}: {repair}."


def _stage_warnings(db: Database, stages: Sequence[Stage[Any]]) -> Iterator[str]:
    """Yield one warning for each distinct message that a stage attached to its results."""
    for stage in stages:
        if stage.warns:
            for message, count, example_id in _count_messages(db, f"{stage.name}_warning"):
                yield f"{message}: {count:,}, such as {example_id}."


def _repeated_caption_warnings(db: Database) -> Iterator[str]:
    """Yield a warning if any row repeats a caption that an earlier row gave for the same clip."""
    [(count, first_position)] = db.rows("SELECT count(*), min(position) FROM repeated_captions")
    if count:
        example_id = db.value("SELECT id FROM records WHERE position = ?", first_position)
        yield f"Rows that repeat a caption of their clip, which counts once: {count:,}, such as one of {example_id}."


def _unmatched_id_warnings(db: Database, named_ids: Sequence[str]) -> Iterator[str]:
    """Yield a warning if any id that the recipe's conditions name matches neither a clip nor a clip's recording."""
    if not named_ids:
        return
    # The id of a clip that is part of a recording ends in its start and end times, which `SPAN_SUFFIX` matches.
    # Removing them gives the id of the recording.
    unmatched = db.rows(
        """
        SELECT id
        FROM (SELECT unnest(?::VARCHAR[]) AS id)
        ANTI JOIN (SELECT unnest([id, regexp_replace(id, ?, '')]) AS id FROM records) USING (id)
        ORDER BY id""",
        list(named_ids),
        SPAN_SUFFIX.pattern,
    )
    if unmatched:
        (first_unmatched_id,) = unmatched[0]
        valid_id = db.value("SELECT arg_min(id, position) FROM records")
        yield (
            f"Ids in the recipe's conditions that match no row: {len(unmatched):,}, such as {first_unmatched_id}. "
            f"An id looks like {valid_id}."
        )
