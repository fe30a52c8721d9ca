"""Match sidecar files to recordings by name. A sidecar is a file beside a recording that says something about it.

The subtitles of `talk.mp3` may be named `talk.srt` or `talk.mp3.srt`. Before the suffix there may be *tags*: a language
and some *flags*, as in `talk.en-US.sdh.srt`. The other kinds of sidecar are named in the same way. A sidecar's *base*
is its name without the tags and the suffix.

Case and the Unicode form of accents are ignored, unless the names of two recordings differ only in case.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from langcodes import standardize_tag

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import BadInput
from audiotok.ingest.archive_paths import fold_name
from audiotok.ingest.cells import SUBTITLE_SUFFIXES


class SidecarKind(NamedTuple):
    """One kind of sidecar file."""

    suffixes: tuple[str, ...]  # in lower case, with the preferred one first
    reason: str  # the reject reason of a recording whose file of this kind cannot be used
    plural: str  # what messages call such files
    # The advice for a recording that has such files in several languages. `{}` stands for the first language.
    language_advice: str = "Keep only one of them."


SUBTITLES = SidecarKind(
    SUBTITLE_SUFFIXES, "bad_subtitles", "subtitles", "Name the spoken one, as in `cut: {{subtitles: {}}}`."
)
TEXT = SidecarKind((".txt",), "bad_text", "texts")
SPEAKER_TURNS = SidecarKind((".rttm",), "bad_rttm", "speaker turns")
_ALL_SUFFIXES = (*SUBTITLES.suffixes, *TEXT.suffixes, *SPEAKER_TURNS.suffixes)

_LANGUAGE_TAG = re.compile(r"[a-z]{2,3}(?:[-_][a-z0-9]+)*")  # Such as "en", "eng", "en-us" or "zh_hans".
_FLAGS = ("sdh", "cc", "default", "forced", "foreign", "auto")
_PARTIAL_FLAGS = ("forced", "foreign")  # Such subtitles have only the lines that are spoken in another language.
_HINDI_OR_HEARING_IMPAIRED = "hi"  # This is a flag if the name has another language, and otherwise a language.
_STYLED_SUFFIXES = (".ass", ".ssa")  # Such subtitles often translate signs too, so a plainer format is preferred.


class SidecarName(NamedTuple):
    """A sidecar of one recording, and what its name says."""

    uri: str  # the whole name, with its folder
    base: str  # as it is spelled in the name
    language: str | None  # a standard tag in lower case
    flags: tuple[str, ...]
    has_other_case: bool = False  # The base is not spelled exactly as the recording is.
    lacks_audio_suffix: bool = False  # The base is `talk`, and not `talk.mp3`.

    def is_ruled_out_by(self, language: str | None) -> bool:
        """Return True if a language is wanted, and this file is in another."""
        if not language or not self.language:
            return False
        wanted = _standard_language(language)
        return wanted not in (self.language, _base_language(self.language))


class SidecarIndex:
    """An index of the sidecars among the names in one folder."""

    def __init__(self, folder: str, names: Iterable[str]) -> None:
        """Index each sidecar under each base that it may have."""
        # The keys of both are names after `fold_name`. A recording is listed with its suffix and without.
        self._recording_spellings: dict[str, set[str]] = defaultdict(set)
        self._by_base: dict[str, list[SidecarName]] = defaultdict(list)

        names = sorted(names)
        sidecar_names = [name for name in names if name.lower().endswith(_ALL_SUFFIXES)]
        if not sidecar_names:
            return
        for name in names:
            if name.lower().endswith(MEDIA_SUFFIXES):
                for base in (name, posixpath.splitext(name)[0]):
                    self._recording_spellings[fold_name(base)].add(_spelling(base))
        for name in sidecar_names:
            for sidecar in _possible_parses(folder, name):
                self._by_base[fold_name(sidecar.base)].append(sidecar)
                # `talk.en.srt` is the English subtitles of `talk`, unless there is a recording named `talk.en`.
                if fold_name(sidecar.base) in self._recording_spellings:
                    break

    def find_all(self, recording_name: str, kind: SidecarKind) -> list[SidecarName]:
        """Return the sidecars of one kind that belong to the recording with this name."""
        found: dict[str, SidecarName] = {}
        for base in (recording_name, posixpath.splitext(recording_name)[0]):
            other_spellings = self._recording_spellings.get(fold_name(base), set()) - {_spelling(base)}
            for sidecar in self._by_base.get(fold_name(base), []):
                has_other_case = _spelling(sidecar.base) != _spelling(base)
                if sidecar.uri.lower().endswith(kind.suffixes) and not (has_other_case and other_spellings):
                    matched = sidecar._replace(has_other_case=has_other_case, lacks_audio_suffix=base != recording_name)
                    found.setdefault(sidecar.uri, matched)
        return list(found.values())


def index_by_folder(uris: Iterable[str]) -> dict[str, SidecarIndex]:
    """Return an index of each folder that these files are in, by the folder's URI."""
    names_by_folder = defaultdict(list)
    for uri in uris:
        folder, name = posixpath.split(uri)
        names_by_folder[folder].append(name)
    return {folder: SidecarIndex(folder, names) for folder, names in names_by_folder.items()}


