"""Tables of clips: which column is which, in the layouts that datasets come in."""

import re
from collections.abc import Iterator

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import (
    MEDIA_SUFFIXES,
    Embedded,
    Header,
    Row,
    Template,
    malformed,
    number_of,
    text_of,
    texts_of,
)
from audiotok.ingest.formats.delimited import LJSPEECH_NAMES
from audiotok.ingest.records import Record, to_json
from audiotok.ingest.table import NumberedRow, Part, TableReader
from audiotok.io.values import plain
from audiotok.settings.sources import Source

AUDIO_NAMES = ("file_name", "filename", "file", "path", "audio", "audio_path", "wav", "audio_filepath")
TEXT_NAMES = ("caption", "captions", "text", "sentence", "transcript", "transcription", "label", "cap", "prompt")
YOUTUBE_NAMES = ("youtube_id", "ytid")


class ClipLayout:
    def __init__(self, header: Header, source: Source) -> None:
        given = source.columns
        self._is_ljspeech = header.names == LJSPEECH_NAMES
        youtube_id = header.pick("audio", None, *YOUTUBE_NAMES)
        # Beside audio that the table holds, a `file` or `path` column is a path on its maker's machine.
        embedded = [name for name in header.all_of(*AUDIO_NAMES) if name in header.embedded]
        pattern = given.audio or next(iter(embedded), None) or header.pick("audio", None, *AUDIO_NAMES)
        self._bare_id = not pattern and self._is_ljspeech
        pattern = pattern or ("id" if self._bare_id else youtube_id and f"{{{youtube_id}}}.wav")
        if not pattern:
            raise header.lacks("audio column", "Set columns.audio in the recipe.")
        self.audio = Template(header, "audio", pattern)
        self.text = self._text_columns(header, given.text)
        self._last_filled = self._is_ljspeech and given.text is None
        self.speaker = header.pick("speaker", given.speaker, "speaker", "speaker_id", "client_id")
        self.group = header.pick("group", given.group, "group")
        self.split = header.pick("split", given.split, "split")

        # The times beside a YouTube id say where a clip came from; its file is already cut.
        timed = source.spans and bool(given.start or not youtube_id)
        self.start = header.pick("start", given.start, "offset", "start", "start_s", "start_time") if timed else None
        self.end = self.duration = None
        if self.start and not given.duration:
            self.end = header.pick("end", given.end, "end", "end_s", "end_time")
        if self.start and not self.end:
            self.duration = header.pick("duration", given.duration, "duration")
        if not (self.end or self.duration or given.start or header.all_of("offset")):
            self.start = None

        self.media_folder = None
        if self._is_ljspeech:
            self.media_folder = "wavs"
        elif header.all_of("client_id") and header.all_of("sentence"):
            self.media_folder = "clips"
        elif header.all_of("cap"):
            self.media_folder = "videos"

        self.aliases = dict.fromkeys([] if self._last_filled else self.text, "captions")
        self.aliases |= dict.fromkeys(self.audio.columns if self.audio.is_one_column else [], "audio")
        self.others = [name for name in header.names if name not in self.aliases]
        self.roles_found = 1 + bool(self.text) + bool(self.others)

    def _text_columns(self, header: Header, given: list[str] | None) -> list[str]:
        if given is not None:
            return [str(header.pick("text", name)) for name in given]
        if self._is_ljspeech:
            return LJSPEECH_NAMES[1:]
        numbered = {name: match for name in header.names if (match := re.fullmatch(r"caption_?(\d+)", plain(name)))}
        if numbered and not header.all_of("caption", "captions"):
            return [str(header.pick("text", name)) for name in sorted(numbered, key=lambda at: int(numbered[at][1]))]
        return [name] if (name := header.pick("text", None, *TEXT_NAMES)) else []

    def audio_of(self, row: Row) -> str | Embedded:
        audio = self.audio.fill(row)
        if self._bare_id and isinstance(audio, str) and not audio.lower().endswith(MEDIA_SUFFIXES):
            return f"wavs/{audio}.wav"
        return audio

    def captions_of(self, row: Row) -> list[str]:
        captions = [text for column in self.text for text in texts_of(row, column)]
        return captions[-1:] if self._last_filled else captions

    def span_of(self, row: Row) -> tuple[float | None, float | None]:
        if not self.start:
            return None, None
        start, end = number_of(row, self.start), number_of(row, self.end) if self.end else None
        duration = number_of(row, self.duration) if self.duration else None
        if start is None and end is not None:
            raise malformed(f"{self.end} is filled, but {self.start} is empty")
        if start is None:  # a duration alone describes the whole file
            return None, None
        end = end if duration is None else round(start + duration, 9)
        if start < 0 or (end is not None and end <= start):
            raise malformed(f"the span from {start:g} s to {end} s holds no audio")
        return start, end


class ClipReader(TableReader[ClipLayout]):
    def __init__(self, name: str, source: Source, parts: list[Part]) -> None:
        self._source = source
        super().__init__(name, source, parts)
        self.columns, self.aliases = [*self.layout.others, *source.constants], self.layout.aliases
        if not self.layout.text and source.columns.text is None:
            self.notes.append(f"{parts[0].uri} has no caption column. If it should, set columns.text in the recipe.")
        if source.window_seconds and (self.layout.text or self.layout.start):
            raise AudiotokError(
                f"{parts[0].uri} has captions or spans, which would not fit its windows. "
                "Remove window_seconds, or set `columns: {text: []}` and `spans: false`."
            )

    def _recognise(self, header: Header) -> ClipLayout:
        return ClipLayout(header, self._source)

    def _records(self, rows: Iterator[NumberedRow[ClipLayout]]) -> Iterator[Record]:
        source, speaker = self._source, self._source.speaker
        for number, part, layout, row in rows:
            record = Record(number, captioned=bool(layout.text), window_s=source.window_seconds)
            try:
                if isinstance(row, BadInput):
                    raise row
                self._locate(record, part, layout.audio_of(row))
                record.captions = layout.captions_of(row)
                record.start_s, record.end_s = layout.span_of(row)
                record.speaker = text_of(row, layout.speaker).strip() or speaker
                record.group_name = text_of(row, layout.group).strip() or None
                record.split = part.split or source.split or text_of(row, layout.split).strip() or None
                if layout.others or source.constants:
                    record.extras = to_json({name: row.get(name) for name in layout.others} | source.constants)
            except BadInput as fault:
                record.refuse(fault)
            yield record
