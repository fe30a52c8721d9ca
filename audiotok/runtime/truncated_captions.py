"""Find the captions that a text encoder's `max_tokens` truncates, so that a run can warn about them.

A stored embedding says only how many of its positions are not padding. A caption that fills all of them may fit
exactly. So those captions, and no others, are tokenized again without the limit, by a stage whose results are stored.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa
import pyarrow.compute as pc

from audiotok.io.database import Database
from audiotok.io.scratch_tables import with_columns
from audiotok.runtime.stage_inputs import result_keys
from audiotok.runtime.stage_runner import StageRunner
from audiotok.stages.base import Stage


@runtime_checkable
class TruncatingStage(Protocol):
    """A stage that embeds at most `max_tokens` of each caption, and stores their number as `text_tokens`."""

    name: str
    max_tokens: int
    length_stage: Stage[str]  # stores each caption's whole length as `whole_tokens`


def count_whole_captions(
    stage: TruncatingStage, inputs: pa.Table, results: pa.Table, runner: StageRunner, ingested_count: int
) -> dict[str, pa.ChunkedArray]:
    """Return a column with the whole length, in tokens, of each caption that fills `max_tokens`.

    `inputs` and `results` are those of the text stage, with one row for each caption. `ingested_count` is only for the
    progress display.
    """
    is_full = pc.equal(results["text_tokens"], stage.max_tokens).fill_null(False)
    keys = result_keys(stage.length_stage, inputs)
    inputs = with_columns(inputs, {"key": keys, "wanted": pc.and_(inputs["wanted"], is_full)})
    lengths, _ = runner.get_or_compute(stage.length_stage, inputs, recompute=False, record_count=ingested_count)
    return {_column_name(stage): lengths["whole_tokens"]}


def truncation_warnings(db: Database, stages: Sequence[Stage[Any]]) -> Iterator[str]:
    """Yield a warning for each text stage that truncated a caption of an accepted row in the table `records`."""
    record_columns = {name for name, *_ in db.rows("DESCRIBE records")}
    for stage in stages:
        if not isinstance(stage, TruncatingStage):
            continue
        if _column_name(stage) not in record_columns:  # A plan does not count the tokens.
            continue
        query = f"""
            SELECT count(DISTINCT caption), max(token_count), arg_min(id, position)
            FROM (
                SELECT id, position, unnest(captions) AS caption, unnest({_column_name(stage)}) AS token_count
                FROM records WHERE verdict IS NULL AND {stage.name}_wanted
            )
            WHERE token_count > ?"""
        [(count, longest, example_id)] = db.rows(query, stage.max_tokens)
        if count:
            yield (
                f"Captions that {stage.name} cuts at max_tokens ({stage.max_tokens}): {count:,}, such as one of "
                f"{example_id}. The longest has {longest:,} tokens."
            )


def _column_name(stage: TruncatingStage) -> str:
    return f"{stage.name}_whole_tokens"
