"""Find the sidecar files that a run does not use, so that its summary can name them.

A sidecar is a file beside a recording that says something about it, such as its subtitles. A recording's *location* is
its path, and its cell if it is inside an archive. Each function yields `(message, the file's URI)` for every such file.
"""

import posixpath
from collections.abc import Collection, Iterable, Iterator

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.ingest.file_tree import FileTree
from audiotok.ingest.sidecar_names import SPEAKER_TURNS, SUBTITLES, TEXT, SidecarKind, index_by_folder
from audiotok.ingest.sidecars import SidecarFinder
from audiotok.ingest.transcript_files import is_documentation
from audiotok.recipe.source_settings import CutSettings, Source

Location = tuple[str, str | None]

_UNUSED_TEXT = "Text files that are not used (to take the captions from them, set `cut: {text: true}`)"
_SUBTITLES_WITHOUT_CUT = "Subtitle files that are not used (to cut by them, set `cut: {}`)"
_OUTRANKED_SUBTITLES = "Subtitle files that are not used, because their recording has another"
_UNMATCHED_SUBTITLES = "Subtitle files that match no recording"
_UNUSED_TURNS = "RTTM files that are not used (to cut at their turns, set `cut: {speakers: true}`)"
_OUTRANKED_TURNS = "RTTM files that are not used, because their recording has another"
_UNMATCHED_TURNS = "RTTM files that match no recording"
_UNMATCHED_TEXT = "Text files that match no recording"


def unused_beside_recordings(
    finder: SidecarFinder, recordings: Iterable[Location], cut: CutSettings | None, used_uris: Collection[str] = ()
) -> Iterator[tuple[str, str]]:
    """Yield the unused sidecars of recordings that are cut or, if `cut` is None, divided into windows.

    A sidecar is used if it is in `used_uris`. Subtitles that the recipe's `subtitles` key rules out get no warning.
    """
    for path, cell in recordings:
        for text in finder.find_all(path, cell, TEXT):
            if text.uri not in used_uris:
                yield _UNUSED_TEXT, text.uri
        for turns in finder.find_all(path, cell, SPEAKER_TURNS):
            if turns.uri not in used_uris:
                yield _OUTRANKED_TURNS if cut and cut.speakers else _UNUSED_TURNS, turns.uri
        for subtitles in finder.find_all(path, cell, SUBTITLES):
            if not cut:
                yield _SUBTITLES_WITHOUT_CUT, subtitles.uri
            elif (
                cut.subtitles
                and subtitles.uri not in used_uris
                and not subtitles.is_ruled_out_by(cut.subtitle_language)
            ):
                yield _OUTRANKED_SUBTITLES, subtitles.uri


def unused_in_tree(tree: FileTree, source: Source) -> Iterator[tuple[str, str]]:
    """Yield the unused sidecars of a source that has no table, except those that `unused_beside_recordings` yields.

    If the source is a glob pattern, the sidecars of the recordings that it leaves out do not count.
    """
    if not source.cut_by and not any(uri.lower().endswith(SUBTITLES.suffixes) for uri in tree.all_files):
        return  # This is the fast path for a folder of millions of clips.
    folders = {posixpath.dirname(uri) for uri in tree.selected_files}
    nearby_files = [uri for uri in tree.all_files if posixpath.dirname(uri) in folders]
    subtitle_files = {uri for uri in nearby_files if uri.lower().endswith(SUBTITLES.suffixes)}
    indexes = index_by_folder(nearby_files)
    recordings = {uri for uri in nearby_files if uri.lower().endswith(MEDIA_SUFFIXES)}

    def sidecars_of(recording_uris: set[str], kind: SidecarKind) -> set[str]:
        folders_and_names = map(posixpath.split, recording_uris)
        return {found.uri for folder, name in folders_and_names for found in indexes[folder].find_all(name, kind)}

    unmatched_subtitles = subtitle_files - sidecars_of(recordings, SUBTITLES)
    if not source.cut_by:
        for uri in unmatched_subtitles | sidecars_of(recordings & tree.selected_files, SUBTITLES):
            yield _SUBTITLES_WITHOUT_CUT, uri
        return
    if not source.cut or source.cut.subtitles:
        for uri in unmatched_subtitles:
            yield _UNMATCHED_SUBTITLES, uri
    text_files = {uri for uri in nearby_files if uri.lower().endswith(TEXT.suffixes)}
    for uri in text_files - sidecars_of(recordings, TEXT):
        if not is_documentation(uri):
            yield _UNMATCHED_TEXT, uri
    rttm_files = {uri for uri in nearby_files if uri.lower().endswith(SPEAKER_TURNS.suffixes)}
    for uri in rttm_files - sidecars_of(recordings, SPEAKER_TURNS):
        yield _UNMATCHED_TURNS, uri
