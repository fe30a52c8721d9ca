"""Where a tree of audio keeps each clip's text, in the layouts that corpora come in."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

TRANSCRIPT_SUFFIXES = (".txt", ".lab")
# What corpora hold beside their transcripts.
_ABOUT = re.compile(
    r"(readme|licen[cs]e|copying|notes?|speakers?(.info)?|chapters|books|metainfo|segments|handles|update)\.txt", re.I
)
_VCTK = re.compile(r"(.*)/wav\d*(?:_\w+)?/([^/]+)/([^/]+?)(?:_mic\d)?")
_MLS = re.compile(r"(.*)/audio/([^/]+)/[^/]+/[^/]+")
_NO_SPEAKER = re.compile(r"(wav|audio|clip|data|train|dev|val|test|eval).*", re.IGNORECASE)


class TranscriptRef(NamedTuple):
    layout: str
    uri: str
    key: str | None = None  # of its line, where the file is a list
    speaker: str | None = None


class TranscriptFinder:
    def __init__(self, root: str, uris: Iterable[str]) -> None:
        self._root = root
        self._files = {uri[:-4] + uri[-4:].lower(): uri for uri in uris if uri.lower().endswith(TRANSCRIPT_SUFFIXES)}
        self._composed = {_composed(path): uri for path, uri in sorted(self._files.items())}
        self._lists = {
            posixpath.dirname(uri): uri for uri in sorted(self._files.values()) if uri.endswith(".trans.txt")
        }

    def _file(self, path: str) -> str | None:
        """Find a file whichever way its accents are encoded. A Mac and Linux differ in that."""
        return self._files.get(path) or self._composed.get(_composed(path))

    def of(self, audio: str) -> TranscriptRef | None:
        if not self._files:
            return None
        stem = posixpath.splitext(audio)[0]
        folder, _, name = stem.rpartition("/")
        if uri := self._file(f"{stem}.txt"):
            return TranscriptRef(".txt files", uri)
        if uri := self._file(f"{stem}.normalized.txt") or self._file(f"{stem}.original.txt"):
            return TranscriptRef("LibriTTS", uri, speaker=_first_number(name, "_"))
        if uri := self._file(f"{stem}.lab"):  # aligners keep each speaker in a folder
            is_speaker = folder != self._root and not _NO_SPEAKER.fullmatch(speaker := posixpath.basename(folder))
            return TranscriptRef(".lab files", uri, speaker=speaker if is_speaker else None)
        if uri := self._file(f"{folder}/{name.rpartition('-')[0]}.trans.txt") or self._lists.get(folder):
            return TranscriptRef("LibriSpeech", uri, name, _first_number(name, "-"))
        if (found := _MLS.fullmatch(stem)) and (uri := self._file(f"{found[1]}/transcripts.txt")):
            return TranscriptRef("MLS", uri, name, found[2])
        if (found := _VCTK.fullmatch(stem)) and (uri := self._file(f"{found[1]}/txt/{found[2]}/{found[3]}.txt")):
            return TranscriptRef("VCTK", uri, speaker=found[2])
        return None

    def unused(self, used: Iterable[TranscriptRef]) -> list[str]:
        uris = {it.uri for it in used}
        uris |= {uri.replace(".normalized.txt", ".original.txt") for uri in uris}
        return sorted(
            it for it in self._files.values() if it not in uris and not _ABOUT.fullmatch(posixpath.basename(it))
        )


def _composed(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _first_number(name: str, mark: str) -> str | None:
    return found[1] if (found := re.match(rf"(\d+){mark}\d+{mark}", name)) else None