def choose_sidecar(sidecars: list[SidecarName], kind: SidecarKind, language: str | None) -> SidecarName | None:
    """Return the best of a recording's sidecars, or None if the wanted `language` rules them all out.

    If `language` is given, a file in that language wins over a file with no language in its name. If it is None, the
    file with no language wins, and BadInput is raised if the best files are in several languages.
    """
    sidecars = [sidecar for sidecar in sidecars if not sidecar.is_ruled_out_by(language)]
    if not sidecars:
        return None

    def rank(sidecar: SidecarName) -> tuple[bool, ...]:
        """Return the flaws of a sidecar, with the worst first."""
        is_partial = any(flag in _PARTIAL_FLAGS for flag in sidecar.flags)
        lacks_wanted_language = bool(language and not sidecar.language)
        has_unasked_language = bool(sidecar.language and not language)
        is_styled = sidecar.uri.lower().endswith(_STYLED_SUFFIXES)
        name_flaws = sidecar.has_other_case, sidecar.lacks_audio_suffix
        return is_partial, lacks_wanted_language, *name_flaws, is_styled, has_unasked_language

    best_rank = min(map(rank, sidecars))
    best = [sidecar for sidecar in sidecars if rank(sidecar) == best_rank]
    tags = sorted({sidecar.language for sidecar in best if sidecar.language})
    if len({_base_language(tag) for tag in tags}) > 1:
        advice = kind.language_advice.format(tags[0])
        raise BadInput(kind.reason, f"it has {kind.plural} in several languages ({', '.join(tags)}). {advice}")

    def tie_break(sidecar: SidecarName) -> tuple[str, int, int]:
        suffix = posixpath.splitext(sidecar.uri)[1].lower()
        return sidecar.language or "", len(sidecar.flags), kind.suffixes.index(suffix)

    return min(best, key=tie_break)


def _possible_parses(folder: str, name: str) -> Iterator[SidecarName]:
    """Yield each way to parse a sidecar's name: first with no tags, and then with one more tag each time."""
    base = posixpath.splitext(name)[0]
    language = None
    flags: tuple[str, ...] = ()
    while base:
        yield SidecarName(f"{folder}/{name}", base, language, flags)
        base, _, tag = base.rpartition(".")
        tag = tag.lower()
        if tag in _FLAGS:
            flags += (tag,)
        elif _LANGUAGE_TAG.fullmatch(tag) and language in (None, _HINDI_OR_HEARING_IMPAIRED):
            flags += (language,) if language else ()
            language = _standard_language(tag)
        else:
            return


def _spelling(name: str) -> str:
    """Return a form of a name that keeps its case, but not the Unicode form of its accents or spaces around it."""
    return unicodedata.normalize("NFC", name).strip()


def _base_language(tag: str) -> str:
    """Return a standard language tag without its region: `en-us` gives `en`."""
    return tag.partition("-")[0]


def _standard_language(tag: str) -> str:
    """Return a language tag in one spelling: `eng` gives `en`, and `en_US` gives `en-us`."""
    tag = tag.lower().replace("_", "-")
    if not _LANGUAGE_TAG.fullmatch(tag):
        return tag
    base, dash, region = tag.partition("-")
    return _base_language(standardize_tag(base)) + dash + region
