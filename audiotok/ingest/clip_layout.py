"""Which column of a table of clips is which, in the layouts that datasets come in."""

import re
from dataclasses import astuple

from audiotok.errors import AudiotokError
from audiotok.ingest.cells import (
    AUDIO_NAMES,
    TEXT_NAMES,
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
from audiotok.ingest.record import Record, to_json
from audiotok.ingest.span_columns import SpanColumns, is_span_column
from audiotok.io.user_values import normalize_name, short_repr
from audiotok.recipe.source_settings import Source

YOUTUBE_NAMES = ("youtube_id", "ytid")
SPEAKER_NAMES = ("speaker", "speaker_id", "client_id", "speaker_name", "spk")
_NUMBERED_CAPTION = re.compile(r"caption_?(\d+)")


def is_recognized_column(column: str) -> bool:
    """Whether a table's column of this name would be taken for more than a cell to carry along."""
    usual = (*AUDIO_NAMES, *TEXT_NAMES, *YOUTUBE_NAMES, *SPEAKER_NAMES, "group", "split")
    return (
        normalize_name(column) in usual
        or bool(_NUMBERED_CAPTION.fullmatch(normalize_name(column)))
        or is_span_column(column)
    )


class ClipLayout:
    def __init__(self, header: Header, source: Source) -> None:
        given, own_names = source.columns, list(header.names)
        self._source, self._kind = source, header.kind
        self._is_ljspeech = own_names == LJSPEECH_NAMES
        self._is_list = self._is_ljspeech or header.kind is TableKind.PIPES
        if self._is_list and own_names == positional_names(len(own_names)) and given.text is None:
            raise _which_is_the_text(header)
        youtube_id = header.pick("audio", None, *YOUTUBE_NAMES)
        # Beside audio that the table holds, a `file` or `path` column is a path on its maker's machine.
        embedded = [name for name in header.all_of(*AUDIO_NAMES) if name in header.embedded]
        own = ["audio"] if header.kind in (TableKind.CUTS, TableKind.KALDI) else embedded
        template = given.audio or next(iter(own), None) or header.pick("audio", None, *AUDIO_NAMES)
        self._bare_id, first = not template and self._is_list, "id" if "id" in own_names else next(iter(own_names), "")
        template = template or (first if self._bare_id else youtube_id and f"{{{youtube_id}}}.wav")
        if not template:
            raise header.lacks("audio column", _how_to_name_audio(header))
        self.audio = PathTemplate(header, "audio", template)

        self._pattern = PathPattern(source.pattern) if source.pattern else None
        header.names += self._pattern.names if self._pattern else []
        self.text = self._text_columns(header, given.text)
        self._last_filled = self._is_ljspeech and given.text is None
        self.speaker = header.pick("speaker", given.speaker, *SPEAKER_NAMES)
        self.group = header.pick("group", given.group, "group")
        self.split = header.pick("split", given.split, "split")
        is_cut = bool(youtube_id) or header.kind in (TableKind.SHARD, TableKind.PATHS)
        self.spans = SpanColumns.of(header, source, is_cut and header.kind is not TableKind.CUTS, self.audio.fill)

        self.media_folders: tuple[str, ...] = ()
        if self._is_list:
            self.media_folders = ("wavs", "wav")
        elif header.all_of("client_id") and header.all_of("sentence"):
            self.media_folders = ("clips",)
        elif header.all_of("cap"):
            self.media_folders = ("videos",)

        self.aliases = dict.fromkeys([] if self._last_filled else self.text, "captions")
        self.aliases |= dict.fromkeys(self.audio.columns if self.audio.is_one_column else [], "audio")
        self.aliases |= dict.fromkeys(["audio", *header.embedded] if header.kind is TableKind.SHARD else [], "audio")
        self.others = [name for name in header.names if name not in self.aliases]
        self.roles_found = 1 + bool(self.text) + bool(self.others)
        self.choices = astuple(self.spans), self.others

    def _text_columns(self, header: Header, given: list[str] | None) -> list[str]:
        if given is not None:
            return [str(header.pick("text", name)) for name in given]
        if self._is_ljspeech:
            return LJSPEECH_NAMES[1:]
        numbered = {
            name: match for name in header.names if (match := _NUMBERED_CAPTION.fullmatch(normalize_name(name)))
        }
        if numbered and not header.all_of("caption", "captions"):
            return [str(header.pick("text", name)) for name in sorted(numbered, key=lambda at: int(numbered[at][1]))]
        return [name] if (name := header.pick("text", None, *TEXT_NAMES)) else []

    def roles(self) -> dict[str, str]:
        """What it took for what, in words."""
        spans, captions = self.spans, (" or else " if self._last_filled else ", ")
        times = f"{spans.start} to {spans.end}" if spans.end else f"{spans.start} for {spans.duration or 'the rest'}"
        roles = {
            "audio": ", ".join(self.audio.columns),
            "captions": captions.join(self.text[:: -1 if self._last_filled else 1]),
            "speaker": self.speaker,
            "group": self.group,
            "split": self.split,
            "span": spans.start and f"{times}, in {spans.units[0]}",
            "channel": spans.channel,
        }
        return {role: column for role, column in roles.items() if column}

    def audio_of(self, row: Row, media_folder: str | None) -> str | EmbeddedAudio:
        audio = self.audio.fill(row)
        if self._bare_id and isinstance(audio, str) and not has_media_suffix(audio):
            return f"{media_folder or 'wavs'}/{audio}.wav"
        return audio

    def describe(self, record: Record, row: Row) -> None:
        """All of a record but its audio, which it has."""
        source = self._source
        if self._pattern:
            row = row | self._pattern.cells(record.audio)
        captions = [text for column in self.text for text in cell_texts(row, column)]
        if self.text:
            record.captioned, record.captions = True, captions[-1:] if self._last_filled else captions
        self.spans.read(row, record)
        record.speaker = cell_text(row, self.speaker).strip() or record.speaker
        record.group_name = cell_text(row, self.group).strip() or None
        record.split = source.split or cell_text(row, self.split).strip() or record.split
        cells = {name: row.get(name) for name in self.others}
        if self._kind in (TableKind.SHARD, TableKind.CUTS):  # whose columns are known from their first rows alone
            cells |= {
                name: it for name, it in row.items() if name not in self.aliases and not isinstance(it, EmbeddedAudio)
            }
        if cells or source.constants:
            record.extras = to_json(cells | source.constants)


def _how_to_name_audio(header: Header) -> str:
    names = set(header.names)
    if {"recording_id", "start", "duration"} <= names or {"sources", "sampling_rate", "num_samples"} <= names:
        return (
            "It looks like Lhotse's supervisions or recordings. Make cuts of the two, with "
            "`lhotse cut simple -r recordings.jsonl -s supervisions.jsonl cuts.jsonl.gz`, and give those as `table`."
        )
    return "Set columns.audio in the recipe."


def _which_is_the_text(header: Header) -> AudiotokError:
    cells = ", ".join(f"{name} is {short_repr(cell)}" for row in header.sample[:1] for name, cell in row.items())
    return AudiotokError(
        f"{header.table} has no header, and it is not plain which column is the text ({cells}). "
        "Say so in the recipe, as in `columns: {text: column_3, speaker: column_2}`."
    )
