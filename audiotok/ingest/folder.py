"""A folder or pattern of audio with no table. A `.txt` file of the same stem is a clip's caption."""

import os
import posixpath
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.blocks import in_blocks
from audiotok.ingest.cells import MAX_CELL_CHARACTERS, MEDIA_SUFFIXES, malformed
from audiotok.ingest.formats.text import open_text
from audiotok.ingest.reader import Piece, Reader
from audiotok.ingest.records import Record, to_json
from audiotok.io import files
from audiotok.io.walking import Walk
from audiotok.settings.sources import Source


def fixed_part(pattern: str) -> str:
    """The folder above a pattern's first wildcard."""
    return pattern if files.kind(pattern) == "directory" else posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


class FolderReader(Reader):
    """It reads the folder as it was when the reader was made, however it changes after that."""

    def __init__(self, name: str, source: Source) -> None:
        assert source.audio
        super().__init__(name)
        self.listed_at, self.columns = time.time(), list(source.constants)
        self._source = source
        self._root = fixed_part(source.audio)
        everything = set(walk := Walk(self._root))
        chosen = everything if self._root == source.audio else everything.intersection(files.matching(source.audio))
        self._audio = sorted(uri for uri in chosen if uri.lower().endswith(MEDIA_SUFFIXES))
        self._unreadable = sorted(walk.unreadable)
        if not self._audio:
            denied = "".join(f" There is no permission to read {it}." for it in self._unreadable[:1])
            raise AudiotokError(f"There are no audio files at {source.audio}.{denied}")
        texts = {uri[:-4]: uri for uri in everything if uri.lower().endswith(".txt") and not source.window_seconds}
        self._texts: dict[str, tuple[str, files.Stamp]] = {}  # by their audio
        for audio in self._audio:
            if text := texts.get(posixpath.splitext(audio)[0]):
                with suppress(FileNotFoundError):
                    self._texts[audio] = text, walk.stamps.get(text) or files.stamp(text)
        if others := sorted(uri for uri in chosen.difference(self._audio) if not uri.lower().endswith(".txt")):
            self.notes.append(f"{name}: passed over {len(others)} files not named as audio, such as {others[0]}.")
        if links := walk.repeated:
            self.notes.append(
                f"{name}: passed over {len(links)} links to folders that it reads anyway, such as {links[0]}."
            )

    def pieces(self) -> list[Piece]:
        settings = to_json(self._source.model_dump())
        blocks = [
            Piece((settings, block, list(map(self._texts.get, block))), partial(self._records, block))
            for block in in_blocks(self._audio)
        ]
        return blocks + [Piece((settings, self._unreadable), self._refusals)] * bool(self._unreadable)

    def _spelled(self, uri: str) -> str:
        return os.fsencode(uri[len(self._root) :].lstrip("/")).decode(errors="backslashreplace")

    def _records(self, audio: list[str]) -> Iterator[Record]:
        source = self._source
        extras, speaker = to_json(source.constants), source.speaker
        for uri in audio:
            self.rows_read += 1
            record = Record(
                self.rows_read, audio=self._spelled(uri), split=source.split, extras=extras, speaker=speaker
            )
            record.window_s = source.window_seconds
            try:
                if not uri.endswith(record.audio):
                    raise malformed("the file's name is not UTF-8: rename it")
                record.uri = uri
                if uri in self._texts:
                    record.captioned, record.captions = True, self._captions(*self._texts[uri])
            except BadInput as fault:
                record.refuse(fault)
            yield record

    def _refusals(self) -> Iterator[Record]:
        for folder in self._unreadable:
            self.rows_read += 1
            denied = BadInput("unreadable_folder", "no permission to list it, so any clips in it are left out")
            yield Record(self.rows_read, audio=self._spelled(folder)).refuse(denied)

    def _captions(self, uri: str, stamp: files.Stamp) -> list[str]:
        try:
            with open_text(uri, self._source.encoding, stamp) as text:
                caption = text.read(MAX_CELL_CHARACTERS + 1)
        finally:
            if not files.is_remote(uri):  # a download is checked as it is made
                files.check_unchanged(uri, stamp)
        if len(caption) > MAX_CELL_CHARACTERS:
            raise malformed(f"{uri} is past the limit of {MAX_CELL_CHARACTERS:,} characters")
        return [caption.strip()] if caption.strip() else []
