"""A Kaldi data folder, as a row for each utterance. Its lists are joined in memory."""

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
_COLUMNS = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}

KaldiList = dict[str, str | BadInput]


def _lists(uri: str) -> dict[str, str]:
    folder = posixpath.dirname(uri)
    return {
        it: path
        for it in (WAV_SCP, "segments", *_COLUMNS)
        if archive_paths.path_kind(path := f"{folder}/{it}") == "file"
    }


def stat_kaldi_folder(uri: str) -> files.FileStat:
    return 0, str({name: archive_paths.stat_path(path) for name, path in _lists(uri).items()})


@contextmanager
def open_kaldi(uri: str, hints: ReadOptions) -> Iterator[RowStream]:
    lists = {name: read_keyed_lines(path, hints.encoding) for name, path in _lists(uri).items()}
    names = ["id", "audio", "start", "end", "channel", *(column for name, column in _COLUMNS.items() if name in lists)]
    yield RowStream(names, _rows(lists), kind=TableKind.KALDI)


def _rows(lists: dict[str, KaldiList]) -> Rows:
    utterances = "segments" if "segments" in lists else WAV_SCP
    for key in lists[utterances] | lists.get("text", {}):
        try:
            if key not in lists[utterances]:
                raise BadInput("missing_audio", f"it is in text, but not in {utterances}")
            cells = {column: lists[name].get(key, "") for name, column in _COLUMNS.items() if name in lists}
            yield {"id": key, **_audio(lists, key), **{column: _sound(it) for column, it in cells.items()}}
        except BadInput as fault:
            yield BadInput(fault.reason, f"{key}: {fault.detail}")


def _sound(entry: str | BadInput) -> str:
    if isinstance(entry, BadInput):
        raise entry
    return entry


def _audio(lists: dict[str, KaldiList], key: str) -> Row:
    start = end = channel = None
    if "segments" in lists:
        if len(cells := _sound(lists["segments"][key]).split()) not in (3, 4):
            raise malformed_row(f"a segment is a recording, a start and an end, not {short_repr(' '.join(cells))}")
        key, start, end, channel = *cells[:3], next(iter(cells[3:]), None)
    if key not in lists[WAV_SCP]:
        raise BadInput("missing_audio", f"its recording {key} is not in {WAV_SCP}")
    path, picked = _sound(lists[WAV_SCP][key]), None
    if path.endswith("|"):
        path, picked = parse_decode_command(path[:-1])
    elif re.search(r"\.ark:\d+$", path):
        raise BadInput("missing_audio", f"{path} lies in a Kaldi archive, which is not read")
    end = None if parse_number(end) == -1 else end
    return {"audio": path, "start": start, "end": end, "channel": channel if picked is None else picked}
