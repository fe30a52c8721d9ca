"""Match audio files to their transcript files by name, in the folder layouts of common speech corpora.

.txt files     a.wav has its text in a.txt
LibriTTS       a.wav has its text in a.normalized.txt or a.original.txt
.lab files     SPEAKER/a.wav has its text in SPEAKER/a.lab
LibriSpeech    19-198-0001.flac has a line in 19-198.trans.txt, in the same folder
MLS            audio/SPEAKER/BOOK/a.flac has a line in transcripts.txt, beside audio/
VCTK           wav48/SPEAKER/a.wav has its text in txt/SPEAKER/a.txt
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

TRANSCRIPT_SUFFIXES = (".txt", ".lab")
_SUFFIX_LENGTH = 4  # of both ".txt" and ".lab"

# Corpora have these text files too, and they are not transcripts.
_DOCUMENTATION_FILE = re.compile(
    r"(readme|licen[cs]e|copying|notes?|speakers?(.info)?|chapters|books|metainfo|segments|handles|update)\.txt", re.I
)
_VCTK_AUDIO = re.compile(r"(?P<corpus>.*)/wav\d*(?:_\w+)?/(?P<speaker>[^/]+)/(?P<utterance>[^/]+?)(?:_mic\d)?")
_MLS_AUDIO = re.compile(r"(?P<corpus>.*)/audio/(?P<speaker>[^/]+)/[^/]+/[^/]+")
_GENERIC_FOLDER = re.compile(r"(wav|audio|clip|data|train|dev|val|test|eval).*", re.IGNORECASE)


class TranscriptRef(NamedTuple):
    """A reference to one clip's transcript. The values of the fields, in this order, are part of a cache key."""

    layout: str  # the name of the corpus layout, to show to the user
    uri: str  # the transcript file
    key: str | None = None  # the first word of the clip's line, if the file has one line for each of many clips
    speaker: str | None = None  # if the layout puts the speaker in the audio's path


class TranscriptFinder:
    """An index of the transcript files among `uris`, which are all the files under the folder `root`."""

    def __init__(self, root: str, uris: Iterable[str]) -> None:
        self._root = root
        # The keys are paths with their suffix in lower case, so that a.TXT is found as a.txt.
        self._uri_by_path = {
            uri[:-_SUFFIX_LENGTH] + uri[-_SUFFIX_LENGTH:].lower(): uri
            for uri in uris
            if uri.lower().endswith(TRANSCRIPT_SUFFIXES)
        }
        # NFC is the Unicode form in which a letter and its accent are one character.
        self._uri_by_nfc_path = {_to_nfc(path): uri for path, uri in sorted(self._uri_by_path.items())}
        self._librispeech_list_by_folder = {
            posixpath.dirname(uri): uri for uri in sorted(self._uri_by_path.values()) if uri.endswith(".trans.txt")
        }

    def find(self, audio_uri: str) -> TranscriptRef | None:
        """Return the transcript of an audio file, or None. The layouts are tried in the module docstring's order."""
        if not self._uri_by_path:
            return None
        stem = posixpath.splitext(audio_uri)[0]  # the audio's whole path without its suffix
        folder, _, clip_name = stem.rpartition("/")

        if uri := self._lookup(f"{stem}.txt"):
            return TranscriptRef(".txt files", uri)
        if uri := self._lookup(f"{stem}.normalized.txt") or self._lookup(f"{stem}.original.txt"):
            return TranscriptRef("LibriTTS", uri, speaker=_speaker_from_name(clip_name, "_"))
        if uri := self._lookup(f"{stem}.lab"):
            return TranscriptRef(".lab files", uri, speaker=self._speaker_from_folder(folder))

        chapter = clip_name.rpartition("-")[0]  # "19-198" for the clip 19-198-0001
        if uri := self._lookup(f"{folder}/{chapter}.trans.txt") or self._librispeech_list_by_folder.get(folder):
            return TranscriptRef("LibriSpeech", uri, key=clip_name, speaker=_speaker_from_name(clip_name, "-"))

        if mls := _MLS_AUDIO.fullmatch(stem):
            uri = self._lookup(f"{mls['corpus']}/transcripts.txt")
            if uri:
                return TranscriptRef("MLS", uri, key=clip_name, speaker=mls["speaker"])
        if vctk := _VCTK_AUDIO.fullmatch(stem):
            uri = self._lookup(f"{vctk['corpus']}/txt/{vctk['speaker']}/{vctk['utterance']}.txt")
            if uri:
                return TranscriptRef("VCTK", uri, speaker=vctk["speaker"])
        return None

    def unused_files(self, used: Iterable[TranscriptRef]) -> list[str]:
        """Return the transcript files that none of `used` refers to, leaving out files such as README.txt."""
        used_uris = {transcript.uri for transcript in used}
        # LibriTTS has two files for each clip. Using the normalized one accounts for both.
        used_uris |= {uri.replace(".normalized.txt", ".original.txt") for uri in used_uris}
        unused = [uri for uri in self._uri_by_path.values() if uri not in used_uris]
        return sorted(uri for uri in unused if not is_documentation(uri))

    def _lookup(self, path: str) -> str | None:
        """Return the transcript file at a path, however its accents are encoded. macOS and Linux differ in that."""
        return self._uri_by_path.get(path) or self._uri_by_nfc_path.get(_to_nfc(path))

    def _speaker_from_folder(self, folder: str) -> str | None:
        """Return a folder's name as the speaker, as forced aligners do, unless it is the root or a generic name."""
        name = posixpath.basename(folder)
        if folder == self._root or _GENERIC_FOLDER.fullmatch(name):
            return None
        return name


def is_documentation(uri: str) -> bool:
    """Return True for a text file such as README.txt, which is no transcript."""
    return _DOCUMENTATION_FILE.fullmatch(posixpath.basename(uri)) is not None


def _to_nfc(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _speaker_from_name(name: str, separator: str) -> str | None:
    """Return the first number in a name of the form SPEAKER-CHAPTER-..., or None if the name has another form."""
    match = re.match(rf"(\d+){separator}\d+{separator}", name)
    return match[1] if match else None
