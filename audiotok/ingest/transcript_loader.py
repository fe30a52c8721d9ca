"""Read the captions of a folder's audio files from their transcript files.

A transcript file holds either the text of one clip, or a list with a key and a text for each of many clips. The key
is the first word of a line, and is the name of the clip's file without its suffix. A `file_stat` is a file's size and
its etag, which is a string that changes when the file does.
"""

from audiotok.errors import BadInput, DamagedFile
from audiotok.ingest.cells import MAX_CELL_CHARACTERS, malformed_row
from audiotok.ingest.file_tree import FileTree
from audiotok.ingest.formats.text_files import open_text, read_keyed_lines
from audiotok.ingest.transcript_files import TranscriptRef
from audiotok.io import files

_CACHED_LISTS = 2  # Clips are read in the order of their paths, so those that share a list come together.

# A list's texts by key, with an error for a key that has conflicting lines. Or one error, if the whole file is damaged.
_ListOrError = dict[str, str | BadInput] | BadInput


class TranscriptLoader:
    """A loader for the transcripts in one file tree.

    Each method takes the `file_stat` that the file had when it was listed, and raises an error if it has changed since.
    """

    def __init__(self, tree: FileTree, encoding: str) -> None:
        self._tree = tree
        self._encoding = encoding
        # This is a least-recently-used cache, oldest first. `functools.lru_cache` would make the loader unpicklable.
        self._recent_lists: dict[tuple[str, files.FileStat], _ListOrError] = {}

    def read_captions(self, transcript: TranscriptRef, file_stat: files.FileStat) -> list[str]:
        """Return a list of the clip's one caption, or an empty list if it is blank. Raise BadInput if unreadable."""
        if transcript.key:
            text_by_key = self.read_list(transcript.uri, file_stat)
            if isinstance(text_by_key, BadInput):
                raise text_by_key
            caption = text_by_key.get(transcript.key, "")
        else:
            caption = self._read_whole_file(transcript.uri, file_stat)

        if isinstance(caption, BadInput):
            raise caption
        if len(caption) > MAX_CELL_CHARACTERS:
            raise malformed_row(f"{transcript.uri} is past the limit of {MAX_CELL_CHARACTERS:,} characters")
        return [caption.strip()] if caption.strip() else []

    def read_list(self, uri: str, file_stat: files.FileStat) -> _ListOrError:
        """Return the texts by key of a file with one line for each clip, or a BadInput if the file is damaged."""
        cache_key = (uri, file_stat)
        # Removing the entry and adding it again moves it to the end, as the most recently used.
        text_by_key = self._recent_lists.pop(cache_key, None)
        if text_by_key is None:
            text_by_key = self._parse_list(uri, file_stat)
        self._recent_lists[cache_key] = text_by_key
        if len(self._recent_lists) > _CACHED_LISTS:
            oldest_cache_key = next(iter(self._recent_lists))
            del self._recent_lists[oldest_cache_key]
        return text_by_key

    def _parse_list(self, uri: str, file_stat: files.FileStat) -> _ListOrError:
        """Read a list's texts by key, or return a BadInput if it is damaged. Raise an error if the file has changed."""
        try:
            return read_keyed_lines(uri, self._encoding, file_stat)
        except DamagedFile as error:
            return malformed_row(str(error))
        finally:
            self._check_unchanged(uri, file_stat)

    def _read_whole_file(self, uri: str, file_stat: files.FileStat) -> str | BadInput:
        """Return a file's text, up to one character past the limit, or a BadInput if the file is damaged."""
        try:
            with open_text(uri, self._encoding, file_stat) as text:
                return text.read(MAX_CELL_CHARACTERS + 1)
        except DamagedFile as error:
            return malformed_row(str(error))
        finally:
            self._check_unchanged(uri, file_stat)

    def _check_unchanged(self, uri: str, file_stat: files.FileStat) -> None:
        """Raise an error if a local file, or the archive that holds it, no longer has the given size and etag."""
        if files.is_remote(uri):  # A remote file is checked while it is downloaded.
            return
        archive = self._tree.archives.get(uri)
        files.check_unchanged(archive.uri if archive else uri, file_stat)
