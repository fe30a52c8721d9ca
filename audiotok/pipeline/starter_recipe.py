"""Make sense of a table or folder that has no recipe yet, and write it one."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from audiotok.errors import AudiotokError, UnknownLayout, format_validation_error
from audiotok.ingest.cells import MEDIA_SUFFIXES
from audiotok.ingest.file_tree import FileTree
from audiotok.ingest.formats.kaldi import WAV_SCP
from audiotok.ingest.open_sources import open_reader
from audiotok.ingest.source_reader import SourceReader
from audiotok.ingest.table_files import guess_table
from audiotok.io import archives, files
from audiotok.recipe.pair_settings import PairTable
from audiotok.recipe.source_settings import Source

_RECIPE = """\
# Relative paths start at this file's folder. Try it with: audiotok run {name} --limit 20
store: store                   # results and versions are kept here
{section}:
{origin}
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


def _origins_of(uri: str) -> list[dict[str, str]]:
    """The likeliest first."""
    if not (archives.is_zip(uri) and files.path_type(uri) == "file") and files.path_type(uri) != "directory":
        return [{"table": uri}]
    tree = FileTree(uri)
    names = list(map(tree.relative, tree.all_files))
    table = guess_table(names)
    is_dataset = {"state.json", "dataset_dict.json"} & set(names) or any(it.endswith(".parquet") for it in names)
    if is_dataset and not tree.archives and not (table and table.startswith("metadata.")):
        return [{"dataset": uri}]
    if not table:
        zips = [name for name in names if archives.is_zip(name)]
        has_audio = any(name.lower().endswith(MEDIA_SUFFIXES) for name in names)
        return (
            _origins_of(f"{uri}/{zips[0]}") if len(zips) == 1 and not (has_audio or tree.archives) else [{"audio": uri}]
        )
    whole = f"{glob.escape(uri)}/{table}" if table not in names else f"{uri}/{table}"
    return [{"table": uri if tree.archives else whole.removesuffix(f"/{WAV_SCP}")}, {"audio": uri}]


def _open(keys: dict[str, str]) -> SourceReader:
    """As votes if it can be, or else as clips."""
    try:
        source = Source.model_validate(keys)
    except ValidationError as error:
        raise AudiotokError(format_validation_error(error)) from None
    if source.table:
        with suppress(UnknownLayout):
            return open_reader("votes", PairTable.model_validate(keys))
    return open_reader("clips", source)


def open_guessed(location: str, encoding: str) -> tuple[dict[str, Any], SourceReader]:
    """Give the keys that a recipe would need for it, and its reader."""
    *likelier, last = (
        keys | ({} if encoding == "utf-8" else {"encoding": encoding}) for keys in _origins_of(files.absolute(location))
    )
    for keys in likelier:
        with suppress(UnknownLayout):
            return keys, _open(keys)
    return last, _open(last)


def explain_layout(reader: SourceReader) -> list[str]:
    taken = reader.describe_roles()
    return [
        f"Read as {taken.removeprefix('layout: ')}",
        *(it for it in reader.notes if not it.endswith(taken)),
        *reader.warnings,
    ]


def peek_rows(reader: SourceReader) -> Iterator[dict[str, Any]]:
    for number, group in groupby(reader.records(), lambda record: record.row):
        first, *other = sorted(group, key=lambda record: not record.won)
        row = {"row": number, "audio": first.audio, "captions": first.captions}
        optional = {
            "won": first.won,
            "against": other[0].audio if other else None,
            "start_sample" if first.in_samples else "start_s": first.start_s,
            "end_sample" if first.in_samples else "end_s": first.end_s,
            "channel": first.channel,
            "speaker": first.speaker,
            "group": first.group_name,
            "split": first.split,
            "columns": json.loads(first.extras) or None,
            "reason": first.reason,
            "detail": first.detail,
        }
        yield row | {key: value for key, value in optional.items() if value is not None}


def write_recipe(location: str, path: Path, encoding: str) -> list[str]:
    """Gives what it took for what."""
    if path.exists():
        raise AudiotokError(f"{path} already exists. Name another file with --to.")
    keys, reader = open_guessed(location, encoding)
    folder = path.absolute().parent
    lines = []
    for key, value in keys.items():
        near = key != "encoding" and Path(value).is_relative_to(folder)
        lines.append(f"{key}: {json.dumps(os.path.relpath(value, folder) if near else value, ensure_ascii=False)}")
    is_votes = reader.name == "votes"
    text = _RECIPE.format(
        name=json.dumps(path.name, ensure_ascii=False)[1:-1],
        section="pairs" if is_votes else "sources",
        origin="  - " + "\n    ".join(lines) + (_TABLE_HINTS if "table" in keys else _FOLDER_HINTS * ("audio" in keys)),
        format="dpo" if is_votes else "parquet",
    )
    with files.atomic_write(str(path.absolute())) as file:
        file.write(text.encode())
    return explain_layout(reader)
