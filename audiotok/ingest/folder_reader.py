"""Read a source that has no table: a folder, an archive or a glob pattern of audio files.

Each audio file becomes one record. Its caption comes from a transcript file nearby, or from its own path if the source
has a `pattern`. Its speaker and split may come from the names of its folders.

Terms:

    source      the settings for one input in the user's recipe (YAML file)
    record      one audio file's location, captions, speaker and split, or the reason why it is rejected
    chunk       some of the files, with a function that reads their records. Each chunk's records are cached, and
                are read again only when its `cache_inputs` change.
    role        a kind of information, such as "captions" or "speaker". `roles` tells the user where each came from.
    list file   a transcript file with one line for each of many clips. A line's first word is its `key`.
    stat        a file's size and its etag, which is a string that changes when the file does
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import AudiotokError, BadInput
from audiotok.ingest.cells import Header, TableKind, malformed_row
from audiotok.ingest.clip_layout import ClipLayout
from audiotok.ingest.file_tree import FileTree
from audiotok.ingest.line_blocks import split_into_blocks
from audiotok.ingest.record import Record
from audiotok.ingest.sidecar_names import SPEAKER_TURNS, SUBTITLES, TEXT
from audiotok.ingest.source_reader import SourceChunk, SourceReader
from audiotok.ingest.split_names import infer_splits
from audiotok.ingest.table_files import guess_table
from audiotok.ingest.transcript_files import TRANSCRIPT_SUFFIXES, TranscriptFinder, TranscriptRef
from audiotok.ingest.transcript_loader import TranscriptLoader
from audiotok.ingest.unused_sidecars import unused_in_tree
from audiotok.io import files
from audiotok.io.counted_warnings import count_warnings, format_warnings
from audiotok.io.json_text import to_json
from audiotok.recipe.source_settings import Source


class FolderReader(SourceReader):
    """A reader of the audio files in a folder. It lists them once, when it is created, and ignores later changes."""

    def __init__(self, name: str, source: Source) -> None:
        """List the audio files, and find their transcripts and splits. Raise AudiotokError if there is no audio."""
        assert source.audio
        super().__init__(name)
        self.listed_at = time.time()
        self.columns = list(source.constants)
        self._source = source
        self._tree = FileTree(source.audio)
        self._audio_uris = sorted(uri for uri in self._tree.selected_files if uri.lower().endswith(MEDIA_SUFFIXES))

        ignored_files = self._list_ignored_files()
        likely_table = guess_table([self._tree.relative(uri) for uri in ignored_files])
        if not self._audio_uris:
            raise self._no_audio_error(likely_table)
        self.roles = {"layout": f"a tree of {len(self._audio_uris):,} audio files"}

        # Both are keyed by the audio file's URI. `_all_transcripts` also covers audio that the source's glob leaves
        # out. `_transcripts` covers only the selected audio, and adds the stat of each transcript file.
        self._all_transcripts: dict[str, TranscriptRef] = {}
        self._transcripts: dict[str, tuple[TranscriptRef, files.FileStat]] = {}
        self._transcript_loader = TranscriptLoader(self._tree, source.encoding)
        if not source.cut_by:  # A transcript of a whole recording would not fit the clips that are cut from it.
            self._find_transcripts()

        self._split_by_uri = {} if source.split else self._infer_splits()
        self._pattern_layout = self._build_pattern_layout() if source.pattern else None
        self._add_notes(ignored_files, likely_table)

    def _list_ignored_files(self) -> list[str]:
        """Return the files that are not audio, transcripts or sidecars. Those kinds have warnings of their own."""
        text_suffixes = (*TEXT.suffixes, *SPEAKER_TURNS.suffixes) if self._source.cut_by else TRANSCRIPT_SUFFIXES
        known_suffixes = (*text_suffixes, *SUBTITLES.suffixes)
        other_files = self._tree.selected_files.difference(self._audio_uris)
        return sorted(uri for uri in other_files if not uri.lower().endswith(known_suffixes))

    def _no_audio_error(self, likely_table: str | None) -> AudiotokError:
        """Return the error for a source with no audio files. It mentions any unreadable folder or likely table."""
        message = f"There are no audio files at {self._source.audio}."
        if self._tree.listing_errors:
            uri, error = next(iter(self._tree.listing_errors.items()))
            message += f" {uri}: {error.detail}."
        if likely_table:
            message += f" Try {likely_table} as `table`."
        return AudiotokError(message)

    def _find_transcripts(self) -> None:
        """Fill `_all_transcripts` and `_transcripts` by matching file names, and report the matches to the user.

        No transcript is opened yet.
        """
        finder = TranscriptFinder(self._tree.root, self._tree.all_files)
        for uri in self._tree.all_files:
            transcript = finder.find(uri) if uri.lower().endswith(MEDIA_SUFFIXES) else None
            if transcript:
                self._all_transcripts[uri] = transcript

        stat_by_uri: dict[str, files.FileStat] = {}  # Many clips may share one transcript file.
        for audio_uri in self._audio_uris:
            if transcript := self._all_transcripts.get(audio_uri):
                with suppress(FileNotFoundError):  # It was deleted after the folder was listed.
                    if transcript.uri not in stat_by_uri:
                        stat_by_uri[transcript.uri] = self._tree.stat(transcript.uri)
                    self._transcripts[audio_uri] = transcript, stat_by_uri[transcript.uri]

        self._report_transcripts(finder.unused_files(self._all_transcripts.values()))

    def _report_transcripts(self, unused_files: list[str]) -> None:
        """Describe the transcripts and speakers in `roles`, and add messages about files that had no match.

        `unused_files` are the transcript files that match no audio file.
        """
        transcripts = [transcript for transcript, _ in self._transcripts.values()]
        if transcripts:
            clips_by_layout = Counter(transcript.layout for transcript in transcripts)
            counts = [f"{layout} ({count:,})" for layout, count in clips_by_layout.most_common()]
            self.roles["captions"] = ", ".join(counts)

        speakers = {transcript.speaker for transcript in transcripts if transcript.speaker is not None}
        if speakers:
            self.roles["speaker"] = f"paths ({len(speakers):,}, such as {min(speakers)})"

        if unused_files:
            self.warnings.append(
                f"{self.name}: transcript files that match no clip: {len(unused_files):,}, such as {unused_files[0]}."
            )
        unmatched = [uri for uri in self._audio_uris if uri not in self._transcripts]
        if transcripts and unmatched:
            self.notes.append(f"{self.name}: clips with no transcript: {len(unmatched):,}, such as {unmatched[0]}.")

    def _infer_splits(self) -> dict[str, str]:
        """Return the split by audio URI if folders have names such as train/ and test/, and note that in `roles`."""
        splits = infer_splits([self._tree.relative(uri) for uri in self._audio_uris])
        if not splits:
            return {}
        self.roles["split"] = f"folders ({', '.join(dict.fromkeys(splits))})"
        return dict(zip(self._audio_uris, splits, strict=True))

    def _build_pattern_layout(self) -> ClipLayout:
        """Return a layout that treats the fields of the source's `pattern` as the columns of a table.

        For example, `{speaker}/{text}.wav` gives a speaker column and a caption column. This also adds the fields to
        the reader's `columns`, `aliases`, `roles` and `notes`, which describe the source to the user and to later
        steps.
        """
        header = Header(f"The pattern of {self.name}", ["file_name"], kind=TableKind.PATHS)
        layout = ClipLayout(header, self._source)
        if layout.text_columns and self._source.cut_by:
            raise AudiotokError(f"{header.table} gives captions, which would not fit the clips that are cut from it.")
        self.columns += layout.extra_columns
        self.aliases = layout.aliases
        self.notes += header.notes
        for role, field in layout.roles().items():
            if role != "audio":
                self.roles[role] = f"the pattern's {field}"
        return layout

    def _add_notes(self, ignored_files: list[str], likely_table: str | None) -> None:
        """Tell the user what was guessed from paths, and what was skipped."""
        name = self.name
        if "speaker" in self.roles or "split" in self.roles:
            self.notes.append(f"{name}: {self.describe_roles()}")
        if likely_table and "captions" not in self.roles and not self._source.cut_by:
            self.warnings.append(
                f"{name}: its clips have no captions. If {likely_table} holds them, give that as `table`."
            )
        self.warnings += format_warnings(count_warnings(unused_in_tree(self._tree, self._source)))
        if ignored_files:
            self.notes.append(
                f"{name}: passed over {len(ignored_files)} files not named as audio, such as {ignored_files[0]}."
            )
        if links := self._tree.skipped_links:
            self.notes.append(
                f"{name}: passed over {len(links)} links to folders that it reads anyway, such as {links[0]}."
            )

    def chunks(self) -> list[SourceChunk]:
        """Return a chunk for each block of about 10,000 audio files.

        One more chunk follows if there are list files or folders that could not be listed. It reports the problems that
        belong to no audio file: those folders, and the lines of list files that match no clip.
        """
        settings = to_json(self._source.model_dump())
        chunks = []
        for audio_uris in split_into_blocks(self._audio_uris):
            file_inputs = [self._cache_inputs(uri) for uri in audio_uris]
            chunks.append(SourceChunk((settings, file_inputs), partial(self._records, audio_uris)))

        # Only a transcript in a list file has a `key`.
        list_files = sorted(
            {(transcript.uri, stat) for transcript, stat in self._transcripts.values() if transcript.key}
        )
        if self._tree.listing_errors or list_files:
            transcribed_audio = sorted(self._all_transcripts) if list_files else None
            cache_inputs = (settings, to_json(self._tree.listing_errors), list_files, transcribed_audio)
            chunks.append(SourceChunk(cache_inputs, partial(self._problem_records, list_files)))
        return chunks

    def _cache_inputs(self, uri: str) -> object:
        """Return a JSON value of everything, besides the source's settings, that one file's record depends on."""
        place_in_archive = None
        if archive := self._tree.archives.get(uri):
            member = archive.members[uri]
            place_in_archive = (member.cell, str(member.error))
        return uri, self._transcripts.get(uri), self._split_by_uri.get(uri), place_in_archive

    def _records(self, audio_uris: list[str]) -> Iterator[Record]:
        """Yield one record for each audio file. A file that cannot be used gives a record with a reject reason."""
        source = self._source
        extras = to_json(source.constants)
        default_speaker = source.speaker
        for uri in audio_uris:
            self.rows_read += 1
            record = Record(
                self.rows_read,
                audio=self._display_path(uri),
                channel=source.channel,
                window_s=source.window_seconds,
                speaker=default_speaker,
                split=source.split or self._split_by_uri.get(uri),
                extras=extras,
            )
            try:
                if not uri.endswith(record.audio):  # They differ only if `_display_path` escaped bytes.
                    raise malformed_row("the file's name is not UTF-8: rename it")
                if archive := self._tree.archives.get(uri):
                    record.cell = archive.cell_of(uri)
                    record.uri = archive.uri
                else:
                    record.uri = uri
                if uri in self._transcripts:
                    transcript, file_stat = self._transcripts[uri]
                    record.captions = self._transcript_loader.read_captions(transcript, file_stat)
                    record.captioned = True
                    record.speaker = default_speaker or transcript.speaker
                if source.is_split_by_speaker:
                    record.group_name = record.speaker
                if self._pattern_layout:
                    self._pattern_layout.fill_record(record, {})
            except BadInput as error:
                record.reject(error)
            yield record

    def _problem_records(self, list_files: list[tuple[str, files.FileStat]]) -> Iterator[Record]:
        """Yield a rejected record for each folder or archive that could not be listed, and warn of unused lines."""
        if list_files:
            self._warn_of_unused_lines(list_files)
        for uri, error in self._tree.listing_errors.items():
            self.rows_read += 1
            yield Record(self.rows_read, audio=self._display_path(uri)).reject(error)

    def _warn_of_unused_lines(self, list_files: list[tuple[str, files.FileStat]]) -> None:
        """Add a warning if the transcript files, which have one line for each clip, have lines that match no clip."""
        used_keys_by_file = defaultdict(set)
        for transcript in self._all_transcripts.values():
            used_keys_by_file[transcript.uri].add(transcript.key)

        unused_lines = []
        for uri, file_stat in list_files:
            text_by_key = self._transcript_loader.read_list(uri, file_stat)
            if isinstance(text_by_key, dict):  # A damaged file gives an error, which has rejected its clips already.
                unused_lines += [(key, uri) for key in text_by_key if key not in used_keys_by_file[uri]]

        if unused_lines:
            key, uri = unused_lines[0]
            self.read_warnings.append(
                f"{self.name}: transcripts that match no clip: {len(unused_lines):,}, such as {key} in {uri}."
            )

    def _display_path(self, uri: str) -> str:
        """Return a file's path relative to the source's folder, with any bytes that are not UTF-8 escaped."""
        return os.fsencode(self._tree.relative(uri)).decode(errors="backslashreplace")
