"""A folder, archive or pattern of audio with no table. Its transcripts and paths say what each clip is."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial

from audiotok.errors import AudiotokError, BadInput, DamagedFile
from audiotok.ingest import transcript_files
from audiotok.ingest.cells import (
    MAX_CELL_CHARACTERS,
    MEDIA_SUFFIXES,
    SUBTITLE_SUFFIXES,
    Header,
    TableKind,
    malformed_row,
)
from audiotok.ingest.clip_layout import ClipLayout
from audiotok.ingest.file_tree import FileTree
from audiotok.ingest.formats.text_files import open_text, read_keyed_lines
from audiotok.ingest.line_blocks import split_into_blocks
from audiotok.ingest.record import Record, to_json
from audiotok.ingest.source_reader import SourceChunk, SourceReader
from audiotok.ingest.split_names import infer_splits
from audiotok.ingest.table_files import guess_table
from audiotok.ingest.transcript_files import TranscriptFinder, TranscriptRef
from audiotok.io import files
from audiotok.recipe.source_settings import Source


class FolderReader(SourceReader):
    """It reads the folder as it was when the reader was made, however it changes after that."""

    def __init__(self, name: str, source: Source) -> None:
        assert source.audio
        super().__init__(name)
        self.listed_at, self.columns = time.time(), list(source.constants)
        self._source, self._tree = source, (tree := FileTree(source.audio))
        self._audio = sorted(uri for uri in tree.chosen if uri.lower().endswith(MEDIA_SUFFIXES))
        known = (*transcript_files.TRANSCRIPT_SUFFIXES, *(SUBTITLE_SUFFIXES if source.cut else ()))
        others = sorted(uri for uri in tree.chosen.difference(self._audio) if not uri.lower().endswith(known))
        table = guess_table(list(map(tree.relative, others)))
        if not self._audio:
            why = "".join(f" {uri}: {fault.detail}." for uri, fault in list(tree.lost.items())[:1])
            raise AudiotokError(
                f"There are no audio files at {source.audio}.{why}" + f" Try {table} as `table`." * bool(table)
            )
        self.taken = {"layout": f"a tree of {len(self._audio):,} audio files"}
        self._texts: dict[str, tuple[TranscriptRef, files.FileStat]] = {}  # by their audio
        self._list = lru_cache(2)(self._read_list)
        if not source.cut_by:
            self._find_transcripts()
        splits = None if source.split else infer_splits(list(map(tree.relative, self._audio)))
        self._splits = dict(zip(self._audio, splits or (), strict=False))
        if splits:
            self.taken["split"] = f"folders ({', '.join(dict.fromkeys(splits))})"
        self._layout = self._pattern_layout() if source.pattern else None
        if "speaker" in self.taken or "split" in self.taken:
            self.notes.append(f"{name}: {self.describe_roles()}")
        if table and "captions" not in self.taken and not source.cut_by:
            self.warnings.append(f"{name}: its clips have no captions. If {table} holds them, give that as `table`.")
        if others:
            self.notes.append(f"{name}: passed over {len(others)} files not named as audio, such as {others[0]}.")
        if links := tree.repeated:
            self.notes.append(
                f"{name}: passed over {len(links)} links to folders that it reads anyway, such as {links[0]}."
            )

    def _find_transcripts(self) -> None:
        tree = self._tree
        known = TranscriptFinder(tree.root, tree.all_files)
        self._found = {
            uri: it for uri in tree.all_files if uri.lower().endswith(MEDIA_SUFFIXES) and (it := known.of(uri))
        }
        stamp = lru_cache(16)(tree.stamp)
        for audio in (audio for audio in self._audio if audio in self._found):
            with suppress(FileNotFoundError):
                self._texts[audio] = self._found[audio], stamp(self._found[audio].uri)
        layouts = Counter(transcript.layout for transcript, _ in self._texts.values())
        if layouts:
            self.taken["captions"] = ", ".join(f"{layout} ({count:,})" for layout, count in layouts.most_common())
        if speakers := {transcript.speaker for transcript, _ in self._texts.values()} - {None}:
            self.taken["speaker"] = f"paths ({len(speakers):,}, such as {min(map(str, speakers))})"
        if unused := known.unused(self._found.values()):
            self.warnings.append(
                f"{self.name}: transcript files that match no clip: {len(unused):,}, such as {unused[0]}."
            )
        if self._texts and (bare := [audio for audio in self._audio if audio not in self._texts]):
            self.notes.append(f"{self.name}: clips with no transcript: {len(bare):,}, such as {bare[0]}.")

    def _pattern_layout(self) -> ClipLayout:
        header = Header(f"The pattern of {self.name}", ["file_name"], kind=TableKind.PATHS)
        layout = ClipLayout(header, self._source)
        if layout.text and self._source.cut_by:
            raise AudiotokError(f"{header.table} gives captions, which would not fit the clips that are cut from it.")
        self.columns += layout.others
        self.aliases, self.notes = layout.aliases, [*self.notes, *header.notes]
        self.taken |= {role: f"the pattern's {it}" for role, it in layout.roles().items() if role != "audio"}
        return layout

    def chunks(self) -> list[SourceChunk]:
        tree, settings = self._tree, to_json(self._source.model_dump())

        def inputs(uri: str) -> object:
            member = tree.archives[uri].members[uri] if uri in tree.archives else None
            return uri, self._texts.get(uri), self._splits.get(uri), member and (member.cell, str(member.error))

        pieces = [
            SourceChunk((settings, list(map(inputs, it))), partial(self._records, it))
            for it in split_into_blocks(self._audio)
        ]
        lists = sorted({(it.uri, stamp) for it, stamp in self._texts.values() if it.key})
        if tree.lost or lists:
            listed = sorted(self._found) if lists else None
            pieces.append(SourceChunk((settings, to_json(tree.lost), lists, listed), partial(self._rest, lists)))
        return pieces

    def _spelled(self, uri: str) -> str:
        return os.fsencode(self._tree.relative(uri)).decode(errors="backslashreplace")

    def _records(self, audio: list[str]) -> Iterator[Record]:
        source = self._source
        extras, speaker = to_json(source.constants), source.speaker
        for uri in audio:
            self.rows_read += 1
            record = Record(self.rows_read, audio=self._spelled(uri), extras=extras, speaker=speaker)
            record.split = source.split or self._splits.get(uri)
            record.window_s, record.channel = source.window_seconds, source.channel
            try:
                if not uri.endswith(record.audio):
                    raise malformed_row("the file's name is not UTF-8: rename it")
                archive = self._tree.archives.get(uri)
                record.uri, record.cell = (archive.uri, archive.cell_of(uri)) if archive else (uri, None)
                if uri in self._texts:
                    record.captioned, record.captions = True, self._captions(*self._texts[uri])
                    record.speaker = speaker or self._texts[uri][0].speaker
                if self._layout:
                    self._layout.describe(record, {})
            except BadInput as fault:
                record.refuse(fault)
            yield record

    def _rest(self, lists: list[tuple[str, files.FileStat]]) -> Iterator[Record]:
        """A row for each part that could not be listed, and a warning of lines that match no clip."""
        keys = defaultdict(set)
        for transcript in self._found.values() if lists else ():
            keys[transcript.uri].add(transcript.key)
        unused = [
            (key, uri)
            for uri, stamp in lists
            if isinstance(it := self._list(uri, stamp), dict)
            for key in it
            if key not in keys[uri]
        ]
        for key, uri in unused[:1]:
            self.read_warnings.append(
                f"{self.name}: transcripts that match no clip: {len(unused):,}, such as {key} in {uri}."
            )
        for uri, fault in self._tree.lost.items():
            self.rows_read += 1
            yield Record(self.rows_read, audio=self._spelled(uri)).refuse(fault)

    def _read_list(self, uri: str, stamp: files.FileStat) -> dict[str, str | BadInput] | BadInput:
        try:
            return read_keyed_lines(uri, self._source.encoding, stamp)
        except DamagedFile as error:
            return malformed_row(str(error))
        finally:
            self._check_unchanged(uri, stamp)

    def _captions(self, transcript: TranscriptRef, stamp: files.FileStat) -> list[str]:
        if transcript.key:
            listed = self._list(transcript.uri, stamp)
            caption = listed.get(transcript.key, "") if isinstance(listed, dict) else listed
        else:
            try:
                with open_text(transcript.uri, self._source.encoding, stamp) as text:
                    caption = text.read(MAX_CELL_CHARACTERS + 1)
            except DamagedFile as error:
                caption = malformed_row(str(error))
            finally:
                self._check_unchanged(transcript.uri, stamp)
        if isinstance(caption, BadInput):
            raise caption
        if len(caption) > MAX_CELL_CHARACTERS:
            raise malformed_row(f"{transcript.uri} is past the limit of {MAX_CELL_CHARACTERS:,} characters")
        return [caption.strip()] if caption.strip() else []

    def _check_unchanged(self, uri: str, stamp: files.FileStat) -> None:
        if not files.is_remote(uri):  # a download is checked as it is made
            files.check_unchanged(self._tree.archives[uri].uri if uri in self._tree.archives else uri, stamp)
