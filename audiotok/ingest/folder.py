"""A folder or pattern of audio with no table. A `.txt` file of the same stem is a clip's caption."""

import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import MAX_CELL_CHARACTERS, MEDIA_SUFFIXES, malformed
from audiotok.ingest.formats.text import open_text
from audiotok.ingest.reader import Reader
from audiotok.ingest.records import Record, to_json
from audiotok.io import files
from audiotok.settings.sources import Source


def fixed_part(pattern: str) -> str:
    """The folder above a pattern's first wildcard."""
    return pattern if files.kind(pattern) == "directory" else posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


class FolderReader(Reader):
    def __init__(self, name: str, source: Source) -> None:
        assert source.audio
        self.name = name
        self.columns, self.aliases = list(source.constants), {}
        self._source = source
        self._root = fixed_part(source.audio)
        # One listing of S3 gives the stamps too.
        self._stamps = dict(files.listing(f"{self._root}/")) if files.is_remote(self._root) else {}
        everything = set(files.visible(self._root, self._stamps) if self._stamps else files.below(self._root))
        chosen = everything if self._root == source.audio else everything.intersection(files.matching(source.audio))
        self._texts = {uri[:-4]: uri for uri in everything if uri.lower().endswith(".txt")}
        self._audio = sorted(uri for uri in chosen if uri.lower().endswith(MEDIA_SUFFIXES))
        self._stamps = {uri: self._stamps[uri] for uri in self._texts.values() if uri in self._stamps}
        if not self._audio:
            raise AudiotokError(f"There are no audio files at {source.audio}.")
        others = sorted(uri for uri in chosen.difference(self._audio) if not uri.lower().endswith(".txt"))
        self.notes = (
            [f"{name}: passed over {len(others)} files not named as audio, such as {others[0]}."] if others else []
        )

    def _text_of(self, audio: str) -> str | None:
        return None if self._source.window_seconds else self._texts.get(posixpath.splitext(audio)[0])

    def inputs(self) -> Any:
        stamps = [self._stamps.get(text) or files.stamp(text) for text in map(self._text_of, self._audio) if text]
        return to_json(self._source.model_dump()), self._audio, list(map(self._text_of, self._audio)), stamps

    def records(self) -> Iterator[Record]:
        source = self._source
        extras = to_json(source.constants)
        self.rows_read = len(self._audio)
        for number, uri in enumerate(self._audio, 1):
            spelled = os.fsencode(uri[len(self._root) :].lstrip("/")).decode(errors="backslashreplace")
            record = Record(number, audio=spelled, split=source.split, extras=extras, window_s=source.window_seconds)
            record.speaker = source.speaker
            try:
                if not uri.endswith(spelled):
                    raise malformed("the file's name is not UTF-8: rename it")
                record.uri = uri
                if text := self._text_of(uri):
                    record.captioned, record.captions = True, self._captions(text)
            except BadInput as fault:
                record.refuse(fault)
            yield record

    def _captions(self, uri: str) -> list[str]:
        with open_text(uri, self._source.encoding, self._stamps.get(uri)) as text:
            caption = text.read(MAX_CELL_CHARACTERS + 1)
        if len(caption) > MAX_CELL_CHARACTERS:
            raise malformed(f"{uri} is past the limit of {MAX_CELL_CHARACTERS:,} characters")
        return [caption.strip()] if caption.strip() else []
