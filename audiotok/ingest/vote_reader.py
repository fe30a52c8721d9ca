"""Tables of votes or takes. The winner comes from the data, never from a row's position."""

from collections.abc import Collection, Iterator

from audiotok.errors import AudiotokError, BadInput, UnknownLayout
from audiotok.ingest.cells import (
    AUDIO_NAMES,
    EmbeddedAudio,
    Header,
    PathTemplate,
    Row,
    cell_number,
    cell_text,
    cell_texts,
)
from audiotok.ingest.formats import stat_table
from audiotok.ingest.record import Record, Role, to_json
from audiotok.ingest.source_reader import SourceChunk
from audiotok.ingest.table_files import TableFile
from audiotok.ingest.table_reader import Memoize, NumberedRow, TableReader
from audiotok.io.user_values import normalize_name, parse_bool, short_repr
from audiotok.recipe.conditions import describe_failed_condition
from audiotok.recipe.pair_settings import PairTable

_PREFERENCE_NAMES = ("preference", "vote", "winner")
_WINNERS = {"a": "A", "audio_a": "A", "b": "B", "audio_b": "B"}
_TIES = ("tie", "both_bad")
_TIMES = {
    "start_s": ("start_s", "total_start_s"),
    "end_s": ("end_s", "total_clip_s"),
    "vocal_start_s": ("vocal_start_s",),
    "vocal_end_s": ("vocal_end_s",),
}


def score_key(nth: int) -> str:
    return f"score_{nth + 1}" if nth else "score"


class MissingScoreColumn(UnknownLayout):
    def __init__(self, header: Header, column: str) -> None:
        super().__init__(str(header.lacks(f"column {short_repr(column)}", "Correct mine.by in the recipe.")))
        self.column = column


class VoteLayout:
    """`sides` holds two columns where a row is a vote, and one where a row is a clip."""

    media_folders = choices = ()

    def __init__(self, header: Header, table: PairTable, scored: Collection[str]) -> None:
        given = table.columns
        self.prompt = header.pick("prompt", given.prompt, "prompt", "captions", "caption", "text")
        self.split = header.pick("split", given.split, "split")
        self.id = header.pick("id", given.id, "s3_id", "id")
        self.tags = header.pick("tags", given.tags, "tags")
        self.times = {key: header.pick(key, getattr(given, key), *usual) for key, usual in _TIMES.items()}
        self.token_files = [
            (entry, PathTemplate(header, "tokens.files", entry.path))
            for entry in (table.tokens.files if table.tokens else [])
        ]
        for column in (column for entry, _ in self.token_files for column in entry.where):
            header.pick("tokens.files", column)

        self.preference = self.pair_id = None
        self.scores: dict[str, str] = {}  # the table's columns that takes are ranked by, each under its key in `extras`
        clip = given.audio or next(iter(header.all_of(*AUDIO_NAMES)), self.id if self.token_files else None)
        a, b = (getattr(given, side) or header.pick(side, None, side) for side in ("audio_a", "audio_b"))
        chosen = given.chosen or header.pick("chosen", None, "chosen")
        rejected = given.rejected or header.pick("rejected", None, "rejected", "reject")
        if table.mine:
            if not (clip and self.prompt):
                raise header.lacks("audio and prompt columns", "Set columns.audio and columns.prompt in the recipe.")
            sides = {"audio": clip}
            for nth, name in enumerate(table.mine.score_names):
                if name not in scored:
                    if not header.all_of(name):
                        raise MissingScoreColumn(header, name)
                    self.scores[score_key(nth)] = str(header.pick("mine.by", name))
        elif chosen and rejected and not (given.audio_a or given.audio):
            sides = {"chosen": chosen, "rejected": rejected}
        else:
            self.preference = header.pick("preference", given.preference, *_PREFERENCE_NAMES)
            sides = {"audio_a": a, "audio_b": b} if a and b else {"audio": clip} if clip else {}
            if not (sides and self.preference):
                raise header.lacks(
                    "chosen and rejected columns, nor audio with a preference",
                    "Set `columns` in the recipe, or `mine` to rank takes by a score.",
                )
            self.pair_id = header.pick("pair_id", given.pair_id, "pair_id")
        self.sides = [PathTemplate(header, role, pattern) for role, pattern in sides.items()]
        if self.token_files and len(self.sides) == 2:
            raise AudiotokError(f"{header.table} has two clips a row, so its cells name the files: drop tokens.files.")
        self.roles_found = 1 + bool(self.prompt)

    def audio_of(self, row: Row, _media_folder: str | None) -> str | EmbeddedAudio:
        return self.file_of(row, 0)[0]

    def file_of(self, row: Row, side: int) -> tuple[str | EmbeddedAudio, str | None]:
        """The audio or token file, and the key inside a token archive."""
        if not self.token_files:
            return self.sides[side].fill(row), None
        for entry, template in self.token_files:
            if describe_failed_condition(row, entry.where) is None:
                return template.fill(row), entry.key
        raise BadInput("missing_tokens", "no entry of tokens.files matches the row")

    def details_of(self, row: Row) -> Row:
        """What the `dpo` export says of a clip, and the score that mining ranks it by."""
        details: Row = {key: cell_number(row, column) for key, column in self.times.items() if column}
        if self.id and len(self.sides) == 1:
            details["id"] = cell_text(row, self.id)
        if self.tags:
            details["tags"] = ", ".join(cell_texts(row, self.tags))
        return details | {key: cell_number(row, column) for key, column in self.scores.items()}


