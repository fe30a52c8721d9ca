"""Work out what a recipe's `pairs` need from its stages: the tokens, and the scores by which pairs are mined.

A pair is a chosen and a rejected clip for one prompt. A table of votes lists pairs directly. Mining makes pairs by
ranking the takes (the candidate clips) of each prompt by a score. The score is a column of the table, a measurement of
the probe, or a column that a stage computes.

Terms:

- A stage group is one entry of the recipe's `stages`, such as `codec`, with the stages that it stands for.
- A source is one input that the recipe lists, such as a table or a folder of audio.
- The probe is the step that hashes and decodes each file, to find its length and level.
- A `PairTable` is one item of the recipe's `pairs`. Its field `table` is the file that lists the votes or takes, or
  None if pairs are mined from the sources' clips. `mine` holds the mining settings. `tokens` is set if the file lists
  ready-made tokens, which were encoded elsewhere, in place of audio.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from audiotok.audio.audio_stats import AUDIO_STAT_TYPES
from audiotok.errors import AudiotokError
from audiotok.ingest.open_sources import open_reader
from audiotok.ingest.source_reader import SourceReader
from audiotok.ingest.vote_reader import MissingScoreColumn
from audiotok.io.user_values import normalize_name
from audiotok.outputs.exports.base import Export
from audiotok.outputs.exports.token_export import TokenExport
from audiotok.pipeline.recipe_columns import hint_for_column, scalar_stage_columns, unknown_column_error
from audiotok.recipe.pair_settings import PairTable
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.steps.probe.ready_made_tokens import ReadyMadeTokens
from audiotok.store.stage_columns import Column, find_column


@dataclass(frozen=True)
class PairWiring:
    """A recipe's tables of pairs, and the stages that each of them uses."""

    tables: dict[str, PairTable]  # by name
    score_columns: dict[str, dict[str, Column]]  # for each table: its scores that stages compute, by the recipe's name
    token_column: Column | None  # the `tokens` column of the main codec
    extra_token_stages: list[str]  # the other codecs that exports of pairs name
    ready_made: ReadyMadeTokens | None  # set if a table names token files in place of audio

    @property
    def tables_with_audio(self) -> list[str]:
        """Return the names of the pair tables that have a file of their own, and list audio and not tokens in it."""
        return [name for name, pair_table in self.tables.items() if pair_table.table and not pair_table.tokens]

    @property
    def token_stage(self) -> str | None:
        """Return the name of the stage whose tokens the pairs are made of."""
        if self.ready_made:
            return self.ready_made.name
        return self.token_column.stage if self.token_column else None

    def tables_that_need(self, group: StageGroup) -> list[str]:
        """Return the names of the pair tables whose audio must go through a stage group.

        A table of pairs needs only its tokens, the scores that it is mined by, and the gain that those are computed at.
        """
        if group.amends == "gain_db" or group.name in self.extra_token_stages:
            return self.tables_with_audio
        table_names = []
        for table_name in self.tables_with_audio:
            needed_columns = {self.token_column, *self.score_columns[table_name].values()}
            if not needed_columns.isdisjoint(group.columns):
                table_names.append(table_name)
        return table_names


def find_score_columns(
    tables: Mapping[str, PairTable], groups: Sequence[StageGroup], source_columns: Sequence[str]
) -> dict[str, dict[str, Column]]:
    """Return {pair table's name: {score's name: stage column}} for the mining scores that a stage computes.

    If pairs are mined from the sources' clips, each other score must be in `source_columns` or be measured by the
    probe, or AudiotokError is raised. The other scores of a table with its own file are checked when it is opened.
    """
    stage_scalars = scalar_stage_columns(groups)
    other_columns = [*source_columns, *AUDIO_STAT_TYPES]
    normalized_other_columns = {normalize_name(column) for column in other_columns}

    score_columns: dict[str, dict[str, Column]] = {table_name: {} for table_name in tables}
    for table_name, pair_table in tables.items():
        if not pair_table.mine:
            continue
        for score_name in pair_table.mine.score_names:
            normalized_score = normalize_name(score_name)
            if normalized_score in stage_scalars and not pair_table.tokens:
                score_columns[table_name][score_name] = stage_scalars[normalized_score]
            elif not pair_table.table and normalized_score not in normalized_other_columns:
                known_columns = [*other_columns, *(column.name for column in stage_scalars.values())]
                raise unknown_column_error("pairs.mine.by", score_name, known_columns)
    return score_columns


def open_takes_reader(name: str, table: PairTable, stage_scores: Collection[str]) -> SourceReader:
    """Open a table of takes, and return its reader.

    `stage_scores` names the scores that stages compute. The table must have a column for each of its other scores, or
    an error is raised.
    """
    try:
        return open_reader(name, table, stage_scores)
    except MissingScoreColumn as error:
        if not hint_for_column(error.column):
            raise
        # A stage could compute this score, so the message says how to ask for it.
        if table.tokens:
            message = f"pairs.mine.by: ready-made `tokens` have no {error.column}. Name a column of their table."
            raise AudiotokError(message) from None
        raise unknown_column_error("pairs.mine.by", error.column, []) from None


def wire_pairs(
    tables: Mapping[str, PairTable],
    score_columns: dict[str, dict[str, Column]],
    groups: Sequence[StageGroup],
    exports: Sequence[Export],
) -> PairWiring:
    """Find the stages that give the pairs their tokens, and fill in whether a higher or a lower score is better.

    The tokens come from the codec that gives the column `tokens`, and from any other codec that an export of pairs
    names. Raise AudiotokError if an export names another codec for ready-made tokens, which have no audio to encode.
    """
    token_column = find_column([column for group in groups for column in group.columns], "tokens")
    exported_codecs = {export.codec for export in exports if isinstance(export, TokenExport) and export.takes_pairs}
    extra_token_stages = [
        group.name for group in groups if group.name in exported_codecs and token_column not in group.columns
    ]
    if extra_token_stages and any(pair_table.table and pair_table.tokens for pair_table in tables.values()):
        raise AudiotokError(
            f"Ready-made `tokens` have no audio for `{extra_token_stages[0]}` to encode. Remove `codec`."
        )
    return PairWiring(
        tables={name: _with_score_directions(pair_table, score_columns[name]) for name, pair_table in tables.items()},
        score_columns=score_columns,
        token_column=token_column,
        extra_token_stages=extra_token_stages,
        ready_made=next(
            (ReadyMadeTokens(pair_table.tokens) for pair_table in tables.values() if pair_table.tokens), None
        ),
    )


def _with_score_directions(table: PairTable, score_columns: Mapping[str, Column]) -> PairTable:
    """Return the table with `mine.better` ("higher" or "lower") filled in from the stages that compute its scores.

    A direction that the recipe sets itself is kept.
    """
    mining = table.mine
    direction_by_score = {name: column.better for name, column in score_columns.items() if column.better}
    if not mining or not direction_by_score:
        return table
    if isinstance(mining.better, dict):
        direction_by_score |= mining.better
    elif "better" in mining.model_fields_set:  # the recipe gives one direction for all the scores
        return table
    return table.model_copy(update={"mine": mining.model_copy(update={"better": direction_by_score})})
