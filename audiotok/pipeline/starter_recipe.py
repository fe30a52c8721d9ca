"""Guess how to read a table or folder that has no recipe yet, for the commands `audiotok peek` and `audiotok init`.

In this module, "source keys" are the keys of one item of a recipe's `sources` or `pairs`, such as
`{"table": "/data/clips.csv"}` or `{"audio": "/data/clips"}`.

A table of votes has two clips in each row, and says which one a listener preferred.
"""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from audiotok.audio.media_suffixes import MEDIA_SUFFIXES
from audiotok.errors import AudiotokError, UnknownLayout, format_validation_error
from audiotok.ingest.file_tree import FileTree
from audiotok.ingest.formats.kaldi import WAV_SCP
from audiotok.ingest.open_sources import open_reader
from audiotok.ingest.source_reader import SourceReader
from audiotok.ingest.table_files import guess_table
from audiotok.io import archives, files
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.source_settings import Source

_RECIPE_TEMPLATE = """\
# Relative paths start at this file's folder. Try it with: audiotok run {name} --limit 20
store: store                   # results and versions are kept here
{section}:
{source}
# splits: {{train: 0.95, val: 0.05}}
# filters: {{min_seconds: 0.5, max_seconds: 30}}
stages:                        # a stage that is not listed does not run
  codec: {{model: kyutai/mimi, codebooks: 8}}   # or {{model: dmel}}, which needs no download
  # mel: {{}}
  # clap: {{model: laion/clap-htsat-unfused}}
  # transcribe: {{model: openai/whisper-base}}  # captions for speech that has none; needs the speech extra
exports:
  - {{format: {format}, to: out/{format}}}
  # - {{format: report, to: out/report.html}}
"""
_TABLE_HINTS = """
    # audio: clips             # where its audio paths start; default: the table's folder
    # columns: {audio: path}   # only for a layout that is not recognised"""
_FOLDER_HINTS = """
    # cut: {min_seconds: 3, max_seconds: 20}   # for long recordings: at pauses, or by their .srt or .vtt"""

_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")  # `save_to_disk` in the datasets library writes these


def _candidate_source_keys(uri: str) -> list[dict[str, str]]:
    """Return the source keys with which a file or folder might be read, with the most likely first.

    A plain file is a table. A folder or zip file is a Hugging Face dataset if it looks like one. Otherwise its table is
    tried first, if it has one, and then its audio files. A folder that holds one zip file and no audio is read as that
    zip file.
    """
    path_type = files.path_type(uri)
    is_zip_file = archives.is_zip(uri) and path_type == "file"
    if not (is_zip_file or path_type == "directory"):
        return [{"table": uri}]

    tree = FileTree(uri)
    relative_paths = [tree.relative(path) for path in tree.all_files]
    table = guess_table(relative_paths)  # a relative path, a glob pattern or None
    if not tree.archives and _is_hugging_face_dataset(relative_paths, table):
        return [{"dataset": uri}]

    if not table:
        zip_paths = [relative_path for relative_path in relative_paths if archives.is_zip(relative_path)]
        has_audio = any(relative_path.lower().endswith(MEDIA_SUFFIXES) for relative_path in relative_paths)
        if len(zip_paths) == 1 and not has_audio and not tree.archives:
            return _candidate_source_keys(f"{uri}/{zip_paths[0]}")
        return [{"audio": uri}]

    if tree.archives:  # the reader finds the table inside an archive by itself
        table_uri = uri
    else:
        is_pattern = table not in relative_paths
        folder = glob.escape(uri) if is_pattern else uri
        table_uri = f"{folder}/{table}".removesuffix(f"/{WAV_SCP}")  # a Kaldi table is named by its folder
    return [{"table": table_uri}, {"audio": uri}]


def _is_hugging_face_dataset(names: list[str], table: str | None) -> bool:
    """Return True if a folder with these files should be opened with the datasets library.

    `names` are the relative paths of its files, and `table` is the file that looks like its table, if any.
    """
    if table and table.startswith("metadata."):  # such as metadata.parquet, which lists the folder's audio files
        return False
    return any(name in _SAVED_DATASET_FILES or name.endswith(".parquet") for name in names)