class VoteReader(TableReader[VoteLayout]):
    def __init__(
        self, name: str, table: PairTable, parts: list[TableFile], scored: Collection[str], remember: Memoize
    ) -> None:
        """`scored` are the scores that stages give, and so that the table need not have."""
        self._table, self._scored = table, scored
        super().__init__(name, table, parts, remember)
        self.taken = {
            "layout": "a table of votes",
            "audio": ", ".join(it for side in self.layout.sides for it in side.columns),
        }
        self._role: Role = "take" if table.mine else "side"

    def _recognise(self, header: Header) -> VoteLayout:
        return VoteLayout(header, self._table, self._scored)

    def chunks(self) -> list[SourceChunk]:
        """One for all, since a row's neighbour may be its partner."""
        stamps = {part: stat_table(part.uri) for part in self._parts}
        inputs = [(self._choices(part), part.uri, stamp) for part, stamp in stamps.items()]

        def records() -> Iterator[Record]:
            return self._records(row for part, stamp in stamps.items() for row in self._rows(part, stamp))

        return [SourceChunk((inputs, self._role, self.layout.scores), records)]  # but no threshold

    def _records(self, rows: Iterator[NumberedRow[VoteLayout]]) -> Iterator[Record]:
        odd_rows_win = None
        for number, part, layout, row in rows:
            by_neighbours = len(layout.sides) == 1 and not (layout.pair_id or self._table.mine)
            vote = f"rows {number - (number - 1) % 2}" if by_neighbours else f"row {number}"
            records = [Record(number, self._role, vote=vote) for _ in layout.sides]
            try:
                if isinstance(row, BadInput):
                    raise row
                if layout.pair_id and len(records) == 1 and (pair_id := cell_text(row, layout.pair_id).strip()):
                    records[0].vote = f"pair_id {pair_id}" + (f" in {self._folders[part.uri]}" if self._folders else "")
                for side, record in enumerate(records):
                    self._describe(record, part, layout, row, side)
                if not self._table.mine:
                    _read_vote(records, layout, row)
            except BadInput as fault:
                records = [record.refuse(fault) for record in records]
            if by_neighbours and records[0].won is not None:
                # With a row lost, every later clip would meet the wrong partner.
                wins = records[0].won == bool(number % 2)
                if odd_rows_win not in (None, wins):
                    raise AudiotokError(
                        f"{part.uri} breaks its alternation of true and false at row {number}, so its rows cannot be "
                        "paired with their neighbours. Mend the table there, or add a pair_id column."
                    )
                odd_rows_win = wins
            yield from records

    def _describe(self, record: Record, part: TableFile, layout: VoteLayout, row: Row, side: int) -> None:
        file, record.archive_key = layout.file_of(row, side)
        self._locate(record, part, file)
        record.ready_made = self._table.tokens is not None
        record.captions = cell_texts(row, layout.prompt)[:1] if layout.prompt else []
        record.split = self._table.split or cell_text(row, layout.split).strip() or None
        record.extras = to_json(layout.details_of(row))


def _read_vote(records: list[Record], layout: VoteLayout, row: Row) -> None:
    vote = cell_text(row, layout.preference)
    if not layout.preference:
        records[0].won, records[1].won = True, False
    elif normalize_name(vote) in _TIES:
        raise BadInput("tie", f"{layout.preference} is {short_repr(vote)}")
    elif len(records) == 1 and parse_bool(vote) is not None:
        records[0].won = parse_bool(vote)
    elif len(records) == 2 and normalize_name(vote) in _WINNERS:
        for record, shown_as in zip(records, "AB", strict=True):
            record.shown_as, record.won = shown_as, shown_as == _WINNERS[normalize_name(vote)]
    else:
        expected = "true or false" if len(records) == 1 else "A, B, TIE or BOTH_BAD"
        raise BadInput("unknown_vote", f"{layout.preference} is {short_repr(vote)}, not {expected}")
