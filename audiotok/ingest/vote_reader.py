"""Read a pair table: a table of preference votes, or of scored clips from which preference pairs are mined.

A vote compares two clips for one prompt, which are called its sides. A clip that is ranked by a score is called a take.
These layouts are understood:

    one row for each vote     `chosen` and `rejected` columns
    one row for each vote     `audio_a` and `audio_b` columns, and a preference of A, B or a tie
    one row for each side     an audio column and a preference of true or false. The two rows of a vote share a
                              `pair_id`, or else are neighbours.
    one row for each take     audio, prompt and score columns, if the recipe sets `mine`

The winner always comes from the data, and never from the position of a row.

Other terms:

    recipe      the user's YAML file. A `PairTable` is its settings for one pair table.
    record      one clip of a row: where its audio is, its prompt, and whether it won. `extras` holds its other values.
    role        what a column is used for, such as prompt or split
    stage       a later computation on each clip. It may give a score, such as CLAP similarity.
    chunk       a function that reads records, with the `cache_inputs` that decide whether cached records can be used
"""

from collections.abc import Collection, Iterator
from functools import partial

from audiotok.errors import AudiotokError, BadInput, UnknownLayout
from audiotok.ingest.cells import EmbeddedAudio, Header, PathTemplate, Row, cell_number, cell_text, cell_texts
from audiotok.ingest.formats import stat_table
from audiotok.ingest.record import Record, Role
from audiotok.ingest.source_reader import SourceChunk
from audiotok.ingest.table_files import TableFile
from audiotok.ingest.table_reader import Memoize, NumberedRow, TableReader
from audiotok.io import files
from audiotok.io.json_text import to_json
from audiotok.io.user_values import normalize_name, parse_bool, short_repr
from audiotok.recipe.column_names import AUDIO_NAMES
from audiotok.recipe.conditions import describe_failed_condition
from audiotok.recipe.pair_settings import PairTable

_PREFERENCE_NAMES = ("preference", "vote", "winner")
_WINNER_BY_PREFERENCE = {"a": "A", "audio_a": "A", "b": "B", "audio_b": "B"}
_TIES = ("tie", "both_bad")
# The times that the `dpo` export passes on, each with the usual names of its column.
_TIME_COLUMN_NAMES = {
    "start_s": ("start_s", "total_start_s"),
    "end_s": ("end_s", "total_clip_s"),
    "vocal_start_s": ("vocal_start_s",),
    "vocal_end_s": ("vocal_end_s",),
}


def score_key(index: int) -> str:
    """Return the key in `Record.extras` for the score at this index of `mine.by`: "score", "score_2", and so on."""
    return "score" if index == 0 else f"score_{index + 1}"


class MissingScoreColumn(UnknownLayout):
    """The error for a score in the recipe's `mine.by` that is neither a column of the table nor given by a stage."""

    def __init__(self, header: Header, column: str) -> None:
        error = header.missing_error(f"column {short_repr(column)}", "Correct mine.by in the recipe.")
        super().__init__(str(error))
        self.column = column


