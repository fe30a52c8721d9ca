"""Read a table in which each row is one clip: an audio file, or a span of one, with its captions.

Each row becomes a record, which holds the audio's location, the captions, the speaker and the split. A span is the part
of a file between two times. A layout says which column has which role, such as audio or speaker. The recipe is the
user's YAML file, and a `Source` is its settings for one input.
"""

from collections.abc import Iterator

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import Header, TableKind
from audiotok.ingest.clip_layout import ClipLayout
from audiotok.ingest.record import Record
from audiotok.ingest.table_files import TableFile
from audiotok.ingest.table_reader import Memoize, NumberedRow, TableReader
from audiotok.recipe.source_settings import Source


class ClipReader(TableReader[ClipLayout]):
    """A reader that turns each row of a table of clips into one record."""

    def __init__(self, name: str, source: Source, table_files: list[TableFile], memoize: Memoize) -> None:
        """Read the table's header and detect its layout. `memoize` keeps a WebDataset shard's columns between runs.

        Raise AudiotokError if the recipe cuts the recordings into clips although the rows have captions or spans.
        """
        self._source = source  # The base class's constructor calls methods that need this.
        super().__init__(name, source, table_files, memoize)
        self.columns = [*self.layout.extra_columns, *source.constants]
        self.aliases = self.layout.aliases
        self.roles = {"layout": self.kind.value, **self.layout.roles()}
        splits_from_paths = self._splits_from_paths()
        if splits_from_paths:
            self.roles.setdefault("split", f"the tables' paths ({', '.join(splits_from_paths)})")
        self._note_guesses(splits_were_guessed=bool(splits_from_paths))
        # `cut_by` is the name of the recipe key that cuts the recordings: "cut", "window_seconds" or None.
        if source.cut_by and (self.layout.text_columns or self.layout.spans.start):
            raise AudiotokError(
                f"{table_files[0].uri} has captions or spans, which would not fit the clips that are cut from its "
                f"rows. Remove {source.cut_by}, or set `columns: {{text: []}}` and `spans: false`."
            )

    def _splits_from_paths(self) -> list[str]:
        """Return the distinct splits that the tables' paths suggest, or an empty list if the recipe sets the split."""
        if self._source.split:
            return []
        splits = [file.inferred_split for file in self._table_files if file.inferred_split]
        return list(dict.fromkeys(splits))

    def _note_guesses(self, splits_were_guessed: bool) -> None:
        """Add notes for the user: one that lists `self.roles` if any was guessed, and one if captions are missing."""
        recipe_names_text = self._source.columns.text is not None
        # A pipe list has rows such as `a.wav|Hello|anna`, usually with no header, so its columns' roles are guessed.
        is_pipe_list = self.kind is TableKind.PIPES
        columns_were_guessed = is_pipe_list and not recipe_names_text
        if splits_were_guessed or columns_were_guessed:
            self.notes.append(f"{self.name}: {self.describe_roles()}")

        # The recipe's `cut` key splits long recordings into clips. A table of such recordings must have no captions.
        captions_are_expected = not recipe_names_text and not self._source.cut
        if captions_are_expected and not self.layout.text_columns:
            uri = self._table_files[0].uri
            self.notes.append(f"{uri} has no caption column. If it should, set columns.text in the recipe.")

    def _recipe_columns(self) -> list[str]:
        """Return all the column names that the source's `columns` setting mentions."""
        column_by_role = self._source.columns.model_dump(exclude_none=True)
        text_columns = column_by_role.pop("text", ())  # This is the only role that has a list of columns.
        return [*text_columns, *filter(None, column_by_role.values())]

    def _detect_layout(self, header: Header) -> ClipLayout:
        return ClipLayout(header, self._source)

    def _records(self, rows: Iterator[NumberedRow[ClipLayout]]) -> Iterator[Record]:
        """Yield one record for each row. A row that cannot be read gives a record with a reject reason."""
        source = self._source
        default_speaker = source.speaker
        for row_number, table_file, layout, row in rows:
            record = Record(row_number, window_s=source.window_seconds, channel=source.channel, speaker=default_speaker)
            # The split that the file's path suggests is only a default. `fill_record` may replace it with the recipe's
            # or the row's split, and the split of a Hugging Face dataset's file replaces all of those.
            record.split = table_file.inferred_split
            try:
                if isinstance(row, BadInput):
                    raise row
                audio = layout.get_audio(row, self._audio_roots[table_file].media_folder)
                self._set_audio(record, table_file, audio)
                self._set_reference(record, table_file, layout, row)
                layout.fill_record(record, row)
                record.split = table_file.split or record.split
            except BadInput as error:
                record.reject(error)
            yield record
