"""Find the subtitle file that belongs to a recording, in the same folder or the same archive.

The subtitles of `talk.mp3` may be named `talk.srt` or `talk.mp3.srt`, and may have a language, as in `talk.en-US.srt`.
A *cell* is a string that says where a file is inside an archive or a table.

A *member* is a file inside an archive. A *stem* is a file's name without its suffix. `fold_name` normalizes a name, so
that case and Unicode form do not matter. Each `by_language` dict maps a language tag to a subtitle file's name.
"""

import posixpath
import re
from collections import defaultdict
from typing import NamedTuple

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import BadInput
from audiotok.ingest import archive_paths
from audiotok.ingest.cells import SUBTITLE_SUFFIXES
from audiotok.io import archives, files

_LANGUAGE_TAG = re.compile(r"[a-z]{2,3}(?:[-_][a-z0-9]+)*")  # Such as "en", "en-us" or "zh_hans".
_NO_LANGUAGE = ""
_SUBTITLE_SUFFIX_LENGTH = len(".srt")  # The same for every subtitle format.


class SubtitleFile(NamedTuple):
    """The location of a subtitle file."""

    name: str  # The file's name without its folder, for messages.
    path: str  # The URI of the file, or of the archive that it is in.
    cell: str | None  # Where the file is in that archive, or None for a file of its own.
    stat: files.FileStat  # The size and etag of `path`.


def _base_language(tag: str) -> str:
    """Return a language tag without its region: `en-us` gives `en`."""
    return re.split("[-_]", tag)[0]


class _SubtitleIndex:
    """An index of the subtitle files among the names in one folder or archive. It ignores the case of names."""

    def __init__(self, names: list[str]) -> None:
        """Index each subtitle file among `names` under the name of each recording that it could belong to."""
        # {a recording's name, with or without its suffix: {language: the subtitle file's name}}
        self._by_recording: dict[str, dict[str, str]] = defaultdict(dict)

        recording_stems = set()
        for name in names:
            if name.lower().endswith(MEDIA_SUFFIXES):
                recording_stems.add(archive_paths.fold_name(posixpath.splitext(name)[0]))

        subtitle_names = [name for name in names if name.lower().endswith(SUBTITLE_SUFFIXES)]
        for name in sorted(subtitle_names, key=str.lower):
            stem = archive_paths.fold_name(name[:-_SUBTITLE_SUFFIX_LENGTH])
            self._by_recording[stem].setdefault(_NO_LANGUAGE, name)
            # `talk.en.srt` is the English subtitles of `talk`, unless there is a recording named `talk.en`.
            stem_without_language, _, language = stem.rpartition(".")
            if stem not in recording_stems and _LANGUAGE_TAG.fullmatch(language):
                self._by_recording[stem_without_language].setdefault(language, name)

    def find(self, recording_name: str, language: str | bool) -> str | None:
        """Return the name of a recording's subtitle file, or None. `language` is a language tag, or True for any."""
        full_name = archive_paths.fold_name(recording_name)
        stem = posixpath.splitext(full_name)[0]
        by_language = self._by_recording.get(full_name) or self._by_recording.get(stem, {})
        if isinstance(language, str):
            return _choose_by_language(by_language, language.lower())
        return _choose_any_language(by_language)


def _choose_by_language(by_language: dict[str, str], language: str) -> str | None:
    """Return the file in this language, or else in a regional variant of it, or else the file with no language."""
    if language in by_language:
        return by_language[language]
    for tag in sorted(by_language):
        if _base_language(tag) == language:
            return by_language[tag]
    return by_language.get(_NO_LANGUAGE)


def _choose_any_language(by_language: dict[str, str]) -> str | None:
    """Return the file with no language, or else a file in the only language. Raise BadInput if there are several."""
    if not by_language:
        return None
    if _NO_LANGUAGE in by_language:
        return by_language[_NO_LANGUAGE]
    tags = sorted(by_language)
    if len({_base_language(tag) for tag in tags}) > 1:
        raise BadInput(
            "bad_subtitles",
            f"it has subtitles in several languages ({', '.join(tags)}). "
            f"Name the spoken one, as in `cut: {{subtitles: {tags[0]}}}`.",
        )
    return by_language[tags[0]]


class SubtitleFinder:
    """A finder of the subtitle files of many recordings, which lists each folder and archive only once."""

    def __init__(self) -> None:
        self._indexes: dict[str, _SubtitleIndex] = {}  # By the URI of the folder or archive.
        self._member_names: dict[str, dict[str, str]] = {}  # {an archive's URI: {cell: the member's name}}

    def find(self, path: str, cell: str | None, language: str | bool) -> SubtitleFile | None:
        """Return the subtitle file of the recording at `path` and `cell`, or None if it has none.

        `language` is the recipe's `cut.subtitles`: a language tag, True for any language, or False for no subtitles.
        No subtitles are looked for if the recording is inside a table or a gzipped tar.
        """
        if not language:
            return None
        if cell:
            if archives.is_compressed_tar(path) or not archives.is_archive(path):
                return None
            if archive := archive_paths.find_archive(path):
                return self._find_in_archive(archive, path, cell, language)
        return self._find_in_folder(path, language)

    def _find_in_archive(
        self, archive: archive_paths.Archive, path: str, cell: str, language: str | bool
    ) -> SubtitleFile | None:
        """Return the subtitle file for the member at `cell`, or None. The archive is indexed on first use."""
        if path not in self._member_names:
            self._member_names[path] = {member.cell: name for name, member in archive.members.items()}
            self._indexes[path] = _SubtitleIndex(list(archive.members))
        recording_name = self._member_names[path].get(cell, "")
        subtitle_name = self._indexes[path].find(recording_name, language)
        if not subtitle_name:
            return None
        return SubtitleFile(posixpath.basename(subtitle_name), path, archive.cell_of(subtitle_name), archive.stamp)

    def _find_in_folder(self, path: str, language: str | bool) -> SubtitleFile | None:
        """Return the subtitle file beside the recording at `path`, or None. Raise BadInput if it is a broken link."""
        folder, recording_name = posixpath.split(path)
        if folder not in self._indexes:
            self._indexes[folder] = _SubtitleIndex(files.list_names(folder))
        subtitle_name = self._indexes[folder].find(recording_name, language)
        if not subtitle_name:
            return None
        subtitle_path = f"{folder}/{subtitle_name}"
        try:
            return SubtitleFile(subtitle_name, subtitle_path, None, files.stat(subtitle_path))
        except FileNotFoundError:
            raise BadInput("bad_subtitles", f"{subtitle_name} is a link to nothing") from None
