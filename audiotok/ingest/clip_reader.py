"""Tables of clips."""

from collections.abc import Iterator

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import Header, TableKind
from audiotok.ingest.clip_layout import ClipLayout
from audiotok.ingest.record import Record
from audiotok.ingest.table_files import TableFile
from audiotok.ingest.table_reader import Memoize, NumberedRow, TableReader
from audiotok.recipe.source_settings import Source


class ClipReader(TableReader[ClipLayout]):
    def __init__(self, name: str, source: Source, parts: list[TableFile], remember: Memoize) -> None:
        self._source = source
        super().__init__(name, source, parts, remember)
        self.columns, self.aliases = [*self.layout.others, *source.constants], self.layout.aliases
        self.taken = {"layout": self.kind.value, **self.layout.roles()}
        if splits := list(dict.fromkeys(part.usual_split for part in parts if part.usual_split and not source.split)):
            self.taken.setdefault("split", f"the tables' paths ({', '.join(splits)})")
        if splits or (self.kind is TableKind.PIPES and source.columns.text is None):
            self.notes.append(f"{name}: {self.describe_roles()}")
        if not self.layout.text and source.columns.text is None and not source.cut:
            self.notes.append(f"{parts[0].uri} has no caption column. If it should, set columns.text in the recipe.")
        if source.cut_by and (self.layout.text or self.layout.spans.start):
            raise AudiotokError(
                f"{parts[0].uri} has captions or spans, which would not fit the clips that are cut from its rows. "
                f"Remove {source.cut_by}, or set `columns: {{text: []}}` and `spans: false`."
            )

    def _named_columns(self) -> list[str]:
        given = self._source.columns.model_dump(exclude_none=True)
        return [*given.pop("text", ()), *given.values()]

    def _recognise(self, header: Header) -> ClipLayout:
        return ClipLayout(header, self._source)

    def _records(self, rows: Iterator[NumberedRow[ClipLayout]]) -> Iterator[Record]:
        source, speaker = self._source, self._source.speaker
        for number, part, layout, row in rows:
            record = Record(number, window_s=source.window_seconds, channel=source.channel, speaker=speaker)
            record.split = part.usual_split
            try:
                if isinstance(row, BadInput):
                    raise row
                self._locate(record, part, layout.audio_of(row, self._places[part].media_folder))
                layout.describe(record, row)
                record.split = part.split or record.split
            except BadInput as fault:
                record.refuse(fault)
            yield record