def _open_votes_or_clips(source_keys: dict[str, str]) -> SourceReader:
    """Open a source as a table of preference votes if it has the columns for that, and otherwise as clips."""
    try:
        source = Source.model_validate(source_keys)
    except ValidationError as error:
        raise AudiotokError(format_validation_error(error)) from None
    if source.table:
        with suppress(UnknownLayout):  # raised if the table lacks the columns of votes
            return open_reader("votes", PairTable.model_validate(source_keys))
    return open_reader("clips", source)


def open_guessed(location: str, encoding: str) -> tuple[dict[str, Any], SourceReader]:
    """Guess how to read a table or folder. Return the source keys that a recipe would need, and an open reader."""
    candidates = _candidate_source_keys(files.absolute(location))
    if encoding != "utf-8":
        candidates = [source_keys | {"encoding": encoding} for source_keys in candidates]

    # Use the first candidate whose layout is recognised. Only the last candidate's error reaches the user.
    *preferred, fallback = candidates
    for source_keys in preferred:
        with suppress(UnknownLayout):
            return source_keys, _open_votes_or_clips(source_keys)
    return fallback, _open_votes_or_clips(fallback)


def explain_layout(reader: SourceReader) -> list[str]:
    """Return lines that tell the user which columns or files the reader uses, followed by its notes and warnings."""
    roles = reader.describe_roles()  # says which column is the audio, which is the caption, and so on
    # Leave out the note that would repeat the first line.
    other_notes = [note for note in reader.notes if not note.endswith(roles)]
    return [f"Read as {roles.removeprefix('layout: ')}", *other_notes, *reader.warnings]


def peek_rows(reader: SourceReader) -> Iterator[dict[str, Any]]:
    """Yield a dict that shows how each row of a source was understood. Optional fields that are None are left out.

    A row usually gives one record (one use of some audio). A vote gives two, and then the winner is shown, with the
    loser's audio under "against".
    """
    for row_number, row_records in groupby(reader.records(), key=lambda record: record.row):
        record, *losers = sorted(row_records, key=lambda record: not record.won)  # the winner sorts first
        row = {"row": row_number, "audio": record.audio, "captions": record.captions}
        time_unit = "sample" if record.in_samples else "s"
        optional_fields = {
            "won": record.won,
            "against": losers[0].audio if losers else None,
            f"start_{time_unit}": record.start_s,
            f"end_{time_unit}": record.end_s,
            "channel": record.channel,
            "speaker": record.speaker,
            "group": record.group_name,
            "split": record.split,
            "columns": json.loads(record.extras) or None,
            "reason": record.reason,
            "detail": record.detail,
        }
        yield row | {key: value for key, value in optional_fields.items() if value is not None}


def _yaml_string(text: str) -> str:
    """Return text in double quotes with special characters escaped. A JSON string is also valid YAML."""
    return json.dumps(text, ensure_ascii=False)


def _source_as_yaml(source_keys: dict[str, Any], recipe_folder: Path) -> str:
    """Return source keys as an item of a YAML list, followed by comments that suggest more keys.

    A path inside the recipe's folder is written as a relative path.
    """
    lines = []
    for key, value in source_keys.items():
        is_path = key != "encoding"
        if is_path and Path(value).is_relative_to(recipe_folder):
            value = os.path.relpath(value, recipe_folder)
        lines.append(f"{key}: {_yaml_string(value)}")

    text = "  - " + "\n    ".join(lines)
    if "table" in source_keys:
        return text + _TABLE_HINTS
    if "audio" in source_keys:
        return text + _FOLDER_HINTS
    return text


def write_recipe(location: str, path: Path, encoding: str) -> list[str]:
    """Write a first recipe to `path` for the table or folder at `location`. Return lines that say how it was read."""
    if path.exists():
        raise AudiotokError(f"{path} already exists. Name another file with --to.")
    source_keys, reader = open_guessed(location, encoding)
    is_votes = reader.name == "votes"
    text = _RECIPE_TEMPLATE.format(
        name=_yaml_string(path.name)[1:-1],  # escaped so that it stays on one line, but without the quotes
        section="pairs" if is_votes else "sources",
        source=_source_as_yaml(source_keys, path.absolute().parent),
        format="dpo" if is_votes else "parquet",
    )
    with files.atomic_write(str(path.absolute())) as file:
        file.write(text.encode())
    return explain_layout(reader)
