"""Decide which columns of a table of clips hold the audio, the captions, the speaker, the split and the time span.

The use of a column is called its role, and the assignment of roles to columns is the table's layout. The recipe's
`columns` setting wins. Otherwise the layouts of common datasets (LJSpeech, Common Voice, AudioCaps, Clotho and others)
are recognized by their column names.

Other terms:

    recipe      the user's YAML file. A `Source` is its settings for one input.
    record      the common form of a row: its audio, captions, speaker and so on. Its `extras` are the other columns.
    span        the part of an audio file between a start time and an end time
    group       a label for clips that must go to the same split
    pipe list   a text file with rows such as `id|text`, usually with no header
    pattern     a source's template, such as `{speaker}/{text}.wav`, that parses columns out of each audio path
"""

from dataclasses import astuple

from audiotok.errors import AudiotokError
from audiotok.ingest.cells import (
    EmbeddedAudio,
    Header,
    PathTemplate,
    Row,
    TableKind,
    cell_text,
    cell_texts,
    has_media_suffix,
)
from audiotok.ingest.formats.pipe_lists import LJSPEECH_NAMES, positional_names
from audiotok.ingest.path_pattern import PathPattern
from audiotok.ingest.record import Record
from audiotok.ingest.span_columns import SpanColumns
from audiotok.ingest.span_detection import detect_span_columns
from audiotok.io.json_text import to_json
from audiotok.io.user_values import normalize_name, short_repr
from audiotok.recipe.column_names import AUDIO_NAMES, NUMBERED_CAPTION, SPEAKER_NAMES, TEXT_NAMES, YOUTUBE_NAMES
from audiotok.recipe.source_settings import Source