class VoteLayout:
    """The roles of the columns in one pair table, with methods that read a row according to those roles."""

    # `TableReader` asks for these. A pair table has no usual folder for audio, and infers nothing from its rows.
    media_folders = ()
    cache_inputs = ()

    def __init__(self, header: Header, table: PairTable, stage_scores: Collection[str]) -> None:
        """Assign the roles, or raise AudiotokError. The table needs no columns for the scores in `stage_scores`."""
        recipe_columns = table.columns
        # `pick` takes the role, the column that the recipe names for it, and then the usual names to look for.
        self.prompt_column = header.pick("prompt", recipe_columns.prompt, "prompt", "captions", "caption", "text")
        self.split_column = header.pick("split", recipe_columns.split, "split")
        self.id_column = header.pick("id", recipe_columns.id, "s3_id", "id")
        self.tags_column = header.pick("tags", recipe_columns.tags, "tags")
        self.reference_column = header.pick_reference(recipe_columns.reference) if table.mine else None
        self.time_columns = {
            time_name: header.pick(time_name, getattr(recipe_columns, time_name), *usual_names)
            for time_name, usual_names in _TIME_COLUMN_NAMES.items()
        }

        # Rows may name files of ready-made tokens in place of audio. Each rule says where to find those of some rows.
        token_rules = table.tokens.files if table.tokens else []
        self.token_files = [(rule, PathTemplate(header, "tokens.files", rule.path)) for rule in token_rules]
        for rule in token_rules:
            for column in rule.where:
                header.pick("tokens.files", column)  # This raises an error if the column is missing.

        self.preference_column: str | None = None
        self.pair_id_column: str | None = None
        self.score_columns: dict[str, str] = {}  # the columns that takes are ranked by, by their keys in `extras`
        audio_columns = self._assign_audio_columns(header, table, stage_scores)
        # There are two templates if a row is a whole vote, and one if a row is a side or a take.
        self.sides = [PathTemplate(header, role, column) for role, column in audio_columns.items()]
        if self.token_files and len(self.sides) == 2:
            raise AudiotokError(f"{header.table} has two clips a row, so its cells name the files: drop tokens.files.")
        # When several lines of a file could be its header, the line with the highest score is chosen.
        self.header_score = 1 + bool(self.prompt_column)

    def _assign_audio_columns(self, header: Header, table: PairTable, stage_scores: Collection[str]) -> dict[str, str]:
        """Decide which of the module docstring's layouts the table has, and return its audio columns by role.

        The roles are "audio" alone, "chosen" and "rejected", or "audio_a" and "audio_b". This also sets the columns
        that say which clip is better: `score_columns` for takes, or `preference_column` and `pair_id_column` for votes.
        Raise AudiotokError if no layout fits.
        """
        recipe_columns = table.columns
        audio = recipe_columns.audio or self._find_single_audio_column(header)
        audio_a = recipe_columns.audio_a or header.pick("audio_a", None, "audio_a")
        audio_b = recipe_columns.audio_b or header.pick("audio_b", None, "audio_b")
        chosen = recipe_columns.chosen or header.pick("chosen", None, "chosen")
        rejected = recipe_columns.rejected or header.pick("rejected", None, "rejected", "reject")

        if table.mine:
            if not (audio and self.prompt_column):
                raise header.missing_error(
                    "audio and prompt columns", "Set columns.audio and columns.prompt in the recipe."
                )
            self.score_columns = _find_score_columns(header, list(table.mine.score_names), stage_scores)
            return {"audio": audio}

        if chosen and rejected and not (recipe_columns.audio_a or recipe_columns.audio):
            return {"chosen": chosen, "rejected": rejected}

        self.preference_column = header.pick("preference", recipe_columns.preference, *_PREFERENCE_NAMES)
        if self.preference_column and audio_a and audio_b:
            audio_columns = {"audio_a": audio_a, "audio_b": audio_b}
        elif self.preference_column and audio:
            audio_columns = {"audio": audio}
        else:
            raise header.missing_error(
                "chosen and rejected columns, nor audio with a preference",
                "Set `columns` in the recipe, or `mine` to rank takes by a score.",
            )
        self.pair_id_column = header.pick("pair_id", recipe_columns.pair_id, "pair_id")
        return audio_columns

    def _find_single_audio_column(self, header: Header) -> str | None:
        """Return the first column with a usual name for audio. With token files, the id column can stand in for it."""
        if columns := header.find_all(*AUDIO_NAMES):
            return columns[0]
        return self.id_column if self.token_files else None

    def get_audio(self, row: Row, _media_folder: str | None) -> str | EmbeddedAudio:
        """Return the file of the row's first clip."""
        file, _ = self.get_file(row, 0)
        return file

    def get_file(self, row: Row, side: int) -> tuple[str | EmbeddedAudio, str | None]:
        """Return the audio or token file of a row's clip (0 or 1), and the key of its array in a token archive.

        If the recipe has rules for token files, the first rule whose `where` matches the row gives both. Otherwise the
        key is None.
        """
        if not self.token_files:
            return self.sides[side].fill(row), None
        for rule, template in self.token_files:
            rule_applies = describe_failed_condition(row, rule.where) is None
            if rule_applies:
                return template.fill(row), rule.key
        raise BadInput("missing_tokens", "no entry of tokens.files matches the row")

    def get_extras(self, row: Row) -> Row:
        """Return the row's times, id and tags, which the `dpo` export writes, and the scores that mining ranks by."""
        extras: Row = {
            extras_key: cell_number(row, column) for extras_key, column in self.time_columns.items() if column
        }
        if self.id_column and len(self.sides) == 1:
            extras["id"] = cell_text(row, self.id_column)
        if self.tags_column:
            extras["tags"] = ", ".join(cell_texts(row, self.tags_column))
        for extras_key, column in self.score_columns.items():
            extras[extras_key] = cell_number(row, column)
        return extras

    def set_winner(self, records: list[Record], row: Row) -> None:
        """Set `won` on the one or two records of a row. Raise BadInput for a tie or an unknown preference."""
        if not self.preference_column:
            # The row has `chosen` and `rejected` columns, and its records are in that order.
            chosen, rejected = records
            chosen.won = True
            rejected.won = False
            return

        cell = cell_text(row, self.preference_column)
        preference = normalize_name(cell)
        if preference in _TIES:
            raise BadInput("tie", f"{self.preference_column} is {short_repr(cell)}")
        if len(records) == 1 and parse_bool(cell) is not None:
            records[0].won = parse_bool(cell)
        elif len(records) == 2 and preference in _WINNER_BY_PREFERENCE:
            for record, label in zip(records, ("A", "B"), strict=True):
                record.shown_as = label
                record.won = label == _WINNER_BY_PREFERENCE[preference]
        else:
            expected = "true or false" if len(records) == 1 else "A, B, TIE or BOTH_BAD"
            raise BadInput("unknown_vote", f"{self.preference_column} is {short_repr(cell)}, not {expected}")


