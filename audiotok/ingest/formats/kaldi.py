"""Read a Kaldi data folder as a table with one row for each utterance.

The folder holds text files whose lines are a key and a value. They are loaded into memory and joined by key:

    wav.scp     recording id -> path, or a shell command that ends in "|"
    segments    utterance id -> recording id, start, end and perhaps a channel
    text        utterance id -> transcript
    utt2spk     utterance id -> speaker
    utt2lang    utterance id -> language

Only wav.scp is required. If there is no segments file, each recording is one utterance.

A row is a dict from column name to cell, and a `BadInput` takes the place of a row that is malformed. An etag is a
string that changes when a file does.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager

from audiotok.errors import BadInput
from audiotok.ingest import archive_paths
from audiotok.ingest.cells import Row, TableKind, malformed_row
from audiotok.ingest.formats.row_stream import ReadOptions, Rows, RowStream
from audiotok.ingest.formats.shell_commands import parse_decode_command
from audiotok.ingest.formats.text_files import read_keyed_lines
from audiotok.io import files
from audiotok.io.user_values import parse_number, short_repr

WAV_SCP = "wav.scp"
_COLUMN_BY_FILE = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}
_END_OF_RECORDING = -1  # as the end time of a segment

KaldiList = dict[str, str | BadInput]  # one file's values by key, with an error for a key that has conflicting lines


def stat_kaldi_folder(uri: str) -> files.FileStat:
    """Return a size of 0 and an etag that changes when any Kaldi file beside the wav.scp at `uri` changes."""
    stats = {name: archive_paths.stat_path(path) for name, path in _find_kaldi_files(uri).items()}
    return 0, str(stats)


@contextmanager
def open_kaldi(uri: str, options: ReadOptions) -> Iterator[RowStream]:
    """Open the Kaldi folder whose wav.scp is at `uri` as a stream of rows."""
    lists_by_file = {
        file_name: read_keyed_lines(path, options.encoding) for file_name, path in _find_kaldi_files(uri).items()
    }
    optional_columns = [column for file_name, column in _COLUMN_BY_FILE.items() if file_name in lists_by_file]
    column_names = ["id", "audio", "start", "end", "channel", *optional_columns]
    yield RowStream(column_names, _join_lists(lists_by_file), kind=TableKind.KALDI)


def _find_kaldi_files(wav_scp_uri: str) -> dict[str, str]:
    """Return the path of each Kaldi file that exists in the folder, by file name."""
    folder = posixpath.dirname(wav_scp_uri)
    paths = {name: f"{folder}/{name}" for name in (WAV_SCP, "segments", *_COLUMN_BY_FILE)}
    return {name: path for name, path in paths.items() if archive_paths.path_kind(path) == "file"}


def _join_lists(lists_by_file: dict[str, KaldiList]) -> Rows:
    """Yield a row for each utterance, or a BadInput if it is malformed or has a transcript but no audio."""
    utterance_file = "segments" if "segments" in lists_by_file else WAV_SCP
    utterances = lists_by_file[utterance_file]
    transcripts = lists_by_file.get("text", {})
    for utterance_id in utterances | transcripts:  # the ids that are in either file
        try:
            if utterance_id not in utterances:
                raise BadInput("missing_audio", f"it is in text, but not in {utterance_file}")
            row = {"id": utterance_id, **_audio_cells(lists_by_file, utterance_id)}
            for file_name, column in _COLUMN_BY_FILE.items():
                if file_name in lists_by_file:
                    row[column] = _value_or_raise(lists_by_file[file_name].get(utterance_id, ""))
            yield row
        except BadInput as error:
            yield BadInput(error.reason, f"{utterance_id}: {error.detail}")


def _audio_cells(lists_by_file: dict[str, KaldiList], utterance_id: str) -> Row:
    """Return the audio, start, end and channel cells of one utterance.

    The times and the channel come from the segments file, if there is one, and the path comes from wav.scp. If wav.scp
    has a command, the path and any channel are taken from it. Raise BadInput if the audio cannot be read.
    """
    recording_id = utterance_id
    start = end = None
    channel: str | int | None = None
    if "segments" in lists_by_file:
        fields = _value_or_raise(lists_by_file["segments"][utterance_id]).split()
        if len(fields) not in (3, 4):
            raise malformed_row(f"a segment is a recording, a start and an end, not {short_repr(' '.join(fields))}")
        recording_id, start, end = fields[:3]
        channel = fields[3] if len(fields) == 4 else None
        if parse_number(end) == _END_OF_RECORDING:
            end = None

    if recording_id not in lists_by_file[WAV_SCP]:
        raise BadInput("missing_audio", f"its recording {recording_id} is not in {WAV_SCP}")
    path = _value_or_raise(lists_by_file[WAV_SCP][recording_id])
    if path.endswith("|"):
        path, command_channel = parse_decode_command(path[:-1])
        if command_channel is not None:
            channel = command_channel
    elif re.search(r"\.ark:\d+$", path):  # a byte offset in an archive, such as audio.ark:1234
        raise BadInput("missing_audio", f"{path} lies in a Kaldi archive, which is not read")
    return {"audio": path, "start": start, "end": end, "channel": channel}


def _value_or_raise(value: str | BadInput) -> str:
    if isinstance(value, BadInput):
        raise value
    return value