class ClipLayout:
    """The roles of the columns in one table of clips, with methods that read a row according to those roles."""

    def __init__(self, header: Header, source: Source) -> None:
        """Assign the roles, or raise AudiotokError. The fields of the source's `pattern` are added to the header."""
        recipe_columns = source.columns
        self._source = source
        self._kind = header.kind
        self._is_ljspeech = header.names == LJSPEECH_NAMES
        self._is_pipe_list = self._is_ljspeech or header.kind is TableKind.PIPES
        # A pipe list's columns are named column_1, column_2 and so on if their roles could not be guessed.
        has_unnamed_columns = self._is_pipe_list and header.names == positional_names(len(header.names))
        if has_unnamed_columns and recipe_columns.text is None:
            raise _unclear_text_error(header)

        youtube_id_column = header.pick("audio", None, *YOUTUBE_NAMES)
        audio_column = recipe_columns.audio or _find_audio_column(header)
        # A pipe list may give an id, such as LJ001-0001, in place of a path.
        self._audio_may_be_id = self._is_pipe_list and not audio_column
        self.audio = PathTemplate(header, "audio", audio_column or self._fallback_audio(header, youtube_id_column))

        self._pattern = PathPattern(source.pattern) if source.pattern else None
        if self._pattern:
            header.names += self._pattern.field_names

        self.text_columns = self._find_text_columns(header, recipe_columns.text)
        # LJSpeech's two text columns are one caption: the normalised text, or the raw text if that is empty.
        self._use_last_text_only = self._is_ljspeech and recipe_columns.text is None
        self.speaker_column = header.pick("speaker", recipe_columns.speaker, *SPEAKER_NAMES)
        # `group: speaker` needs no column of that name. The group is then the clip's speaker, however that is found.
        groups_by_found_speaker = source.is_split_by_speaker and not header.find_all("speaker")
        self.group_column = None if groups_by_found_speaker else header.pick("group", recipe_columns.group, "group")
        self.reference_column = header.pick_reference(recipe_columns.reference)
        self.split_column = header.pick("split", recipe_columns.split, "split")
        self.spans = self._find_spans(header, has_youtube_ids=bool(youtube_id_column))

        self.media_folders = self._usual_media_folders(header)
        self.aliases = self._find_aliases(header)
        self.extra_columns = [name for name in header.names if name not in self.aliases]
        # When several lines of a file could be its header, the line with the highest score is chosen.
        self.header_score = 1 + bool(self.text_columns) + bool(self.extra_columns)
        # These choices depend on the table's first rows, so cached records are reused only if they are the same.
        self.cache_inputs = (astuple(self.spans), self.extra_columns)

    def _fallback_audio(self, header: Header, youtube_id_column: str | None) -> str:
        """Return the column or the path template for the audio of a table that has no usual audio column."""
        if self._is_pipe_list and header.names:
            return "id" if "id" in header.names else header.names[0]
        if youtube_id_column:
            return "{" + youtube_id_column + "}.wav"
        raise header.missing_error("audio column", _advice_for_missing_audio(header))

    def _find_text_columns(self, header: Header, recipe_names: list[str] | None) -> list[str]:
        """Return the columns that hold captions. There may be several, such as caption_1 to caption_5, or none."""
        if recipe_names is not None:
            return [str(header.pick("text", name)) for name in recipe_names]
        if self._is_ljspeech:
            return LJSPEECH_NAMES[1:]

        number_by_column = {}  # as in {"caption_1": "1", "caption_2": "2"}
        for name in header.names:
            if match := NUMBERED_CAPTION.fullmatch(normalize_name(name)):
                number_by_column[name] = match[1]
        if number_by_column and not header.find_all("caption", "captions"):
            columns_in_number_order = sorted(number_by_column, key=lambda name: int(number_by_column[name]))
            return [str(header.pick("text", name)) for name in columns_in_number_order]

        column = header.pick("text", None, *TEXT_NAMES)
        return [column] if column else []

    def _find_spans(self, header: Header, has_youtube_ids: bool) -> SpanColumns:
        """Return the columns that select a time span and a channel of each row's file."""
        # A file with a YouTube id, in a WebDataset shard or in a source with no table is already cut to its clip, so
        # any times only say where it came from. But the times of Lhotse cuts always select a part of the file.
        files_are_clips = has_youtube_ids or header.kind in (TableKind.SHARD, TableKind.PATHS)
        if header.kind is TableKind.CUTS:
            files_are_clips = False
        return detect_span_columns(header, self._source, files_are_clips, self.audio.fill)

    def _usual_media_folders(self, header: Header) -> tuple[str, ...]:
        """Return the names of the folders, beside the table, in which this kind of dataset usually keeps its audio."""
        if self._is_pipe_list:
            return ("wavs", "wav")
        if header.find_all("client_id") and header.find_all("sentence"):  # Common Voice
            return ("clips",)
        if header.find_all("cap"):  # videos2caption.json
            return ("videos",)
        return ()

    def _find_aliases(self, header: Header) -> dict[str, str]:
        """Map each caption column to "captions" and each audio column to "audio", the record fields that hold them.

        These columns need no copy in the record's extras. A column is left out if the record's field may not hold its
        exact value, as with LJSpeech's two texts or a column that is only a part of the audio's path.
        """
        aliases = {}
        if not self._use_last_text_only:
            for column in self.text_columns:
                aliases[column] = "captions"
        if self.audio.is_one_column:
            aliases[self.audio.columns[0]] = "audio"
        if header.kind is TableKind.SHARD:
            for column in ("audio", *header.embedded):
                aliases[column] = "audio"
        return aliases

    def roles(self) -> dict[str, str]:
        """Return a description of the columns for each role that has any, such as {"audio": "file_name"}."""
        if self._use_last_text_only:
            captions = " or else ".join(reversed(self.text_columns))
        else:
            captions = ", ".join(self.text_columns)
        descriptions = {
            "audio": ", ".join(self.audio.columns),
            "captions": captions,
            "speaker": self.speaker_column,
            "group": self.group_column,
            "split": self.split_column,
            "span": self.spans.describe_times(),
            "channel": self.spans.channel,
        }
        return {role: description for role, description in descriptions.items() if description}

    def get_audio(self, row: Row, media_folder: str | None) -> str | EmbeddedAudio:
        """Return the path of a row's audio, or its embedded audio. A bare id means `media_folder/ID.wav`."""
        audio = self.audio.fill(row)
        if self._audio_may_be_id and isinstance(audio, str) and not has_media_suffix(audio):
            return f"{media_folder or 'wavs'}/{audio}.wav"
        return audio

    def fill_record(self, record: Record, row: Row) -> None:
        """Set a record's captions, span, speaker, group, split and extras from a row. Its `audio` must be set first."""
        source = self._source
        if self._pattern:
            row = row | self._pattern.parse(record.audio)

        if self.text_columns:
            captions = [text for column in self.text_columns for text in cell_texts(row, column)]
            record.captions = captions[-1:] if self._use_last_text_only else captions
            record.captioned = True
        self.spans.fill_record(record, row)
        record.speaker = cell_text(row, self.speaker_column).strip() or record.speaker
        record.group_name = cell_text(row, self.group_column).strip() or None
        if source.is_split_by_speaker:
            record.group_name = record.group_name or record.speaker
        record.split = source.split or cell_text(row, self.split_column).strip() or record.split

        extras = {column: row.get(column) for column in self.extra_columns}
        if self._kind in (TableKind.SHARD, TableKind.CUTS):
            # These formats list only the columns of their first rows, so a later row may have more.
            for column, cell in row.items():
                if column not in self.aliases and not isinstance(cell, EmbeddedAudio):
                    extras[column] = cell
        if extras or source.constants:
            record.extras = to_json(extras | source.constants)


def _find_audio_column(header: Header) -> str | None:
    """Return the column with one of the usual names for audio, or None if there is none."""
    if header.kind in (TableKind.CUTS, TableKind.KALDI):
        return "audio"
    # Embedded audio wins, since a `file` or `path` column beside it is a path on the machine that made the table.
    for column in header.find_all(*AUDIO_NAMES):
        if column in header.embedded:
            return column
    return header.pick("audio", None, *AUDIO_NAMES)


def _advice_for_missing_audio(header: Header) -> str:
    """Return the sentence that tells the user what to do about a table that has no audio column."""
    names = set(header.names)
    is_lhotse_supervisions = {"recording_id", "start", "duration"} <= names
    is_lhotse_recordings = {"sources", "sampling_rate", "num_samples"} <= names
    if is_lhotse_supervisions or is_lhotse_recordings:
        return (
            "It looks like Lhotse's supervisions or recordings. Make cuts of the two, with "
            "`lhotse cut simple -r recordings.jsonl -s supervisions.jsonl cuts.jsonl.gz`, and give those as `table`."
        )
    return "Set columns.audio in the recipe."


def _unclear_text_error(header: Header) -> AudiotokError:
    """Return the error for a file with no header whose text column could not be guessed. It shows the first row."""
    first_row = header.sample[0] if header.sample else {}
    cells = ", ".join(f"{column} is {short_repr(cell)}" for column, cell in first_row.items())
    return AudiotokError(
        f"{header.table} has no header, and it is not plain which column is the text ({cells}). "
        "Say so in the recipe, as in `columns: {text: column_3, speaker: column_2}`."
    )