def _find_score_columns(header: Header, score_names: list[str], stage_scores: Collection[str]) -> dict[str, str]:
    """Return the table's column for each score that no stage computes, by the score's key in `Record.extras`."""
    column_by_extras_key = {}
    for index, score_name in enumerate(score_names):
        if score_name in stage_scores:
            continue
        if not header.find_all(score_name):
            raise MissingScoreColumn(header, score_name)
        column_by_extras_key[score_key(index)] = str(header.pick("mine.by", score_name))
    return column_by_extras_key


class VoteReader(TableReader[VoteLayout]):
    """A reader that turns each row of a pair table into one record for each clip that the row names."""

    def __init__(
        self, name: str, table: PairTable, table_files: list[TableFile], stage_scores: Collection[str], memoize: Memoize
    ) -> None:
        """Open the table. `stage_scores` names the scores that stages compute, which the table need not have."""
        # The base class's constructor calls methods that need these two.
        self._table = table
        self._stage_scores = frozenset(stage_scores)
        super().__init__(name, table, table_files, memoize)
        audio_columns = [column for side in self.layout.sides for column in side.columns]
        self.roles = {"layout": "a table of votes", "audio": ", ".join(audio_columns)}
        self._record_role: Role = "take" if table.mine else "side"

    def _detect_layout(self, header: Header) -> VoteLayout:
        return VoteLayout(header, self._table, self._stage_scores)

    def chunks(self) -> list[SourceChunk]:
        """Return a single chunk for the whole table, since the two sides of a vote may be on neighbouring rows."""
        file_stats = {table_file: stat_table(table_file.uri) for table_file in self._table_files}
        file_inputs = [(self._cache_inputs(file), file.uri, file_stat) for file, file_stat in file_stats.items()]
        # Of the `mine` settings, only the score columns affect the records. A new threshold reuses the cache.
        cache_inputs = (file_inputs, self._record_role, self.layout.score_columns)
        return [SourceChunk(cache_inputs, partial(self._read_all_records, file_stats))]

    def _read_all_records(self, file_stats: dict[TableFile, files.FileStat]) -> Iterator[Record]:
        """Return the records of all the table's files, in order. `file_stats` has their expected sizes and etags."""
        rows = (row for file, file_stat in file_stats.items() for row in self._read_rows(file, file_stat))
        return self._records(rows)

    def _records(self, rows: Iterator[NumberedRow[VoteLayout]]) -> Iterator[Record]:
        """Yield one record for each clip of each row. A row that cannot be used gives records with a reject reason.

        The two sides of a vote get the same `vote` id. If a row is one side and there is no `pair_id`, then rows 1 and
        2 are one vote, rows 3 and 4 the next, and so on. The winners must then be all on odd rows or all on even rows.
        A break in that pattern suggests a lost row, after which every clip would get the wrong partner, so it raises an
        error.
        """
        odd_rows_have_won = None  # unknown until the first valid row
        for row_number, table_file, layout, row in rows:
            is_odd_row = row_number % 2 == 1
            pairs_with_neighbour = len(layout.sides) == 1 and not layout.pair_id_column and not self._table.mine
            if pairs_with_neighbour:
                first_row_of_vote = row_number if is_odd_row else row_number - 1
                vote_id = f"rows {first_row_of_vote}"
            else:
                vote_id = f"row {row_number}"

            records = [Record(row_number, self._record_role, vote=vote_id) for _ in layout.sides]
            try:
                if isinstance(row, BadInput):
                    raise row
                self._fill_records(records, table_file, layout, row)
            except BadInput as error:
                for record in records:
                    record.reject(error)

            if pairs_with_neighbour and records[0].won is not None:
                # The odd row of this vote wins if this row is odd and won, or is even and lost.
                odd_row_wins = records[0].won == is_odd_row
                if odd_rows_have_won is not None and odd_row_wins != odd_rows_have_won:
                    raise AudiotokError(
                        f"{table_file.uri} breaks its alternation of true and false at row {row_number}, so its rows "
                        "cannot be paired with their neighbours. Mend the table there, or add a pair_id column."
                    )
                odd_rows_have_won = odd_row_wins
            yield from records

    def _fill_records(self, records: list[Record], table_file: TableFile, layout: VoteLayout, row: Row) -> None:
        """Set the fields of a row's one or two records from its cells. Raise BadInput if the row cannot be used."""
        if layout.pair_id_column and len(records) == 1:
            pair_id = cell_text(row, layout.pair_id_column).strip()
            if pair_id:
                # Tables in different folders may use the same ids for different votes.
                folder_suffix = f" in {self._folder_by_table_uri[table_file.uri]}" if self._folder_by_table_uri else ""
                records[0].vote = f"pair_id {pair_id}{folder_suffix}"

        for side_index, record in enumerate(records):
            audio_or_token_file, record.archive_key = layout.get_file(row, side_index)
            self._set_audio(record, table_file, audio_or_token_file)
            self._set_reference(record, table_file, layout, row)
            record.ready_made = self._table.tokens is not None  # The file holds tokens, not audio.
            record.captions = cell_texts(row, layout.prompt_column)[:1] if layout.prompt_column else []
            record.split = self._table.split or cell_text(row, layout.split_column).strip() or None
            record.extras = to_json(layout.get_extras(row))

        if not self._table.mine:
            layout.set_winner(records, row)
